"""The sample join and the table `samples`, against real Spark, Delta and Kafka."""

import json
import os
import signal
import subprocess
import threading
import time
from datetime import UTC, datetime
from pathlib import Path
from types import SimpleNamespace

import pyarrow as pa
import pytest
from confluent_kafka.admin import AdminClient
from pyspark.sql import functions as F
from sample_traffic import CONFIG, DURATIONS, HOUR, expected_samples, features_message, matrix_of, traffic
from serving import FRESHFEED, eventually
from test_archive import send

from freshfeed.batch import archive, compaction
from freshfeed.batch.archived import record_archived
from freshfeed.batch.exclusions import Exclusion, add_exclusion
from freshfeed.batch.labelling import Labeller, label_closed, read_samples
from freshfeed.batch.nightly import import_inputs
from freshfeed.batch.turns import labelling_turn
from freshfeed.config import Settings
from freshfeed.eventlog import Topic
from freshfeed.frames import utc_day
from freshfeed.lake import DAY_SECONDS, EVENTS, ITEMS, QUARANTINE, SAMPLES, SERVED, SERVED_FEATURES
from freshfeed.services.backlog import Backlog
from freshfeed.services.kafka_server import open_log
from freshfeed.training.arrays import fact_columns, samples_of
from freshfeed.training.join import labelled

