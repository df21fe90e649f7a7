"""The tables that each API server loads into memory: the servable pool, the hot lists and the blocks."""

import time
from contextlib import suppress

from delta.exceptions import DeltaConcurrentModificationException
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.archived import archived_changes
from freshfeed.batch.night import Night, Present
from freshfeed.config import Settings
from freshfeed.frames import union_all
from freshfeed.lake import BLOCKS, HOT_LISTS, ITEM_STATS, ITEMS, POOL, PUBLISHED, Lake, Table
from freshfeed.lists.priority import with_priority, within_budget
from freshfeed.live.cells import fold
from freshfeed.similarity.blend import BY_GROUP
from freshfeed.store import SCORED_ITEM

_LIST_OVERHEAD_BYTES = 64  # its slot, in a hash table that is a quarter to a half full


def with_named_vectors(items: DataFrame, settings: Settings) -> DataFrame:
    """Without the vectors that no feature reads."""
    names = list(map(fold, settings.vector_names))
    named = F.map_filter("vectors", lambda name, _: F.lower(F.trim(name)).isin(names))
    return items.withColumn("vectors", named) if names else items.drop("vectors")


def write_pool(lake: Lake, settings: Settings, stats_version: int | None = None) -> None:
    """An import and a publish may both be at it, so this repeats until it has written the newest catalogue."""
    config = settings.pool
    while True:
        changes, catalogue = archived_changes(lake), lake.version(ITEMS)
        items = with_named_vectors(lake.read(ITEMS, catalogue), settings)
        stats = ITEM_STATS.conform(lake.read(ITEM_STATS, stats_version))
        stats = stats.select("item_id", "popularity", "recent_impressions")
        rows = with_priority(items.join(stats, "item_id", "full"), config, time.time())
        rows = rows.withColumn("hash", F.xxhash64("item_id"))
        if items.count() + stats.count() > config.size:
            inside = within_budget(rows, F.col("hash"), F.lit(1), config.size)
            # The hash of each other item stays, so that a write to it is not mistaken for a new item.
            rows = rows.where(inside).unionByName(rows.where(~inside).select("hash"), allowMissingColumns=True)
        with suppress(DeltaConcurrentModificationException):
            lake.replace(POOL, rows, {"changes": changes})
            if lake.version(ITEMS) == catalogue:
                return


def refresh_pool(lake: Lake, settings: Settings) -> None:
    """Between publishes. After a rollback, the newest statistics are those of the version that was withdrawn."""
    published = lake.stamp(PUBLISHED)
    write_pool(lake, settings, published["tables"][ITEM_STATS.name] if published.get("rolled_back") else None)


def write_hot_lists(night: Night, lists: DataFrame, popular: DataFrame, names: list[str], bounded: list[str]) -> None:
    """The groups' lists, then the named lists of the anchors with the highest priority.

    The `bounded` lists come whole and beside the budget, so that an item that has none costs no look-up in Redis.
    """
    config = night.settings.pool
    of_groups = popular.where(F.col("list") == BY_GROUP).withColumnRenamed("key", "item_id")
    rows = lists.where(F.col("list").isin(names)).unionByName(of_groups)
    cost, budget = F.size("scores") * SCORED_ITEM.itemsize + _LIST_OVERHEAD_BYTES, config.hot_lists_mb * 2**20
    whole = [*names, BY_GROUP]
    if (rows.agg(F.sum(cost)).collect()[0][0] or 0) > budget:
        rows = rows.join(night.lake.read(POOL).select("item_id", "priority"), "item_id", "left")
        rows = rows.withColumn("priority", F.when(F.col("list") == BY_GROUP, 2.0**40).otherwise(F.col("priority")))
        rows, whole = rows.where(within_budget(rows, F.xxhash64("item_id"), cost, budget)), []
    rows = union_all([rows, lists.where(F.col("list").isin(bounded))]) if bounded else rows
    hashes = {"anchor": F.xxhash64("item_id"), "items": shelves.hashes(F.col("items"))}
    night.write(HOT_LISTS, rows.withColumns(hashes), whole=[*whole, *bounded])


def write_blocks(present: Present, standing: DataFrame) -> list[Table]:
    """Under each of a person's ids, since aliases are not known while Redis is down. Returns what it wrote."""
    # What one of a person's ids wrote is their own under every id, and no follow lifts that.
    authors = present.lake.read(ITEMS).select("author_id")
    ids = present.owners.select(
        F.col("owner").alias("user_id"), F.explode(F.array("alias", "owner")).alias("author_id")
    )
    own = ids.join(authors, "author_id", "left_semi").withColumn("time", F.timestamp_seconds(F.lit(2**33)))
    blocks = union_all([standing.where("blocks"), own])
    if blocks.isEmpty():
        return []
    of_aliases = blocks.join(present.owners, F.col("user_id") == F.col("owner")).withColumn("user_id", F.col("alias"))
    present.lake.replace(BLOCKS, BLOCKS.conform(blocks).union(BLOCKS.conform(of_aliases)), {})
    return [BLOCKS]
