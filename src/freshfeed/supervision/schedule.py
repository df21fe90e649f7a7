"""Running `nightly` once a night: late if a night was missed, again if it fails, and not if it has nothing to do."""

from collections.abc import Callable, Sequence
from datetime import UTC, date, datetime, timedelta

from freshfeed.config import Settings
from freshfeed.lake_format import PUBLISHED
from freshfeed.supervision.health import cause_of
from freshfeed.supervision.job import Job
from freshfeed.supervision.keeper import Context

RECENT_DAYS = 7  # a log whose unpublished events are all older is an old export
# What `nightly` says when the log has nothing for it, which no retry mends; and when someone else is running it.
NOTHING_NEW = ("The log has no events", "No events came after", "No event up to", "No item has a positive")
BUSY = "Another `nightly`"
HAS_PUBLISHED = "\npublish: "  # its line for that job, after which it only trains


def due_day(now: datetime, at: str) -> date:
    """The last day whose night has come."""
    hours, minutes = map(int, at.split(":"))
    return (now - timedelta(days=1, hours=hours, minutes=minutes)).date()


class Schedule(Job):
    name, title, note, limit = "nightly", "The nightly run", "night", "max_hours"

    def __init__(
        self, settings: Settings, command: Sequence[str], context: Context, on_untrained: Callable[[str, float], None]
    ) -> None:
        """`on_untrained` is told how and when a run failed that had already published."""
        super().__init__(settings, command, context)
        self._on_untrained, self._is_first_look = on_untrained, True

    def look(self, now: datetime) -> None:
        if not (at := self._settings.schedule.at):
            self._context.incidents.close(self.name, "The schedule is off.")
            return
        day = due_day(now, at)
        if self._last.get("day") != str(day):
            self._failures, self._retry_at = 0, 0
        elif not self._has_failed:
            return
        try:
            options = self._options(day, now)
            if options is None:
                if self._has_failed:
                    self._record("skipped", "has nothing left to do.", now.timestamp(), day=str(day))
            elif now.timestamp() >= self._retry_at:
                self._run_night(str(day), options, now.timestamp())
        except Exception as error:  # whatever it is, the other parts must stay up
            if now.timestamp() >= self._retry_at:
                self._fail(f"could not start. {cause_of(error)}", now.timestamp(), day=str(day))

    def _options(self, day: date, now: datetime) -> list[str] | None:
        """None while there is nothing to do. That is asked anew at each look, as the archive may be catching up."""
        published, has_inputs = self._lake.open(PUBLISHED), bool(self._settings.record_inputs)
        is_first_look, self._is_first_look = self._is_first_look, False
        if not published:
            # What the API takes in on its first day waits for the night.
            is_due = has_inputs or any(is_first_look or each < now.date() for each in self._event_days())
            return [] if is_due else None
        first_open_day = date.fromisoformat(published.stamp["day"]) + timedelta(days=1)
        written = datetime.fromtimestamp(published.stamp.get("at", 0), UTC)
        if written.date() < first_open_day:  # that day was published before it was over
            first_open_day -= timedelta(days=1)
        first = max(first_open_day, day - timedelta(days=RECENT_DAYS))
        is_due = first <= day and (has_inputs or any(first <= each <= day for each in self._event_days()))
        return ["--date", str(day)] if is_due else None

    def _event_days(self) -> list[date]:
        events = self._lake.open("events")
        return [date.fromisoformat(each["day"]) for each in events.table.partitions()] if events else []

    def _run_night(self, day: str, options: list[str], now: float) -> None:
        ended, end = self._run(options, now)
        if not ended:
            return
        if not ended.code or (self._settings.training.nightly and HAS_PUBLISHED in self._child.output()):
            published = self._lake.open(PUBLISHED)
            stamp = published.stamp if published else {}
            if stamp.get("held"):
                self._record("held", "published nothing, since a rollback holds publishing.", end, day=day)
            else:
                done = "could not train, but" if ended.code else "is done, and"
                self._record("published", f"{done} version {stamp.get('version')} is live.", end, day=day)
            if ended.code:
                self._on_untrained(ended.text, end)
        elif any(words in ended.text for words in NOTHING_NEW):
            self._record("skipped", f"found nothing new to publish. See {self._child.log}.", end, day=day)
        elif BUSY in ended.text:
            self._retry_at = now + self._settings.schedule.retry_seconds
        else:
            self._fail(ended.text, end, day=day)
