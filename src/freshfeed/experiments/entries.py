"""Who is in an experiment, in which arm, and from when."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.lake import ASSIGNMENTS, SERVED

EPOCH = datetime.fromtimestamp(0, UTC)
_TIME = pa.timestamp("us", "UTC")


@dataclass(frozen=True)
class Scope:
    """What counts in one experiment: from `start` up to but not including `end`."""

    experiment: str
    start: datetime
    end: datetime
    scenes: Sequence[str] | None = None
    imported_arms: Sequence[str] = ()
    has_served_arms: bool = True


def scope_frame(spark: SparkSession, scopes: Sequence[Scope]) -> DataFrame:
    names = pa.list_(pa.string())
    types = {"experiment": pa.string(), "start": _TIME, "end": _TIME, "scenes": names, "imported_arms": names}
    schema = pa.schema(types | {"has_served_arms": pa.bool_()})
    return F.broadcast(spark.createDataFrame(pa.Table.from_pylist(list(map(vars, scopes)), schema)))


def exposures(pages: DataFrame, assignments: DataFrame, scopes: DataFrame) -> DataFrame:
    """Per experiment, arm, id and origin: the first `time`, null if some assignment has none, and the `last`."""
    served = SERVED.conform(pages).where(F.col("user_id").isNotNull())
    served = served.select("user_id", "time", "request_id", "forced", F.explode("arms").alias("experiment", "arm"))
    is_forced = F.coalesce(F.array_contains("forced", F.col("experiment")), F.lit(False))
    served = served.withColumns({"forced": is_forced, "imported": F.lit(False)})
    imported = ASSIGNMENTS.conform(assignments).withColumns({"forced": F.lit(False), "imported": F.lit(True)})
    rows = served.unionByName(imported, allowMissingColumns=True).join(scopes, "experiment")
    time = F.col("time")
    # An assignment lasts, so one from before the period holds in it. A page is only a visit.
    counts = time.isNull() | ((time < F.col("end")) & (F.col("imported") | (time >= F.col("start"))))
    return (
        rows.where(counts & F.col("arm").isNotNull())
        .groupBy("experiment", "arm", "user_id", "imported", "forced")
        .agg(
            F.when(F.count(time) == F.count("*"), F.min(time)).alias("time"),
            F.max(time).alias("last"),
            F.min_by("request_id", time).alias("request_id"),
        )
    )


def entries(exposed: DataFrame, scopes: DataFrame) -> DataFrame:
    """A row per experiment and user: the first `arm`, when they `entered` it, and why they are `left_out`, if so.

    A user who meets a second arm stays in the first. Leaving such users out would take more of the heavy users from
    a small arm than from a large one, and so find a difference where there is none.
    """
    rows = exposed.join(scopes, "experiment")
    is_served = F.col("has_served_arms") & ~F.array_contains("imported_arms", F.col("arm"))
    rows = rows.where(F.col("imported") | is_served)
    entered, arm = F.greatest("time", "start"), F.col("arm")
    users = rows.groupBy("experiment", "user_id").agg(
        F.min(F.struct(entered.alias("entered"), arm, "request_id")).alias("first"),
        F.max(F.struct(-F.unix_micros(entered), arm))["arm"].alias("also_first"),
        (F.min(arm) != F.max(arm)).alias("crossed"),
        F.bool_or(F.col("time").isNull()).alias("undated"),
        F.bool_or("forced").alias("forced"),
    )
    is_ambiguous = F.col("crossed") & (F.col("undated") | (F.col("first.arm") != F.col("also_first")))
    left_out = F.when(F.col("forced"), "forced").when(is_ambiguous, "ambiguous")
    return users.select(
        "experiment",
        "user_id",
        "first.arm",
        "first.entered",
        F.col("first.request_id").alias("first_request"),
        "crossed",
        left_out.alias("left_out"),
    )
