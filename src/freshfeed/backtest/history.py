"""The stored log as the backtest reads it: each day's events, and what the night before it would have published."""

from collections.abc import Mapping
from datetime import UTC, date, datetime, time, timedelta
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.backtest.lessons import Lesson, Traffic
from freshfeed.batch import shelves
from freshfeed.batch.filling import person_values, with_own_words
from freshfeed.batch.list_job import lessons_in
from freshfeed.batch.night import Present
from freshfeed.batch.serving_tables import with_named_vectors
from freshfeed.builder.build import Builder
from freshfeed.config import Feedback, Settings
from freshfeed.feed.plans import Plans
from freshfeed.frames import end_of
from freshfeed.lake import EVENTS, POOL, PROFILES
from freshfeed.lists import audience, barred_items, item_stats, popular_lists
from freshfeed.lists.audience import follows_and_blocks, remembered
from freshfeed.lists.every import Material, every_list
from freshfeed.lists.priority import with_priority
from freshfeed.live.hashing import Keys, Records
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
from freshfeed.training.arrays import fact_columns
from freshfeed.training.join import labelled

_DRAWS, _POPULAR = 10**6, 2000


class Night(NamedTuple):
    feedback: Feedback
    stats: pa.Table  # rows of the pool, for the items that the log has named so far
    lists: pa.Table  # as `write_hot_lists` takes them
    popular: Keys  # hashes of the items with the most fans
    pasts: dict[str, Past]  # of the people who are asked for until the next night
    builder: Builder | None
    sequences: dict[str, dict[str, Records]]
    later_items: list[dict[str, Any]]  # for the builder: writes of those that come until the next night, in order


class Day(NamedTuple):
    date: date
    midnight: float
    events: pa.Table
    night: Night | None  # unless the last one stands
    labels: pa.Table | None  # the samples of its impressions, without their features


