"""Offline evaluation: build from the training events with the nightly transforms, and score on the test events."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import date, datetime
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.candidates import ranked
from freshfeed.batch.exclusions import read_log
from freshfeed.batch.list_job import lessons_in
from freshfeed.batch.night import owners_of
from freshfeed.config import Popular, Settings
from freshfeed.config.inputs import Input
from freshfeed.errors import FreshfeedError
from freshfeed.evaluation import METRICS, user_metrics, with_only
from freshfeed.events import RECOMMENDATIONS
from freshfeed.frames import flat, utc_day
from freshfeed.ingest.tables import read_input
from freshfeed.lake import ITEMS, PROFILES, USERS, Lake
from freshfeed.lists import audience, barred_items, item_stats, popular_lists, top_n
from freshfeed.lists.audience import copies_met, families_of
from freshfeed.lists.every import Material, every_list
from freshfeed.profiles import (
    groups,
    implicit_feedback,
    interest_sums,
    merge_aliases,
    strongest_interests,
    with_min_rating,
)

Scores = dict[str, float]


def evaluate(
    train: DataFrame,
    test: DataFrame,
    settings: Settings,
    k: int,
    items: DataFrame | None = None,
    users: DataFrame | None = None,
    other: DataFrame | None = None,
    served: DataFrame | None = None,
    labels: DataFrame | None = None,
    alone: Sequence[str] = (),
) -> dict[str, Scores]:
    """Metrics at k for `feed`, for `popular`, and for `other`, another system's recommendations, if given.

    A user's relevant items are their positives in `test` that they had not met in `train`. Each of the lists
    named in `alone` is also scored by itself, as `list NAME`.
    """
    singles = {f"list {name}": with_only(settings, name) for name in alone}
    data = Prepared.of(train, test, settings, items, users, served, labels)
    used = [name for name, each in settings.lists.items() if each.weight or name in alone]
    lists = every_list(data.material, data.settings, used).rows.localCheckpoint()
    people = data.people(lists).localCheckpoint()
    popular = data.popular(settings.popular).localCheckpoint() if alone else data.popular(settings.popular)
    recommenders = {
        **{name: top_n(people, lists, popular, each, k) for name, each in ({"feed": settings} | singles).items()},
        "popular": _most_popular(item_stats(data.material.feedback, settings.popular, data.material.day), people, k),
    }
    if other is not None:
        recommenders["other"] = ranked(merge_aliases(other, data.owners))
    return {name: data.truth.score(rows, k) for name, rows in recommenders.items()}


@dataclass(frozen=True)
class Prepared:
    """What a night would make of the training events, but for the lists; and what the test events say."""

    settings: Settings
    material: Material
    truth: "Truth"
    profiles: DataFrame
    members: DataFrame
    owners: DataFrame

    @classmethod
    def of(
        cls,
        train: DataFrame,
        test: DataFrame,
        settings: Settings,
        items: DataFrame | None = None,
        users: DataFrame | None = None,
        served: DataFrame | None = None,
        labels: DataFrame | None = None,
    ) -> "Prepared":
        spark = train.sparkSession
        items = ITEMS.empty(spark) if items is None else ITEMS.conform(items)
        users = USERS.empty(spark) if users is None else USERS.conform(users)
        owners = owners_of(users)
        train, test = merge_aliases(train, owners), merge_aliases(test, owners)
        settings = settings.model_copy(update={"feedback": with_min_rating(train, settings.feedback)})
        day = _last_day(train, "training")
        # Each of these is read several times. A local checkpoint is freed with its last reference, unlike a cache.
        feedback = implicit_feedback(train, items, settings.feedback, day).localCheckpoint()
        whole_test = settings.feedback.model_copy(update={"window_days": None})
        liked = implicit_feedback(test, items, whole_test, _last_day(test, "test")).where(F.col("strength") > 0)
        relevant = (
            liked.join(feedback, ["user_id", "item_id"], "left_anti")
            .groupBy("user_id")
            .agg(F.collect_list("item_id").alias("relevant"))
        )
        truth = Truth.of(
            relevant.localCheckpoint(), train.select("user_id", "item_id").union(test.select("user_id", "item_id"))
        )
        sums = interest_sums(train, items, settings.feedback, settings.profiles, day)
        profiles = PROFILES.conform(strongest_interests(sums, users, owners, settings.profiles))
        material = Material(day, feedback, train, items, served, labels).as_it_was()
        return cls(settings, material, truth, profiles, groups(users, settings.popular), owners)

    def popular(self, config: Popular) -> DataFrame:
        day, feedback, _, items, *_ = self.material
        return popular_lists(item_stats(feedback, config, day), feedback, items, self.members, config, day)

    def people(self, lists: DataFrame) -> DataFrame:
        """The audience, of those who are scored."""
        _, feedback, train, items, *_ = self.material
        barred = barred_items(train, items).unionByName(copies_met(feedback, families_of(lists)))
        people = audience(feedback, barred, self.profiles, self.members)
        return self.truth.relevant.select("user_id").join(people, "user_id", "left")


def split_lake(spark: SparkSession, settings: Settings, cut: datetime) -> dict[str, DataFrame]:
    """The arguments of `evaluate` for a cut of the imported log."""
    lake = Lake(spark, settings)
    events = read_log(lake)
    before = F.col("time") < cut
    # A user's imported interests may have been learnt after the cut.
    users = lake.read(USERS).drop("interests")
    tables = {"train": events.where(before), "test": events.where(~before), "items": lake.read(ITEMS), "users": users}
    return tables | lessons_in(lake)


def read_recommendations(spark: SparkSession, table: str) -> tuple[DataFrame, dict[str, str]]:
    """Another system's rows, from a catalog table or from a folder or URL of Delta or Parquet."""
    origin = Input(path=table) if "/" in table or Path(table).exists() else Input(table=table)
    return read_input(spark, table, origin, RECOMMENDATIONS, ())


