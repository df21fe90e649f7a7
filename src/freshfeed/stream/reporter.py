"""The stream's experiment reports: when they are made, and how they stay out of the live query's way."""

import threading
import time
from datetime import UTC, datetime, timedelta

from pyspark.sql import SparkSession

from freshfeed.batch.archived import complete_until
from freshfeed.batch.experiments import experiment_reports, store_reports
from freshfeed.batch.session import cause_of
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.experiments.report import Report
from freshfeed.lake import ASSIGNMENTS, ERASURES, EVENTS, EXCLUSIONS, SERVED, USERS, Lake
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.reported import stored_reports

REST_PER_RUN = 3  # so that reports never take more than a quarter of the time
FIRST_SECONDS = 120  # a stream that has just started has a backlog to take first
LATE = timedelta(days=1)  # how long after an experiment's end its events may still arrive
_INPUTS = (EVENTS, SERVED, ASSIGNMENTS, USERS, EXCLUSIONS, ERASURES)
# Spark's fair scheduler stops no task, so a live batch waits as long as one of ours takes.
_SHORT_TASKS = {"spark.sql.files.maxPartitionBytes": "16m", "spark.sql.adaptive.advisoryPartitionSizeInBytes": "8m"}


def followed(settings: Settings) -> list[str]:
    """The experiments whose reports the stream keeps fresh."""
    running = [name for name, each in settings.experiments.items() if each.shares]
    return list(dict.fromkeys([*running, *settings.reports.experiments])) if settings.reports.every_minutes else []


class Reporter:
    def __init__(self, spark: SparkSession, settings: Settings, say: Say) -> None:
        self._settings, self._say, self._reader = settings, say, LakeReader(settings)
        self._lake = Lake(spark.newSession(), settings)
        for name, value in _SHORT_TASKS.items():
            self._lake.spark.conf.set(name, value)
        self._seen: object = None
        self._problem = ""

    def follow(self, stopping: threading.Event) -> None:
        every = 60 * (self._settings.reports.every_minutes or 0)
        pause = min(every, FIRST_SECONDS)
        while not stopping.wait(pause):
            start = time.monotonic()
            try:
                self.refresh()
                self._problem = ""
            except Exception as error:  # whatever it is, a report must not end the queries beside it
                if not stopping.is_set() and self._problem != (problem := cause_of(error)):
                    self._say(f"The experiment reports failed, and will run again. {problem}")
                    self._problem = problem
            taken = time.monotonic() - start
            pause = max(every - taken, REST_PER_RUN * taken)

    def refresh(self) -> None:
        """It starts no Spark job while nothing is new."""
        tables = [each and each.name for each in (self._reader.open(table.name) for table in _INPUTS)]
        if tables == self._seen:
            return
        settings, before = self._settings, stored_reports(self._reader)
        if names := [name for name in followed(settings) if not self._is_final(name, before.get(name))]:
            reports = experiment_reports(self._lake, settings, names, until=complete_until(self._lake, settings))
            store_reports(self._lake, settings, list(reports.values()))
            for name, report in reports.items():
                if report.sample_ratio.mismatch and not (name in before and before[name].sample_ratio.mismatch):
                    self._say(f"The experiment {name!r} has a sample-ratio mismatch.")
        self._seen = tables

    def _is_final(self, name: str, report: Report | None) -> bool:
        """Each start of the stream makes it once more, since its settings may have changed."""
        reading = self._settings.reports.experiments.get(name)
        end = reading and reading.end
        return bool(self._seen and report and end and datetime.fromtimestamp(report.time, UTC) > end + LATE)
