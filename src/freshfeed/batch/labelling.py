"""The table `samples`: the query that appends each window once it has closed, and the one way to read them.

The table is its own record of progress, so a run that was killed needs no checkpoint to go on.
"""

import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive import catch_up
from freshfeed.batch.archived import archived_until
from freshfeed.batch.exclusions import read_excluded, read_exclusions
from freshfeed.batch.forgotten import without_pending
from freshfeed.batch.sample_slice import Slice, between
from freshfeed.batch.sample_upkeep import tidy_samples
from freshfeed.batch.turns import labelling_turn
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import Topic
from freshfeed.lake import EVENTS, PUBLISHED, SAMPLES, SERVED_FEATURES, Lake
from freshfeed.services.kafka_server import has_log, open_log
from freshfeed.training.join import scene_key

TIDY_SECONDS = 3600
# A slice reads a whole window of events, so one that is longer than this is cut less often.
_SHORT_MINUTES, _SLICES_PER_WINDOW = 30, 30
_TOPICS = (Topic.EVENTS, Topic.SERVED, Topic.FEATURES)
_EPOCH, _TICK = datetime.fromtimestamp(0, UTC), timedelta(microseconds=1)


def label_closed(spark: SparkSession, settings: Settings, say: Say = print) -> int:
    """Catch the archive up, label each window that has closed since the last sample, and return how many were new."""
    catch_up(spark, settings, say)
    return Labeller(spark, settings, say).label()


def read_samples(lake: Lake) -> DataFrame:
    """The samples that no exclusion or erasure touches, whether it came before or after they were labelled."""
    samples, exclusions = without_pending(lake, lake.read(SAMPLES)), read_exclusions(lake)
    for each in exclusions:
        if each.condition is None:
            samples = samples.where((F.col("closed") < each.start) | (F.col("time") >= each.end))
    if any(each.condition is not None for each in exclusions):
        excluded = read_excluded(lake, lake.version(EVENTS))
        for key in ("user_id", "request_id"):  # a page may have had no user, or another id of the same person
            events = excluded.select(key, "item_id", "time").toDF("key", "item", "at")
            is_same = (F.col(key) == F.col("key")) & (F.col("item_id") == F.col("item"))
            samples = samples.join(events, is_same & F.col("at").between(F.col("time"), F.col("closed")), "left_anti")
    return samples


