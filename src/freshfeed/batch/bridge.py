"""The Structured Streaming query that copies a team's topic into ours, at least once.

As in the archive, each run has a checkpoint of its own and starts from the offsets in the lake. They are recorded
beside the query and not by it, so no batch waits for Delta.
"""

import json
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.streaming.query import StreamingQuery

from freshfeed.batch.importing import EXAMPLE_LENGTH, Summary
from freshfeed.batch.session import logged_cause, spark_log
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS, Log, Position, Topic
from freshfeed.ingest.avro import Registry, outage_in
from freshfeed.ingest.tables import reading
from freshfeed.ingest.topics import forwarded
from freshfeed.lake import Lake, Table
from freshfeed.services.kafka_input import InputTopic
from freshfeed.services.kafka_java import spark_options
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store

TRIGGER = "250 milliseconds"
WATCH_SECONDS, RECORD_SECONDS = 5, 55
BATCH_SIZE, PREVIEW_SIZE = 50_000, 100
_PRODUCER = {"kafka.compression.type": "lz4", "kafka.batch.size": "262144", "kafka.linger.ms": "20"}


def follow_input(spark: SparkSession, settings: Settings, name: str, say: Say, stopping: threading.Event) -> None:
    """Copy an input's topic until `stopping` is set, through outages. Raises a FreshfeedError for bad settings."""
    Bridge(spark, settings, name, say).follow(stopping)


def drain_inputs(spark: SparkSession, settings: Settings, say: Say = print) -> None:
    """Copy all that the inputs' topics hold now."""
    for name in settings.topic_inputs:
        say(f"{name}: {Bridge(spark, settings, name, say).drain():,} records read")


