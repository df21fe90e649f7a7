"""Running `erase` when the night has not: it had no new events, or it failed."""

from datetime import UTC, datetime, time, timedelta

from freshfeed.lake_format import ERASURES
from freshfeed.supervision.health import cause_of
from freshfeed.supervision.job import Job
from freshfeed.supervision.schedule import due_day

LONGEST_PAUSE_SECONDS = 3600


class Eraser(Job):
    """It comes after the schedule among the jobs, so it finds only what `nightly` has left."""

    name, title, note, limit = "erase", "Erasure", "erasure", "max_hours"

    def look(self, now: datetime) -> None:
        if not (at := self._settings.schedule.at) or now.timestamp() < self._retry_at:
            return
        hours, minutes = map(int, at.split(":"))
        night = datetime.combine(due_day(now, at) + timedelta(days=1), time(hours, minutes), UTC).timestamp()
        try:
            if self._has_work(night):
                self._erase(now.timestamp())
            elif self._has_failed:
                self._record("skipped", "has nothing left to do.", now.timestamp())
        except Exception as error:  # whatever it is, the other parts must stay up
            self._fail(f"could not start. {cause_of(error)}", now.timestamp(), LONGEST_PAUSE_SECONDS)

    def _has_work(self, night: float) -> bool:
        if not (table := self._lake.open(ERASURES)):
            return False
        from freshfeed.serve.forgetting import stored  # it loads Numba, which `up` else does without

        return any(each.has_work(night) for each in stored(table, only_pending=True))

    def _erase(self, now: float) -> None:
        ended, end = self._run([], now)
        if ended and ended.code:
            self._fail(ended.text, end, LONGEST_PAUSE_SECONDS)
        elif ended:
            self._record("erased", "has done what was due.", end)
