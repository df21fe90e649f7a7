"""Files as people really save them give the clean file's rows, or a message that names the cause."""

import bz2
import gzip
import json
import tempfile
from datetime import UTC, datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from freshfeed.batch.importing import read_staged
from freshfeed.config import BUILT_IN_WEIGHTS
from freshfeed.errors import FreshfeedError
from freshfeed.events import EVENTS, ITEMS, USERS
from freshfeed.ingest.files import stage
from freshfeed.ingest.options import FileOptions
from freshfeed.ingest.validation import validate

NOW = datetime(2025, 1, 1, tzinfo=UTC)
CLEAN = "user_id,item_id,type,time,value\n007,a b,click,2024-03-14 10:00:00,\nü,7,purchase,2024-03-02 21:30:00,1234.5\n"
ROWS = [("007", "a b", "click", 1710410400, None), ("ü", "7", "purchase", 1709415000, 1234.5)]
OBJECTS = [dict(zip(["user_id", "item_id", "type", "time", "value"], row, strict=True)) for row in ROWS]
SEMICOLONS = CLEAN.replace(",", ";")


def times(first, second):
    return CLEAN.replace("2024-03-14 10:00:00", first).replace("2024-03-02 21:30:00", second)


@pytest.fixture
def read(spark, tmp_path):
    def read(content, name="log [1].csv", kind=EVENTS, **options):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        folder = Path(tempfile.mkdtemp(dir=tmp_path.parent))
        staged = stage([tmp_path / name], kind, FileOptions(**options), BUILT_IN_WEIGHTS, folder)
        return validate(read_staged(spark, staged), kind, BUILT_IN_WEIGHTS, NOW).sort(F.asc_nulls_last("_order"))

    return read


def events(rows):
    picked = rows.select("user_id", "item_id", "type", F.unix_seconds("time"), "value", "reason").collect()
    assert [row.reason for row in picked] == [None] * len(picked)
    return [tuple(row)[:-1] for row in picked]


SAME = {
    "clean": (CLEAN, {}),
    "mixed line ends": (CLEAN.replace("\n", "\r\n", 1).replace(",\n", ",\r"), {}),
    "byte-order mark": ("\ufeff" + CLEAN, {}),
    "tabs": (CLEAN.replace(",", "\t"), {}),
    "spaces and empty rows": (CLEAN.replace(",", ", ").replace("\n", "\n  \n,,,,\n"), {}),
    "title rows": ("User, exported today\n\nsep=,\n" + CLEAN, {}),
    "header twice": (CLEAN.replace("ü", CLEAN.splitlines()[0] + "\nü"), {}),
    "other names": (CLEAN.replace("user_id,item_id,type,time", "User ID,videoId,Action,TIMESTAMP"), {}),
    "capital types": (CLEAN.replace("click", "Click"), {}),
    "renamed type": (CLEAN.replace("purchase", "Buy"), {"renames": {"buy": "purchase"}}),
    "mapped": (CLEAN.replace("item_id", "thing"), {"mapping": {"item_id": "Thing"}}),
    "no header": (CLEAN.split("\n", 1)[1].replace(",", "::"), {"columns": CLEAN.splitlines()[0].split(",")}),
    "decimal comma": (SEMICOLONS.replace("1234.5", "1.234,5"), {}),
    "spaced thousands": (SEMICOLONS.replace("1234.5", "1\xa0234,5"), {}),
    "thousands comma": (CLEAN.replace("1234.5", '"1,234.5"'), {}),
    "n/a": (CLEAN.replace(":00,\n", ":00,N/A\n"), {}),
    "day first": (times("14/03/2024 10:00", "02/03/2024 21:30"), {}),
    "month first": (times("3/14/24 10:00 AM", "3/2/24 9:30 PM"), {}),
    "dots": (times("14.03.2024 10:00:00", "2.3.2024 21:30:00"), {}),
    "year first": (times("2024/03/14 10:00:00", "20240302213000"), {}),
    "month names": (times("14 Mar 2024 10:00", '"March 2, 2024 21:30"'), {}),
    "zones": (times("2024-03-14T18:00:00+08:00", "2024-03-02T21:30Z"), {}),
    "local time": (times("2024-03-14 06:00:00", "2024-03-02T16:30:00"), {"timezone": "America/New_York"}),
    "seconds and milliseconds": (times("1710410400", "1709415000000"), {}),
    "nanoseconds and a fraction": (times("1710410400000000000", "1709415000.0"), {}),
    "serial dates": (times("45365.416666667", "45353.895833333"), {"units": {"time": "spreadsheet"}}),
    "date and time apart": (
        times("2024-03-14,10:00:00", "2024-03-02,21:30:00").replace("time", "date,clock"),
        {"mapping": {"time": "date+clock"}},
    ),
    "cp1252": (CLEAN.encode("cp1252"), {"encoding": "cp1252"}),
    "gzip": (gzip.compress(CLEAN.encode()), {"name": "log.csv.GZ"}),
    "bzip2": (bz2.compress(CLEAN.encode()), {"name": "log.bz2"}),
    "json lines": ("\n \n".join(map(json.dumps, OBJECTS)).replace('"7"', "7"), {}),
    "json array": (json.dumps(OBJECTS, indent=2), {}),
    "nested json": (
        "\n".join(json.dumps(each | {"item_id": None, "on": {"id": each["item_id"]}}) for each in OBJECTS),
        {"mapping": {"item_id": "on.id"}},
    ),
}


