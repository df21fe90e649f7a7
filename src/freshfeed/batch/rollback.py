"""Going back to an earlier version or model, and holding it."""

import time

from pyspark.sql import SparkSession

from freshfeed.batch.champion import crowned, record_standing, standing_of
from freshfeed.batch.restore import caught_up, pinned_tables, refill
from freshfeed.batch.serving_tables import write_blocks, write_pool
from freshfeed.batch.turns import publishing_turn
from freshfeed.batch.versions import Stamp, pins, record, succeeding
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.lake import BLOCKS, ITEM_STATS, PUBLISHED, Lake
from freshfeed.lake_format import versions_of
from freshfeed.models.standing import Standing
from freshfeed.services.redis_server import open_store, save

PREVIOUS = "previous"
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
        if (standing := standing_of(lake)).versions:
            _hold_model(lake, settings, standing, standing.of_night(entry["version"], entry.get("at", 0)), say)
        write_pool(lake, settings, pinned[ITEM_STATS.name])
    save(store, settings)
    return stamp


def rollback_model(spark: SparkSession, settings: Settings, name: str = PREVIOUS, say: Say = print) -> int | None:
    """Make a model the champion and hold it: `previous`, `formula` or a version's number. Returns that number."""
    lake = Lake(spark, settings)
    if not (standing := standing_of(lake)).versions:
        raise FreshfeedError("No model is trained yet, so there is none to roll back.")
    if name not in (PREVIOUS, "formula") and not name.isdecimal():
        raise FreshfeedError(f"--model takes {PREVIOUS}, formula or a version's number, not {name!r}.")
    version = standing.previous if name == PREVIOUS else None if name == "formula" else int(name)
    with publishing_turn(settings, say):
        _hold_model(lake, settings, standing_of(lake), version, say)
    return version


def release(spark: SparkSession, settings: Settings, say: Say = print) -> bool:
    """Let the next night publish, and the models learn, again. False if nothing was held."""
    lake = Lake(spark, settings)
    with publishing_turn(settings, say):
        stamp = lake.stamp(PUBLISHED)
        if was_held := bool(stamp.pop("held", False)):
            record(lake, stamp)
        if (standing := standing_of(lake)).held:  # what was labelled during the hold may be what it was for
            record_standing(lake, standing.changed(held=False, labelled=time.time()))
    return was_held or standing.held


def _hold_model(lake: Lake, settings: Settings, standing: Standing, version: int | None, say: Say) -> None:
    """Servers go first, and need no MLflow. Its online weights go back to those that it was trained with."""
    from freshfeed.training.registry import Registry, RegistryError  # slow to import

    record_standing(lake, standing := crowned(standing, version).changed(held=True))
    say(f"{f'Model {version}' if version else 'The formula'} ranks. Training and online learning are held.")
    try:
        Registry(settings).set_champion(version)
    except RegistryError as error:
        say(f"The alias moves at the next training. {error}")
    else:
        record_standing(lake, standing.changed(alias=version))


def _entry(stamp: Stamp, version: str | None) -> Stamp:
    if not stamp:
        raise FreshfeedError("Nothing is published yet, so there is nothing to roll back.")
    if version is None and not (version := stamp.get("previous")):
        raise FreshfeedError(f"No version before {stamp['version']} is known. {_LIST}")
    for entry in versions_of(stamp):
        if entry["version"] == version:
            return entry
    raise FreshfeedError(f"There is no version {version!r}. {_LIST}")
