"""The profile job: bring the unpruned sums to a new day by reading only what has changed."""

import time
from datetime import date
from typing import Any

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.forgotten import last_sweep, pending, without_pending
from freshfeed.batch.night import Night, events_per_day
from freshfeed.lake import APPENDED_KEEP_DAYS, DAY_SECONDS, EVENTS, ITEMS, PROFILE_ITEMS, PROFILE_SUMS
from freshfeed.profiles import fold, interest_sums
from freshfeed.profiles.interests import ITEM_FIELDS

# Folding reads the log as it was last time, which a vacuum keeps only so long.
MAX_FOLD_GAP_SECONDS = (APPENDED_KEEP_DAYS - 1) * DAY_SECONDS


def update_profile_sums(night: Night) -> str:
    """Fold in new days, days with late events, and items whose labels changed; rebuild where that cannot be exact."""
    settings = night.settings
    before = night.lake.stamp(PROFILE_SUMS)
    rules = night.feedback_config.model_dump(exclude={"half_life_days", "window_days"})
    stamp: dict[str, Any] = {
        "rules": rules | {"half_life_days": settings.profiles.half_life_days},
        "log": night.lake.identity(EVENTS),
        "exclusions": night.exclusion_ids,
        "events": night.events_version,
        "items": night.items_version,
        "counts": {day.isoformat(): count for day, count in night.counts.items()},
        "at": time.time(),
        "seen": night.view.at,  # when those versions were the newest
    }
    foldable = (
        all(before.get(key) == stamp[key] for key in ("rules", "log"))
        and before.get("exclusions", []) == stamp["exclusions"]
        and before["day"] <= night.day.isoformat()
        and stamp["at"] - before["at"] < MAX_FOLD_GAP_SECONDS
        and before.get("seen", before["at"]) > last_sweep(night.lake)
    )
    if not foldable:
        _note_first_days(night, night.events)
        night.write(PROFILE_SUMS, _sums(night, night.events, night.items), **stamp)
        return f"built from {len(night.counts):,} days"
    old_events = night.log(before["events"]).where(F.col("day") <= date.fromisoformat(before["day"]))
    counts = {date.fromisoformat(day): count for day, count in before["counts"].items()}
    if pending(night.lake):  # else a day that lost one person's events and gained as many others would seem unchanged
        counts = events_per_day(old_events)
    changed = [day for day in {*counts, *night.counts} if counts.get(day) != night.counts.get(day)]
    sums, relabelled = _folded(night, before, old_events, changed)
    _note_first_days(night, night.events.where(F.col("day").isin(changed)))
    night.write(PROFILE_SUMS, without_pending(night.lake, sums), **stamp)
    return f"folded in {len(changed):,} days and {relabelled:,} changed items"


def _folded(night: Night, before: dict[str, Any], old_events: DataFrame, changed: list[date]) -> tuple[DataFrame, int]:
    """Take out what the changed days and items gave as they were, and add what they give now."""
    lake, last_day = night.lake, date.fromisoformat(before["day"])
    old_items = lake.read(ITEMS, before["items"])
    in_changed_day = F.col("day").isin(changed)
    added, removed = night.events.where(in_changed_day), old_events.where(in_changed_day)
    count = 0
    if before["items"] != night.items_version:
        new, old = night.items.select(ITEM_FIELDS), old_items.select(ITEM_FIELDS)
        # An item that has no events yet needs no look at history, and most changed items are new ones.
        differing = new.subtract(old).union(old.subtract(new))
        relabelled = lake.read(PROFILE_ITEMS).join(differing, "item_id", "left_semi")
        count, since = relabelled.agg(F.count("*"), F.min("first_day")).collect()[0]
        if count:
            earlier = night.events.where(~in_changed_day & (F.col("day") >= since)).join(
                relabelled, "item_id", "left_semi"
            )
            added, removed = added.unionByName(earlier), removed.unionByName(earlier)
    sums = fold(
        lake.read(PROFILE_SUMS),
        (night.day - last_day).days,
        _sums(night, added, night.items),
        _sums(night, removed, old_items),
        night.settings.profiles,
    )
    return sums, count


def _sums(night: Night, events: DataFrame, items: DataFrame) -> DataFrame:
    return interest_sums(events, items, night.feedback_config, night.settings.profiles, night.day)


def _note_first_days(night: Night, events: DataFrame) -> None:
    """Written before the sums: a day that is too early costs a longer read, and never a wrong sum."""
    seen = events.select("item_id", F.col("day").alias("first_day")).unionByName(night.lake.read(PROFILE_ITEMS))
    night.write(PROFILE_ITEMS, seen.groupBy("item_id").agg(F.min("first_day").alias("first_day")))
