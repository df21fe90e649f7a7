"""Spreading a batch, and a cycle of the refresh, over as many tasks as its size is worth."""

import math
import re
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from pyspark.errors import PythonException
from pyspark.sql import DataFrame, Row, SparkSession
from pyspark.sql import functions as F

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, GapError
from freshfeed.events import UNPUBLISHED
from freshfeed.incremental.refresh import MAX_CYCLE_SECONDS, Cycle
from freshfeed.state.progress import Progress
from freshfeed.store import Store
from freshfeed.stream import tasks
from freshfeed.stream.job import Job

_MESSAGES_PER_TASK, _ANCHORS_PER_TASK = 5000, 2000  # below these, one more task costs more than it saves
_MOST_MESSAGES_PER_TASK = 200_000


class Batches:
    """Each call takes the progress before it, and returns that after it, but for the positions."""

    def __init__(self, spark: SparkSession, settings: Settings, store: Store, is_rebuild: bool = False) -> None:
        self._spark, self.settings, self._store, self._is_rebuild = spark, settings, store, is_rebuild
        self._cycled = time.time()
        self._configured, self._is_held = settings, False
        self.refreshed = 0

    def adopt(self, published: Mapping[str, Any]) -> None:
        """Go by this stamp of the published version from the next batch on."""
        self.settings = self._configured.with_min_rating(published.get("min_rating"))
        self._is_held = bool(published.get("held"))

    def apply(self, messages: DataFrame, size: int, progress: Progress) -> Progress:
        """`messages` have `topic`, `value` and `arrival`. A live batch ends with a cycle."""
        following, count = progress._replace(batch=progress.batch + 1), self._tasks(size / _MESSAGES_PER_TASK)
        job = self._job(following)
        if count == 1 and progress.waiting < _ANCHORS_PER_TASK and not self._is_rebuild:
            work = partial(tasks.whole_batch, job=job, cycle=self._cycle(progress))
            reports = _collected(messages.coalesce(1).mapInArrow(work, tasks.REPORT))
            return self._after(following, reports) if reports else progress
        user_id = F.get_json_object(F.col("value").cast("string"), "$.user_id")
        by_user = max(count, math.ceil(size / _MOST_MESSAGES_PER_TASK))
        parcels = messages.repartition(by_user, user_id).mapInArrow(
            partial(tasks.users_side, job=job, tasks=count), tasks.PARCEL
        )
        work = partial(tasks.items_side, job=job, tasks=count)
        if not (reports := _collected(parcels.repartitionById(count, "task").mapInArrow(work, tasks.REPORT))):
            return progress  # there were no rows, so no task ran
        following = following._replace(clock=max(report.clock for report in reports))
        return following if self._is_rebuild else self.refresh(following, size)

    def refresh(self, progress: Progress, more: int = 0, seconds: float | None = None) -> Progress:
        """One cycle, with the budget of so many seconds, or of the time since the last. `more` may have joined."""
        cycle = self._cycle(progress, seconds)
        anchors = min(progress.waiting + more, self.settings.stream.refresh.per_second * cycle.seconds)
        count = self._tasks(anchors / _ANCHORS_PER_TASK)
        work = partial(tasks.refresh_side, job=self._job(progress), cycle=cycle, tasks=count)
        return self._after(
            progress, _collected(self._spark.range(count, numPartitions=count).mapInArrow(work, tasks.REPORT))
        )

    def _tasks(self, wanted: float) -> int:
        return max(1, min(int(wanted), self._spark.sparkContext.defaultParallelism, self.settings.stream.shards))

    def _job(self, progress: Progress) -> Job:
        live = self._store.live()
        version = live.version if live else UNPUBLISHED
        position = progress.epoch, progress.batch, progress.clock
        return Job(self.settings, self._store.url, version, *position, self._is_rebuild, self._is_held)

    def _cycle(self, progress: Progress, seconds: float | None = None) -> Cycle:
        now, last, self._cycled = time.time(), self._cycled, time.time()
        seconds = seconds or min(max(now - last, 0.01), MAX_CYCLE_SECONDS)
        return Cycle(range(progress.shards), now, progress.clock, seconds)

    def _after(self, progress: Progress, reports: Sequence[Row]) -> Progress:
        self.refreshed += sum(report.refreshed for report in reports)
        return progress._replace(
            clock=max(report.clock for report in reports),
            waiting=sum(report.waiting for report in reports),
            waiting_since=min(filter(None, (report.waiting_since for report in reports)), default=None),
            swept=min(report.swept for report in reports),
        )


def _collected(reports: DataFrame) -> list[Row]:
    """A task that fails must fail the stage, so its error comes back only as text."""
    try:
        return reports.collect()
    except PythonException as error:
        name, cause = [("", ""), *re.findall(r"^\s*((?:freshfeed|redis)\.[\w.]+): (.*)", str(error), re.MULTILINE)][-1]
        if name.endswith(GapError.__name__):
            raise GapError(cause) from None
        if name:
            raise FreshfeedError(f"Redis failed: {cause}") from None
        raise
