"""From events to a row per user, and from those to a few numbers per arm. Only events are measured, never pages."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from freshfeed.config.reports import Reports

VIEW_GAP = timedelta(minutes=30)  # a watch this long after the item's last is a new view
MAX_VIEW_SECONDS = 86_400.0
_SUMS = ("impressions", "clicks", "watch_seconds", "conversions")


def outcomes(
    entered: DataFrame,
    events: DataFrame,
    scopes: DataFrame,
    conversions: Sequence[str],
    config: Reports,
    gaps: Sequence[tuple[datetime, datetime]] = (),
) -> DataFrame:
    """The entries, each with what the user did from then on. `returned` is null unless all of the next day is known.

    `events` has `page_scene`, the scene of the page that each names, or null. `gaps` are times missing from the log.
    """
    users = entered.join(scopes, "experiment")
    rows = _with_views(events).join(users.where(F.col("left_out").isNull()), "user_id")
    days = (
        rows.where(_follows_entry() & (F.col("time") < F.col("end")))
        .groupBy("experiment", "user_id", _day(F.col("time"), config).alias("day"))
        .agg(*_sums(conversions))
    )
    totals = days.groupBy("experiment", "user_id").agg(
        *[F.sum(name).alias(name) for name in _SUMS], F.collect_list("day").alias("days")
    )
    is_imported = F.size("imported_arms") > 0
    # An assignment need not be a visit. Then every arm's first day is that of the user's first event.
    next_day = F.when(is_imported, F.array_min("days")).otherwise(_day(F.col("entered"), config)) + 1
    missing = [next_day.between(_day(F.lit(a), config), _day(F.lit(b - timedelta.resolution), config)) for a, b in gaps]
    is_known = ~reduce(or_, missing, next_day >= _day(F.col("end"), config))
    # A served user has visited and an imported one may never have, so where both meet, each needs an event.
    is_inactive = is_imported & F.col("has_served_arms") & F.col("days").isNull()
    return users.join(totals, ["experiment", "user_id"], "left").select(
        "experiment",
        "user_id",
        "arm",
        "entered",
        "crossed",
        F.coalesce("left_out", F.when(is_inactive, "inactive")).alias("left_out"),
        *[F.coalesce(name, F.lit(0)).alias(name) for name in _SUMS],
        F.when(is_known, F.coalesce(F.array_contains("days", next_day), F.lit(False))).alias("returned"),
    )


def moments(users: DataFrame) -> DataFrame:
    """Per experiment, arm and `left_out`: how many `users` and how many `crossed`, and each metric's `Moments`."""
    one = F.lit(1)
    fractions = {
        "ctr": (F.col("clicks"), F.col("impressions")),
        "clicks": (F.col("clicks"), one),
        "watch_seconds": (F.col("watch_seconds"), one),
        "conversion": (F.col("conversions") > 0, one),
        "next_day_return": (F.col("returned").eqNullSafe(True), F.col("returned").isNotNull()),
    }
    return users.groupBy("experiment", "arm", "left_out").agg(
        F.count("*").alias("users"),
        F.count_if("crossed").alias("crossed"),
        *[_moments(x.cast("double"), y.cast("double")).alias(name) for name, (x, y) in fractions.items()],
    )


def _moments(x: Column, y: Column) -> Column:
    spreads = [F.coalesce(each, F.lit(0.0)) for each in (F.var_samp(x), F.var_samp(y), F.covar_samp(x, y))]
    return F.struct(F.count("*"), F.count_if(x > 0), F.count_if(y > 0), F.avg(x), F.avg(y), *spreads)


def _with_views(events: DataFrame) -> DataFrame:
    """The events, and at the first heartbeat of each view a row with the seconds that it came to have `watched`.

    Views are told apart by time alone, since another recommender's events have no `request_id`.
    """
    kept = ["user_id", "time", "request_id", "scene", "page_scene"]
    beats = events.where((F.col("type") == "watch") & (F.col("watch_seconds") > 0))
    order, micros = Window.partitionBy("user_id", "item_id").orderBy("time"), F.unix_micros("time")
    is_first = F.coalesce(micros - F.lag(micros).over(order) >= VIEW_GAP // timedelta.resolution, F.lit(True))
    beats = beats.withColumn("is_first", is_first).withColumn("view", F.count_if("is_first").over(order))
    watched = F.max("watch_seconds").over(Window.partitionBy("user_id", "item_id", "view"))
    views = beats.withColumn("watched", F.least(watched, F.lit(MAX_VIEW_SECONDS))).where("is_first")
    return events.select(*kept, "type").unionByName(views.select(*kept, "watched"), allowMissingColumns=True)


def _follows_entry() -> Column:
    """A client's clock may be behind the server's, or tell whole seconds only."""
    time, entered = F.unix_micros("time"), F.unix_micros("entered")
    is_same_second = time == entered - F.pmod(entered, F.lit(10**6))
    return (time >= entered) | is_same_second | (F.col("request_id") == F.col("first_request"))


def _sums(conversions: Sequence[str]) -> list[Column]:
    """Purchases and returns count wherever they happen; the rest, unless it is known to be in another scene."""
    scene = F.coalesce("scene", F.when(F.size("imported_arms") == 0, F.col("page_scene")))
    is_here, kind = F.coalesce(F.array_contains("scenes", scene), F.lit(True)), F.col("type")
    return [
        F.count_if(is_here & (kind == "impression")).alias("impressions"),
        F.count_if(is_here & (kind == "click")).alias("clicks"),
        F.sum(F.when(is_here, F.col("watched"))).alias("watch_seconds"),
        F.count_if(kind.isin(list(conversions))).alias("conversions"),
    ]


def _day(time: Column, config: Reports) -> Column:
    local = time if config.timezone == "UTC" else F.from_utc_timestamp(time, config.timezone)
    return F.floor(F.unix_micros(local) / (config.day_seconds * 1e6))
