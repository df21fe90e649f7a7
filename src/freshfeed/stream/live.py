"""The Structured Streaming query that keeps users' state, the counters and the live lists current in Redis.

Before a batch writes anything, its end is recorded in Redis. A run that finds such a record first repeats that very
batch, which users and shards take only once; so no checkpoint is needed, and each run has a temporary one.
"""

import json
import tempfile
import threading
import time
from pathlib import Path

import redis
from py4j.protocol import Py4JJavaError
from pyspark.errors import PySparkException, StreamingQueryException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.session import cause_of
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, GapError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS
from freshfeed.services.kafka_java import source_options
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.state.progress import LIVE_TOPICS, REBUILDING, WRITER, Positions, Progress, read_progress, swap_progress
from freshfeed.stream.batches import Batches
from freshfeed.stream.lease import Lease
from freshfeed.stream.published import PublishedKeeper
from freshfeed.stream.rebuild import layout_of, rebuild_live_state

TRIGGER_MS, RETRY_SECONDS, IDLE_SECONDS, WATCH_SECONDS = 100, 1, 2, 5
_POLL_SECONDS = 0.25


class LiveQuery:
    def __init__(self, spark: SparkSession, settings: Settings, say: Say = print) -> None:
        self._spark, self._settings, self._say = spark, settings, say
        self._store, self._log = open_store(settings), open_log(settings)
        self._session = spark.newSession()
        self._session.conf.set("spark.sql.adaptive.enabled", "false")  # it runs each stage as a job of its own
        self._batches = Batches(self._session, settings, self._store)
        self._writer, self._rebuilding = Lease(self._store, WRITER), Lease(self._store, REBUILDING)
        self._published = PublishedKeeper(spark, settings, self._store, self._rebuilding, say)
        self._turn = threading.Lock()  # batches come on Spark's thread, and idle cycles on this one
        self._progress = Progress("", "", 0)
        self._failure: Exception | None = None
        self._gap_at: Progress | None = None
        self._last_word = ""

    def follow(self, stopping: threading.Event) -> None:
        """Until `stopping` is set, through outages of Redis and Kafka."""
        while not stopping.is_set():
            try:
                self._take_turn(stopping)
            except (FreshfeedError, redis.RedisError) as error:
                self._gap_at = self._progress if isinstance(error, GapError) else self._gap_at
                self._tell(f"The live query starts again. {error}")
            except (Py4JJavaError, PySparkException) as error:  # such as a task that waited too long for Kafka
                self._tell(f"The live query starts again. Spark failed: {cause_of(error)}")
            stopping.wait(RETRY_SECONDS)

    def _take_turn(self, stopping: threading.Event) -> None:
        if self._rebuilding.is_anothers:
            self._tell("The live query waits for a rebuild.")
            return
        with self._writer.held(RETRY_SECONDS) as is_writer:
            if not is_writer:
                self._tell("The live query stands by, since another stream writes to this Redis.")
            elif self._resume():
                self._run(stopping)

    def _resume(self) -> bool:
        """Go on from what Redis holds, after a rebuild if that cannot be done. False if another is to rebuild."""
        self._log.ensure_topics(TIMEOUT_SECONDS)
        self._keep_published()
        if reason := self._why_rebuild(read_progress(self._store)):
            with self._rebuilding.held(0) as is_ours:
                if not is_ours:
                    return False
                self._tell(f"Building the live state from the lake, since {reason}.")
                rebuild_live_state(self._spark, self._settings, self._say)
        if (progress := read_progress(self._store)) is None:
            raise FreshfeedError("Redis has lost the live state.")
        self._progress = progress
        if end := progress.pending:
            options = self._options(self._padded(progress.done, end), end)
            self._apply(self._labelled(self._session.read.format("kafka").options(**options).load()), end)
        return True

    def _why_rebuild(self, progress: Progress | None) -> str | None:
        if progress is None:
            return "Redis has none"
        if progress == self._gap_at:  # else the whole of Redis went back, progress and all
            return "Redis has lost a part of it"
        if progress.layout != layout_of(self._settings):
            return "its settings have changed, or its last build was cut short"
        starts, ends = self._log.starts(TIMEOUT_SECONDS), self._log.ends(TIMEOUT_SECONDS)
        for topic, done in progress.done.items():
            if not (starts[topic].within(done) and (progress.pending or progress.done)[topic].within(ends[topic])):
                return f"{self._log.name(topic)} no longer holds what comes next"
        return None

    def _run(self, stopping: threading.Event) -> None:
        done, self._failure = self._padded(self._progress.done, self._log.ends(TIMEOUT_SECONDS)), None
        options = self._options(done) | {"maxOffsetsPerTrigger": str(self._settings.stream.batch_size)}
        messages = self._labelled(self._session.readStream.format("kafka").options(**options).load())
        with tempfile.TemporaryDirectory(prefix="freshfeed-") as checkpoint:
            writer = messages.writeStream.foreachBatch(lambda batch, number: self._on_batch(batch, number, checkpoint))
            writer = writer.queryName("live").trigger(processingTime=f"{TRIGGER_MS} milliseconds")
            self._refresh()  # which also starts a worker and loads the kernels
            query = writer.option("checkpointLocation", f"file:{checkpoint}").start()
            self._tell("The stream is live.")
            try:
                watched = time.monotonic()
                while not stopping.wait(_POLL_SECONDS):
                    if not query.isActive:
                        query.awaitTermination()  # which raises its failure
                        return
                    if self._rebuilding.is_anothers or self._writer.is_anothers:
                        return
                    if time.time() > self._progress.time + (_POLL_SECONDS if self._progress.waiting else IDLE_SECONDS):
                        self._refresh()
                    if time.monotonic() > watched + WATCH_SECONDS:
                        self._watch()
                        watched = time.monotonic()
            except StreamingQueryException as error:
                raise self._failure or error from None
            finally:
                with self._turn:  # a batch that is under way ends first
                    self._failure = FreshfeedError("The query is stopping.")
                query.stop()

    def _on_batch(self, messages: DataFrame, number: int, checkpoint: str) -> None:
        # Spark tells a batch's end only to its checkpoint: the last line is JSON, by topic and partition.
        offsets = json.loads(Path(checkpoint, "offsets", str(number)).read_text().splitlines()[-1])
        with self._turn:
            if self._failure:
                raise self._failure
            try:
                by_topic = {topic: offsets[self._log.name(topic)] for topic in LIVE_TOPICS}
                end = {
                    topic: self._progress.done[topic]._replace(offsets=[each[str(at)] for at in range(len(each))])
                    for topic, each in by_topic.items()
                }
                if not all(self._progress.done[topic].within(end[topic]) for topic in end):
                    raise FreshfeedError("A topic was made anew, or has lost records.")
                self._advance(self._progress._replace(pending=end))
                self._apply(messages, end)
            except Exception as error:
                self._failure = error  # Spark would hand back only its text
                raise

    def _apply(self, messages: DataFrame, end: Positions) -> None:
        size = sum(sum(end[topic].offsets) - sum(self._progress.done[topic].offsets) for topic in end)
        progress = self._batches.apply(messages, size, self._progress) if size else self._progress
        self._advance(progress._replace(done=end, pending=None, time=time.time()))

    def _refresh(self) -> None:
        """A cycle between batches, unless one is under way or has failed."""
        if self._turn.acquire(blocking=False):
            try:
                if not self._failure:
                    self._advance(self._batches.refresh(self._progress)._replace(time=time.time()))
            finally:
                self._turn.release()

    def _advance(self, progress: Progress) -> None:
        swap_progress(self._store, self._progress, progress)
        self._progress = progress

    def _watch(self) -> None:
        done = self._progress.done  # taken first, since a batch may move it past the ends that are asked for next
        ends = self._log.ends(TIMEOUT_SECONDS)
        if not all(done[topic].within(ends[topic]) for topic in done):
            raise FreshfeedError("A topic was made anew, or has lost records.")
        self._keep_published()

    def _keep_published(self) -> None:
        self._batches.adopt(self._published.keep())

    def _options(self, *bounds: Positions) -> dict[str, str]:
        named = ({self._log.name(topic): position for topic, position in each.items()} for each in bounds)
        return source_options(self._log, self._settings.kafka, *named)

    def _labelled(self, messages: DataFrame) -> DataFrame:
        topic = F.substring("topic", len(self._log.prefix) + 1, 100).alias("topic")
        return messages.select(topic, "value", (F.unix_millis("timestamp") / 1000).alias("arrival"))

    def _tell(self, words: str) -> None:
        if words != self._last_word:
            self._say(words)
        self._last_word = words

    @staticmethod
    def _padded(positions: Positions, later: Positions) -> Positions:
        """With the start of each partition that was added since."""
        return {
            topic: each.later(each._replace(offsets=[0] * len(later[topic].offsets)))
            for topic, each in positions.items()
        }
