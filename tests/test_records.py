"""The API reads, weighs and merges records in Python, and the lake in Spark. They must agree."""

import json
import random
from datetime import UTC, datetime

import pytest
from pyspark.sql import functions as F
from worlds import Site

from freshfeed.config import Feedback
from freshfeed.errors import FreshfeedError
from freshfeed.events import EVENTS, ITEMS
from freshfeed.ingest.records import merge_fields
from freshfeed.ingest.validation import validate
from freshfeed.lake import ITEMS as ITEMS_TABLE
from freshfeed.live.pool import Pool
from freshfeed.live.records import Checker, encoded, in_seconds
from freshfeed.live.user import WEIGHT_UNIT
from freshfeed.profiles.feedback import weighed

NOW = datetime(2024, 6, 1, tzinfo=UTC)
TYPES = Feedback().weights
CLICK = {"user_id": "u", "item_id": "i", "type": "click", "time": "2024-03-01T12:00:00Z"}
ODD = {
    "time": [
        1709294400,
        1709294400.25,
        "1709294400123",
        1709294400123456,
        1709294400123456789,
        20240301,
        0,
        -5,
        True,
        "2024-03-01",
        "2024-03-01 12:00",
        "2024-03-01T20:00:00.5+08:00",
        "1969-12-31",
        "2099-01-01",
        "10:00",
        "soon",
        None,
    ],
    "user_id": [7, "007", " padded ", " ", "x" * 513, "", None],
    "type": [" Click ", "clack", "rating", "search", None],
    "item_id": [None, 9007199254740993],
    "position": [3, 3.0, 3.5, "3", 2**31],
    "watch_seconds": [0, -1, "NaN", "1e400", "2.5"],
    "context": [{"a": 1, "b": "x", "c": [1, "y"], "d": True, "e": ""}, "text"],
}


def in_spark(spark, records, kind):
    """As a JSON Lines file is read: every value as text."""
    rows = [
        [each if isinstance(each := record.get(name), str | None) else json.dumps(each) for name in kind.forms]
        for record in records
    ]
    raw = spark.createDataFrame(
        [[*row, at] for at, row in enumerate(rows)],
        ", ".join([*(f"{name} string" for name in kind.forms), "_order long"]),
    )
    return validate(raw, kind, TYPES, NOW)


def test_the_api_and_import_read_an_event_alike(spark):
    given = [CLICK | {name: value} for name, values in ODD.items() for value in values]
    checker, accepted, reasons = Checker(EVENTS, TYPES), [], []
    for event in given:
        try:
            accepted.append(json.loads(encoded(checker.check(event, NOW))))
            reasons.append(None)
        except FreshfeedError as error:
            reasons.append(str(error).removesuffix(" of at most 1,000 entries").partition(" (")[0])
    imported, archived = (
        in_spark(spark, each, EVENTS).select(*EVENTS.forms, "reason").collect() for each in (given, accepted)
    )
    assert reasons == [row.reason for row in imported]
    assert archived == [row for row in imported if not row.reason]


def test_the_api_and_the_night_weigh_an_event_alike(spark):
    events = [CLICK | {"type": name, "value": value} for name in TYPES for value in (3, 4)]
    events += [
        CLICK | {"type": "watch", "item_id": item, "watch_seconds": seconds}
        for item in ("i", "long")
        for seconds in (0, 5, 6, 29, 30, 60, 999)
    ]
    site, checker = Site([{"item_id": "long", "duration_seconds": 600}]), Checker(EVENTS, TYPES)
    items = spark.createDataFrame([("long", 600.0)], "item_id string, duration_seconds double")
    dated = [event | {"time": 1_700_000_000 + at} for at, event in enumerate(events)]
    nightly = weighed(in_spark(spark, dated, EVENTS).drop("given"), items, Feedback()).sort("time").collect()
    live = [
        site.person((event["type"], event["item_id"], checker.check(event, NOW))).state.news[0]["value"]
        for event in dated
    ]
    assert [value / WEIGHT_UNIT for value in live] == pytest.approx(
        [row.weight for row in nightly], abs=1 / WEIGHT_UNIT
    )
    assert [value > 0 for value in live] == [row.weight > 0 for row in nightly]


def test_the_loader_and_the_lake_merge_items_alike(spark):
    draw, checker = random.Random(0), Checker(ITEMS, ())
    options = {
        "title": ["a", "b"],
        "hidden": [True, False],
        "tags": [[], ["x", "y"]],
        "attributes": [{"k": "1"}, {"K": "4"}, {"k": "2", "l": "3"}],
        "vectors": [{"k": [1.0]}, {"K": [2.0, 3.0]}, {"k": [], "l": [0.5]}],
    }
    writes = [
        {"item_id": f"v{draw.randrange(40)}", "updated_at": 1_700_000_000 + draw.randrange(4)}
        | {name: draw.choice(values) for name, values in options.items() if draw.random() < 0.5}
        for _ in range(200)
    ]
    pool = Pool(vector_names=["k", "l"])
    for at in range(0, len(writes), 7):
        pool.merge(in_seconds(checker.check(write, NOW)) for write in writes[at : at + 7])
    lake = merge_fields(ITEMS_TABLE.empty(spark), in_spark(spark, writes, ITEMS).where(F.col("reason").isNull()), ITEMS)
    lake = lake.withColumns(
        {name: F.transform_keys(name, lambda key, _: F.lower(key)) for name in ("attributes", "vectors")}
    )
    assert {each["item_id"]: [each.get(name) for name in options] for each in pool.edited()} == {
        row.item_id: [row[name] for name in options] for row in lake.collect()
    }
