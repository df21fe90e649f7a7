import random
import shutil
from datetime import UTC, date, datetime

import pytest

from freshfeed.batch.night import Night, last_real_day
from freshfeed.batch.profile_sums import update_profile_sums
from freshfeed.config import Feedback, Profiles
from freshfeed.lake import PROFILE_SUMS
from freshfeed.profiles import alias_owners, interest_sums, strongest_interests


def test_sums_by_hand(spark):
    events = [
        ("A", None, "click", 1),
        ("A", None, "like", 1),  # the same day: one strength of 3, now one half-life old
        ("B", None, "click", 11),
        ("C", None, "dislike", 11),
        (None, "bo", "follow", 11),
        ("B", None, "purchase", 12),  # after the day
    ]
    events = spark.createDataFrame(
        [("u", *each[:3], datetime(2024, 3, each[3], 23, tzinfo=UTC)) for each in events],
        "user_id string, item_id string, author_id string, type string, time timestamp",
    )
    items = spark.createDataFrame(
        [("A", ["news"], ["x", "y"], "al"), ("B", ["news", "sport"], None, None), ("C", ["war"], [], None)],
        "item_id string, categories array<string>, tags array<string>, author_id string",
    )
    sums = interest_sums(events, items, Feedback(), Profiles(half_life_days=10), date(2024, 3, 11))
    assert {(row.kind, row.key): row.weight for row in sums.collect()} == {
        ("category", "news"): 2,
        ("category", "sport"): 0.5,
        ("category", "war"): -3,
        ("tag", "x"): 0.75,
        ("tag", "y"): 0.75,
        ("author", "al"): 1.5,
        ("author", "bo"): 3,
    }


def test_publishing_merges_devices_folds_in_interests_and_prunes(spark):
    sums = [("u", "a", 2.0), ("phone", "a", 2.0), ("phone", "b", 1.0), ("u", "disliked", -3.0)]
    sums = spark.createDataFrame(
        [(user, "category", *rest) for user, *rest in sums], "user_id string, kind string, key string, weight double"
    )
    users = spark.createDataFrame(
        [("u", ["phone"], {"category:c": 10.0}), ("new", None, {"jazz": 1.0, "author:al": 2.0})],
        "user_id string, aliases array<string>, interests map<string,double>",
    )
    profiles = strongest_interests(sums, users, alias_owners(users), Profiles(keep=2))
    assert {row.user_id: (row.categories, row.tags, row.authors) for row in profiles.collect()} == {
        "u": ({"a": 0.5, "c": 0.375}, {}, {}),
        "new": ({"jazz": 1}, {"jazz": 1}, {"al": 1}),
    }


def test_chains_rings_and_shared_devices(spark):
    claims = {"a": ["b", "tv"], "b": ["c"], "c": ["d", "c"], "z": ["tv"], "x": ["y", "t"], "y": ["x"]}
    users = spark.createDataFrame(list(claims.items()), "user_id string, aliases array<string>")
    assert dict(alias_owners(users).collect()) == {"b": "a", "c": "a", "d": "a", "y": "x", "t": "x"}


def test_folding_equals_a_rebuild(home):
    draw = random.Random(0)

    def add_events(*days):
        types = ["click", "watch", "like", "dislike", "impression"]
        events = [
            {"user_id": draw.randrange(8), "item_id": draw.randrange(12), "type": draw.choice(types)}
            | {"time": f"2024-03-0{day} 10:{minute:02}:00", "watch_seconds": draw.randrange(60)}
            for day in days
            for minute in range(40)
        ]
        home.load("events", events)

    def label(items):
        tags = [
            {"item_id": item, "tags": draw.sample("abcdef", 2), "duration_seconds": draw.randrange(20, 200)}
            for item in items
        ]
        home.load("items", tags)

    def update(day):
        said = update_profile_sums(Night(home.spark, home.settings, date(2024, 3, day)))
        return said, {row[:3]: row.weight for row in home.lake.read(PROFILE_SUMS).collect()}

    def check(day, expected):
        said, folded = update(day)
        assert said == expected
        night = Night(home.spark, home.settings, date(2024, 3, day))
        whole = interest_sums(night.events, night.items, Feedback(), home.settings.profiles, night.day)
        assert folded == pytest.approx({row[:3]: row.weight for row in whole.collect()}, abs=1e-9)
        assert len(folded) > 20

    add_events(1, 2, 3)
    label(range(10))
    check(2, "built from 2 days")
    check(3, "folded in 1 days and 0 changed items")
    check(3, "folded in 0 days and 0 changed items")
    add_events(1, 5)  # late events, and a gap
    label([0, 1, 11, 99])  # new labels, first labels, and an item with no events
    check(5, "folded in 2 days and 3 changed items")
    check(3, "built from 3 days")
    home.configure(profiles={"half_life_days": 2})
    check(5, "built from 4 days")
    shutil.rmtree(home.path / "lake/events")
    add_events(1, 2, 3, 5)
    check(5, "built from 4 days")


@pytest.mark.parametrize(
    ("counts", "last"),
    [([5000, 6000, 300, 4, 1, 2], 3), ([3, 1], 2), ([10_000, *[150] * 20], 21), ([1], 1)],
    ids=["stragglers", "tiny", "a site that shrank", "one day"],
)
def test_the_last_day_of_real_traffic(counts, last):
    assert last_real_day({date(2024, 3, day): count for day, count in enumerate(counts, 1)}) == date(2024, 3, last)
