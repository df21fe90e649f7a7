"""The stored log as the backtest reads it: each day's events, and what the night before it would have published."""

from datetime import date, datetime, timedelta
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.filling import person_values, with_own_words
from freshfeed.batch.night import Present, events_per_day
from freshfeed.batch.serving_tables import with_named_vectors
from freshfeed.config import Feedback, Settings
from freshfeed.feed.plans import Plans
from freshfeed.lake import EVENTS, POOL, PROFILES
from freshfeed.lists import audience, barred_items, item_lists, item_stats, popular_lists
from freshfeed.lists.audience import follows_and_blocks, remembered
from freshfeed.lists.priority import with_priority
from freshfeed.live.person import Past
from freshfeed.live.pool import POOL_SCHEMA
from freshfeed.profiles import (
    groups,
    implicit_feedback,
    interest_sums,
    merge_aliases,
    strongest_interests,
    with_min_rating,
)
from freshfeed.similarity.blend import BY_GROUP

_DRAWS, _POPULAR = 10**6, 2000


class Night(NamedTuple):
    feedback: Feedback
    stats: pa.Table  # rows of the pool, for the items that the log has named so far
    lists: pa.Table  # as `write_hot_lists` takes them
    popular: list[int]  # hashes of the items with the most fans
    pasts: dict[str, Past]  # of the people who are asked for on the day


