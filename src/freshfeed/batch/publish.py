"""The publish job: write a whole new version, then move one pointer."""

import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import Any

import redis
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.archived import archived_changes
from freshfeed.batch.candidates import candidate_lists
from freshfeed.batch.night import Night
from freshfeed.batch.serving_tables import write_blocks, write_hot_lists, write_pool
from freshfeed.errors import FreshfeedError
from freshfeed.frames import union_all
from freshfeed.lake import (
    EVENTS,
    FEEDBACK,
    HOT_LISTS,
    ITEM_STATS,
    ITEMS,
    LISTS,
    POPULAR,
    PROFILE_SUMS,
    PROFILES,
    PUBLISHED,
    RECOMMENDATIONS,
    Table,
)
from freshfeed.lists import audience, barred_items, top_n
from freshfeed.lists.audience import follows_and_blocks, remembered
from freshfeed.profiles import groups, merge_aliases, strongest_interests
from freshfeed.services.redis_server import open_store, save
from freshfeed.store import MAX_FOLLOWS, Manifest, Shelf, Store

EXACT_HISTORY = 200


def publish(night: Night) -> str:
    settings, lake = night.settings, night.lake
    feedback, lists = night.read(FEEDBACK, "feedback"), night.read(LISTS, "lists")
    popular, sums = night.read(POPULAR, "popular"), night.read(PROFILE_SUMS, "profiles")
    if popular.isEmpty():
        raise FreshfeedError(f"No item has a positive up to {night.day}, so nothing was published.")
    manifest = _new_manifest(night)
    store = open_store(settings)
    store.live()  # fails now, and not after the work, if Redis is down or of another format
    night.write(PROFILES, strongest_interests(sums, night.users, night.owners, settings.profiles))
    # A block holds from the moment that it is made, so it is read from the whole log and not only up to the day.
    changes, log = archived_changes(lake), lake.read(EVENTS)
    types = {row.type for row in log.select("type").distinct().collect()}
    log = log.where(F.lit(bool(types & {"follow", "block"})))  # most logs have neither, and Spark then drops the joins
    barred = merge_aliases(barred_items(log.where(F.col("day") <= night.day), night.items), night.owners)
    met = remembered(feedback, settings.seen, night.day)
    people = audience(met, barred, lake.read(PROFILES), groups(night.users, settings.popular))
    standing = follows_and_blocks(merge_aliases(log, night.owners), lake.read(ITEMS))
    tables = [FEEDBACK, LISTS, ITEM_STATS, POPULAR, PROFILES, HOT_LISTS, *write_blocks(night, standing)]
    write_pool(lake, settings.pool)
    write_hot_lists(night, lists, popular, [name for name, weight in manifest.lists if weight])
    if n := settings.recommend.top_n:
        night.write(RECOMMENDATIONS, top_n(people, lists, popular, settings, n, _unservable(night.items)))
        tables.append(RECOMMENDATIONS)
    with _new_version(night, store, manifest):
        _fill_lists(night, store, manifest.version, lists, popular)
        _fill_people(night, store, manifest, people, standing)
    with ThreadPoolExecutor(1) as background:
        saved = background.submit(save, store, settings)
        min_rating = night.feedback_config.min_rating if "rating" in types else None
        _record(night, manifest, tables, changes=changes, min_rating=min_rating)
        collisions = _collisions(night)
    saved.result()
    return f"version {manifest.version} is live{collisions}"


def _new_manifest(night: Night) -> Manifest:
    configured = night.settings.lists
    weights = [(name, configured[name].weight) for name in night.lake.stamp(LISTS)["lists"] if name in configured]
    if not weights:
        raise FreshfeedError("None of the configured lists is built. Run the lists job first.")
    version = f"{night.day:%Y%m%d}-{secrets.token_hex(4)}"
    return Manifest(version, night.day.isoformat(), weights, night.settings.recommend.anchors)


@contextmanager
def _new_version(night: Night, store: Store, manifest: Manifest) -> Iterator[None]:
    """Make live what the block writes. Item records go last, so that they miss no takedown."""
    store.begin(manifest.version)
    try:
        yield
        catalogue = shelves.refresh_items(night.lake, store, manifest.version)
        store.go_live(manifest, night.settings.redis.keep_versions)
    except (FreshfeedError, redis.RedisError):
        # After any other failure, tasks may still be writing. The next run clears away whatever is left.
        with suppress(redis.RedisError):
            store.discard(manifest.version)
        raise
    if night.lake.version(ITEMS) != catalogue:  # an import wrote to the version that was live a moment ago
        shelves.refresh_items(night.lake, store, manifest.version)


def _record(night: Night, manifest: Manifest, tables: list[Table], **notes: Any) -> None:
    """The API's servers watch this table, and switch to the version when it commits."""
    pinned = {table.name: night.lake.version(table) for table in tables}
    columns = {
        "version": F.lit(manifest.version),
        "day": F.lit(night.day),
        "tables": F.create_map(*[F.lit(part) for pair in pinned.items() for part in pair]),
    }
    night.write(
        PUBLISHED,
        night.lake.spark.range(1).withColumns(columns),
        version=manifest.version,
        events=sum(night.counts.values()),
        tables=pinned,
        lists=manifest.lists,
        **notes,
    )


def _fill_lists(night: Night, store: Store, version: str, lists: DataFrame, popular: DataFrame) -> None:
    by_anchor = lists.withColumn("key", F.xxhash64("item_id").cast("string")).drop("item_id")
    rows = union_all([by_anchor, popular, *candidate_lists(night)])
    shelves.write(store, version, rows, F.concat_ws(":", "list", "key"), {Shelf.LISTS: shelves.scored_items()})


def _fill_people(night: Night, store: Store, manifest: Manifest, people: DataFrame, standing: DataFrame) -> None:
    latest = F.sort_array(F.collect_list(F.struct("time", "author_id")), asc=False)
    follows = F.slice(latest["author_id"], 1, MAX_FOLLOWS).alias("follows")
    people = people.join(standing.where(~F.col("blocks")).groupBy("user_id").agg(follows), "user_id", "full")
    times = F.transform_values("field_times", lambda _, time: F.unix_micros(time) / 1e6).alias("times")
    people = people.join(night.users.select("user_id", "attributes", times), "user_id", "full")
    exact = max(manifest.anchors, EXACT_HISTORY)
    values = {
        Shelf.HISTORIES: shelves.scored_items(exact),
        Shelf.OVERFLOWS: shelves.hashes(F.slice("items", exact + 1, 2**30)),
        Shelf.PEOPLE: F.to_json(
            F.struct("categories", "tags", "authors", "fallbacks", "follows", "attributes", "times")
        ),
    }
    shelves.write(store, manifest.version, people, F.col("user_id"), values)
    shelves.write(store, manifest.version, night.owners, F.col("alias"), {Shelf.ALIASES: F.col("owner")})


def _unservable(items: DataFrame) -> DataFrame:
    servable_from, servable_until = shelves.servable_span()
    now = time.time()
    return items.where((servable_from > now) | (servable_until <= now))


def _collisions(night: Night) -> str:
    """Redis knows an item by its 64-bit hash, so two ids with one hash would be mistaken for each other."""
    by_hash = (
        shelves.known_items(night.lake)
        .groupBy(F.xxhash64("item_id"))
        .agg(F.min("item_id"), F.max("item_id"), F.count("*").alias("ids"))
    )
    pairs = [f"{one!r} and {other!r}" for _, one, other, _ in by_hash.where(F.col("ids") > 1).limit(10).collect()]
    return f"; these ids share a hash, so rename one of each: {', '.join(pairs)}" if pairs else ""
