"""The archive of the topics, against a real broker, Spark and Delta."""

import json
import secrets
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient

from freshfeed.batch import archive, archive_batch, compaction
from freshfeed.batch.archive import Archive, catch_up
from freshfeed.batch.archived import archived_changes, record_archived
from freshfeed.batch.nightly import JOBS
from freshfeed.config import Lake, load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Position, Topic
from freshfeed.lake import EDITS, EVENTS, ITEMS, QUARANTINE, SERVED, USERS
from freshfeed.services.kafka_server import PrivateKafka, open_log

NOON = "2024-03-01T12:00:00Z"
PAGE = {
    "request_id": "r1",
    "time": NOON,
    "route": "feed",
    "user_id": None,
    "scene": "home",
    "fallback": True,
    "degraded": False,
    "arms": {"rank": "b"},
    "versions": {"lists": "v1"},
    "items": [{"item_id": "007", "position": 0, "score": 1, "source": "hot", "because": None, "slot": "pin"}],
}


@pytest.fixture(scope="module")
def broker(tmp_path_factory):
    server = PrivateKafka(load_settings(home=tmp_path_factory.mktemp("broker")))
    yield server.start()
    server.stop()


@pytest.fixture
def connect(home, broker):
    """Gives the home topics of its own, on what is to it a configured cluster."""
    cluster = {"servers": broker.client["bootstrap.servers"], "client": broker.client, "prefix": secrets.token_hex(4)}

    def connect(**values):
        home.configure(kafka=cluster | values)
        log = open_log(home.settings)
        log.ensure_topics(10)
        return log

    return connect


def send(log, topic, *values, key=None):
    producer = Producer(log.client)
    for value in values:
        producer.produce(log.name(topic), json.dumps(value) if isinstance(value, dict) else value, key)
    assert not producer.flush(10)


def click(user, item, **more):
    return {"type": "click", "user_id": user, "item_id": item, "time": NOON} | more


def item(**fields):
    return {"item_id": "A", "updated_at": NOON} | fields


def column(home, table, name):
    return sorted(row[0] for row in home.lake.read(table).select(name).collect())


def wait_for(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.1)


def test_each_kind_is_stored_once_despite_resends_bad_messages_and_a_kill(home, connect, monkeypatch):
    log = connect()
    rich = click("007", "a:b", position=3, value=4, watch_seconds=1.5, scene="cafe\u0301", context={"on": "tv"})
    block = {"type": "block", "user_id": "u", "author_id": "x", "time": NOON}
    edit = '{"edit_id": "e1", "time": "2024-03-01T12:00:00Z",  "pin": ["A"]}'
    malformed = {
        b"{broken}": "not a JSON object",
        b'{"user_id": "u"} and more': "not a JSON object",
        b"[1]": "not a JSON object",
        b"": "not a JSON object",
        b'{"user_id": "\xff"}': "not UTF-8",
        None: "the message has no value",
        json.dumps(click(["u"], "A")): "user_id is not a single value",
        json.dumps(click("u", "A", position="top")): "position is not a whole number",
        json.dumps(click("u", "A", context=[1])): "context is not a JSON object",
        json.dumps(click("u", "A", time="2099-01-01T00:00:00Z")): "time is in the future",
    }
    send(log, Topic.EVENTS, *malformed, *malformed, rich | {"person": "p"}, rich, block, click("[u]", "A"))
    send(log, Topic.CHANGES, block, key="events")
    first = item(title="z", tags=["e\u0301"], vectors={"v": [1, 2]}, attributes={"lang": "en"})
    send(log, Topic.CHANGES, first, item(title="a"), item(title="old", updated_at="2020-01-01T00:00:00Z"), key="items")
    send(log, Topic.CHANGES, edit, edit, {"edit_id": "e2"}, key="edits")
    send(log, Topic.CHANGES, "{}", key="other")
    send(log, Topic.USERS, {"user_id": "u", "updated_at": NOON, "interests": {"a": 2}, "aliases": ["d"]})
    send(log, Topic.SERVED, PAGE, PAGE, PAGE | {"items": "none"}, PAGE | {"time": "0000-01-01"})
    send(log, Topic.REJECTS, *[{"kind": "events", "reason": "too long", "record": "{}"}] * 2, "7")

    def die(*_):
        raise FreshfeedError("killed")

    with monkeypatch.context() as patch:
        patch.setattr(archive, "record_archived", die)
        with pytest.raises(FreshfeedError, match="killed"):
            catch_up(home.spark, home.settings)
    assert archived_changes(home.lake) == ("", 0)
    catch_up(home.spark, home.settings)

    assert archived_changes(home.lake) == (log.topic_id(Topic.CHANGES, 10), 8)
    assert column(home, EVENTS, "user_id") == ["007", "[u]", "u"]
    assert home.load("events", [rich, block])["stored"] == 0
    [stored], [user], [page] = (home.lake.read(table).collect() for table in (ITEMS, USERS, SERVED))
    assert (stored.title, stored.tags, stored.vectors, stored.attributes) == ("a", ["é"], {"v": [1, 2]}, {"lang": "en"})
    assert (user.interests, user.aliases) == ({"a": 2}, ["d"])
    assert page.asDict(recursive=True) | {"time": NOON, "day": str(page.day)} == PAGE | {
        "day": "2024-03-01",
        "forced": None,
    }
    assert column(home, EDITS, "record") == [edit]
    assert sorted(tuple(row[:3]) for row in home.lake.read(QUARANTINE).collect()) == sorted(
        [
            *[("events", "topic events", reason) for reason in malformed.values()],
            ("events", "api", "too long"),
            ("edits", "topic changes", "no time"),
            ("unknown", "topic changes", "the message's key is not one of items, events, edits, erasures"),
            ("served", "topic served", "a field has the wrong type"),
            ("served", "topic served", "time is before 1970"),
            ("rejects", "topic rejects", "not a JSON object"),
        ]
    )


