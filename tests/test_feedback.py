import math
from datetime import UTC, date, datetime, timedelta

import pytest

from freshfeed.config import Feedback
from freshfeed.errors import FreshfeedError
from freshfeed.profiles import implicit_feedback, with_min_rating

DAY = date(2024, 3, 31)
END = datetime(2024, 4, 1, tzinfo=UTC)
SCHEMA = "user_id string, item_id string, type string, time timestamp, value double, watch_seconds double"


def event(kind, days_ago=0.001, value=None, seconds=None, item="A"):
    return item, kind, END - timedelta(days=days_ago), value, seconds


def strengths(spark, stories, **config):
    events = spark.createDataFrame([(name, *each) for name, story in stories.items() for each in story], SCHEMA)
    items = spark.createDataFrame([("A", 16.0), ("film", 6000.0)], "item_id string, duration_seconds double")
    return {row.user_id: row.strength for row in implicit_feedback(events, items, Feedback(**config), DAY).collect()}


def test_strength_of_each_story(spark):
    stories = {
        "three clicks count once": ([event("click", day) for day in (1, 2, 3)], 1),
        "the strongest action counts": ([event("click"), event("purchase"), event("like")], 5),
        "an impression is no positive": ([event("impression")], 0),
        "heartbeats are one watch": ([event("watch", seconds=s) for s in (5.0, 10.0, 15.0)], 2.5 + math.log10(15 / 16)),
        "a loop is one whole watch": ([event("watch", seconds=160.0)], 2.5),
        "a skip": ([event("watch", seconds=1.0)], 0),
        "a long look at a long film": ([event("watch", seconds=120.0, item="film")], 1.5),
        "no duration": ([event("watch", seconds=30.0, item="new")], 2.5 + math.log10(0.5)),
        "no seconds": ([event("watch")], 1.5),
        "a dislike outweighs": ([event("like", 3), event("dislike", 2), event("watch", 1, seconds=16.0)], -3),
        "a like takes a dislike back": ([event("dislike", 2), event("like", 1)], 3),
        "a low rating": ([event("click"), event("rating", value=3.0)], 0),
        "a good rating": ([event("rating", 2, value=1.0), event("rating", value=3.5)], 3),
        "a configured type": ([event("cart")], 4),
    }
    found = strengths(
        spark, {name: story for name, (story, _) in stories.items()}, half_life_days=None, weights={"cart": 4}
    )
    assert found == pytest.approx({name: expected for name, (_, expected) in stories.items()})


def test_decay_window_and_no_future(spark):
    stories = {str(age): [event("click", age)] for age in (-0.001, 10, 20, 200, 400)}
    found = strengths(spark, stories, half_life_days=10, window_days=300)
    assert found == pytest.approx({"10": 0.5, "20": 0.25, "200": 2**-10})


@pytest.mark.parametrize(("ratings", "lowest"), [([0, 1], 0.7), ([1, 4, 5], 3.5), ([2, 9], 7), ([4] * 200 + [99], 3.5)])
def test_the_rating_scale_comes_from_the_log(spark, ratings, lowest):
    events = spark.createDataFrame([("u", *event("rating", value=float(each))) for each in ratings], SCHEMA)
    assert with_min_rating(events, Feedback()).min_rating == pytest.approx(lowest)


def test_a_missing_column_is_named(spark):
    with pytest.raises(FreshfeedError, match="no column type"):
        implicit_feedback(spark.createDataFrame([("u", "A")], "user_id string, item_id string"), None, Feedback(), DAY)
