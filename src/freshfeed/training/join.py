"""The sample join: served items, labelled by the events in a window that starts when each was shown.

A sample depends on nothing later than the end of its window, so joining in slices gives what one join over all gives.
"""

from collections.abc import Mapping
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from freshfeed.config import Feedback, Settings
from freshfeed.config.learning import Objective
from freshfeed.frames import union_all
from freshfeed.profiles.feedback import strength, watched_share, weighed

KEY = ["request_id", "item_id", "window_minutes"]
_SERVED = KEY[:2]
_EVENT = ("type", "time", "weight", "verdict", "value", "watch_seconds", "duration_seconds")
_OBJECTIVES = "map<string,struct<label:boolean,rate:float>>"
_DRAWS = 2**32


def labelled(
    pages: DataFrame,
    events: DataFrame,
    items: DataFrame | None,
    settings: Settings,
    objectives: Mapping[str, Objective],
    reporting: Mapping[str, float] | None = None,
    *,
    all_named: bool = False,
    all_reporting: bool = False,
) -> DataFrame:
    """One row per served item and window length that is a sample of some objective.

    `pages` has a row per served item: request_id, item_id, user_id, time, scene, and any others, which are carried.
    `reporting` has the Unix time of each scene's first impression before this input.
    The flags save work, if every event names its request, or if `reporting` has every scene.
    """
    carried = [name for name in pages.columns if name not in (*_SERVED, "time")]
    served = pages.select(*_SERVED, F.col("time").alias("served"), F.struct(*carried).alias("page"))
    also = ("request_id", "value", "watch_seconds", "duration_seconds")
    rows = weighed(events, items, settings.feedback, also)
    rows = rows.select(*_SERVED, "user_id", "time", F.struct(*_EVENT).alias("event"))
    named = (rows if all_named else _with_requests(rows, pages)).select(*_SERVED, "event")
    late = F.lit(settings.samples.late_minutes)
    # A client's clock may be behind, but not without limit.
    event = F.when(F.col("event.time") >= _after(F.col("served"), -late), F.col("event"))
    met = served.join(named, _SERVED, "left").withColumn("event", event)
    lengths = sorted({each.window_minutes for each in objectives.values()})
    met = _with_known_impressions(met, reporting or {})
    windows = _in_windows(met if all_reporting else _with_own_impressions(met), lengths, late)

    kind = F.col("type")
    is_conversion = kind.isin(settings.stream.counters.conversions)
    samples = windows.groupBy(*KEY, "start", "closed").agg(
        F.first("page").alias("page"),
        _any(kind == "impression").alias("shown"),
        _any(kind == "click").alias("clicked"),
        F.coalesce(F.max(F.when(kind == "watch", F.col("watch_seconds"))), F.lit(0.0)).alias("watched"),
        _any(is_conversion).alias("converted"),
        F.coalesce(F.sum(F.when(is_conversion, F.col("value"))), F.lit(0.0)).alias("amount"),
        _kept(objectives, settings.feedback).alias("objectives"),
    )
    return samples.where(F.size("objectives") > 0).select("*", "page.*").drop("page").withColumnRenamed("start", "time")


def scene_key(scene: Column) -> Column:
    """The name under which `reporting` knows a scene, which may be null."""
    return F.coalesce(scene, F.lit(""))


def _with_requests(rows: DataFrame, pages: DataFrame) -> DataFrame:
    """An `event` that names no request gets the latest that had served its item to its user."""
    has_request = F.col("request_id").isNotNull()
    timeline = union_all([pages.select(*_SERVED, "user_id", "time"), rows.where(~has_request)])
    so_far = Window.partitionBy("user_id", "item_id").orderBy("time", F.col("request_id").asc_nulls_last())
    latest = F.last("request_id", ignorenulls=True).over(so_far.rowsBetween(Window.unboundedPreceding, 0))
    found = timeline.where(F.col("user_id").isNotNull()).withColumn("request_id", latest)
    return rows.unionByName(found.where(F.col("event").isNotNull())).where(has_request)


def _with_known_impressions(met: DataFrame, reporting: Mapping[str, float]) -> DataFrame:
    """Adds `reports_from`: the time of the first impression in the row's scene, if it has had one."""
    known = F.create_map(*[F.lit(part) for scene, time in reporting.items() for part in (scene, float(time))])
    rows = met.withColumn("scene", scene_key(F.col("page.scene")))
    return rows.withColumn("reports_from", F.timestamp_seconds(known.cast("map<string,double>")[F.col("scene")]))


def _with_own_impressions(met: DataFrame) -> DataFrame:
    firsts = met.where(F.col("event.type") == "impression").groupBy("scene").agg(F.min("event.time").alias("own"))
    return met.join(F.broadcast(firsts), "scene", "left").withColumn("reports_from", F.least("reports_from", "own"))


def _in_windows(met: DataFrame, lengths: list[float], late: Column) -> DataFrame:
    """The rows again for each length of window that opens. The fields of an event outside it are null."""
    served, length = F.col("served"), F.col("window_minutes")
    first = F.min("event.time").over(Window.partitionBy(*_SERVED))
    sends_no_impressions = F.col("reports_from").isNull() | (F.col("reports_from") > _after(served, length))
    is_in_time = F.col("first") <= _after(served, late)
    start = F.when(sends_no_impressions, served).when(is_in_time, F.greatest("first", served))
    rows = (
        met.withColumn("first", first)
        .withColumn("window_minutes", F.explode(F.lit(lengths).cast("array<double>")))
        .withColumn("start", start)
        .where(F.col("start").isNotNull())
        .withColumn("closed", _after(F.col("start"), length))
        .withColumn("event", F.when(F.col("event.time") <= F.col("closed"), F.col("event")))
    )
    return rows.select(*KEY, "start", "closed", "page", "event.*")


def _kept(objectives: Mapping[str, Objective], config: Feedback) -> Column:
    """Aggregates a window's events into its objectives. One draw serves all, so a small share lies within a larger."""
    draw = F.pmod(F.xxhash64(*_SERVED), F.lit(_DRAWS)) / _DRAWS
    entries = []
    for name, each in objectives.items():
        label = _label(each, config)
        is_kept = (F.col("window_minutes") == each.window_minutes) & (label | (draw < each.negatives))
        entries += [F.lit(name), F.when(is_kept, F.struct(label.alias("label"), F.lit(each.negatives).alias("rate")))]
    return F.map_filter(F.create_map(*entries).cast(_OBJECTIVES), lambda _, value: value.isNotNull())


def _label(objective: Objective, config: Feedback) -> Column:
    if not objective.events:
        return F.coalesce(strength() > 0, F.lit(False))
    limits = ((F.col("watch_seconds"), objective.min_seconds), (watched_share(config), objective.min_share))
    is_long = reduce(or_, [value >= least for value, least in limits if least] or [F.lit(True)])
    kind = F.col("type")
    counts = F.when(kind == "watch", is_long).when(kind == "rating", F.col("verdict")).otherwise(True)
    return _any(kind.isin(objective.events) & counts)


def _any(condition: Column) -> Column:
    return F.count_if(condition) > 0


def _after(time: Column, minutes: Column) -> Column:
    """Not by an interval, whose days follow daylight saving in the session's time zone."""
    return F.timestamp_micros(F.unix_micros(time) + F.round(minutes * 60e6).cast("long"))
