"""The publish job: write a whole new version, then move one pointer."""

import secrets
import time
from contextlib import suppress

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
    store = open_store(settings)
    store.live()  # fails now, and not after the work, if Redis is down or of another format
    night.write(PROFILES, strongest_interests(sums, night.users, night.owners, settings.profiles))
    barred = merge_aliases(barred_items(night.events, night.items), night.owners)
    people = audience(feedback, barred, lake.read(PROFILES), groups(night.users, settings.popular))
    tables = [FEEDBACK, LISTS, ITEM_STATS, POPULAR, PROFILES]
    if settings.recommend.top_n:
        night.write(
            RECOMMENDATIONS, top_n(people, lists, popular, settings, settings.recommend.top_n, _unservable(night.items))
        )
        tables.append(RECOMMENDATIONS)
    version = f"{night.day:%Y%m%d}-{secrets.token_hex(4)}"
    weights = [(name, settings.lists[name].weight) for name in lake.stamp(LISTS)["lists"] if name in settings.lists]
    if not weights:
        raise FreshfeedError("None of the configured lists is built. Run the lists job first.")
    store.begin(version)
    try:
        _fill(night, store, version, lists, popular, people)
        catalogue = shelves.refresh_items(lake, store, version)
        store.go_live(
            Manifest(version, night.day.isoformat(), weights, settings.recommend.anchors), settings.redis.keep_versions
        )
    except (FreshfeedError, redis.RedisError):
        # After any other failure, tasks may still be writing. The next run clears away whatever is left.
        with suppress(redis.RedisError):
            store.discard(version)
        raise
    if lake.version(ITEMS) != catalogue:  # an import wrote to the version that was live a moment ago
        shelves.refresh_items(lake, store, version)
    save(store, settings)
    versions = F.create_map(*[F.lit(part) for table in tables for part in (table.name, lake.version(table))])
    row = lake.spark.range(1).select(
        F.lit(version).alias("version"), F.lit(night.day).alias("day"), versions.alias("tables")
    )
    night.write(PUBLISHED, row, version=version, events=sum(night.counts.values()))
    return f"version {version} is live{_collisions(night)}"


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