START = (int(time.time()) // DAY_SECONDS - 2) * DAY_SECONDS - 3 * HOUR  # so the traffic crosses a midnight
PAGES, TRAFFIC = traffic(START, seed=1)
KEPT = "delta.deletedFileRetentionDuration"
FIELDS = ("time", "closed", "shown", "clicked", "watched", "converted", "amount")


def frame(spark, rows):
    """Of dicts that may lack fields, with times in Unix seconds."""
    columns = {name: [row.get(name) for row in rows] for name in sorted({name for row in rows for name in row})}
    found = spark.createDataFrame(pa.table(columns)).coalesce(1)
    found = found.withColumns({name: F.timestamp_seconds(name) for name in ("time", "closed") if name in columns})
    return found.withColumn("day", utc_day(F.col("time"))) if "time" in columns else found


def catalogue(spark):
    return frame(spark, [{"item_id": item, "duration_seconds": seconds} for item, seconds in DURATIONS.items()])


def joined(spark, settings, pages, events, reporting=None):
    served = [page | {"item_id": item, "position": at} for page in pages for at, item in enumerate(page["items"], 1)]
    inputs = frame(spark, served).drop("items", "day"), frame(spark, events), catalogue(spark)
    return by_key(labelled(*inputs, settings, settings.objectives, reporting))


def by_key(samples):
    rows = samples.withColumns({name: F.unix_micros(name) / 1e6 for name in ("time", "closed")}).collect()
    found = {(row.request_id, row.item_id, row.window_minutes): row for row in rows}
    assert len(found) == len(rows)
    return found


def outcomes(samples):
    return {
        key: (*(row[name] for name in FIELDS), {name: tuple(each) for name, each in row.objectives.items()})
        for key, row in samples.items()
    }


def page(request, items, at=START, scene="home"):
    return {"request_id": request, "time": at, "user_id": "u", "scene": scene, "items": items}


def event(kind, request, item, at=START, **more):
    return {"type": kind, "request_id": request, "user_id": "u", "item_id": item, "time": at} | more


def served_message(page):
    """The first item of every fifth page is pinned."""
    slots = {1: "pin"} if page["request_id"].endswith("5") else {}
    items = [
        {"item_id": item, "position": at, "score": at / 4, "slot": slots.get(at)}
        for at, item in enumerate(page["items"], 1)
    ]
    return page | {"route": "feed", "arms": {"ranker": "b"}, "versions": {"lists": "v"}, "items": items}


def is_logged(page):
    return not page["request_id"].endswith("7")


@pytest.fixture(scope="module")
def batch(spark):
    settings = Settings(**CONFIG)
    return settings, joined(spark, settings, PAGES, TRAFFIC)


def test_the_join_equals_a_plain_reading_of_the_rules(batch):
    settings, samples = batch
    assert outcomes(samples) == expected_samples(PAGES, TRAFFIC, settings)
    labels = {(name, each.label) for row in samples.values() for name, each in row.objectives.items()}
    assert len(labels) == 2 * len(settings.objectives)


def test_the_weights_of_samples_undo_the_downsampling(spark):
    settings = Settings(objectives={"click": {"negatives": 0.25}}, feedback={"min_rating": 4})
    pages = [page(f"r{at}", ["A"]) | {"item_id": "A", "position": 1} for at in range(4000)]
    events = [event("click", each["request_id"], "A") for each in pages[:400]]
    rows = labelled(frame(spark, pages).drop("items"), frame(spark, events), None, settings, settings.objectives)
    samples = samples_of(rows.select(fact_columns(["click"], "request_id")).toArrow(), [], ["click"])
    _, labels, weights = samples.of("click")
    assert len(labels) == pytest.approx(400 + 900, rel=0.1)
    assert (weights[labels].sum(), weights[~labels].sum()) == (400, pytest.approx(3600, rel=0.1))


def test_ties_early_clicks_heartbeats_and_items_that_were_never_shown(home):
    pages = [page("16", ["A", "B", "unseen"]), page("17", ["A", "B"]), page("21", ["i1", "i5"])]
    pages += [page("mute", ["A"], scene="mute"), page("known", ["A"], scene="known")]
    events = [
        *[event("impression", "16", "A"), event("click", "16", "A"), event("impression", "16", "B")],
        *[event("click", "unknown", "B"), event("impression", "17", "B", START + 9)],
        *[event("click", "17", "A", START + 5), event("impression", "17", "A", START + 9)],
        *[event("impression", "21", item) for item in ("i1", "i5")],
        *[event("watch", "21", "i1", START + seconds, watch_seconds=float(seconds)) for seconds in (5, 10, 15)],
        event("watch", "21", "i5", START + 5, watch_seconds=5.0),
    ]
    home.configure(objectives={"conversion": {"window_minutes": 30}})
    samples = joined(home.spark, home.settings.with_min_rating(4), pages, events, {"known": START - 1})
    assert {
        key[:2]: (row.time - START, row.watched, {name for name, each in row.objectives.items() if each.label})
        for key, row in samples.items()
    } == {
        ("16", "A"): (0, 0, {"click", "positive"}),
        ("16", "B"): (0, 0, set()),
        ("17", "A"): (5, 0, {"click", "positive"}),
        ("17", "B"): (9, 0, set()),
        ("21", "i1"): (0, 15, {"long_watch", "positive"}),
        ("21", "i5"): (0, 5, set()),
        ("mute", "A"): (0, 0, set()),
    }


def config_until(until):
    return CONFIG | {"samples": {"grace_seconds": time.time() - until, "every_seconds": 0.2, "max_position": 3}}


def submit(home):
    command = [FRESHFEED.parent / "spark-submit", "--master", "local[1]", "--jars", home.run("jars").out.strip()]
    command += ["--driver-java-options", "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC"]
    for option in ("sql.shuffle.partitions=1", "databricks.delta.snapshotPartitions=1", "ui.enabled=false"):
        command += ["--conf", f"spark.{option}"]
    command += ["--conf", "spark.driver.host=127.0.0.1", Path(__file__).parents[1] / "streaming" / "samples.py"]
    command += ["--home", home.path, "--config", home.config]
    return subprocess.Popen(command, start_new_session=True, cwd=home.folder)


def as_before_the_feature_log(home):
    log = open_log(home.settings)
    old, admin = [topic for topic in Topic if topic != Topic.FEATURES], AdminClient(log.client)
    for creation in admin.create_topics([log._declare(topic) for topic in old]).values():
        creation.result()
    record_archived(home.lake, log.ends(10, old))
    assert Backlog(log, 10).unread({}, Topic) == {}
    return log


GOOD = features_message(PAGES[0])
MALFORMED = [
    (GOOD | {"values": "not base64!"}, "a field has the wrong type"),
    (GOOD | {"values": "AAAAAA=="}, "values is not a row of float32 per item"),
    (GOOD | {"item_ids": []}, "values is not a row of float32 per item"),
    (GOOD | {"layout": None}, "no layout"),
    (GOOD | {"time": None}, "no time"),
]


@pytest.fixture(scope="module")
def streamed(shared_home):
    """A home whose traffic was labelled in slices, one by a process that was killed between its two windows."""
    home = shared_home
    # Just after the first impression in the scene `new`, which is on a page that gives no sample yet.
    home.configure(**config_until(START + 2.4 * HOUR))
    home.path.mkdir()
    process = submit(home)
    try:
        # The traffic is dated back, so Kafka's clock cannot hold the process up.
        with labelling_turn(home.settings):
            log = as_before_the_feature_log(home)
            log.ensure_topics(10)
            send(log, Topic.SERVED, *map(served_message, PAGES))
            logged = [features_message(each) for each in PAGES if is_logged(each)]
            send(log, Topic.FEATURES, *[message for message, _ in MALFORMED], *logged, GOOD)
            home.lake.append(EVENTS, frame(home.spark, TRAFFIC))
            home.lake.append(ITEMS, catalogue(home.spark))
            archive.catch_up(home.spark, home.settings)
        its_commit = Path(home.lake.path(SAMPLES), "_delta_log", f"{0:020}.json")
        eventually(lambda: its_commit.exists() or process.poll() is not None, 120)
        assert process.poll() is None
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()

    home.configure(**config_until(START + 20 * HOUR))
    stopping = threading.Event()
    Labeller(home.spark, home.settings, on_slice=stopping.set).follow(stopping)
    return home


def test_the_streamed_samples_equal_one_batch_join_after_a_kill(streamed, batch):
    pages, samples = {each["request_id"]: each for each in PAGES}, by_key(read_samples(streamed.lake))
    wanted = {
        key: row
        for key, row in batch[1].items()
        if is_logged(pages[row.request_id])
        and row.position <= 3
        and not served_message(pages[row.request_id])["items"][row.position - 1]["slot"]
    }
    assert outcomes(samples) == outcomes(wanted)
    for row in samples.values():
        source = pages[row.request_id]
        assert row.features == matrix_of(source)[source["items"].index(row.item_id)].tobytes()
        assert (row.user_id, row.scene, row.score) == (source["user_id"], source["scene"], row.position / 4)
        assert (row.layout, row.route, row.arms, row.versions) == ("L", "feed", {"ranker": "b"}, {"lists": "v"})
        assert row.day == datetime.fromtimestamp(row.closed, UTC).date()
    for minutes in (30, 120):
        commits = sorted((row.closed, row.labelled) for row in samples.values() if row.window_minutes == minutes)
        assert [stamp for _, stamp in commits] == sorted(stamp for _, stamp in commits)
    assert len({row.labelled for row in samples.values()}) == streamed.lake.version(SAMPLES) + 1 >= 3


def test_the_archive_stores_features_once_and_sets_bad_ones_aside(streamed):
    assert streamed.lake.read(SERVED_FEATURES).count() == sum(map(is_logged, PAGES))
    assert sorted(tuple(row[:3]) for row in streamed.lake.read(QUARANTINE).collect()) == sorted(
        ("features", "topic features", reason) for _, reason in MALFORMED
    )


def test_exclusions_take_samples_out(streamed):
    lake, before = streamed.lake, by_key(streamed.lake.read(SAMPLES))
    first, last, end = (datetime.fromtimestamp(START + hours * HOUR, UTC) for hours in (1, 1.5, 24))
    add_exclusion(lake, Exclusion(first, last))
    add_exclusion(lake, Exclusion(last, end, "type = 'click'"))
    clicks = [each for each in TRAFFIC if each["type"] == "click" and each["time"] >= last.timestamp()]

    def is_touched(row):
        return (row.time < last.timestamp() and row.closed >= first.timestamp()) or any(
            (each["user_id"] == row.user_id or each["request_id"] == row.request_id)
            and each["item_id"] == row.item_id
            and row.time <= each["time"] <= row.closed
            for each in clicks
        )

    assert by_key(read_samples(lake)).keys() == {key for key, row in before.items() if not is_touched(row)}


def test_a_window_waits_for_the_archive_but_not_for_more_traffic(streamed):
    home, now = streamed, time.time()
    others = {name: {"trained": False} for name in ("positive", "long_watch", "conversion")}
    home.configure(objectives=others, samples={"grace_seconds": 0})
    send(open_log(home.settings), Topic.EVENTS, event("click", "r1000", "A", now))
    closing = page("r1000", ["A", "B"], time.time() + 0.1 - 1800)  # just after the click reached Kafka
    items = F.from_json(
        F.lit(json.dumps(served_message(closing)["items"])), SERVED.empty(home.spark).schema["items"].dataType
    )
    home.lake.append(SERVED, frame(home.spark, [closing]).withColumn("items", items))
    home.lake.append(SERVED_FEATURES, frame(home.spark, [features_message(closing) | {"values": bytes(8)}]))
    home.lake.append(EVENTS, frame(home.spark, [event("impression", "r1000", item, closing["time"]) for item in "AB"]))
    time.sleep(0.1)

    assert Labeller(home.spark, home.settings).label() == 0
    assert label_closed(home.spark, home.settings) == 2
    found = home.lake.read(SAMPLES).where("request_id = 'r1000'").collect()
    assert {row.item_id: row.objectives["click"].label for row in found} == {"A": True, "B": False}


def test_old_features_and_samples_are_really_deleted(streamed, monkeypatch):
    home, log, now = streamed, open_log(streamed.settings), time.time()
    home.configure(kafka={"keep_days": 30})
    old_files = []
    for table, ages in ((SERVED_FEATURES, (6, 8)), (SAMPLES, (29, 31))):
        rows = [{"layout": str(age), "time": now - age * DAY_SECONDS} for age in ages]
        home.lake.append(table, frame(home.spark, rows))
        assert home.lake._properties(table)[KEPT] == "interval 1 days"
        home.spark.sql(f"ALTER TABLE {home.lake._sql_name(table)} SET TBLPROPERTIES ('{KEPT}' = 'interval 0 days')")
        old_files += Path(home.lake.path(table)).glob(
            f"day={datetime.fromtimestamp(rows[1]['time'], UTC).date()}/*.parquet"
        )
    assert len(old_files) == 2
    monkeypatch.setattr(archive, "time", SimpleNamespace(time=lambda: now + 8 * DAY_SECONDS))
    monkeypatch.setattr(compaction, "CROWDED", 3)
    said = []
    import_inputs(home.spark, home.settings, say=said.append)

    for table, young in ((SERVED_FEATURES, "6"), (SAMPLES, "29")):
        assert {row.layout for row in home.lake.read(table).select("layout").collect()} == {"L", young}
    assert not any(file.exists() for file in old_files)
    assert any(line.endswith("small files of samples") for line in said)
    starts = log.starts(10)
    assert starts[Topic.FEATURES] == log.ends(10)[Topic.FEATURES]
    assert not any(starts[Topic.SERVED].offsets)


def test_a_trigger_runs_no_job_while_no_window_can_close(home):
    stopping, jobs = threading.Event(), []

    def on_slice():
        jobs.append(home.spark.sparkContext._jsc.sc().dagScheduler().numTotalJobs())
        if len(jobs) == 3:
            stopping.set()

    home.configure(samples={"every_seconds": 0.1})
    home.lake.append(SERVED_FEATURES, frame(home.spark, [{"request_id": "r", "time": time.time() - 600}]))
    Labeller(home.spark, home.settings, on_slice=on_slice).follow(stopping)
    assert jobs[0] == jobs[2]
