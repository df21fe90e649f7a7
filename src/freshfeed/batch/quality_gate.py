"""The job `gate`: keep the live version if the night's lists are clearly worse than its own."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import timedelta

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from freshfeed.batch.night import Night, RefusedError
from freshfeed.batch.versions import Stamp
from freshfeed.config.checks import QualityGate
from freshfeed.frames import union_all
from freshfeed.lake import LISTS, POPULAR, PUBLISHED
from freshfeed.profiles.feedback import weighed

HEAD = 20  # the places of a list that are looked at


@dataclass
class Figures:
    """Of one list."""

    anchors: int = 0
    entries: int = 0
    items: int = 0  # different ones, in the heads
    led: int = 0  # the most anchors that have the same first item
    hits: int = 0


def gate_lists(night: Night) -> str:
    config, live = night.settings.quality_gate, night.lake.stamp(PUBLISHED)
    if not config.enabled:
        return "not judged, since quality_gate.enabled is off"
    lists = night.read(LISTS, "lists")
    faults = list(_broken_scores(union_all([lists, night.read(POPULAR, "popular")])))
    compared: list[str] = []
    if (names := _comparable(night, live)) and (before := _live_lists(night, live)):
        both = union_all(rows.withColumn("is_new", F.lit(rows is lists)) for rows in (lists, before))
        figures = figures_of(both.where(F.col("list").isin(names)), _later_steps(night))
        compared = [name for name in names if figures[name, False].anchors >= config.min_anchors]
        for name in compared:
            faults += [f"{name} {each}" for each in list_faults(figures[name, True], figures[name, False], config)]
    if faults:
        raise RefusedError(f"The quality gate stopped {night.day}: {'; '.join(faults)}.", live)
    return "the scores are finite, and " + (
        f"{', '.join(compared)} held up against the live version" if compared else "no live list is comparable"
    )


def list_faults(new: Figures, old: Figures, config: QualityGate) -> Iterator[str]:
    def has_fallen(now: float, before: float) -> bool:
        return now < (1 - config.max_loss) * before

    if has_fallen(new.anchors, old.anchors):
        yield f"covers {new.anchors:,} anchors, down from {old.anchors:,}"
        return
    anchors = max(new.anchors, 1)
    length, old_length = new.entries / anchors, old.entries / old.anchors
    if has_fallen(length, old_length) and has_fallen(new.entries, old.entries):  # new anchors have short lists
        yield f"has a mean length of {length:.1f}, down from {old_length:.1f}"
    if has_fallen(new.items, old.items):
        yield f"has {new.items:,} different items in its first {HEAD} places, down from {old.items:,}"
    if new.led / anchors - old.led / old.anchors > config.max_loss:
        yield f"puts one item first for {new.led / anchors:.0%} of its anchors, up from {old.led / old.anchors:.0%}"
    if old.hits >= config.min_hits and has_fallen(new.hits, old.hits):
        yield f"finds {new.hits:,} of the next day's positives, and the live one finds {old.hits:,}"


def figures_of(lists: DataFrame, steps: DataFrame | None) -> dict[tuple[str, bool], Figures]:
    """By `list` and `is_new`. A hit is one of the `steps` whose `next` is in the head of its `item_id`'s list."""
    key, head = ("list", "is_new"), F.slice("items", 1, HEAD)
    places = lists.select(*key, F.size("items").alias("length"), F.posexplode(head).alias("place", "item"))
    is_first = F.col("place") == 0
    per_item = places.groupBy(*key, "item").agg(
        F.count_if(is_first).alias("led"), F.sum(F.when(is_first, F.col("length"))).alias("entries")
    )
    totals = per_item.groupBy(*key).agg(F.sum("led"), F.sum("entries"), F.count("*"), F.max("led"))
    figures = defaultdict(Figures, {(name, is_new): Figures(*rest) for name, is_new, *rest in totals.collect()})
    if steps is not None:
        hits = lists.select(*key, "item_id", head.alias("head")).join(steps, "item_id")
        for name, is_new, count in hits.where(F.array_contains("head", F.col("next"))).groupBy(*key).count().collect():
            figures[name, is_new].hits = count
    return figures


def _broken_scores(rows: DataFrame) -> Iterator[str]:
    # To Spark, NaN is the largest number.
    broken = rows.where((F.array_max("scores") >= math.inf) | (F.array_min("scores") == -math.inf))
    for name, count in sorted(broken.groupBy("list").count().collect()):
        yield f"{name} has scores that are not finite, for {count:,} anchors"


def _comparable(night: Night, live: Stamp) -> list[str]:
    """The lists that are made as the live ones were, so that a difference was nobody's intention."""
    if not live or live["events"] < night.settings.quality_gate.min_anchors or night.day.isoformat() < live["day"]:
        return []
    recipes, before = night.lake.stamp(LISTS).get("recipes", {}), live.get("recipes", {})
    # A list of new items only is as long as the day's output, which a holiday may halve.
    steady = [name for name, each in night.settings.lists.items() if not each.among.max_age_hours]
    return [name for name in steady if name in recipes and recipes[name] == before.get(name)]


def _live_lists(night: Night, live: Stamp) -> DataFrame | None:
    """None if they are gone, when only a new version can mend that."""
    try:
        rows = night.lake.read(LISTS, live["tables"][LISTS.name])
        rows.agg(F.count("list")).collect()
    except (PySparkException, Py4JError):
        return None
    return rows


def _later_steps(night: Night) -> DataFrame | None:
    """Each positive since the day's end, with its user's `next`. Neither version has seen any of them."""
    if night.later_events < night.settings.quality_gate.min_hits:
        return None
    later = night.log(night.events_version).where(F.col("day") == night.day + timedelta(days=1))
    liked = weighed(later, night.items, night.settings.feedback).where(F.col("weight") > 0)
    firsts = liked.where(F.col("item_id").isNotNull()).groupBy("user_id", "item_id").agg(F.min("time").alias("time"))
    return firsts.withColumn("next", F.lead("item_id").over(Window.partitionBy("user_id").orderBy("time", "item_id")))