class History:
    def __init__(self, spark: SparkSession, settings: Settings) -> None:
        self._present = present = Present(spark, settings)
        self._settings, self._log = settings, present.log(present.lake.version(EVENTS))
        # Imported interests may have been learnt later, and an item's undated fields say nothing of its age.
        self._users = present.users.withColumn("interests", F.lit(None).cast("map<string,double>"))
        self._items = present.items.localCheckpoint()
        self._has_items = not self._items.isEmpty()
        types = {row.type for row in self._log.select("type").distinct().collect()}
        self._has_follows, self._has_ratings = bool(types & {"follow", "block"}), "rating" in types
        self.counts = events_per_day(self._log)

    def asked(self, start: datetime, end: datetime, share: float) -> DataFrame:
        """The log before `end`, with each user's `person`, and whether a page `is_asked` for if it is a positive."""
        log = self._log.where((F.col("day") <= end.date()) & (F.col("time") < end))
        people = merge_aliases(log.withColumn("device", F.col("user_id")), self._present.owners)
        weighty = [name for name, weight in self._settings.feedback.weights.items() if weight > 0]
        is_drawn = F.pmod(F.xxhash64(F.lit("backtest"), "key", "device"), F.lit(_DRAWS)) < share * _DRAWS
        is_asked = is_drawn & (F.col("time") >= start) & F.col("type").isin(weighty) & F.col("item_id").isNotNull()
        return people.withColumn("is_asked", is_asked)

    def groups(self) -> dict[str, str]:
        table = groups(self._users, self._settings.popular).toArrow()
        return dict(zip(table["user_id"].to_pylist(), table["group"].to_pylist(), strict=True))

    def catalogue(self) -> pa.Table:
        """Rows of the pool. A takedown counts from its time, and from the start if it has none."""
        taken_down = F.when(F.col("hidden"), F.coalesce(F.col("field_times")["hidden"], F.timestamp_seconds(F.lit(0))))
        dated = {"expires_at": F.least("expires_at", taken_down), "hidden": F.lit(False), "field_times": F.lit(None)}
        return _pool_rows(with_named_vectors(self._items, self._settings).withColumns(dated))

    def first_times(self, log: DataFrame) -> dict[int, float]:
        """Each item's earliest event."""
        firsts = (
            log.where(F.col("item_id").isNotNull()).groupBy(F.xxhash64("item_id")).agg(F.min(F.unix_seconds("time")))
        )
        return dict(zip(*(column.to_pylist() for column in firsts.toArrow().columns), strict=True))

    def events(self, log: DataFrame, day: date) -> pa.Table:
        """In order of time, which is in microseconds. `user_id` is the person's, and `device` the event's own."""
        rows = log.where((F.col("day") == day) & F.col("type").isin(list(self._settings.feedback.weights)))
        rows = rows.drop("day").withColumn("time", F.unix_micros("time"))
        table = rows.toArrow().sort_by([("time", "ascending"), ("key", "ascending"), ("device", "ascending")])
        return table.drop_columns([name for name in table.column_names if table[name].null_count == len(table) > 0])

    def feedback(self, day: date) -> Feedback:
        """With the lowest positive rating as the night before `day` finds it, if there are ratings by then."""
        config, ratings = self._settings.feedback, self._log.where((F.col("day") < day) & (F.col("type") == "rating"))
        return with_min_rating(ratings, config) if self._has_ratings and not ratings.isEmpty() else config

    def night(self, log: DataFrame, day: date, midnight: float) -> Night:
        """From the events before `day`, by the transforms of the nightly jobs."""
        settings, items, last = self._settings, self._items, day - timedelta(days=1)
        events = log.where(F.col("day") <= last)
        found = self.feedback(day)
        config = (
            found if found.min_rating is not None else found.model_copy(update={"min_rating": 0})
        )  # no query for it
        feedback = implicit_feedback(events, items if self._has_items else None, config, last).persist()
        stats = item_stats(feedback, settings.popular, last).persist()
        try:
            used = {name: each for name, each in settings.lists.items() if each.weight or name in self._named_lists}
            members = groups(self._users, settings.popular)
            of_groups = popular_lists(stats, feedback, items, members, settings.popular, last).where(
                F.col("list") == BY_GROUP
            )
            lists = of_groups.withColumnRenamed("key", "item_id")
            lists = lists.unionByName(item_lists(feedback, used, settings.blocks)) if used else lists
            lists = lists.select(
                "list", F.xxhash64("item_id").alias("anchor"), shelves.hashes(F.col("items")).alias("items"), "scores"
            )
            known = stats.join(items.select("item_id", "published_at", "hidden", "expires_at"), "item_id", "left")
            ranked = with_priority(known.withColumn("hidden", F.lit(False)), settings.pool, midnight)
            popular = stats.where(F.col("fans") > 0).sort(F.desc("fans"), "item_id").limit(_POPULAR)
            people = log.where((F.col("day") == day) & F.col("is_asked")).select("user_id").distinct()
            return Night(
                found,
                _pool_rows(ranked.select("item_id", "popularity", "priority")),
                lists.toArrow(),
                [row[0] for row in popular.select(F.xxhash64("item_id")).collect()],
                self._pasts(F.broadcast(people), events, feedback, config, last),
            )
        finally:
            feedback.unpersist()
            stats.unpersist()

    @property
    def _named_lists(self) -> set[str]:
        return Plans(self._settings).names("lists")

    def _pasts(
        self, people: DataFrame, events: DataFrame, feedback: DataFrame, config: Feedback, day: date
    ) -> dict[str, Past]:
        def theirs(rows: DataFrame) -> DataFrame:
            return rows.join(people, "user_id", "left_semi")

        settings, items, users = self._settings, self._items, theirs(self._users)
        events, profiles = theirs(events), PROFILES.empty(events.sparkSession)
        if self._has_items or self._has_follows:
            sums = interest_sums(events, items, config, settings.profiles, day)
            profiles = PROFILES.conform(strongest_interests(sums, users, self._present.owners, settings.profiles))
        words = events.where(F.lit(self._has_follows))
        met, barred = remembered(theirs(feedback), settings.seen, day), theirs(barred_items(words, items))
        rows = with_own_words(
            audience(met, barred, profiles, groups(users, settings.popular)), follows_and_blocks(words, items), users
        )
        values = person_values(settings.recommend.anchors)
        table = rows.select("user_id", *[value.alias(shelf.value) for shelf, value in values.items()]).toArrow()
        encoded = [shelves.encode(table[shelf.value].combine_chunks()) for shelf in values]
        return dict(zip(table["user_id"].to_pylist(), map(Past.of, *encoded), strict=True))


def _pool_rows(rows: DataFrame) -> pa.Table:
    rows = POOL.conform(rows.withColumn("hash", F.xxhash64("item_id")))
    seconds = {name: F.unix_micros(name) / 1e6 for name in ("published_at", "expires_at")}
    rows = rows.withColumns(seconds | {"field_times": F.lit(None).cast("map<string,double>")})
    return rows.select(POOL_SCHEMA.names).toArrow().cast(POOL_SCHEMA)