@pytest.mark.parametrize(("content", "options"), SAME.values(), ids=SAME)
def test_gives_the_clean_rows(read, content, options):
    assert events(read(content, **options)) == ROWS


def test_parquet_keeps_types_and_nesting(read, tmp_path):
    table = {
        "user": [{"id": "007"}],
        "item_id": [12345678.0],
        "time": pa.array([1710410400_000_000], pa.timestamp("us", "Asia/Tokyo")),
        "value": [float("nan")],
    }
    pq.write_table(pa.table(table), tmp_path / "log [1].parquet")
    rows = read(None, "log [1].parquet", mapping={"user_id": "user.id"})
    assert events(rows) == [("007", "12345678", "click", 1710410400, None)]


def test_a_partition_folder_is_a_column(read, tmp_path):
    for kind in ("click", "dislike"):
        (tmp_path / "log" / f"type={kind}").mkdir(parents=True)
        (tmp_path / "log" / f"type={kind}" / "part-0.csv").write_text("user_id,item_id,value\nu,A,1\n")
    (tmp_path / "log" / "_SUCCESS").write_text("done")
    assert events(read(None, "log")) == [("u", "A", "click", 0, 1), ("u", "A", "dislike", 0, 1)]


def test_a_totals_row_is_no_item(read):
    rows = read("id,title,duration\ntotal,Total Recall,60\nA,,30\nTotal,,90\n", kind=ITEMS)
    assert [row.reason for row in rows.collect()] == [None, None, "a totals row"]


REFUSED = {
    "empty": ("", {}, "is empty"),
    "no header": ("1,2,3\n4,5,6\n", {}, "--columns"),
    "unknown item column": (CLEAN.replace("item_id", "thing_id"), {}, "--map item_id=thing_id"),
    "two item columns": ("user_id,video_id,product_id\n1,2,3\n", {}, "could be item_id"),
    "mapped column missing": (CLEAN, {"mapping": {"time": "when"}}, "no column 'when'"),
    "unknown field": (CLEAN, {"mapping": {"tiem": "time"}}, "no field 'tiem'"),
    "unnamed time": (CLEAN.replace("time", "when"), {}, "--map time=when"),
    "unnamed type": (CLEAN.replace("type", "what"), {}, "--map type=what"),
    "unknown type": (CLEAN, {"type": "view"}, "feedback.weights"),
    "ambiguous dates": (times("01/02/2024", "03/02/2024"), {}, "'01/02/2024'.*--date-order"),
    "mixed dates": (times("14/03/2024", "03/14/2024"), {}, "--date-order"),
    "ambiguous number": (SEMICOLONS.replace("1234.5", "1,234"), {}, "'1,234'.*--decimal"),
    "serial dates": (times("45365.4", "45353.9"), {}, "--unit time=spreadsheet"),
    "milliseconds": ("user_id,item_id,watch_time\n1,2,61802\n", {}, "--unit watch_seconds=ms"),
    "open quote": (CLEAN.replace("a b", '"a b'), {}, "quote is opened"),
    "other encoding": (CLEAN.encode("utf-16"), {}, "--encoding"),
    "cut gzip": (gzip.compress(CLEAN.encode())[:-30], {"name": "log.gz"}, "Cannot import .*log.gz"),
    "spreadsheet": (b"PK\x03\x04rest", {}, "spreadsheet"),
    "endless line": ("x" * 3_000_000, {}, "longer than the limit"),
    "no file": (None, {}, "no file named"),
}


