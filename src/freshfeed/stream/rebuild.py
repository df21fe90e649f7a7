"""Building the live state anew from the lake, through the steps of the live query, under a new epoch."""

import hashlib
import math
import secrets
import time
from collections.abc import Iterator
from datetime import UTC, date, datetime, timedelta

from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive import catch_up
from freshfeed.batch.archived import archived
from freshfeed.batch.exclusions import read_excluded, read_log
from freshfeed.batch.night import events_per_day, last_real_day
from freshfeed.batch.restore import restore
from freshfeed.batch.turns import turn
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.eventlog import TIMEOUT_SECONDS, Topic
from freshfeed.frames import DAY_MICROS
from freshfeed.incremental.tables import table_names
from freshfeed.lake import EVENTS, PUBLISHED, SERVED, USERS, Lake
from freshfeed.lake_format import ERASURES
from freshfeed.serve.forgetting import stored
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store, save
from freshfeed.state.erasures import mark, mend
from freshfeed.state.progress import LIVE_TOPICS, REBUILDING, WRITER, Progress, read_progress, swap_progress
from freshfeed.state.shards import RedisTables, drop_epochs
from freshfeed.stream.batches import Batches
from freshfeed.stream.lease import Lease
from freshfeed.stream.messages import EXCLUDED

_MOST_SLICES = 48  # of a day; each reads the day once
_ANCHORS_PER_TASK = 50_000


def layout_of(settings: Settings) -> str:
    """Differs when a setting does on which the stored sums depend."""
    config = settings.stream
    lists: dict[str, tuple[object, ...]] = {
        name: (each.method, each.half_life_hours, each.link_hours, each.span) for name, each in config.lists.items()
    }
    for name, each in config.factor_lists.items():
        lists[name] += each.factors, each.rate, each.confidence_rate, each.l2, each.negatives
    layout = config.shards, config.counters.half_lives_hours, sorted(lists.items()), *sorted(settings.counted_types)
    return hashlib.sha256(repr(layout).encode()).hexdigest()[:16]


def rebuild(spark: SparkSession, settings: Settings, say: Say = print) -> dict[str, int]:
    """Refill Redis with the published version and the live state. A running stream steps aside meanwhile."""
    store = open_store(settings)
    with Lease(store, REBUILDING).held(None):
        restore(spark, settings, say, force=True)
        with Lease(store, WRITER).held(None):
            return rebuild_live_state(spark, settings, say)


def rebuild_live_state(spark: SparkSession, settings: Settings, say: Say) -> dict[str, int]:
    """Call while holding both leases. The old epoch keeps serving until the new one is whole."""
    store, lake, log = open_store(settings), Lake(spark, settings), open_log(settings)
    log.ensure_topics(TIMEOUT_SECONDS)
    catch_up(spark, settings, say)
    if old := read_progress(store):  # users' records are written over, so the old epoch can never go on
        swap_progress(store, old, old := old._replace(layout=""))
    drop_epochs(store, but=old.epoch if old else None)
    with turn(settings):
        done, versions = archived(lake), {table: lake.version(table) for table in (EVENTS, SERVED, USERS)}
    tombstones = stored(LakeReader(settings).open(ERASURES))
    mend(store, settings, tombstones)
    mark(store, tombstones)  # one node of a cluster may have lost its marks alone
    starts, published = log.starts(TIMEOUT_SECONDS), lake.stamp(PUBLISHED)
    events = read_log(lake, versions[EVENTS])
    counts = _days_to_replay(events_per_day(events), settings, published.get("day"))

    config = settings.stream
    progress = Progress(
        secrets.token_hex(7), layout_of(settings), config.shards, list(config.counters.half_lives_hours)
    )
    RedisTables(store, progress.epoch, config.shards).create(table_names(config.lists))
    # No anchor is left to the sweep.
    refresh = config.refresh.model_copy(update={"agenda": 2**60})
    unbounded = settings.model_copy(update={"stream": config.model_copy(update={"refresh": refresh})})
    batches = Batches(spark, unbounded, store, is_rebuild=True)
    batches.adopt(published)

    since = datetime.fromisoformat(min(published.get("day", "9999-01-01"), str(min(counts, default=date.max))))
    users = lake.read(USERS, versions[USERS]).where(F.col("updated_at") >= since.replace(tzinfo=UTC))
    if written := users.count():
        progress = batches.apply(_as_messages(users.drop("field_times"), Topic.USERS), written, progress)
    excluded = read_excluded(lake, versions[EVENTS]).where(F.col("type") != "impression")
    if taken_back := excluded.count():
        progress = batches.apply(_as_messages(excluded, EXCLUDED), taken_back, progress)
    pages = lake.read(SERVED, versions[SERVED]).where(F.col("user_id").isNotNull())
    recent = date.fromtimestamp(time.time()) - timedelta(days=2)  # noqa: DTZ012 - a day more or less does no harm
    page_counts = events_per_day(pages.where(F.col("day").isin(list(counts)) | (F.col("day") >= recent)))
    for day in sorted({*counts, *page_counts}):
        size = counts.get(day, 0) + page_counts.get(day, 0)
        say(f"Replaying {day}: {size:,} events and pages")
        for wanted, share in _slices(day, math.ceil(size / config.batch_size)):
            messages = _as_messages(events.where(wanted & F.lit(day in counts)), Topic.EVENTS)
            messages = messages.union(_as_messages(pages.where(wanted), Topic.SERVED))
            progress = batches.apply(messages, math.ceil(size * share), progress)
    progress = progress._replace(waiting=sum(counts.values()))
    anchors = _ANCHORS_PER_TASK * min(spark.sparkContext.defaultParallelism, config.shards)
    while progress.waiting:
        progress = batches.refresh(progress, seconds=anchors / refresh.per_second)

    positions = {topic: starts[topic].later(done.get(topic, starts[topic])) for topic in LIVE_TOPICS}
    swap_progress(store, old, progress._replace(done=positions, time=time.time()))
    drop_epochs(store, but=progress.epoch)
    save(store, settings)
    return {"events": sum(counts.values()), "pages": sum(page_counts.values()), "anchors": batches.refreshed}


def _days_to_replay(counts: dict[date, int], settings: Settings, published_day: str | None) -> dict[date, int]:
    """The last days of real traffic, and all that the published night lacks.

    An old export's stragglers stay out, since they would move the clock weeks past all its other events.
    """
    if not counts:
        return {}
    span, last = timedelta(days=settings.stream.replay_days), last_real_day(counts)
    after = min(last - span, date.fromisoformat(published_day or str(date.max)))
    lately = datetime.now(UTC).date() - timedelta(days=settings.seen.days)
    return {
        day: count for day, count in counts.items() if after < day and (day <= last + timedelta(days=1) or day > lately)
    }


def _slices(day: date, wanted: int) -> Iterator[tuple[Column, float]]:
    """Conditions that cut a day by time, each with its share."""
    count = min(wanted, _MOST_SLICES)
    place = F.floor(F.pmod(F.unix_micros("time"), F.lit(DAY_MICROS)) * count / DAY_MICROS)
    return (((F.col("day") == day) & (place == each), 1 / count) for each in range(count))


def _as_messages(rows: DataFrame, topic: str) -> DataFrame:
    options = {"timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX", "timeZone": "UTC"}
    value = F.to_json(F.struct(*[name for name in rows.columns if name not in ("key", "day")]), options)
    return rows.select(
        F.lit(str(topic)).alias("topic"), value.cast("binary").alias("value"), F.lit(time.time()).alias("arrival")
    )
