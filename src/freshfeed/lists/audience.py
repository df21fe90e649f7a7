"""What recommending needs to know of each user, as one row."""

from datetime import date

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.config.serving import Seen
from freshfeed.frames import utc_day
from freshfeed.lake import EVENTS, FEEDBACK, ITEMS
from freshfeed.similarity.blend import BY_CATEGORY, BY_GROUP, GROUP_WEIGHT
from freshfeed.store import FAMILIES, MAX_FAMILY

FALLBACK_CATEGORIES = 3


def follows_and_blocks(events: DataFrame, items: DataFrame) -> DataFrame:
    """Per `user_id` and `author_id`: the `time` of the last follow or block, and whether it `blocks`."""
    said = EVENTS.conform(events).where(F.col("type").isin("block", "follow"))
    said = said.join(_authored(items).withColumnRenamed("author_id", "maker"), "item_id", "left")
    last_word = said.groupBy("user_id", F.coalesce("author_id", "maker").alias("author_id")).agg(
        F.max(F.struct("time", (F.col("type") == "block").alias("blocks"))).alias("last")
    )
    return last_word.where(F.col("author_id").isNotNull()).select("user_id", "author_id", "last.*")


def barred_items(events: DataFrame, items: DataFrame) -> DataFrame:
    """`user_id` and `item_id` for the user's own items, and for those of the authors whom they block."""
    authored = _authored(items)
    blocked = follows_and_blocks(events, items).where("blocks").join(authored, "author_id").select("user_id", "item_id")
    return blocked.unionByName(authored.select(F.col("author_id").alias("user_id"), "item_id"))


def families_of(lists: DataFrame) -> DataFrame:
    """The `members` of each family of near-duplicates, the original first. Runs a query, since most have none."""
    families = lists.where(F.col("list") == FAMILIES).select(
        F.array_prepend("items", F.col("item_id")).alias("members")
    )
    return families.where(F.lit(not families.isEmpty()))


def copies_met(feedback: DataFrame, families: DataFrame) -> DataFrame:
    """`user_id` and `item_id` for the other copies of the items that each user met."""
    by_item = families.select(F.explode("members").alias("item_id"), F.slice("members", 1, MAX_FAMILY).alias("members"))
    met = feedback.join(by_item, "item_id").select("user_id", F.explode("members").alias("item_id"))
    return met.distinct().join(feedback, ["user_id", "item_id"], "left_anti")


def audience(feedback: DataFrame, barred: DataFrame, profiles: DataFrame, groups: DataFrame) -> DataFrame:
    """Per user: the profile; `items` never to recommend with their `scores`, strongest first; and `fallbacks`.

    A score is the user's strength, so the items above 0 are the anchors. `fallbacks` weighs popular lists by name.
    """
    # Negated, so that a plain sort puts the strongest first and, of equals, the latest.
    met = feedback.select(
        "user_id", (-F.col("strength")).alias("minus"), (-F.unix_micros("time")).alias("age"), "item_id"
    )
    rows = met.unionByName(barred.withColumns({"minus": F.lit(0).cast("float"), "age": F.lit(0).cast("long")}))
    entries = F.sort_array(F.collect_list(F.struct("minus", "age", "item_id"))).alias("entries")
    histories = rows.repartition("user_id").groupBy("user_id").agg(entries)
    strengths = F.transform("entries.minus", lambda minus: -minus)
    histories = histories.select("user_id", F.col("entries.item_id").alias("items"), strengths.alias("scores"))
    people = histories.join(profiles, "user_id", "full").join(groups, "user_id", "full")
    favourites = F.slice(F.coalesce(F.map_entries("categories"), F.array()), 1, FALLBACK_CATEGORIES)
    by_category = F.transform(favourites, lambda each: _fallback(BY_CATEGORY, each["key"], each["value"]))
    by_group = _fallback(BY_GROUP, F.col("group"), F.lit(GROUP_WEIGHT))
    fallbacks = F.when(F.col("group").isNull(), by_category).otherwise(F.array_append(by_category, by_group))
    return people.withColumn("fallbacks", F.map_from_entries(fallbacks))


def remembered(feedback: DataFrame, config: Seen, day: date) -> DataFrame:
    """The feedback, less the items that were only shown, and long enough ago to return."""
    is_recent = F.date_diff(F.lit(day), utc_day(F.col("time"))) < config.days
    return FEEDBACK.conform(feedback).where(F.col("acted").isNull() | F.col("acted") | is_recent)


def _authored(items: DataFrame) -> DataFrame:
    return ITEMS.conform(items).where(F.col("author_id").isNotNull()).select("item_id", "author_id")


def _fallback(name: str, key: Column, weight: Column) -> Column:
    return F.struct(F.concat(F.lit(f"{name}:"), key).alias("key"), weight.cast("float").alias("value"))
