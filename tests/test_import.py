import os
import signal
import subprocess
import sys
import time
from datetime import UTC, date, datetime

import pytest
from chispa import assert_df_equality
from pyspark.sql import functions as F

from freshfeed.errors import FreshfeedError
from freshfeed.lake import EVENTS, ITEMS, QUARANTINE, USERS

HEADER = "user_id,item_id,type,time"


def stored(home, table, *columns):
    return sorted(tuple(row) for row in home.lake.read(table).select(*columns).collect())


def test_importing_again_changes_nothing(home):
    rows = [("u", "A", "click", f"2024-03-01 10:0{minute}:00") for minute in range(3)]
    rows += [("u", "B", "click", "2024-03-02"), ("u", "B", "click", "2024-03-02"), ("u", "B", "click", "2099-01-01")]
    file = home.table("log.csv", HEADER, rows)
    first = home.json("import", "events", file)
    assert (first["rows"], first["rejected"], first["stored"]) == (6, 1, 4)
    assert first["reasons"] == {"time is in the future": 1}
    before = [stored(home, table, "*") for table in (EVENTS, QUARANTINE)]
    # The same events with their columns in another order, and one that is empty.
    again = home.table("again.csv", "scene,time,type,item_id,user_id", [("", *row[::-1]) for row in rows[:5]])
    assert [home.json("import", "events", each)["stored"] for each in (file, again)] == [0, 0]
    assert [stored(home, table, "*") for table in (EVENTS, QUARANTINE)] == before
    assert sorted(path.name for path in (home.path / "lake/events").glob("day=*")) == [
        "day=2024-03-01",
        "day=2024-03-02",
    ]


def test_one_instant_and_one_event_id_count_once(home):
    spellings = ["2024-03-01T23:30:00Z", "2024-03-02T07:30:00+08:00", 1709335800, 1709335800000]
    events = [{"user_id": "u", "item_id": "A", "type": "click", "time": each} for each in spellings]
    resent = [
        {"event_id": "e1", "user_id": "u", "item_id": "B", "type": "like", "time": each}
        for each in (1709335801, 1709339000)
    ]
    assert home.load("events", events + resent)["stored"] == 2
    assert home.load("events", resent[1:])["stored"] == 0
    day = date(2024, 3, 1)
    assert stored(home, EVENTS, "item_id", F.unix_seconds("time"), "day") == [
        ("A", 1709335800, day),
        ("B", 1709335801, day),
    ]


def test_flags_become_events(home):
    file = home.table(
        "log.csv", "user_id,video_id,time_ms,is_click,play_time_ms", [(1, 2, 1.7e12, 1, 1500), (1, 3, 1.7e12, 0, 0)]
    )
    home.run("import", "events", file, "--flag", "click=is_click", "--flag", "watch=play_time_ms")
    expected = [("2", "click", None), ("2", "impression", None), ("2", "watch", 1.5), ("3", "impression", None)]
    assert stored(home, EVENTS, "item_id", "type", "watch_seconds") == expected


def test_a_dry_run_and_a_refused_file_change_nothing(home):
    good = home.table("good.csv", HEADER, [("u", "A", "click", "2024-03-01"), ("u", "", "click", "2024-03-05")])
    shown = home.run("import", "events", good, "--dry-run").out
    assert "From 2024-03-01 00:00:00 to 2024-03-01 00:00:00 UTC" in shown
    assert "1 x no item_id" in shown
    assert "bad.csv" in home.run("import", "events", good, home.write("bad.csv", "a,b\n1,2\n"), code=1).err
    hopeless = home.table("all.csv", HEADER, [("u", "A", "click", "soon")])
    assert "time is not a date" in home.run("import", "events", hopeless, code=1).err
    assert not list(home.path.glob("lake/*/*"))


def test_sampling_keeps_whole_histories(home):
    file = home.table("log.csv", "user_id,item_id", [(user, item) for user in range(400) for item in range(3)])
    home.run("import", "events", file, "--sample-users", 0.25)
    counts = [row["count"] for row in home.lake.read(EVENTS).groupBy("user_id").count().collect()]
    assert set(counts) == {3}
    assert 70 < len(counts) < 130


@pytest.mark.parametrize("batches", [[[3, 2, 1]], [[3], [2], [1]]], ids=["one batch", "three"])
def test_each_field_takes_its_latest_value(home, batches):
    versions = {
        1: {"title": "one", "hidden": True, "lang": "en", "tags": ["x"], "vectors": {"image": [0.5, 1]}},
        2: {"title": "two", "lang": "de", "rights": "eu"},
        3: {"title": "three", "rights": "world"},
    }
    for batch in batches:
        home.load("items", [{"item_id": "A", "updated_at": f"2024-03-0{t}", **versions[t]} for t in batch])
    [item] = home.lake.read(ITEMS).collect()
    assert (item.title, item.hidden, item.tags, item.vectors) == ("three", True, ["x"], {"image": [0.5, 1]})
    assert item.attributes == {"lang": "de", "rights": "world"}
    assert item.updated_at.astimezone(UTC) == datetime(2024, 3, 3, tzinfo=UTC)


