"""The Structured Streaming query that archives the topics into Delta, exactly once.

Its progress is kept in the lake, with each topic's id, and every run starts from there with a checkpoint of its own.
So no checkpoint can be lost, be shared by two runs, or point into a topic that was made anew.
"""

import math
import tempfile
import threading
import time
from typing import Any

from pyspark.errors import StreamingQueryException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive_batch import write_batch
from freshfeed.batch.archived import archived, record_archived
from freshfeed.batch.compaction import compact
from freshfeed.batch.importing import Importer
from freshfeed.batch.turns import turn
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS, Position, Topic
from freshfeed.ingest.messages import label
from freshfeed.lake import DAY_SECONDS, Lake
from freshfeed.services.kafka_java import source_options
from freshfeed.services.kafka_server import has_log, open_log

WATCH_SECONDS, COMPACT_SECONDS = 5, 600


def catch_up(spark: SparkSession, settings: Settings, say: Say = print) -> None:
    """Archive all that the topics hold now. Without a Kafka, this does nothing and starts nothing."""
    if has_log(settings):
        Archive(spark, settings, say).drain()


def trim(settings: Settings, limits: dict[Topic, Position], most_days: float = math.inf) -> None:
    """Delete the records below these positions that are older than `kafka.keep_days`, or than `most_days`."""
    if limits:
        cutoff = time.time() - min(settings.kafka.keep_days, most_days) * DAY_SECONDS
        open_log(settings).delete_before(limits, cutoff, TIMEOUT_SECONDS)


class Archive:
    def __init__(self, spark: SparkSession, settings: Settings, say: Say = print) -> None:
        self._settings, self._say = settings, say
        self._lake = Lake(spark, settings)
        self._log = open_log(settings)
        self._log.ensure_topics(TIMEOUT_SECONDS)
        self._done: dict[Topic, Position] = {}
        self._failure: Exception | None = None
        self._stopping = threading.Event()
        self._compact_at = float("inf")  # a drain leaves that to the night

    def drain(self) -> None:
        """Archive what is there, and return."""
        self._resume()
        if self._done != self._log.ends(TIMEOUT_SECONDS):
            self._run(availableNow=True)

    def follow(self, stopping: threading.Event) -> None:
        """Archive a batch every `kafka.archive_seconds`, through outages of Kafka, until `stopping` is set."""
        self._stopping, self._compact_at = stopping, time.monotonic() + COMPACT_SECONDS
        while not stopping.is_set():
            try:
                self._log.ensure_topics(TIMEOUT_SECONDS)
                self._resume()
                self._run(processingTime=f"{round(self._settings.kafka.archive_seconds * 1000)} milliseconds")
            except FreshfeedError as error:
                self._say(f"The archive starts again in {WATCH_SECONDS} s. {error}")
                stopping.wait(WATCH_SECONDS)

    def _resume(self) -> None:
        """Find where to start: at the lake's positions, where they still point into the topics."""
        with turn(self._settings):
            recorded = archived(self._lake)
            starts, ends = self._log.starts(TIMEOUT_SECONDS), self._log.ends(TIMEOUT_SECONDS)
            valid = {topic: position for topic, position in recorded.items() if position.within(ends[topic])}
            self._done = {topic: start.later(valid.get(topic, start)) for topic, start in starts.items()}
            for topic, position in valid.items():
                if lost := sum(self._done[topic].offsets) - sum(position.offsets):
                    self._say(f"{lost:,} records of {self._log.name(topic)} were deleted before they were archived.")
            if recorded and recorded != self._done:
                record_archived(self._lake, self._done)

    def _run(self, **trigger: Any) -> None:
        self._failure = None
        with tempfile.TemporaryDirectory(prefix="freshfeed-") as checkpoint:
            writer = self._messages().writeStream.foreachBatch(self._on_batch).trigger(**trigger)
            query = writer.option("checkpointLocation", f"file:{checkpoint}").start()
            try:
                checked = time.monotonic()
                while not query.awaitTermination(1) and not self._stopping.is_set():
                    if time.monotonic() > checked + WATCH_SECONDS:
                        self._check_topics()
                        checked = time.monotonic()
            except StreamingQueryException as error:
                self._check_topics()
                raise self._failure or error from None
            finally:
                query.stop()

    def _messages(self) -> DataFrame:
        names = {self._log.name(topic): topic for topic in Topic}
        starts = {name: self._done[topic] for name, topic in names.items()}
        options = source_options(self._log, self._settings.kafka, starts) | {
            "maxOffsetsPerTrigger": str(self._settings.kafka.batch_size),
            "failOnDataLoss": "false",  # `nightly` may archive and delete records that this query has yet to read
        }
        return label(self._lake.spark.readStream.format("kafka").options(**options).load(), names)

    def _on_batch(self, batch: DataFrame, _: int) -> None:
        # The query has a session of its own. With the default, 10,000 large messages would be cached as one block.
        batch.sparkSession.conf.set("spark.sql.inMemoryColumnarStorage.batchSize", "500")
        if self._stopping.is_set():  # an interrupted batch is not reported, and no later one may pass over it
            return
        try:
            with turn(self._settings):
                self._write(batch)
                if time.monotonic() > self._compact_at:
                    self._compact_at = time.monotonic() + COMPACT_SECONDS
                    compact(Lake(batch.sparkSession, self._settings), self._say)
        except Exception as error:
            if not self._stopping.is_set():  # else the batch was interrupted, and the next run writes it again
                self._failure = error  # Spark would hand back only its text
                raise

    def _write(self, batch: DataFrame) -> None:
        # Another run may have got further. An old item write that is stored again could undo a later import.
        recorded = archived(self._lake)
        done = {topic: position.later(recorded.get(topic, position)) for topic, position in self._done.items()}
        fresh = _from(batch, done).persist()
        try:
            parts = fresh.groupBy("topic", "partition", "kind").agg(F.max("offset"), F.count("*")).collect()
            self._check_topics()
            if parts:
                importer = Importer(batch.sparkSession, self._settings)
                write_batch(importer, fresh, {part.kind for part in parts})
                for name, partition, _, last, _ in parts:
                    position = done[Topic(name)]
                    done[Topic(name)] = position.later(position._replace(offsets=[0] * partition + [last + 1]))
                record_archived(importer.lake, done)
                self._say(f"Archived {sum(part[-1] for part in parts):,} messages")
            self._done = done
        finally:
            fresh.unpersist()

    def _check_topics(self) -> None:
        """Spark knows a topic by its name alone, and would carry on in a new one at the old offsets."""
        done = self._done  # taken first, since a batch may move it past the ends that are asked for next
        for topic, end in self._log.ends(TIMEOUT_SECONDS).items():
            if not done[topic].within(end):
                raise FreshfeedError(f"The topic {self._log.name(topic)} was made anew while it was being archived.")


def _from(batch: DataFrame, positions: dict[Topic, Position]) -> DataFrame:
    firsts = F.create_map(*[F.lit(part) for topic, each in positions.items() for part in (topic.value, each.offsets)])
    return batch.where(F.col("offset") >= F.coalesce(F.get(firsts[F.col("topic")], "partition"), F.lit(0)))