@dataclass(frozen=True)
class Truth:
    relevant: DataFrame  # `user_id`, and their `relevant` items
    items: DataFrame  # every `item_id` of the log
    skipped_users: int

    @classmethod
    def of(cls, relevant: DataFrame, log: DataFrame) -> "Truth":
        if not (scored := relevant.count()):
            raise FreshfeedError(
                "The test events hold no positive that is new to its user, so there is nothing to score."
            )
        items = log.select("item_id").dropna().distinct().localCheckpoint()
        return cls(relevant, items, log.select("user_id").distinct().count() - scored)

    def score(self, recommendations: DataFrame, k: int) -> Scores:
        """Means over all users with a relevant item; one with no list scores 0. Takes `user_id`, `rank`, `item_id`."""
        shown = recommendations.where(F.col("rank") <= k).join(self.relevant, "user_id", "left_semi").localCheckpoint()
        pairs = self.relevant.select("user_id", F.explode("relevant").alias("item_id"))
        hits = shown.join(pairs, ["user_id", "item_id"]).groupBy("user_id").agg(F.collect_list("rank").alias("ranks"))
        per_user = self.relevant.join(hits, "user_id", "left").select("ranks", F.size("relevant").alias("relevant"))
        metrics = per_user.mapInArrow(partial(_metrics, k=k), ", ".join(f"{name} double" for name in METRICS))
        *means, users = metrics.agg(*map(F.avg, METRICS), F.count("*")).collect()[0]
        coverage = self.items.join(shown, "item_id", "left_semi").count() / self.items.count()
        return dict(zip(METRICS, means, strict=True)) | {
            "coverage": coverage,
            "users": users,
            "skipped_users": self.skipped_users,
        }


def _last_day(events: DataFrame, name: str) -> date:
    day: date | None = events.agg(F.max(utc_day(F.col("time")))).collect()[0][0]
    if day is None:
        raise FreshfeedError(f"There are no {name} events.")
    return day


def _most_popular(stats: DataFrame, people: DataFrame, k: int) -> DataFrame:
    """The usual baseline: the items with the most fans in all the training events, less those that the user met."""
    met = F.coalesce("items", F.array())
    longest = people.agg(F.max(F.size(met))).collect()[0][0]
    best = stats.where(F.col("fans") > 0).sort(F.desc("fans"), "item_id").limit(k + longest)
    ranking = best.agg(F.sort_array(F.collect_list(F.struct(-F.col("fans"), "item_id")))["item_id"].alias("ranking"))
    unmet = F.array_except(F.slice("ranking", 1, k + F.size(met)), met)
    rows = people.crossJoin(ranking).select("user_id", F.posexplode(F.slice(unmet, 1, k)).alias("place", "item_id"))
    return rows.withColumn("rank", F.col("place") + 1)


def _metrics(batches: Iterator[pa.RecordBatch], k: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        lengths, ranks = flat(batch["ranks"])
        hits = np.zeros((len(batch), k), np.bool_)
        hits[np.repeat(np.arange(len(batch)), lengths), ranks.to_numpy() - 1] = True
        yield pa.record_batch(user_metrics(hits, batch["relevant"].to_numpy()))