class History:
    def __init__(self, spark: SparkSession, settings: Settings) -> None:
        self._present = present = Present(spark, settings)
        self.settings, self._log = settings, present.log(present.lake.version(EVENTS))
        # Imported interests may have been learnt later, and an item's undated fields say nothing of its age.
        self._users = present.users.withColumn("interests", F.lit(None).cast("map<string,double>"))
        self._items = present.items.localCheckpoint()
        self._lessons = lessons_in(present.lake)
        self._has_items = not self._items.isEmpty()
        tallies = self._log.groupBy("day", "type").count().collect()
        types = {row.type for row in tallies}
        self._has_follows, self._has_ratings = bool(types & {"follow", "block"}), "rating" in types
        self._weighty = [name for name, weight in settings.feedback.weights.items() if weight > 0]
        self.counts: dict[date, int] = {}
        self.traffic: dict[date, Traffic] = {}
        for day, kind, count in tallies:
            self.counts[day] = self.counts.get(day, 0) + count
            impressions, positives = self.traffic.get(day, (0, 0))
            self.traffic[day] = Traffic(
                impressions + count * (kind == "impression"), positives + count * (kind in self._weighty)
            )

    @property
    def has_times(self) -> bool:
        return len(self.counts) > 1 or bool(self._log.agg(F.min("time") < F.max("time")).collect()[0][0])

    def thin(self, user_share: float, most_items: int) -> None:
        """Leave the other users and items out. Both are drawn blindly, since any merit could be a later one."""
        if user_share < 1:
            is_kept = _draw("kept", "user_id") < user_share
            self._log, self._users = self._log.where(is_kept), self._users.where(is_kept)
        if (count := self._items.count()) > most_items:
            is_kept = F.col("item_id").isNull() | (_draw("kept", "item_id") < most_items / count)
            self._log, self._items = self._log.where(is_kept), self._items.where(is_kept)

    def asked(self, start: datetime, end: datetime, share: float, taught: Mapping[date, Lesson]) -> DataFrame:
        """The log before `end`, by person. It says whether a page `is_asked` for before a positive, and whether a
        sample `is_taught` from a positive or an impression.
        """
        log = self._people.where((F.col("day") <= end.date()) & (F.col("time") < end))
        draw, is_positive = _draw("backtest", "key", "device"), F.col("type").isin(self._weighty)
        is_taught = F.when(F.col("item_id").isNull(), False)
        for day, lesson in taught.items():
            of_impressions = (F.col("type") == "impression") & (_draw("taught", "user_id") < lesson.share)
            of_positives = is_positive & (draw < lesson.share)
            is_taught = is_taught.when(F.col("day") == day, of_impressions if lesson.has_impressions else of_positives)
        is_asked = (draw < share) & (F.col("time") >= start) & is_positive & F.col("item_id").isNotNull()
        return log.withColumns({"is_asked": is_asked, "is_taught": is_taught.otherwise(False)})

    def day(self, log: DataFrame, day: date, last: date | None, has_labels: bool) -> Day:
        """With the night before it, if that is to serve until a `last` day."""
        midnight = midnight_of(day).timestamp()
        night = self._night(log, day, last, midnight) if last else None
        return Day(day, midnight, self._events(log, day), night, self._labels(log, day) if has_labels else None)

    @property
    def _people(self) -> DataFrame:
        return merge_aliases(self._log.withColumn("device", F.col("user_id")), self._present.owners)

    def _labels(self, log: DataFrame, day: date) -> pa.Table:
        """By the stream's join, with each impression as a page of its own."""
        settings, objectives = self.settings, self.settings.trained_objectives
        shown = log.where((F.col("day") == day) & F.col("is_taught"))
        name = F.concat_ws("/", "key", "device").alias("request_id")
        pages = shown.select(name, "user_id", "item_id", "time", "scene", "position")
        last = day + timedelta(days=1 + max(each.window_minutes for each in objectives.values()) // 1440)
        events = self._people.where(F.col("day").between(day, last)).withColumn(
            "request_id", F.lit(None).cast("string")
        )
        settings = settings.with_min_rating(self.feedback(day).min_rating)
        samples = labelled(pages, events, self._items if self._has_items else None, settings, objectives)
        samples = samples.where(F.coalesce(F.col("position") <= settings.samples.max_position, F.lit(True)))
        return samples.select("request_id", *fact_columns(list(objectives), "user_id")).toArrow()

    def groups(self) -> dict[str, str]:
        table = groups(self._users, self.settings.popular).toArrow()
        return dict(zip(table["user_id"].to_pylist(), table["group"].to_pylist(), strict=True))

    @cached_property
    def catalogue(self) -> pa.Table:
        """Rows of the pool. A takedown counts from its time, and from the start if it has none."""
        taken_down = F.when(F.col("hidden"), F.coalesce(F.col("field_times")["hidden"], F.timestamp_seconds(F.lit(0))))
        dated = {"expires_at": F.least("expires_at", taken_down), "hidden": F.lit(False), "field_times": F.lit(None)}
        return _pool_rows(with_named_vectors(self._items, self.settings).withColumns(dated))

    @property
    def published_times(self) -> dict[int, float]:
        dated = self.catalogue.filter(self.catalogue["published_at"].is_valid())
        return dict(zip(dated["hash"].to_pylist(), dated["published_at"].to_pylist(), strict=True))

    def first_times(self, log: DataFrame) -> dict[int, float]:
        """Each item's earliest event."""
        firsts = (
            log.where(F.col("item_id").isNotNull()).groupBy(F.xxhash64("item_id")).agg(F.min(F.unix_seconds("time")))
        )
        return dict(zip(*(column.to_pylist() for column in firsts.toArrow().columns), strict=True))

    def _events(self, log: DataFrame, day: date) -> pa.Table:
        """In order of time, which is in microseconds. `user_id` is the person's, and `device` the event's own."""
        rows = log.where((F.col("day") == day) & F.col("type").isin(list(self.settings.feedback.weights)))
        rows = rows.drop("day").withColumn("time", F.unix_micros("time"))
        table = rows.toArrow().sort_by([("time", "ascending"), ("key", "ascending"), ("device", "ascending")])
        return table.drop_columns([name for name in table.column_names if table[name].null_count == len(table) > 0])

    def feedback(self, day: date) -> Feedback:
        """With the lowest positive rating as the night before `day` finds it, if there are ratings by then."""
        config, ratings = self.settings.feedback, self._log.where((F.col("day") < day) & (F.col("type") == "rating"))
        return with_min_rating(ratings, config) if self._has_ratings and not ratings.isEmpty() else config

    def _night(self, log: DataFrame, day: date, until: date, midnight: float) -> Night:
        """From the events before `day`, by the transforms of the nightly jobs."""
        settings, items, last = self.settings, self._items, day - timedelta(days=1)
        events = log.where(F.col("day") <= last)
        found = self.feedback(day)
        config = (
            found if found.min_rating is not None else found.model_copy(update={"min_rating": 0})
        )  # no query for it
        feedback = implicit_feedback(events, items if self._has_items else None, config, last).persist()
        stats = item_stats(feedback, settings.popular, last).persist()
        try:
            used = [name for name, each in settings.lists.items() if each.weight or name in self._named_lists]
            material = Material(last, feedback, events, items, self._lessons.get("served"), self._lessons.get("labels"))
            rated = settings.with_min_rating(config.min_rating)
            made = every_list(material.as_it_was(), rated, {*used, *self._named_lists})
            wanted = log.where(F.col("day").between(day, until) & (F.col("is_asked") | F.col("is_taught")))
            people, lists = wanted.select("user_id").distinct(), made.rows
            if personal := [name for name in used if settings.lists[name].is_personal]:
                lists = lists.join(
                    people.select(F.col("user_id").alias("item_id"), F.lit(True).alias("is_asked")), "item_id", "left"
                )
                lists = lists.where(F.col("is_asked") | ~F.col("list").isin(personal)).drop("is_asked")
            members = groups(self._users, settings.popular)
            of_groups = popular_lists(stats, feedback, items, members, settings.popular, last).where(
                F.col("list") == BY_GROUP
            )
            lists = lists.unionByName(of_groups.withColumnRenamed("key", "item_id"))
            lists = lists.select(
                "list", F.xxhash64("item_id").alias("anchor"), shelves.hashes(F.col("items")).alias("items"), "scores"
            )
            known = stats.join(items.select("item_id", "published_at", "hidden", "expires_at"), "item_id", "left")
            ranked = with_priority(known.withColumn("hidden", F.lit(False)), settings.pool, midnight)
            popular = stats.where(F.col("fans") > 0).sort(F.desc("fans"), "item_id").limit(_POPULAR)
            return Night(
                found,
                _pool_rows(ranked.select("item_id", "popularity", "priority")),
                lists.toArrow(),
                np.array([row[0] for row in popular.select(F.xxhash64("item_id")).collect()], np.int64),
                self._pasts(F.broadcast(people), events, feedback, config, last),
                made.builder,
                made.sequences,
                self._published_between(midnight, end_of(until)) if made.builder else [],
            )
        finally:
            feedback.unpersist()
            stats.unpersist()

    def _published_between(self, start: float, end: float) -> list[dict[str, Any]]:
        at = F.unix_micros("published_at") / 1e6
        rows = self._items.where((at > start) & (at <= end)).withColumns({"published_at": at, "updated_at": at})
        return list(
            rows.drop("hidden", "expires_at", "field_times").sort("published_at", "item_id").toArrow().to_pylist()
        )

    @cached_property
    def _named_lists(self) -> set[str]:
        """And vectors."""
        plans = Plans(self.settings)
        return plans.names("lists") | plans.names("queries") | plans.names("sequence")

    def _pasts(
        self, people: DataFrame, events: DataFrame, feedback: DataFrame, config: Feedback, day: date
    ) -> dict[str, Past]:
        def theirs(rows: DataFrame) -> DataFrame:
            return rows.join(people, "user_id", "left_semi")

        settings, items, users = self.settings, self._items, theirs(self._users)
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


def midnight_of(day: date) -> datetime:
    return datetime.combine(day, time(), UTC)


def _draw(salt: str, *columns: str) -> Column:
    return F.pmod(F.xxhash64(F.lit(salt), *columns), F.lit(_DRAWS)) / _DRAWS
