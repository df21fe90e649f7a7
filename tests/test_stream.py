"""The live query on real Spark, Kafka and Redis, with the API and the backtest beside it."""

import io
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from conftest import Home
from redis_servers import Servers
from serving import Api, eventually, ids
from streams import Wire, assert_equal_counters, expected_counters
from test_incremental import hashes

from freshfeed.backtest.run import backtest
from freshfeed.eventlog import Topic
from freshfeed.incremental.tables import LISTS, shard_of
from freshfeed.lake import EVENTS, QUARANTINE
from freshfeed.live.labels import Label, text_key
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.state.progress import REBUILDING, WRITER, encoded, progress_key
from freshfeed.state.shards import RedisTables
from freshfeed.stream import batches, live
from freshfeed.stream.lease import Lease
from freshfeed.stream.run import run_stream
from freshfeed.synthetic import planted_log

MIDNIGHT = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=1)
# Every cycle sweeps every anchor, so that a list does not depend on where batches happened to end.
CONFIG = {
    "stream": {"shards": 4, "refresh": {"per_second": 10**6, "sweep_hours": 1e-9}, "lists": {"mf": {"method": "mf"}}},
    "kafka": {"archive_seconds": 3600},
    "features": {"clicked": {"count": "click"}},
    # "Today" is the only part of the profile that asks the wall clock.
    "feed": {"formula": {"today": 0}, "ranker": "formula"},
}


