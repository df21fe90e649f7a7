"""Who is who: devices that belong to one person, and demographic groups."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.config import Popular
from freshfeed.lake import USERS

_DOUBLINGS = 3  # follows chains of up to 8 aliases


def alias_owners(users: DataFrame) -> DataFrame:
    """`alias` and the `owner` at the end of its chain. A device that two people claim is merged into neither."""
    claims = users.select(F.explode("aliases").alias("alias"), "user_id").where(F.col("alias") != F.col("user_id"))
    sole = claims.groupBy("alias").agg(F.min("user_id").alias("owner"), F.count("*").alias("claims"))
    links = sole.where(F.col("claims") == 1).select("alias", "owner", F.col("owner").alias("lowest"))
    for _ in range(_DOUBLINGS):
        links = _with_onward(links).select(
            "alias",
            F.coalesce("onward", "owner").alias("owner"),
            F.least("lowest", "onward_lowest").alias("lowest"),
        )
    # A chain that has not ended is a ring of ids that name each other: the lowest id in the ring owns the rest.
    owners = _with_onward(links).select("alias", F.coalesce("onward_lowest", "owner").alias("owner"))
    return owners.where(F.col("alias") != F.col("owner"))


def _with_onward(links: DataFrame) -> DataFrame:
    onward = links.select(
        F.col("alias").alias("owner"), F.col("owner").alias("onward"), F.col("lowest").alias("onward_lowest")
    )
    return links.join(onward, "owner", "left")


def merge_aliases(rows: DataFrame, owners: DataFrame) -> DataFrame:
    """Put each alias's rows under its owner's `user_id`."""
    joined = rows.join(owners.withColumnRenamed("alias", "user_id"), "user_id", "left")
    return joined.withColumn("user_id", F.coalesce("owner", "user_id")).select(rows.columns)


def groups(users: DataFrame, config: Popular) -> DataFrame:
    """`user_id` and `group`, such as `gender=f, country=br`, for each user with one of the `group_by` attributes."""
    attributes = USERS.conform(users).select("user_id", F.map_entries("attributes").alias("entries"))
    parts = []
    for name in config.group_by:
        # The keys are column names from a file, in any letter case.
        entry = F.get(F.filter("entries", lambda each: F.lower(each["key"]) == name.lower()), 0)  # noqa: B023
        parts.append(F.concat(F.lit(f"{name}="), F.lower(entry["value"])))
    return attributes.select("user_id", F.concat_ws(", ", *parts).alias("group")).where(F.col("group") != "")
