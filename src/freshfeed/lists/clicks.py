"""What people did with the items that the built lists recommended, each with its logged anchor."""

from datetime import date, timedelta

import numpy as np
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from freshfeed.builder.attractiveness import Clicks
from freshfeed.builder.features import Pairs
from freshfeed.builder.library import Library
from freshfeed.config import Settings
from freshfeed.config.learning import POSITIVE, Objective
from freshfeed.feed.plans import Plans
from freshfeed.frames import end_of, union_all
from freshfeed.lists.library import counts_at
from freshfeed.live.hashing import NO_KEYS
from freshfeed.training.join import labelled

MAX_CLICKS = 500_000  # shown items, the latest


def no_clicks(library: Library) -> Clicks:
    return Clicks(Pairs(library, NO_KEYS, NO_KEYS, 0), np.zeros(0, np.bool_), np.zeros((0, 2), np.float32))


def clicks_of(
    served: DataFrame,
    events: DataFrame,
    items: DataFrame,
    feedback: DataFrame,
    library: Library,
    settings: Settings,
    day: date,
) -> Clicks:
    """From the pages whose windows had closed by the end of the day."""
    is_recent = F.col("day").between(day - timedelta(days=settings.building.days - 1), day)
    pages = served.where(is_recent).select("request_id", "user_id", "time", "scene", "route", F.inline("items"))
    # `/v1/similar` names the list, and the feed its source.
    is_ours = F.col("source").isin([*library.lists, *Plans(settings).readers(library.lists)])
    pages = pages.where(is_ours & F.col("because").isNotNull()).drop("score", "source", "slot")
    if pages.limit(2 * settings.building.min_positives).count() < 2 * settings.building.min_positives:
        return no_clicks(library)
    recent = events.where(F.unix_seconds("time") >= end_of(day - timedelta(days=settings.building.days + 1)))
    shown = labelled(pages.withColumn("served_at", F.col("time")), recent, items, settings, {POSITIVE: Objective()})
    shown = shown.where(F.unix_seconds("closed") <= end_of(day)).select(
        F.xxhash64("because").alias("anchor"),
        F.xxhash64("item_id").alias("item"),
        F.unix_seconds("served_at").alias("at"),
        F.col("objectives")[POSITIVE]["label"].alias("label"),
        F.log("position").alias("depth"),
        (F.col("route") == "feed").cast("double").alias("is_feed"),
    )
    latest = shown.sort(F.desc("at"), "anchor", "item", "label", "depth").limit(MAX_CLICKS)
    table = _with_counts(latest, feedback, settings, day).toArrow()
    table = table.sort_by([(name, "ascending") for name in ("at", "anchor", "item", "label", "depth")])
    column = {name: table[name].to_numpy() for name in table.column_names}
    pairs = Pairs(library, library.rows_of(column["anchor"]), library.rows_of(column["item"]), column["at"])
    since = np.exp2((end_of(day) - column["at"]) / 3600 / settings.stream.counters.half_lives_hours[-1])
    pairs.known = {name: (column[name] * since).astype(np.float32) for name in counts_at(settings, day)}
    known = (pairs.anchors >= 0) & (pairs.others >= 0)
    biases = np.column_stack([column["depth"], column["is_feed"]]).astype(np.float32)
    return Clicks(pairs.take(known), column["label"][known].astype(np.bool_), biases[known])


def _with_counts(shown: DataFrame, feedback: DataFrame, settings: Settings, day: date) -> DataFrame:
    """Each item's counts from the whole hours before it was served, so that none holds its own label."""
    counts, hour_end = counts_at(settings, day), (F.floor(F.unix_seconds("time") / 3600) + 1) * 3600
    hourly = feedback.groupBy(F.xxhash64("item_id").alias("item"), hour_end.alias("at"))
    timeline = union_all([shown, hourly.agg(*[F.sum(each).alias(name) for name, each in counts.items()])])
    so_far = Window.partitionBy("item").orderBy("at")
    sums = {name: F.coalesce(F.sum(name).over(so_far), F.lit(0.0)) for name in counts}
    return timeline.withColumns(sums).where(F.col("anchor").isNotNull())
