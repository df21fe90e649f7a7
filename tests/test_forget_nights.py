"""An erasure over the nights: beside a publish, a rollback, imports and a rebuild, with its week of waiting."""

import shutil
import time
from datetime import UTC, datetime
from pathlib import Path

import pytest
from pyspark.sql import functions as F
from serving import eventually
from streams import Wire
from traces import in_files, in_redis, in_topics, records_of, tables_among

from freshfeed.batch import erase_topics
from freshfeed.batch.erase import erase
from freshfeed.batch.erase_tables import TableEraser
from freshfeed.batch.filling import Filler
from freshfeed.batch.forgotten import Barrier, among, pending, quarantined_ids
from freshfeed.batch.night import Night
from freshfeed.batch.profile_sums import update_profile_sums
from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.lake import ERASURES, EVENTS, FEEDBACK, PROFILE_SUMS, PUBLISHED, QUARANTINE, USERS
from freshfeed.serve.changes import Mark
from freshfeed.serve.forgetting import forget, unarchived
from freshfeed.services.kafka_server import PrivateKafka
from freshfeed.services.redis_server import open_store
from freshfeed.state.journals import FORGOTTEN, UserKeys
from freshfeed.state.tombstones import digest_of, handed_over
from freshfeed.store import Store

pytestmark = pytest.mark.long
HER = "XQZJW"
ANN, TV, TABLET = f"{HER}-ann", f"{HER}-tv", f"{HER}-tablet"
FIRST = datetime(2024, 3, 1, 12, tzinfo=UTC).timestamp()


def clicks(day, *users, items=4):
    return [
        {"user_id": user, "item_id": f"v{item}", "type": "click", "time": FIRST + 86_400 * day + item}
        for place, user in enumerate(users)
        for item in range(place + day, place + day + items)
    ]


OLD_FILE = [*clicks(0, ANN, TV, TABLET, "bob", "u1", "u2"), {"user_id": ANN, "type": "click", "time": "never"}]


def test_a_quarantined_row_is_matched_by_whole_values_only(home, spark):
    ids = ["7", 'a "b", é', "x y"]
    records = {
        ("events", '{"user_id":"7","time":"never"}'): True,
        ("events", '{"user_id": 7}'): True,
        ("events", '{"user_id": [7]}'): True,
        ("events", r'{"user": {"id": "a \"b\", \u00e9"}}'): True,
        ("events", '{"user_id": "x y", "ty'): True,
        ("events", "v1;x y;cli"): True,
        ("users", '{"user_id":"bob","aliases":"[\\"x y\\"]"}'): True,
        ("events", '{"user_id":"bob","item_id":"7"}'): False,
        ("events", '{"user_id":"7 8"}'): False,
        ("events", "77,007,x yz"): False,
        ("items", '{"item_id":"7"}'): False,
        ("events", '"' + "long \\n" * 20_000): False,
        ("events", None): False,
    }
    rows, digests = spark.createDataFrame(list(records), "kind string, record string"), list(map(digest_of, ids))
    theirs = F.exists(quarantined_ids(), lambda each: among(each, digests))
    assert {(kind, text): hit for kind, text, hit in rows.withColumn("hit", theirs).collect()} == records
    kept = Barrier(home.lake, digests).quarantine(rows).collect()
    assert set(map(tuple, kept)) == {row for row, hit in records.items() if not hit}


def test_a_cut_frees_her_segments_and_keeps_later_records(tmp_path, monkeypatch):
    """A day passes in two seconds here."""
    monkeypatch.setattr(erase_topics, "SEGMENT_MS", 2000)
    monkeypatch.setattr(erase_topics, "CLOCK_SECONDS", 0)
    monkeypatch.setattr("streams.open_store", lambda _: None)
    wire = Wire(settings := load_settings(home=tmp_path))
    try:
        log = wire.log
        for topic in (Topic.EVENTS, Topic.REJECTS):
            wire.send([ANN.encode()] * 2, topic)
        log.set_segment_ms([Topic.USERS], erase_topics.HURRIED_MS, 30)
        eventually(lambda: log.segment_ms(30)[Topic.USERS] == erase_topics.HURRIED_MS)
        erase_topics.shorten_segments(log, pytest.fail)
        eventually(lambda: set(log.segment_ms(30).values()) == {2000})
        deleted = time.time()
        time.sleep(2.1)
        wire.send([b"later"])
        log.delete_before(erase_topics.cuts_after(log, deleted, pytest.fail), time.time() + 60, 30)
        assert [records_of(log, topic) for topic in (Topic.EVENTS, Topic.REJECTS)] == [[(None, b"later")], []]
        eventually(lambda: not in_files(tmp_path, HER), 60)
        wire.send([ANN.encode()])
        assert in_files(tmp_path, HER)
        log.delete_before(erase_topics.cuts_after(log, time.time(), pytest.fail), time.time() + 60, 30)
        eventually(lambda: not in_files(tmp_path, HER), 60)
        eventually(lambda: set(log.segment_ms(30).values()) == {2000})

        with pytest.raises(FreshfeedError, match="is stored, but Redis was not cleared"):
            forget(settings, log, Store(f"unix://{tmp_path}/none", "f:"), ANN)
        assert [each.digest for each in unarchived(log, Mark())] == [digest_of(ANN)]
    finally:
        PrivateKafka(settings).stop()


