"""The publish job: write a whole new version, then move one pointer."""

import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import redis
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.night import Night
from freshfeed.errors import FreshfeedError
from freshfeed.lake import (
    FEEDBACK,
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
from freshfeed.profiles import groups, merge_aliases, strongest_interests
from freshfeed.services.redis_server import open_store, save
from freshfeed.store import Manifest, Shelf, Store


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
    barred = merge_aliases(barred_items(night.events, night.items), night.owners)
    people = audience(feedback, barred, lake.read(PROFILES), groups(night.users, settings.popular))
    tables = [FEEDBACK, LISTS, ITEM_STATS, POPULAR, PROFILES]
    if n := settings.recommend.top_n:
        night.write(RECOMMENDATIONS, top_n(people, lists, popular, settings, n, _unservable(night.items)))
        tables.append(RECOMMENDATIONS)
    with _new_version(night, store, manifest):
        _fill(night, store, manifest.version, lists, popular, people)
    with ThreadPoolExecutor(1) as background:
        saved = background.submit(save, store, settings)
        _record(night, manifest.version, tables)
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


def _record(night: Night, version: str, tables: list[Table]) -> None:
    pinned = F.create_map(*[F.lit(part) for table in tables for part in (table.name, night.lake.version(table))])
    row = night.lake.spark.range(1).withColumns({"version": F.lit(version), "day": F.lit(night.day), "tables": pinned})
    night.write(PUBLISHED, row, version=version, events=sum(night.counts.values()))


def _fill(night: Night, store: Store, version: str, lists: DataFrame, popular: DataFrame, people: DataFrame) -> None:
    by_anchor = lists.withColumn("key", F.xxhash64("item_id").cast("string")).drop("item_id").unionByName(popular)
    shelves.write(store, version, by_anchor, F.concat_ws(":", "list", "key"), {Shelf.LISTS: shelves.scored_items()})
    record = F.to_json(F.struct("categories", "tags", "authors", "fallbacks"))
    shelves.write(
        store, version, people, F.col("user_id"), {Shelf.HISTORIES: shelves.scored_items(), Shelf.PEOPLE: record}
    )
    shelves.write(store, version, night.owners, F.col("alias"), {Shelf.ALIASES: F.col("owner")})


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
