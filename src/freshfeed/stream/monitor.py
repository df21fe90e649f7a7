"""The monitoring check in the stream: when it runs, and the report that it leaves in the lake."""

import time
from datetime import datetime, timedelta

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archived import complete_until
from freshfeed.batch.session import cause_of
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.feed.plans import Plans
from freshfeed.lake import EVENTS, MONITORING, SAMPLES, SERVED, Lake
from freshfeed.models.files import read_served
from freshfeed.models.ranker import Ranker
from freshfeed.monitoring import measures
from freshfeed.monitoring.faults import faults
from freshfeed.monitoring.report import Model, Report
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.monitored import last_report
from freshfeed.stream.windows import Windows


class Monitor:
    def __init__(self, spark: SparkSession, settings: Settings, say: Say) -> None:
        self._settings, self._config, self._say = settings, settings.monitoring, say
        self._lake, self._reader = Lake(spark, settings), LakeReader(settings)
        self._columns = Plans(settings).features.columns
        self._model: Model | None = None
        self._ranker: Ranker | None = None
        self._checked_at = time.monotonic()  # a stream that has just started has a backlog to take first
        self._seen: object = None
        self._problem = ""

    def step(self) -> None:
        """It starts no Spark job while nothing is new."""
        if not (minutes := self._config.every_minutes):
            return
        try:
            self._step(time.monotonic() >= self._checked_at + 60 * minutes)
        except Exception as error:  # whatever it is, watching must not end the queries that it watches
            self._checked_at = time.monotonic()
            if self._problem != (problem := cause_of(error)):
                self._say(f"The monitoring check failed, and will run again. {problem}")
                self._problem = problem

    def _step(self, is_due: bool) -> None:
        was_refused = self._is_refused
        self._load_champion()
        if not is_due and self._is_refused == was_refused:
            return
        tables = [each and each.name for each in (self._reader.open(table.name) for table in (EVENTS, SERVED, SAMPLES))]
        if (any(tables) or self._model) and (tables, self._model) != self._seen:
            grace = timedelta(seconds=self._settings.samples.grace_seconds)
            self.check(complete_until(self._lake, self._settings) - grace)
            self._seen, self._problem = (tables, self._model), ""
        self._checked_at = time.monotonic()

    @property
    def _is_refused(self) -> bool:
        return bool(self._model and self._model.refused)

    def _load_champion(self) -> None:
        if (version := self._reader.standing().version) is None:
            self._model = self._ranker = None
        elif not self._model or self._model.version != version:
            ranker, refused = read_served(self._reader.model(version))[0], None
            try:
                ranker.places_in(self._columns)
            except FreshfeedError as error:
                refused = str(error)
            self._model = Model(version=version, origin=ranker.card.origin, refused=refused)
            self._ranker = None if refused else ranker

    def check(self, end: datetime) -> Report:
        """Measure the window that ends then, and store the report."""
        self._load_champion()
        config, before = self._config, last_report(self._reader) or Report()
        windows = Windows(self._lake, self._settings, end)
        drawn, counts = windows.samples(self._columns), windows.counts()
        recent, *earlier = drawn.by_day
        is_enough = measures.is_enough(recent, config.min_samples)
        earlier = [day for day in earlier if is_enough and measures.is_enough(day, config.min_samples)]
        report = Report(
            time=end.timestamp(),
            samples=len(recent),
            earlier_days=len(earlier),
            pages=counts[0][measures.PAGES],
            features=measures.features(recent, earlier),
            model=self._model,
            calibration=measures.calibration(self._ranker, drawn.recent) if self._ranker and is_enough else {},
            events=measures.event_types(counts[0], counts[1:], before.events, end.timestamp()),
            clicks=windows.clicks(counts[0]["click"]),
        )
        report = report.model_copy(update={"faults": faults(report, before.faults, config)})
        row = self._lake.spark.range(1, numPartitions=1).select(F.lit(end).alias("time"))
        self._lake.replace(MONITORING, row, report.model_dump())
        for key in sorted(report.faults.keys() - before.faults.keys()):
            self._say(f"Monitoring: {report.faults[key]}")
        return report
