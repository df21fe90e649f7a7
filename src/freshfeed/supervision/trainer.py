"""Running `train` between the nights when there are new samples, and again after it has failed."""

from collections import Counter
from datetime import datetime, timedelta

import pyarrow as pa

from freshfeed.lake_format import SAMPLES
from freshfeed.supervision.health import cause_of
from freshfeed.supervision.job import Job

# What `train` says when it has too little to learn from, which no retry mends; and when a rollback holds it.
TOO_FEW = (
    "have too few samples",
    "No objective has",
    "The log has no events",
    "The log has fewer than",
    "All events have one time",
    "No request found",
)
HELD = "by a rollback"
LONGEST_PAUSE_SECONDS = 3600


class Trainer(Job):
    name, title, note, limit = "train", "Training", "training", "max_training_hours"

    def look(self, now: datetime) -> None:
        if now.timestamp() < self._retry_at or not (self._has_failed or self._has_waited(now, self._last.get("time"))):
            return
        owes_night = bool(self._last.get("owes_night"))
        try:
            if self._has_failed and not owes_night and not self._settings.training.every_minutes:
                self._record("skipped", "between the nights is off.", now.timestamp())
            elif not self._lake.is_training_held():
                self._train_if_due(now, owes_night)
        except Exception as error:  # whatever it is, the other parts must stay up
            self._fail(
                f"could not start. {cause_of(error)}", now.timestamp(), LONGEST_PAUSE_SECONDS, owes_night=owes_night
            )

    def take_over(self, text: str, now: float) -> None:
        """From a nightly run that published, and then failed to train."""
        self._fail(f"at night {text}", now, LONGEST_PAUSE_SECONDS, owes_night=True)

    def _has_waited(self, now: datetime, since: object) -> bool:
        if not (minutes := self._settings.training.every_minutes):
            return False
        return not isinstance(since, float) or now.timestamp() >= since + 60 * minutes

    def _train_if_due(self, now: datetime, owes_night: bool) -> None:
        standing, rows, before = self._lake.standing(), self._rows_per_day(now), self._last.get("rows", {})
        is_enough = sum(rows.values()) >= 2 * self._settings.training.min_positives
        # Not by the table's version, which its hourly upkeep changes too.
        is_new = any(count > before.get(day, 0) for day, count in rows.items())
        if owes_night or (is_enough and self._has_failed):
            self._train(now, rows, owes_night, replays=owes_night and standing.version is None)
        elif self._has_failed:
            self._record("skipped", "has too few samples.", now.timestamp())
        elif is_enough and is_new and self._has_waited(now, standing.last_run.get("time")):
            self._train(now, rows, owes_night, replays=False)

    def _rows_per_day(self, now: datetime) -> dict[str, int]:
        """Of the days that a model learns from, by the Delta log alone."""
        rows: Counter[str] = Counter()
        if samples := self._lake.open(SAMPLES):
            first = (now - timedelta(days=self._settings.training.days)).date()
            for file in pa.table(samples.table.get_add_actions(flatten=True)).to_pylist():
                if file["partition.day"] >= first:
                    rows[str(file["partition.day"])] += file["num_records"] or 0
        return rows

    def _train(self, now: datetime, rows: dict[str, int], owes_night: bool, replays: bool) -> None:
        ended, end = self._run([] if replays else ["--no-replay"], now.timestamp())
        if not ended:
            return
        if not ended.code:
            run = self._lake.standing().last_run
            verdict = "is the champion" if run.get("promoted") else "was not promoted"
            self._record("trained", f"is done, and model {run.get('version')} {verdict}.", end, rows=rows)
        elif any(words in ended.text for words in TOO_FEW):
            self._record("skipped", f"has too few samples. See {self._child.log}.", end, rows=rows)
        elif HELD in ended.text:
            self._record("held", "promoted nothing, since a rollback holds it.", end)
        else:
            self._fail(ended.text, end, LONGEST_PAUSE_SECONDS, owes_night=owes_night)
