"""All streaming queries in one Spark session, each on a thread and in a scheduler pool of its own."""

import signal
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

from pyspark.sql import SparkSession

from freshfeed.batch.archive import Archive
from freshfeed.batch.bridge import follow_input
from freshfeed.batch.labelling import Labeller
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.stream.built_lists import NearLine
from freshfeed.stream.learning import OnlineLearning
from freshfeed.stream.live import LiveQuery
from freshfeed.stream.monitor import Monitor
from freshfeed.stream.reporter import Reporter, followed

QUERIES = ("live", "archive", "inputs", "samples")
STOP_SECONDS = 3
Query = Callable[[threading.Event], None]


def run_stream(
    spark: SparkSession,
    settings: Settings,
    queries: Collection[str] = QUERIES,
    say: Say = print,
    stopping: threading.Event | None = None,
) -> None:
    """Until `stopping` is set, or without it until SIGTERM or SIGINT. If one query fails for good, all end."""
    chosen: dict[str, Query] = {}
    if "live" in queries:
        chosen["live"] = LiveQuery(spark, settings, say).follow
        if any(each.is_built for each in settings.lists.values()):
            chosen["built"] = NearLine(settings, say).follow
    if "archive" in queries:
        chosen["archive"] = Archive(spark, settings, say).follow
    if "inputs" in queries:
        chosen |= {f"input-{name}": partial(follow_input, spark, settings, name, say) for name in settings.topic_inputs}
    if "samples" in queries:
        chosen["samples"] = Labeller(spark, settings, say, _after_slice(spark, settings, say)).follow
        if followed(settings):
            chosen["reports"] = Reporter(spark, settings, say).follow
    if not chosen:
        raise FreshfeedError("No input names a topic, so there is nothing to read.")
    stop = stopping or _set_by_signal()

    def run(name: str, query: Query) -> None:
        spark.sparkContext.setLocalProperty("spark.scheduler.pool", name)
        spark.sparkContext.addJobTag(f"freshfeed-{name}")
        try:
            query(stop)
        finally:
            stop.set()

    with ThreadPoolExecutor(len(chosen)) as threads:
        running = [threads.submit(run, *named) for named in chosen.items()]
        stop.wait()
        while wait(running, STOP_SECONDS).not_done:  # a rebuild may take long, and starts again by itself
            for name in ("live", "reports"):
                spark.sparkContext.cancelJobsWithTag(f"freshfeed-{name}")
    for each in running:
        each.result()


def _after_slice(spark: SparkSession, settings: Settings, say: Say) -> Callable[[], None]:
    learning = OnlineLearning(spark, settings, say) if settings.online.enabled else None
    monitor = Monitor(spark, settings, say)

    def step() -> None:
        if learning:
            learning.step()
        monitor.step()

    return step


def _set_by_signal() -> threading.Event:
    event = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: event.set())
    return event
