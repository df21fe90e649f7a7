"""Going back to an earlier version, and holding publishing there."""

from pyspark.sql import SparkSession

from freshfeed.batch.restore import caught_up, pinned_tables, refill
from freshfeed.batch.serving_tables import write_blocks, write_pool
from freshfeed.batch.turns import publishing_turn
from freshfeed.batch.versions import Stamp, pins, record, succeeding
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.lake import BLOCKS, ITEM_STATS, PUBLISHED, Lake
from freshfeed.lake_format import versions_of
from freshfeed.services.redis_server import open_store, save

_LIST = "`freshfeed rollback --list` shows the versions."


def rollback(spark: SparkSession, settings: Settings, version: str | None = None, say: Say = print) -> Stamp:
    """Make a version live and hold it; by default, the one that the live version replaced. Returns the new stamp."""
    lake = Lake(spark, settings)
    # Chosen before the wait, since a publish that ends meanwhile would make the bad version the previous one.
    entry = _entry(lake.stamp(PUBLISHED), version)
    with publishing_turn(settings, say):
        tables, before = pinned_tables(lake, entry, _LIST), lake.stamp(PUBLISHED)
        store, present = open_store(settings), caught_up(spark, settings, say)
        filler = refill(present, store, entry, tables, before, say)
        # The version's own blocks and mark are no use: the changes that came after them may be trimmed from Kafka.
        pinned = {name: each for name, each in entry["tables"].items() if name != BLOCKS.name}
        pinned |= pins(lake, write_blocks(present, filler.standing))
        stamp = succeeding(before, entry, tables=pinned, changes=filler.changes, held=True, rolled_back=True)
        record(lake, stamp)
        write_pool(lake, settings, pinned[ITEM_STATS.name])
    save(store, settings)
    return stamp


def release(spark: SparkSession, settings: Settings, say: Say = print) -> bool:
    """Let the next night publish again. False if nothing was held."""
    lake = Lake(spark, settings)
    with publishing_turn(settings, say):
        stamp = lake.stamp(PUBLISHED)
        if was_held := bool(stamp.pop("held", False)):
            record(lake, stamp)
    return was_held


def _entry(stamp: Stamp, version: str | None) -> Stamp:
    if not stamp:
        raise FreshfeedError("Nothing is published yet, so there is nothing to roll back.")
    if version is None and not (version := stamp.get("previous")):
        raise FreshfeedError(f"No version before {stamp['version']} is known. {_LIST}")
    for entry in versions_of(stamp):
        if entry["version"] == version:
            return entry
    raise FreshfeedError(f"There is no version {version!r}. {_LIST}")