class Bridge:
    def __init__(self, spark: SparkSession, settings: Settings, name: str, say: Say = print) -> None:
        self._spark, self._settings, self._name = spark, settings, name
        self._say: Say = lambda line: say(f"{name}: {line}")
        config = settings.topic_inputs[name]
        with reading(name):
            self._registry = Registry(config) if config.format == "avro" else None
        self._forwarded(Table("", "key binary, value binary, timestamp timestamp").empty(spark))  # checks the SQL
        self._topic, self._lake = InputTopic(settings, name), Lake(spark, settings)
        self._table = Table(self._topic.table, "topic string, topic_id string, offsets array<long>")
        self._done = self._recorded = self._topic.recorded(self._lake.stamp(self._table))
        self._awaited_schema: int | None = None

    @cached_property
    def _log(self) -> Log:
        """Ours. A preview does not start it."""
        return open_log(self._settings)

    def drain(self) -> int:
        """Copy what is there, and return the number of records."""
        with self._one_line():
            start = self._resume()
            if start == self._topic.end():
                return 0
            with self._query(start, availableNow=True) as query:
                self._watch(query, query.awaitTermination)
        return sum((self._done or start).offsets) - sum(start.offsets)

    def follow(self, stopping: threading.Event) -> None:
        self._log.check_properties()
        said = None
        while not stopping.is_set():
            try:
                with self._one_line(), self._query(self._resume(), processingTime=TRIGGER) as query:
                    self._watch(query, stopping.wait)
            except FreshfeedError as error:
                if (state := (str(error), self._done)) != said:  # an outage is told once
                    said = state
                    self._say(f"{error} Trying again every {WATCH_SECONDS} s.")
                stopping.wait(WATCH_SECONDS)

    def preview(self) -> Summary:
        """What would become of the newest records of each partition. Writes nothing."""
        first, end = self._topic.first(), self._topic.end()
        start = first.later(end._replace(offsets=[offset - PREVIEW_SIZE for offset in end.offsets]))
        config = self._settings.inputs[self._name]
        summary = Summary(config.columns | config.flags)
        with self._one_line():
            messages = self._spark.read.format("kafka").options(**self._topic.source_options(start, end)).load()
            written = self._forwarded(messages).collect()
        for topic, key, value in written:
            topic = topic.removeprefix(self._settings.kafka.prefix)
            summary.rows += (topic, key) != (Topic.CHANGES, "events")  # which is in `events` too
            if topic == Topic.REJECTS:
                reject = json.loads(value)
                summary.rejected += 1
                summary.reasons[reject["reason"]] += 1
                summary.examples[reject["reason"]] = reject["record"][:EXAMPLE_LENGTH]
        return summary

    def _forwarded(self, messages: DataFrame, redis_url: str | None = None) -> DataFrame:
        # Each task costs two Python workers, whatever it has to do, and a team's topic may have many partitions.
        tasks = max(1, self._spark.sparkContext.defaultParallelism // 2)
        return forwarded(messages.coalesce(tasks), self._settings, self._name, redis_url)

    def _resume(self) -> Position:
        if self._registry and self._awaited_schema is not None:
            self._registry.check(self._awaited_schema)  # else each try would copy the records before it once more
        self._log.ensure_topics(TIMEOUT_SECONDS)
        self._done = start = self._topic.resume(self._done, self._say)
        if not self._recorded:  # after a kill, `latest` would be later still
            self._record()
        self._try_to_record()
        return start

    @contextmanager
    def _query(self, start: Position, **trigger: Any) -> Iterator[StreamingQuery]:
        source = self._spark.readStream.format("kafka").options(**self._topic.source_options(start))
        rows = self._forwarded(source.option("maxOffsetsPerTrigger", BATCH_SIZE).load(), open_store(self._settings).url)
        sink = rows.writeStream.format("kafka").options(**_PRODUCER | spark_options(self._log, self._settings.kafka))
        sink.option("asyncProgressTrackingEnabled", "processingTime" in trigger)  # no batch waits for the checkpoint
        with tempfile.TemporaryDirectory(prefix="freshfeed-") as checkpoint:
            query = sink.trigger(**trigger).start(checkpointLocation=f"file:{checkpoint}")
            try:
                yield query
            finally:
                query.stop()
                self._advance(query)
                self._try_to_record()

    def _watch(self, query: StreamingQuery, is_over: Callable[[int], bool | None]) -> None:
        due = time.monotonic() + RECORD_SECONDS
        while not is_over(WATCH_SECONDS):
            if error := query.exception():
                raise error
            self._advance(query)
            # Spark knows a topic by its name alone, and would carry on in a new one at the old offsets.
            if self._done and not self._done.within(self._topic.end()):
                raise FreshfeedError(f"The topic {self._topic.name} is not the one that was being read.")
            self._log.ensure_topics(TIMEOUT_SECONDS)  # the sink would wait for minutes, in silence
            if time.monotonic() > due:
                self._try_to_record()
                due = time.monotonic() + RECORD_SECONDS

    def _advance(self, query: StreamingQuery) -> None:
        """Spark reports a batch after our brokers have acknowledged all of it."""
        progress = query.lastProgress
        if self._done and progress and (ends := json.loads(progress.json)["sources"][0]["endOffset"]):
            by_partition = ends[self._topic.name]
            offsets = [by_partition.get(str(number), 0) for number in range(len(by_partition))]
            if len(offsets) > len(self._done.offsets):
                self._say(f"The topic {self._topic.name} now has {len(offsets)} partitions.")
            self._done = self._done.later(self._done._replace(offsets=offsets))

    def _record(self) -> None:
        if (done := self._done) and done != self._recorded:
            values = map(F.lit, (self._topic.name, *done))
            rows = self._spark.range(1, numPartitions=1).select(*values).toDF("topic", *Position._fields)
            self._lake.replace(self._table, rows, self._topic.stamp(done))
            self._recorded = done

    def _try_to_record(self) -> None:
        """`nightly` may be recording the same input. Older offsets only make for a longer replay."""
        try:
            with self._one_line():
                self._record()
        except FreshfeedError as error:
            self._say(f"Its offsets were not recorded. {error}")

    @contextmanager
    def _one_line(self) -> Iterator[None]:
        try:
            yield
        except (Py4JError, PySparkException) as error:
            if outage := outage_in(str(error)):
                message, self._awaited_schema = outage
                raise FreshfeedError(message) from None
            spark_log(self._settings).parent.mkdir(parents=True, exist_ok=True)
            raise FreshfeedError(f"Spark failed: {logged_cause(error, self._settings)}") from None
