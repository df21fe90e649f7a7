"""Long-term profiles: decayed interest in categories, tags and authors."""

from datetime import date

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.config import Feedback, Profiles
from freshfeed.frames import utc_day
from freshfeed.lake import ITEMS, USERS
from freshfeed.profiles.feedback import strength, weighed
from freshfeed.profiles.people import merge_aliases

KINDS = {"category": "categories", "tag": "tags", "author": "authors"}
# All that the sums read of an item.
ITEM_FIELDS = ["item_id", "categories", "tags", "author_id", "duration_seconds"]


def interest_sums(events: DataFrame, items: DataFrame, feedback: Feedback, config: Profiles, day: date) -> DataFrame:
    """Per `user_id`, `kind` and `key`: the `weight` at `day`, and how many `parts` went into it.

    Each day adds the user's strength for an item once, shared among its categories and again among its tags. The
    sums are linear in days and in items, which lets `fold` update them.
    """
    rows = weighed(events, items, feedback).withColumn("age", F.date_diff(F.lit(day), utc_day(F.col("time"))))
    # An event that names an author and no item, such as a follow, speaks of that author alone.
    rows = rows.where(F.col("age") >= 0).withColumn("author_id", F.when(F.col("item_id").isNull(), F.col("author_id")))
    daily = (
        rows.repartition("user_id").groupBy("user_id", "item_id", "author_id", "age").agg(strength().alias("strength"))
    )
    described = daily.where(F.col("strength") != 0).join(_features(items), "item_id", "left")
    features = F.coalesce("features", _shares("author", F.array_compact(F.array("author_id"))))
    parts = described.select("user_id", "strength", "age", F.inline(features))
    weight = F.col("strength") * F.col("share") * F.pow(0.5, F.col("age") / config.half_life_days)
    return parts.groupBy("user_id", "kind", "key").agg(F.sum(weight).alias("weight"), F.count("*").alias("parts"))


def fold(sums: DataFrame, days: int, added: DataFrame, removed: DataFrame, config: Profiles) -> DataFrame:
    """Age `sums` by `days`, then add and take away sums that were computed for the new day."""
    aged = sums.withColumn("weight", F.col("weight") * 0.5 ** (days / config.half_life_days))
    undone = removed.withColumns({"weight": -F.col("weight"), "parts": -F.col("parts")})
    together = aged.unionByName(added).unionByName(undone).groupBy("user_id", "kind", "key")
    # Counting parts tells a sum that is gone from the rounding error that it leaves.
    return together.agg(F.sum("weight").alias("weight"), F.sum("parts").alias("parts")).where(F.col("parts") > 0)


def strongest_interests(sums: DataFrame, users: DataFrame, owners: DataFrame, config: Profiles) -> DataFrame:
    """One row per person: maps of `categories`, `tags` and `authors` to their share of that kind, strongest first."""
    rows = sums.select("user_id", "kind", "key", "weight").unionByName(_imported(users, config))
    merged = merge_aliases(rows, owners).repartition("user_id").groupBy("user_id", "kind", "key")
    liked = merged.agg(F.sum("weight").alias("weight")).where(F.col("weight") > 0)
    totals = [F.sum(F.when(F.col("kind") == kind, F.col("weight"))).alias(kind) for kind in KINDS]
    people = liked.groupBy("user_id").agg(F.collect_list(F.struct("kind", "key", "weight")).alias("entries"), *totals)
    return people.select("user_id", *[_strongest(kind, config.keep).alias(column) for kind, column in KINDS.items()])


def _features(items: DataFrame) -> DataFrame:
    labels = {"category": F.col("categories"), "tag": F.col("tags"), "author": F.array_compact(F.array("author_id"))}
    features = F.concat(*[_shares(kind, F.coalesce(keys, F.array())) for kind, keys in labels.items()])
    return ITEMS.conform(items).select("item_id", features.alias("features"))


def _shares(kind: str, keys: Column) -> Column:
    return F.transform(
        keys,
        lambda key: F.struct(
            F.lit(kind).alias("kind"), key.alias("key"), F.try_divide(F.lit(1), F.size(keys)).alias("share")
        ),
    )


def _imported(users: DataFrame, config: Profiles) -> DataFrame:
    """`tag:jazz` is an interest of one kind; a bare `jazz` counts as a category and as a tag."""
    total = F.aggregate(F.map_values("interests"), F.lit(0.0), lambda so_far, weight: so_far + weight)
    rows = USERS.conform(users).select("user_id", total.alias("total"), F.explode("interests").alias("name", "weight"))
    prefixed = f"^({'|'.join(KINDS)}):"
    named_kind = F.array(F.regexp_extract("name", prefixed, 1))
    kinds = F.when(F.col("name").rlike(prefixed), named_kind).otherwise(F.array(F.lit("category"), F.lit("tag")))
    weight = config.imported_weight * F.try_divide("weight", "total")
    return rows.select(
        "user_id",
        F.explode(kinds).alias("kind"),
        F.regexp_replace("name", prefixed, "").alias("key"),
        weight.alias("weight"),
    )


def _strongest(kind: str, keep: int) -> Column:
    own = F.filter("entries", lambda each: each["kind"] == kind)
    # Ranked as float32, so that rounding in the sums' last bits cannot break a tie.
    shares = F.transform(
        own,
        lambda each: F.struct((-each["weight"] / F.col(kind)).cast("float").alias("minus"), each["key"].alias("key")),
    )
    kept = F.transform(F.slice(F.sort_array(shares), 1, keep), lambda each: F.struct(each["key"], -each["minus"]))
    return F.when(F.col(kind).isNull(), F.create_map()).otherwise(F.map_from_entries(kept))