def clicks(count, start, seed, items=120, step=1.001):
    log = planted_log(events=count, users=count // 8, items=items, topics=4, seed=seed)
    order = np.random.default_rng(seed).permutation(count)
    return [
        {
            "user_id": f"u{log.users[at]}",
            "item_id": f"v{log.items[at]}",
            "type": "click",
            "time": round(start + step * place, 3),
        }
        for place, at in enumerate(order.tolist())
    ]


ITEM_IDS = [f"v{at}" for at in range(90)]
YESTERDAY = clicks(1500, MIDNIGHT.timestamp() - 2000, seed=1, items=100)
TODAY = clicks(400, MIDNIGHT.timestamp() + 10, seed=2)


@contextmanager
def streaming(home, queries=("live",)):
    stopping, said = threading.Event(), []
    with ThreadPoolExecutor(1) as thread:
        running = thread.submit(run_stream, home.spark, home.settings, queries, said.append, stopping)
        try:
            eventually(lambda: "The stream is live." in said or running.done(), 180)
            yield said
        finally:
            stopping.set()
            running.result()


@pytest.fixture(scope="module")
def site(shared_home):
    shared_home.configure(**CONFIG)
    shared_home.load(
        "items",
        [{"item_id": each, "categories": [f"c{at % 4}"], "duration_seconds": 1000} for at, each in enumerate(ITEM_IDS)],
    )
    shared_home.load("events", YESTERDAY)
    shared_home.run("nightly")
    with pytest.MonkeyPatch.context() as patch, Api(shared_home) as api, streaming(shared_home) as said:
        patch.setattr(live, "IDLE_SECONDS", 0.2)
        yield shared_home, api, Wire(shared_home.settings), said


@pytest.fixture(scope="module")
def played(site):
    """Today's log sent through HTTP, with a page asked for before every fortieth event."""
    _, api, wire, _ = site
    pages = {}
    for first in range(0, len(TODAY), 40):
        *before, asked = TODAY[max(first - 1, 0) : first + 40]
        api.post("events", before)
        batch = wire.settled()
        eventually(lambda: wire.progress().swept > batch.time)  # noqa: B023
        time.sleep(0.1)  # for the loader
        pages[round(asked["time"], 3)] = api.peek(asked["user_id"])
    api.post("events", asked)
    wire.settled()
    return pages


def dumped(home, end, **more):
    dump = io.BytesIO()
    scores = backtest(home.spark, home.settings, MIDNIGHT, end, dump=dump, say=lambda _: None, **more)
    return scores, [json.loads(line) for line in dump.getvalue().splitlines()]


def test_a_rebuild_beside_a_running_stream_gives_the_same_counters(site, played):
    home, _, wire, said = site
    before, counters = wire.settled(), wire.counters()
    assert_equal_counters(counters, expected_counters(home.settings, YESTERDAY + TODAY))
    report = home.json("rebuild")
    assert (report["events"], report["anchors"] >= 100) == (1900, True)
    assert wire.settled().epoch != before.epoch
    assert_equal_counters(wire.counters(), counters)
    assert not wire.store.client.keys(f"*{before.epoch}*")
    eventually(lambda: said[-1] == "The stream is live." and "The live query waits for a rebuild." in said)


def test_the_factors_learn_the_topics_and_know_the_categories(site, played):
    home, api, wire, _ = site
    wire.settled()
    factors, topic_of = wire.factors("mf"), {item: at % 4 for at, item in enumerate(hashes(*ITEM_IDS).tolist())}
    listed = factors[np.isin(factors["item"], list(topic_of))]
    topics, vectors = np.array([topic_of[item] for item in listed["item"].tolist()]), listed["weights"][:, :-1]
    assert listed["category"].tolist() == [text_key(f"c{topic}", Label.CATEGORY) for topic in topics]
    nearest = np.argmax(vectors @ vectors.T - 2 * np.eye(len(vectors)), axis=1)
    assert (topics[nearest] == topics).mean() > 0.4  # chance is a quarter
    eventually(lambda: ids(api.similar("v0", list="mf", n=5)) == home.ids("similar", "v0", "--list", "mf", "-n", 5))
    assert {each["source"] for each in api.similar("v0", list="mf", n=5)["items"]} == {"mf"}


def test_http_kafka_and_redis_give_the_backtests_pages(site, played, tmp_path):
    home, _, wire, _ = site
    epoch, dump = wire.settled().epoch, tmp_path / "pages.jsonl"
    scores = home.json(
        "backtest",
        "--from",
        MIDNIGHT.date(),
        "--to",
        (MIDNIGHT + timedelta(hours=1)).isoformat(),
        "--lag",
        "0",
        "--dump",
        dump,
    )
    lines = [json.loads(line) for line in dump.read_text().splitlines()]
    pages = {round(datetime.fromisoformat(line["time"]).timestamp(), 3): line["items"] for line in lines}
    assert {at: pages[at] for at in played} == played
    assert [(line["user_id"], line["item_id"]) for line in lines] == [
        (each["user_id"], each["item_id"]) for each in TODAY
    ]
    ranks = [line["items"].index(line["item_id"]) + 1 for line in lines if line["item_id"] in line["items"]]
    assert (scores["feed"]["hit_rate"], scores["feed"]["mrr"]) == pytest.approx(
        (len(ranks) / 400, sum(1 / rank for rank in ranks) / 400)
    )
    assert set(scores) == {"feed", "formula", "nightly", "trending", "popular"}
    assert 0 < scores["feed"]["sources"]["trending"]["hits"] <= len(ranks)
    assert wire.progress().epoch == epoch

    # The same log with all from a moment on left out, as if it had been cut there.
    cut = MIDNIGHT + timedelta(seconds=200)
    home.run("exclude", "--from", cut.isoformat(), "--to", "2100-01-01")
    _, shorter = dumped(home, MIDNIGHT + timedelta(hours=1), lag_seconds=0)
    assert (len(shorter), shorter) == (190, lines[:190])
    home.run("exclude", "--remove", home.json("exclude", "--list")["exclusions"][0]["id"])


def test_an_event_in_kafka_alone_changes_the_feed(site, played):
    _, api, wire, _ = site
    now = time.time()
    crowd = [
        {"user_id": f"fan{n}", "item_id": item, "type": "click", "time": now + at / 100}
        for n in range(30)
        for at, item in enumerate(["news/1", "007"])
    ]
    skip = {"user_id": "viewer", "item_id": "v1", "type": "watch", "watch_seconds": 20, "time": now, "extra": 1}
    bad = [
        b"{",
        b"\xff",
        None,
        b"[]",
        b'{"user_id": {}}',
        crowd[0] | {"time": "2099-01-01"},
        crowd[0] | {"type": "poke"},
    ]
    wire.send([*bad, *crowd, *crowd, skip, crowd[0] | {"user_id": "reader"}])
    wire.send([b"{}", b'{"user_id": "u", "request_id": "r", "time": 1700000000, "items": [1]}'], Topic.SERVED)
    assert wire.settled().clock < time.time()

    eventually(lambda: api.peek("stranger", n=2) == ["news/1", "007"])
    [first, *others] = eventually(
        lambda: (page := api.feed("reader", explain=True)["items"])[0]["source"] == "next" and page
    )
    assert (first["item_id"], first["because"], "news/1" in ids({"items": others})) == ("007", "news/1", False)
    assert first["counters"]["overall"]["clicks"] == pytest.approx([30] * 4, rel=0.01)
    assert (
        ids(api.similar("news/1", n=1)),
        ids(api.similar("news/1", list="next")),
        ids(api.similar("007", list="next")),
    ) == (["007"], ["007"], [])
    # 20 s are a third of an item of unknown length, but a skip of this one.
    assert api.feed("viewer", dry_run=True)["fallback"]
    assert "v1" not in api.peek("viewer", n=200)
    assert site[0].ids("similar", "news/1", "--list", "live") == ["007"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LakeReader, "is_held", lambda _: True)
        assert site[0].ids("similar", "news/1", "--list", "live") == []


def test_served_pages_give_counters_per_source_and_come_back_to_an_older_redis(site, played):
    _, api, wire, _ = site
    api.post("users", {"user_id": "kid", "attributes": {"country": "pt"}})
    client, before = wire.store.client, wire.settled()
    saved = {key: client.dump(key) for key in client.keys("*") if not key.endswith(b":writer")}
    api.post("users", {"user_id": "kid", "attributes": {"country": "br"}})
    page = api.feed("kid", n=3)
    eventually(lambda: wire.settled().done[Topic.SERVED] != before.done[Topic.SERVED])
    api.act("kid", "impression", ids(page)[0], request_id=page["request_id"], scene="home")

    def counters():
        [item] = api.feed("other", n=1, explain=True, dry_run=True)["items"]
        return {name: round(each["impressions"][-1]) for name, each in item["counters"].items()}

    eventually(lambda: counters() == {"overall": 1, "scene": 1, "source": 1})
    wire.settled()
    expected, user_keys = wire.counters(), set(client.keys("*u{*"))
    with client.pipeline() as pipeline:  # as after a failover to a replica that was behind
        pipeline.flushall()
        for key, value in saved.items():
            pipeline.restore(key, 0, value)
        pipeline.execute()
    assert wire.settled().epoch == before.epoch
    assert_equal_counters(wire.counters(), expected)
    assert set(client.keys("*u{*")) == user_keys
    assert [b'"br"' in client.get(key) for key in client.keys("*u{*}f")] == [True]


def test_a_batch_that_died_halfway_is_repeated_and_counts_once(site, played, monkeypatch):
    """It is spread over two tasks, and only some shards have committed."""
    home, _, wire, _ = site
    monkeypatch.setattr(batches, "_MESSAGES_PER_TASK", 1)
    before, client, apply, broken = wire.settled(), wire.store.client, batches.Batches.apply, []
    shard = f"*{{{before.epoch}.1}}*"
    saved, old = {key: client.dump(key) for key in client.keys(shard)}, wire.counters()
    factors = []

    def dying(self, *arguments):
        progress = apply(self, *arguments)
        factors.append(wire.factors("mf"))
        if not broken:
            broken.append(client.delete(*client.keys(shard)))
            for key, value in saved.items():
                client.restore(key, 0, value)
            raise batches.FreshfeedError("It died.")
        return progress

    monkeypatch.setattr(batches.Batches, "apply", dying)
    events = [
        each | {"user_id": f"new {each['user_id']}", "item_id": f"new {each['item_id']}"}
        for each in clicks(300, before.clock - 400, 3)
    ]
    events.append({"user_id": "new", "item_id": "new", "type": "click", "time": before.clock})
    wire.send(random.Random(0).sample(events * 2, 2 * len(events)))
    assert (wire.settled().epoch, bool(broken)) == (before.epoch, True)
    assert_equal_counters(wire.counters(), old | expected_counters(home.settings, events))
    first, again = factors[:2]
    had_committed = shard_of(first["item"], 4) != 1
    assert again["item"].tolist() == first["item"].tolist()
    assert (again["weights"] == first["weights"])[had_committed].all()


def test_a_lost_shard_or_an_empty_redis_is_rebuilt_unasked(site, played):
    """Without the events that were excluded meanwhile."""
    home, api, wire, said = site
    before, counters, page = wire.settled(), wire.counters(), api.peek("u1")
    api.act("victim", "like", "v7", scene="broken", time=before.clock)
    assert not api.feed("victim", dry_run=True)["fallback"]
    home.run("exclude", "--from", "2020-01-01", "--to", "2100-01-01", "--where", "scene = 'broken'")
    wire.store.client.delete(*wire.store.client.keys(f"*{{{before.epoch}.2}}*"))
    eventually(lambda: any("lost a part" in line for line in said))
    eventually(lambda: (progress := wire.progress()).layout and progress.epoch != before.epoch, 120)
    assert api.feed("victim", dry_run=True)["fallback"]
    wire.store.client.flushall()
    wire.settled()
    assert_equal_counters(wire.counters(), counters)
    eventually(lambda: not (answer := api.feed("u1", dry_run=True))["degraded"] and ids(answer) == page)
    assert home.lake.read(QUARANTINE).where("kind = 'events'").count() == 7
    assert home.lake.read(EVENTS).where("user_id LIKE 'fan%'").count() == 60


def test_a_ready_list_is_written_when_a_user_acts(site, played):
    home, api, wire, _ = site
    client, neighbours = wire.store.client, ids(api.similar("v0", list="rp3beta", n=40))
    api.post("items", [{"item_id": neighbours[0], "hidden": True}, {"item_id": neighbours[1], "author_id": "troll"}])
    settings = home.settings.model_copy(update={"stream": home.settings.stream.model_copy(update={"ready_list": 5})})
    job = batches.Batches(home.spark, settings, wire.store)
    eventually(lambda: neighbours[0] not in home.ids("similar", "v0"))
    with Lease(wire.store, REBUILDING).held(None), Lease(wire.store, WRITER).held(None):
        progress = wire.progress()

        def ready_after(user_ids, *events):
            nonlocal progress
            rows = [
                (
                    "events",
                    json.dumps({"user_id": user_id, "type": kind, "item_id": item, "time": time.time()}).encode(),
                    time.time(),
                )
                for kind, item in events
                for user_id in user_ids
            ]
            progress = job.apply(
                home.spark.createDataFrame(rows, "topic string, value binary, arrival double"), len(rows), progress
            )
            return json.loads(client.get(f"freshfeed:ready:{user_ids[0]}"))

        first = ("impression", neighbours[2]), ("block", neighbours[1]), ("click", "v0")
        lists = [ready_after(("{x}", "twin"), *events) for events in (first, [("like", "v0")])]
        ready_after([f"bot{at}" for at in range(5)], ("click", "bait"), ("click", "spam"))  # in no nightly list
        job.adopt({"held": True})
        while_held = ready_after(["early"], ("click", "bait"))
        job.adopt({})
        released = ready_after(["late"], ("click", "bait"))
        client.set(progress_key(wire.store.prefix), encoded(progress))
    assert json.loads(client.get("freshfeed:ready:twin")) == lists[1]
    assert (while_held, released) == ([], ["spam"])
    assert (len(lists[0]), len({*lists[0], *lists[1]})) == (5, 10)
    assert not {*lists[0], *lists[1]} & {"v0", *neighbours[:3]}
    assert len(set(lists[0]) & set(neighbours)) >= 3
    assert not set(lists[0]) & set(api.peek("{x}", n=100))


@pytest.mark.parametrize("kind", ["sentinel", "cluster"])
def test_the_stream_counts_once_through_a_failover(shared_home, kind, tmp_path):
    """These servers forbid CONFIG. In the end they refuse HMGET too, so each anchor is fetched by itself."""
    with Servers(tmp_path) as servers:
        url = servers.sentinel() if kind == "sentinel" else servers.cluster(replica=True)
        home = Home(tmp_path, shared_home.spark)
        home.path = shared_home.path  # for its broker
        home.configure(redis={"url": url}, kafka={"prefix": f"{kind}."}, lake={"url": str(tmp_path / "lake")})
        wire, events = Wire(home.settings), clicks(600, time.time() - 1000, 4)
        with streaming(home):
            wire.send(events[:200])
            wire.settled()
            eventually(
                lambda: all(each.sentinel_master("main")["num-other-sentinels"] == 2 for each in servers.sentinels)
            )
            for first in range(200, 600, 20):
                wire.send(events[first - 10 : first + 20])
                if first == 300:
                    servers.nodes[0].process.kill()
                time.sleep(0.05)
            progress = wire.settled()
            assert_equal_counters(wire.counters(), expected_counters(home.settings, events))
        tables, anchors = RedisTables(wire.store, progress.epoch, progress.shards), hashes("v0", "none", "v1", "v2")
        lists = tables.get(LISTS + "live", anchors)
        assert list(map(bool, lists)) == [True, False, True, True]
        for node in servers.nodes[1:]:
            node.execute_command("ACL", "SETUSER", "default", "-hmget")
        assert tables.get(LISTS + "live", anchors) == lists