class Labeller:
    def __init__(
        self, spark: SparkSession, settings: Settings, say: Say = print, on_slice: Callable[[], None] | None = None
    ) -> None:
        """`on_slice` is called after every trigger, also one that found nothing."""
        self._lake, self._settings, self._say, self._on_slice = Lake(spark, settings), settings, say, on_slice
        # By window length: the time before which labelling would find nothing, and how far it has got.
        self._due = {each.window_minutes: _EPOCH for each in settings.trained_objectives.values()}
        self._done: dict[float, datetime] = {}
        self._reporting: dict[str, float] = {}
        self._last_commit = _EPOCH
        self._failure: Exception | None = None

    def follow(self, stopping: threading.Event) -> None:
        """Label every `samples.every_seconds`, through outages of Kafka, until `stopping` is set."""
        tidy_at = time.monotonic() + TIDY_SECONDS

        def on_tick(tick: DataFrame, _: int) -> None:
            nonlocal tidy_at
            # Spark fires this with the archive. Half a turn later it finds that batch stored, and the cores free.
            if stopping.wait(min(self._settings.samples.every_seconds, self._settings.kafka.archive_seconds) / 2):
                return
            self._lake = Lake(tick.sparkSession, self._settings)  # the query's own, so that no setting is shared
            try:
                try:
                    self.label()
                    if time.monotonic() > tidy_at:
                        tidy_at = time.monotonic() + TIDY_SECONDS
                        tidy_samples(self._lake, self._settings, self._say)
                except FreshfeedError as error:
                    self._say(f"The samples wait for the next trigger. {error}")
                if self._on_slice:
                    self._on_slice()
            except Exception as error:
                if not stopping.is_set():  # else the trigger was interrupted, and the next run does it again
                    self._failure = error  # Spark would hand back only its text
                    raise

        clock = self._lake.spark.readStream.format("rate-micro-batch").option("rowsPerBatch", 1).load()
        every = f"{round(self._settings.samples.every_seconds * 1000)} milliseconds"
        with tempfile.TemporaryDirectory(prefix="freshfeed-") as checkpoint:
            writer = clock.writeStream.foreachBatch(on_tick).trigger(processingTime=every)
            query = writer.option("checkpointLocation", f"file:{checkpoint}").start()
            try:
                while not query.awaitTermination(1) and not stopping.is_set():
                    pass
            except StreamingQueryException as error:
                raise self._failure or error from None
            finally:
                query.stop()

    def label(self) -> int:
        """Append the windows that have closed, and return how many. While none can have, this reads nothing."""
        grace = timedelta(seconds=self._settings.samples.grace_seconds)
        if not self._due_at(horizon := datetime.now(UTC) - grace):
            return 0
        if has_log(self._settings):
            horizon = datetime.fromtimestamp(archived_until(self._lake, open_log(self._settings), _TOPICS), UTC) - grace
        if not (lengths := self._due_at(horizon)):
            return 0
        with labelling_turn(self._settings):
            count = sum(self._label(minutes, horizon) for minutes in lengths)
        if count:
            self._say(f"Labelled {count:,} samples")
        return count

    def _due_at(self, horizon: datetime) -> list[float]:
        return sorted(minutes for minutes, due in self._due.items() if due < horizon)

    def _read_progress(self) -> None:
        """Take in the commits since the last look, which may be those of `train`."""
        oldest = min(self._done.get(minutes, _EPOCH) for minutes in self._due)
        unseen = self._lake.read(SAMPLES).where(
            (F.col("day") >= oldest.date()) & (F.col("labelled") > self._last_commit)
        )
        micros = [F.max("closed"), F.max("labelled"), F.min(F.when(F.col("shown"), F.col("time")))]
        found = unseen.groupBy("window_minutes", scene_key(F.col("scene"))).agg(*map(F.unix_micros, micros))
        for minutes, scene, closed, commit, first_shown in found.collect():
            self._done[minutes] = max(self._done.get(minutes, _EPOCH), _EPOCH + closed * _TICK)
            self._last_commit = max(self._last_commit, _EPOCH + commit * _TICK)
            if first_shown is not None:
                self._reporting[scene] = min(self._reporting.get(scene, first_shown / 1e6), first_shown / 1e6)

    def _label(self, minutes: float, horizon: datetime) -> int:
        self._read_progress()
        length, late = timedelta(minutes=minutes), timedelta(minutes=self._settings.samples.late_minutes)
        since = self._done.get(minutes, _EPOCH) + _TICK
        logged = self._lake.read(SERVED_FEATURES).where(between("time", since - length - late))
        [(first_page,)] = logged.agg(F.unix_micros(F.min("time"))).collect()
        # Pages that are not archived yet were served after the horizon.
        first_closing = (horizon if first_page is None else min(horizon, _EPOCH + first_page * _TICK)) + length
        if (since := max(since, first_closing)) > horizon:
            count, due = 0, since
        else:
            count = self._append(minutes, since, horizon)
            due = horizon + timedelta(minutes=max(minutes - _SHORT_MINUTES, 0) / _SLICES_PER_WINDOW)
        self._done[minutes], self._due[minutes] = max(self._done.get(minutes, horizon), horizon), due
        return count

    def _append(self, minutes: float, since: datetime, until: datetime) -> int:
        settings = self._settings.with_min_rating(self._lake.stamp(PUBLISHED).get("min_rating"))
        with ExitStack() as cached:
            samples = Slice(self._lake, settings, minutes, since, until, cached).new_samples(self._reporting)
            if samples is None:
                return 0
            commit = max(datetime.now(UTC), self._last_commit + _TICK)  # another machine's clock may be ahead
            return self._lake.append(SAMPLES, samples.withColumn("labelled", F.lit(commit)))
