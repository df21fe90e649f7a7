"""Implicit feedback: from events to one strength per user and item."""

from collections.abc import Sequence
from datetime import date

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.config import Feedback
from freshfeed.errors import FreshfeedError
from freshfeed.events import POSITIVE_SHARE_OF_SCALE, RATING_SCALES
from freshfeed.frames import decay, utc_day
from freshfeed.lake import EVENTS

# Decay stops after ten half-lives, so that products of old strengths stay far from float32's limit.
MIN_DECAY = 2.0**-10


def implicit_feedback(events: DataFrame, items: DataFrame | None, config: Feedback, day: date) -> DataFrame:
    """One row per user and item that met up to the end of `day`; only a `strength` above 0 is a positive.

    The strength is the largest decayed weight among the pair's events, so repeats and watch heartbeats count once.
    """
    age = F.date_diff(F.lit(day), utc_day(F.col("time")))
    in_window = (age >= 0) & (age < config.window_days) if config.window_days else age >= 0
    rows = weighed(events, items, config).where(in_window & F.col("item_id").isNotNull())
    if config.half_life_days:
        left = F.greatest(decay(F.col("time"), day, config.half_life_days), F.lit(MIN_DECAY))
        rows = rows.withColumn("weight", F.col("weight") * left)
    last_positive = F.max(F.when(F.col("weight") > 0, F.col("time")))
    # Most pairs occur once, so combining rows before the shuffle would cost more than it saves.
    return (
        rows.repartition("user_id")
        .groupBy("user_id", "item_id")
        .agg(
            strength().cast("float").alias("strength"),
            F.coalesce(last_positive, F.max("time")).alias("time"),
            F.count_if(F.col("type") == "impression").alias("impressions"),
            F.count_if(F.col("type") == "click").alias("clicks"),
            F.bool_or((F.col("type") != "impression") | (F.col("weight") != 0)).alias("acted"),
        )
    )


def with_min_rating(events: DataFrame, config: Feedback) -> Feedback:
    """Settle an unset `min_rating` from the smallest usual scale that holds 99% of the ratings. Runs a query."""
    if config.min_rating is not None:
        return config
    ratings = EVENTS.conform(events).where(F.col("type") == "rating")
    shares = ratings.agg(*[F.avg((F.col("value") <= top).cast("int")) for top in RATING_SCALES]).collect()[0]
    fitting = [top for top, share in zip(RATING_SCALES, shares, strict=True) if share is None or share >= 0.99]
    if not fitting:
        raise FreshfeedError("The ratings go above 100. Set feedback.min_rating to the lowest that is a positive.")
    return config.model_copy(update={"min_rating": fitting[0] * POSITIVE_SHARE_OF_SCALE})


def weighed(events: DataFrame, items: DataFrame | None, config: Feedback, also: Sequence[str] = ()) -> DataFrame:
    """The events with a `weight` and a `verdict`: false for a dislike or a low rating, true for their opposites."""
    if missing := [name for name in ("user_id", "item_id", "type", "time") if name not in events.columns]:
        raise FreshfeedError(f"The events have no column {missing[0]}; they need user_id, item_id, type and time.")
    config = with_min_rating(events, config)
    rows = EVENTS.conform(events)
    if items is not None and "duration_seconds" in items.columns:
        durations = items.where(F.col("duration_seconds") > 0).select("item_id", "duration_seconds")
        rows = rows.join(durations, "item_id", "left")
    else:
        rows = rows.withColumn("duration_seconds", F.lit(None).cast("double"))
    sort = F.col("type")
    low_rating = (sort == "rating") & (F.col("value") < F.lit(config.min_rating))
    weight = F.when(sort == "watch", _watch_weight(config)).when(low_rating, 0.0)
    for name, value in config.weights.items():
        weight = weight.when(sort == name, value)
    verdict = F.when(low_rating | (F.col("weight") < 0), False).when(sort.isin("like", "rating"), True)
    rows = rows.withColumn("weight", weight.otherwise(0.0)).withColumn("verdict", verdict)
    return rows.select("user_id", "item_id", "author_id", "type", "time", "weight", "verdict", *also)


def strength() -> Column:
    """Aggregates weighed events. A dislike or a low rating stands, at 0 or below, until a like or a good rating."""
    last_no = F.max(F.when(~F.col("verdict"), F.col("time")))
    last_yes = F.max(F.when(F.col("verdict"), F.col("time")))
    stands = last_no.isNotNull() & (last_yes.isNull() | (last_yes <= last_no))
    return F.when(stands, F.min("weight")).otherwise(F.max("weight"))


def watched_share(config: Feedback) -> Column:
    return F.col("watch_seconds") / F.coalesce(F.col("duration_seconds"), F.lit(config.default_duration_seconds))


def _watch_weight(config: Feedback) -> Column:
    """Tencent Video's confidence (Huang et al. 2016). A watch of unknown length weighs as the least that counts."""
    seconds = F.col("watch_seconds")
    share = watched_share(config)
    is_skip = (share < config.skip_share) & (seconds < config.long_seconds)
    counted = F.least(F.greatest(share, F.lit(config.skip_share)), F.lit(1.0))
    weight = F.greatest(config.weights["watch"] + config.watch_slope * F.log10(counted), F.lit(0.0))
    return F.when(is_skip, 0.0).otherwise(weight)