def test_undated_writes_apply_in_order_and_keep_a_takedown(home):
    home.load("items", [{"item_id": "A", "hidden": True}, {"item_id": "B"}])
    sync = [{"item_id": "A", "title": "z first"}, {"item_id": "A", "title": "a second"}]
    home.load("items", sync)
    once = stored(home, ITEMS, "*")
    assert stored(home, ITEMS, "item_id", "title", "hidden") == [("A", "a second", True), ("B", None, None)]
    home.load("items", sync)
    assert stored(home, ITEMS, "*") == once


@pytest.mark.long
def test_a_killed_import_is_simply_run_again(home):
    rows = [(n % 997, n, "click", 1_700_000_000 + 20 * n) for n in range(100_000)]
    file = home.table("log.csv", HEADER, [*rows, ("u", "", "click", 1_700_000_000)])
    command = [
        sys.executable,
        "-c",
        "from freshfeed.cli import main; main()",
        "--home",
        home.path,
        "import",
        "events",
        file,
    ]
    env = os.environ | {"TMPDIR": str(home.folder)}
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.DEVNULL, env=env) as victim:
        while victim.poll() is None and not list(home.path.glob("lake/events/day=*/*.parquet")):
            time.sleep(0.01)
        os.killpg(victim.pid, signal.SIGKILL)
    assert home.lake.read(EVENTS).count() == 0
    home.run("import", "events", file)
    assert home.lake.read(EVENTS).agg(F.count("*"), F.count_distinct("item_id")).collect()[0][:] == (100_000, 100_000)
    assert home.lake.read(QUARANTINE).count() == 1


@pytest.fixture
def team_rows(spark):
    return spark.sql("""
        SELECT named_struct('id', who) AS user, named_struct('video', named_struct('id', what)) AS payload,
               timestamp_micros(micros) AS happened, liked, 'tv' AS device, dt
        FROM VALUES (7L, '007', 1709251200000001L, true, '2024-03-01'),
                    (7L, 'b', 1709337600000000L, false, '2024-03-02'),
                    (8L, NULL, 1709337600000000L, false, '2024-03-02') AS t(who, what, micros, liked, dt)""")


COLUMNS = {
    "user_id": "user.id",
    "item_id": "payload.video.id",
    "type": "'click'",
    "time": "happened",
    "context.device": "device",
}


@pytest.mark.parametrize("origin", ["table", "query", "parquet", "delta"])
def test_an_input_passes_the_same_validation_as_a_file(home, team_rows, origin):
    if origin in ("table", "query"):
        team_rows.write.mode("overwrite").saveAsTable("team_clicks")
        where = {"table": "team_clicks"} if origin == "table" else {"query": "SELECT * FROM team_clicks"}
    else:
        team_rows.write.format(origin).partitionBy("dt").save(str(home.folder / "clicks"))
        where = {"path": str(home.folder / "clicks"), "day": "dt"}
    home.configure(inputs={"clicks": {**where, "columns": COLUMNS, "flags": {"like": "liked"}}})
    assert home.json("import", "events", "--input", "clicks", "--to", "2024-03-01")["stored"] == 2
    summary = home.json("import", "events", "--input", "clicks")
    assert (summary["stored"], summary["reasons"]) == (1, {"no item_id": 1})
    assert stored(home, EVENTS, "user_id", "item_id", "type", F.unix_micros("time"), "context.device") == [
        ("7", "007", "click", 1709251200000001, "tv"),
        ("7", "007", "like", 1709251200000001, "tv"),
        ("7", "b", "click", 1709337600000000, "tv"),
    ]
    assert (
        home.json("import", "events", home.table("same.csv", HEADER, [(7, "b", "click", "2024-03-02")]))["stored"] == 0
    )


def test_an_input_of_users_with_typed_columns(home, spark):
    query = "SELECT 1 AS user_id, array('d1', 'd2') AS aliases, map('jazz', 2) AS interests, 31 AS years"
    home.configure(inputs={"people": {"kind": "users", "query": query, "columns": {"attributes.age": "years"}}})
    home.run("import", "users", "--input", "people")
    expected = spark.createDataFrame(
        [("1", ["d1", "d2"], {"jazz": 2.0}, {"age": "31"})],
        "user_id string, aliases array<string>, interests map<string,double>, attributes map<string,string>",
    )
    assert_df_equality(
        home.lake.read(USERS).select(expected.columns), expected, ignore_nullable=True, ignore_metadata=True
    )


def test_a_wrong_input_names_the_cause(home):
    home.configure(
        inputs={
            "clicks": {"query": "SELECT 1 AS user_id, 2 AS item_id", "columns": {"type": "'click'", "time": "tiem"}}
        }
    )
    assert "`tiem`" in home.run("import", "events", "--input", "clicks", code=1).err
    report = home.run("doctor", code=1).out
    assert "`tiem`" in report
    assert report.count("FAILED") == 1


def test_a_table_of_another_format_is_refused(home, spark):
    spark.range(1).withMetadata("id", {"freshfeed.format": 2}).write.format("delta").save(home.lake.path(ITEMS))
    assert "format 2" in home.run("import", "items", home.write("items.csv", "id\nA\n"), code=1).err
    with pytest.raises(FreshfeedError, match="format 2"):
        home.lake.read(ITEMS)