@pytest.fixture(scope="module")
def site(shared_home):
    """She is forgotten in the second night's publish, before its histories are written."""
    home = shared_home
    home.configure(lists={"itemcf": {"method": "cosine"}}, stream={"shards": 2})
    home.load("items", [{"item_id": f"v{at}", "categories": [f"c{at % 3}"]} for at in range(12)])
    home.load("events", OLD_FILE)
    mistaken = [{"user_id": user, "aliases": [ANN, f"{user}-pc"]} for user in ("u1", "u2")]  # so she is neither's
    home.load("users", [{"user_id": ANN, "aliases": [TV]}, *mistaken])
    home.run("nightly")
    home.load("events", clicks(1, "bob", ANN, "u1"))
    fill_people = Filler.fill_people

    def interrupted(filler, people):
        home.load("users", [{"user_id": TV, "aliases": [TABLET]}])  # of which Redis knows nothing
        assert home.json("forget", ANN)["ids"] == 2
        fill_people(filler, people)
        assert in_redis(open_store(home.settings), HER)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Filler, "fill_people", interrupted)
        patch.setattr(TableEraser, "remove_files", pytest.fail)
        home.run("nightly")
    return home


def sums(home):
    rows = home.lake.read(PROFILE_SUMS).collect()
    return {(row.user_id, row.kind, row.key): pytest.approx(row.weight) for row in rows}


def test_the_night_under_way_leaves_her_out_and_deletes_her_rows(site):
    assert in_redis(open_store(site.settings), HER) == {}
    assert {each.digest for each in pending(site.lake)} == set(map(digest_of, (ANN, TV, TABLET)))
    assert all(each.due - each.deleted == pytest.approx(7 * 86_400) for each in pending(site.lake))
    for table in (EVENTS, USERS, QUARANTINE, FEEDBACK, PROFILE_SUMS):
        assert HER not in str(site.lake.read(table).collect())
    assert sorted(row.aliases for row in site.lake.read(USERS).collect()) == [["u1-pc"], ["u2-pc"]]
    assert {"events", "feedback"} <= tables_among(in_files(site.path, HER))
    version = site.lake.version(ERASURES)
    assert erase(site.spark, site.settings) == {"deleted": 0, "finished": 0, "pending": 3}
    assert site.lake.version(ERASURES) == version


def test_imports_store_nothing_of_her_and_the_profiles_still_fold(site):
    # As many late events as the first day has lost, so that its count is what it was.
    assert site.load("events", [*OLD_FILE, *clicks(0, "u3", "u4", "u5")])["stored"] == 12
    assert site.lake.read(QUARANTINE).isEmpty()
    assert update_profile_sums(Night(site.spark, site.settings)).startswith("folded in 1 days")
    assert {user for user, _, _ in sums(site)} == {"bob", "u1", "u2", "u3", "u4", "u5"}


def test_a_rollback_holds_a_version_without_her_and_the_week_ends_during_the_hold(site, monkeypatch):
    lake, store, folded = site.lake, open_store(site.settings), sums(site)
    held = site.json("rollback")["version"]
    assert in_redis(store, HER) == {}
    his, newest = site.ids("recommend", "bob"), (lake.stamp(FEEDBACK), set(lake.read(FEEDBACK).collect()))
    folder = Path(lake.path(EVENTS)) / "day=2024-03-01"
    [theirs, *_] = [site.path / path for path in in_files(site.path, HER) if path.startswith("lake/events/day=")]
    shutil.copy(theirs, folder / "part-orphan.parquet")
    (folder / "part-torn.parquet").write_bytes(b"PAR1" + ANN.encode() * 9)
    lake.upsert(ERASURES, lake.read(ERASURES).withColumn("due", F.lit(time.time())), "digest")

    def killed(_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(TableEraser, "remove_files", killed)
        erase(site.spark, site.settings)
    assert site.json("erase", "--list")["pending"] == 3
    assert site.json("nightly")["held"] == held
    assert site.json("erase", "--list")["done"] == 3
    eventually(lambda: not in_files(site.path / "kafka", HER), 60)
    assert in_files(site.path, HER) == set()
    assert (lake.stamp(FEEDBACK), set(lake.read(FEEDBACK).collect())) == newest
    assert (lake.stamp(PUBLISHED)["version"], lake.stamp(PUBLISHED)["held"]) == (held, True)

    wire = Wire(site.settings)
    wire.send(clicks(1, ANN, TABLET))
    store.client.flushall()
    site.run("rebuild")
    assert (in_redis(store, HER), site.ids("recommend", "bob")) == ({}, his)
    assert store.client.get(UserKeys.of(store.prefix, TABLET).journal) == FORGOTTEN
    assert (in_topics(wire.log, HER), in_files(site.path / "lake", HER)) == ({"events"}, set())
    assert update_profile_sums(Night(site.spark, site.settings)).startswith("folded in")
    assert sums(site) == folded
    lake.replace(PROFILE_SUMS, PROFILE_SUMS.empty(site.spark), {})
    assert update_profile_sums(Night(site.spark, site.settings)).startswith("built from")
    assert sums(site) == folded


def test_a_request_that_kafka_has_lost_still_reaches_the_lake(site):
    site.run("forget", "u5")
    log = Wire(site.settings).log
    log.delete_before(log.ends(30, [Topic.CHANGES]), time.time() + 60, 30)
    assert site.json("erase") == {"deleted": 1, "finished": 0, "pending": 1}
    assert site.lake.read(EVENTS).where("user_id = 'u5'").isEmpty()
    assert handed_over(open_store(site.settings)) == []