@pytest.mark.parametrize(("content", "options", "message"), REFUSED.values(), ids=REFUSED)
def test_names_the_cause(read, content, options, message):
    with pytest.raises(FreshfeedError, match=message):
        read(content, **options)


def test_each_bad_row_has_its_reason(read):
    bad = {
        ",a,click,2024-03-14,": "no user_id",
        "u,,click,2024-03-14,": "no item_id",
        "u,a,click,,": "no time",
        "u,a,click,10:00:00,": "time is not a date or a Unix time",
        "u,a,click,2024-02-30,": "time is not a date or a Unix time",
        "u,a,click,2099-01-01,": "time is in the future",
        "u,a,click,0001-01-01,": "time is before 1970",
        "u,a,wink,2024-03-14,": "the type 'wink' is not in feedback.weights",
        "u,a,rating,2024-03-14,": "a rating with no value",
        "u,a,purchase,2024-03-14,inf": "value is not a number",
        f"u,{'x' * 513},click,2024-03-14,": "item_id is not an id of at most 512 characters",
        "u,a,click": "fewer values than the header has columns",
        "u,a,b,click,2024-03-14,1": "more values than the header has columns",
    }
    rows = read(CLEAN + "\n".join(bad)).select("reason", "record").collect()
    assert sorted(row.reason for row in rows[2:]) == sorted(bad.values())
    assert "u,a,b,click,2024-03-14,1" in [row.record for row in rows]


def test_a_broken_json_line_is_kept_as_a_reject(read):
    rows = read(json.dumps(OBJECTS[0]) + '\n{"user_id": "cut').select("reason", "record").collect()
    assert [tuple(row) for row in rows[1:]] == [("not a JSON object", '{"user_id": "cut')]


def test_ids_stay_exact(read):
    ids = ["0", "7", "007", "9007199254740993", "123456789012345678901234567890"]
    as_csv = read("user_id,item_id\n" + "\n".join(f"{each},{each}" for each in ids))
    lines = [f'{{"user_id": "{each}", "item_id": {json.dumps(each) if each == "007" else each}}}' for each in ids]
    for rows in (as_csv, read("\n".join(lines), "log.jsonl")):
        assert [(row.user_id, row.item_id) for row in rows.collect()] == list(zip(ids, ids, strict=True))


def test_item_lists_and_attributes(read):
    text = 'id,category,tags,duration_ms,Hidden,lang\n1,"Food, drink","a, b",1500,no,en\n2,A/V,"[\'c\']",,TRUE,\n'
    rows = read(text, kind=ITEMS).select("categories", "tags", "duration_seconds", "hidden", "attributes")
    assert [tuple(row) for row in rows.collect()] == [
        (["Food, drink"], ["a", "b"], 1.5, False, {"lang": "en"}),
        (["A/V"], ["c"], None, True, {}),
    ]


def test_user_interests_and_aliases(read):
    users = [
        {"user_id": "a", "interests": {"tag:x": 2}, "aliases": [7, "007"], "attributes": {"age": 30}, "city": "Lund"},
        {"user_id": "b", "interests": ["x", "y"]},
        {"user_id": "c", "interests": {"x": "much"}},
    ]
    a, b, c = read("\n".join(map(json.dumps, users)), kind=USERS).collect()
    assert (a.interests, a.aliases, a.attributes) == ({"tag:x": 2}, ["7", "007"], {"age": "30", "city": "Lund"})
    assert b.interests == {"x": 1, "y": 1}
    assert c.reason.startswith("interests is not")