def test_a_running_query_shares_the_work_and_notices_a_new_topic(home, connect, monkeypatch):
    log = connect(archive_seconds=0.1, batch_size=2)
    monkeypatch.setattr(archive, "WATCH_SECONDS", 1)
    monkeypatch.setattr(archive, "COMPACT_SECONDS", 0)
    monkeypatch.setattr(compaction, "CROWDED", 3)
    sizes, stopping, conf = [], threading.Event(), home.spark.conf.getAll

    def write(importer, batch, kinds):
        archive_batch.write_batch(importer, batch, kinds)
        sizes.append(batch.count())

    monkeypatch.setattr(archive, "write_batch", write)
    elsewhere = home.settings.model_copy(update={"home": home.folder / "b", "lake": Lake(url=home.settings.lake_url)})
    send(log, Topic.EVENTS, *[click("u", name) for name in "ABCD"], key="u")
    with ThreadPoolExecutor(1) as pool:
        following = pool.submit(Archive(home.spark, elsewhere).follow, stopping)
        try:
            catch_up(home.spark, home.settings)
            assert column(home, EVENTS, "item_id") == list("ABCD")
            assert sizes == [2, 2]
            admin, old_id = AdminClient(log.client), log.topic_id(Topic.EVENTS, 10)
            admin.delete_topics([log.name(Topic.EVENTS)])[log.name(Topic.EVENTS)].result()
            wait_for(lambda: log.topic_id(Topic.EVENTS, 60) != old_id)  # the query makes it anew
            send(log, Topic.EVENTS, *[click("u", name) for name in "EFGHA"], key="u")
            wait_for(lambda: following.done() or sum(sizes) == 9)
        finally:
            stopping.set()
        following.result(10)
    assert not home.spark.streams.active
    changed = {name for name, _ in home.spark.conf.getAll.items() ^ conf.items()}
    assert changed <= {"spark.databricks.delta.lastCommitVersionInSession"}
    assert len(home.lake.read(EVENTS).inputFiles()) < 4
    assert column(home, EVENTS, "item_id") == list("ABCDEFGH")
    assert not home.lake.exists(QUARANTINE)


def test_commands_catch_up_on_a_stopped_private_broker_and_nightly_trims(home, monkeypatch):
    catch_up(home.spark, home.settings)
    assert not home.path.exists()
    server = PrivateKafka(home.settings)
    log = server.start()
    log.ensure_topics(10)
    send(log, Topic.CHANGES, item(hidden=False), key="items")
    server.stop()
    home.load("items", [{"item_id": "A", "hidden": True}])
    send(log, Topic.EVENTS, *[click(user, name) for user, names in {"u": "AB", "w": "ABC"}.items() for name in names])

    def publish_then_archive(night, publish=JOBS["publish"]):
        line = publish(night)
        send(log, Topic.CHANGES, {"edit_id": "late", "time": NOON}, key="edits")
        catch_up(home.spark, home.settings)
        return line

    monkeypatch.setitem(JOBS, "publish", publish_then_archive)
    home.configure(kafka={"keep_days": 0})
    home.run("nightly")
    assert home.ids("recommend", "u") == ["C"]
    assert column(home, ITEMS, "hidden") == [True]
    starts = log.starts(10)
    assert (sum(starts[Topic.EVENTS].offsets), starts[Topic.CHANGES].offsets) == (5, [1])
    assert archived_changes(home.lake)[1] == 2
    assert "Kafka" in home.run("down").out
    assert not server.pid()


def test_a_topic_id_may_spell_a_word_that_spark_hides(home):
    record_archived(home.lake, {Topic.CHANGES: Position("9WLURlt5Q", [7])})
    assert archived_changes(home.lake) == ("9WLURlt5Q", 7)


def test_a_refused_login_fails_at_once_but_events_still_import(home, connect, broker, monkeypatch):
    connect()
    home.configure(
        kafka={"servers": broker.client["bootstrap.servers"], "client": broker.client | {"sasl.password": "hush"}}
    )
    for module in ("batch.archive", "batch.turns", "eventlog"):
        monkeypatch.setattr(f"freshfeed.{module}.TIMEOUT_SECONDS", 0.5)
    assert home.load("events", [click("u", "A")])["stored"] == 1
    errors = [home.run("nightly", code=1).err, home.run("doctor", code=1).out]
    assert all("Authentication failed" in text and "kafka.client" in text and "hush" not in text for text in errors)
