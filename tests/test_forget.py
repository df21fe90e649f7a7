"""Forgetting a person on a live site: the API, the stream, Redis, Kafka and the lake, searched afterwards."""

import importlib
import json
import pkgutil
import re
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import pytest
from serving import Api, eventually, ids
from streams import Wire
from test_stream import streaming
from traces import dump, in_files, in_redis, in_topics, records_of, tables_among

import freshfeed
from freshfeed.batch.erase_tables import TABLES
from freshfeed.batch.labelling import Labeller
from freshfeed.eventlog import Topic
from freshfeed.events import id_hash
from freshfeed.lake import ASSIGNMENTS, PUBLISHED, VECTOR_LISTS, Table
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.redis_server import save
from freshfeed.state.journals import FORGOTTEN, UserKeys
from freshfeed.state.tombstones import digest_of
from freshfeed.store import Shelf

# No other text holds either mark. Each of a person's ids has theirs.
HER, HIS = "XQZJW", "KVBYP"
ANN, TV, PHONE, BOB = f'{HER}:"ann", é', f"tv/{HER}", f"{{{HER}}}", f"bob-{HIS}"
YESTERDAY = (datetime.now(UTC) - timedelta(days=1)).timestamp()
ITEMS = [{"item_id": f"v{at}", "author_id": f"a{at % 5}", "categories": [f"c{at % 3}"]} for at in range(40)]
CONFIG = {
    "lists": {"itemcf": {"method": "cosine"}, "alike": {"method": "usercf"}},
    "recommend": {"top_n": 3},
    "inputs": {"theirs": {"kind": "candidates", "query": "SELECT * FROM theirs"}},
    "stream": {"shards": 2, "ready_list": 3},
    "objectives": {
        "click": {"window_minutes": 0.02},
        **{name: {"trained": False} for name in ("positive", "long_watch", "conversion")},
    },
    "samples": {"grace_seconds": 0},
    "feed": {"display": {"fresh_slots": []}},
}


def clicks(users, at=YESTERDAY):
    return [
        {"user_id": user, "item_id": f"v{item}", "type": "click", "time": at + item}
        for place, user in enumerate(users)
        for item in range(place, place + 6)
    ]


def visit(api, user):
    page = api.feed(user, n=3)
    api.act(user, "impression", *ids(page), request_id=page["request_id"])
    api.act(user, "click", ids(page)[0], request_id=page["request_id"])


def rows_with(home, text):
    """Per table as it is now."""
    tables = {table.name: LakeReader(home.settings).open(table.name) for table in TABLES}
    rows = {
        name: map(str, each.table.to_pyarrow_dataset().to_table().to_pylist()) for name, each in tables.items() if each
    }
    return {name: sorted(row for row in each if text in row) for name, each in rows.items()}


def keys_of(store, user):
    held = dump(store)
    return {key[-1]: held[key] for key in UserKeys.of(store.prefix, user) if key in held}


def personal_list(store, user):
    return store.get(store.live().version, Shelf.LISTS, [f"alike:{id_hash(user)}"])[0]


@pytest.fixture(scope="module")
def site(shared_home):
    """Ann and Bob are everywhere that a person can be. Her phone is known only to Redis and Kafka."""
    home, spark = shared_home, shared_home.spark
    home.configure(**CONFIG)
    theirs = [(user, "v39", 1) for user in (ANN, BOB)]
    spark.createDataFrame(theirs, "user_id string, item_id string, rank int").createOrReplaceTempView("theirs")
    home.lake.append(ASSIGNMENTS, spark.createDataFrame([(ANN,), (BOB,)], "user_id string"))
    with Api(home) as api:
        api.post("items", ITEMS)
        api.post("events", clicks([ANN, TV, BOB, *(f"u{at}" for at in range(9))]))
        api.post("users", [{"user_id": ANN, "aliases": [TV], "attributes": {"country": "no"}}, {"user_id": BOB}])
        for user in (ANN, BOB):
            api.act(user, "block", author_id="a0")
            api.post("events", [*clicks([user])[:1], {"user_id": user, "type": "unheard of"}])
            visit(api, user)
        wire = Wire(home.settings)
        wire.send([f'{{"user_id": "{TV}", "ty'.encode(), f"{BOB},v1,cli".encode()])
        eventually(lambda: sum(wire.log.ends(30)[Topic.FEATURES].offsets) == 2)
        home.run("nightly", "--date", datetime.now(UTC).date())
        Labeller(spark, home.settings).label()
        eventually(lambda: "lists" in api.feed(BOB, dry_run=True)["versions"], 60)
        with streaming(home):
            api.post("users", {"user_id": TV, "aliases": [PHONE]})
            for user in (PHONE, ANN, BOB):
                visit(api, user)
                api.act(user, "block", author_id="a1")
            eventually(lambda: sum(wire.log.ends(30)[Topic.FEATURES].offsets) == 5)
            wire.settled()
            save(wire.store, home.settings)
            yield SimpleNamespace(home=home, api=api, wire=wire, store=wire.store, log=wire.log)


@pytest.fixture(scope="module")
def before(site):
    store = site.store
    return SimpleNamespace(
        redis=in_redis(store, HER),
        topics=in_topics(site.log, HER),
        files=in_files(site.home.path, HER),
        keys=keys_of(store, ANN),
        lists=[personal_list(store, user) for user in (ANN, BOB)],
        his_keys=keys_of(store, BOB),
        his_rows=rows_with(site.home, HIS),
        his_items=site.home.ids("recommend", BOB),
        feed=site.api.feed(ANN, dry_run=True),
    )


@pytest.fixture(scope="module")
def forgotten(site, before):
    site.api.post("admin/forget", {"user_id": ANN}, status=401)
    return site.api.admin("POST", "forget", json={"user_id": ANN})


@pytest.fixture(scope="module")
def erased(site, forgotten):
    site.wire.send([*clicks([ANN, PHONE], time.time()), {"user_id": ANN, "type": "unheard of"}])
    site.wire.send([{"user_id": ANN, "aliases": ["new"]}, {"user_id": "u1", "aliases": [TV, "own"]}], Topic.USERS)
    site.wire.settled()
    return site.home.json("erase", "--now")


def test_every_table_with_a_user_is_erased():
    names = [each.name for each in pkgutil.walk_packages(freshfeed.__path__, "freshfeed.")]
    source = {name: importlib.util.find_spec(name).loader.get_source(name) for name in names}
    modules = [importlib.import_module(name) for name in names if re.search(r"\bTable\(", source[name])]
    declared = {each for module in modules for each in vars(module).values() if isinstance(each, Table)}
    personal = {
        each
        for each in declared
        if re.search(r"\b(\w*user|person|visitor|device|alias|owner)\w*(?<!users)[ :]", each.schema)
    }
    assert len(personal) >= 10
    assert personal <= set(TABLES)


def test_she_was_everywhere(site, before):
    """So the searches below can fail. A new table with a user must get a row of hers here."""
    assert tables_among(before.files) == {table.name for table in TABLES if table is not VECTOR_LISTS}
    assert before.topics == set(Topic)
    segments = {
        path.split("/")[2].split(".")[1].rpartition("-")[0] for path in before.files if path.startswith("kafka/")
    }
    assert segments == set(Topic)
    assert "redis/dump.rdb" in before.files
    assert any(path.startswith("serve/changes") for path in before.files)
    shelves = {key.split(":")[2] for key in before.redis if key.startswith(f"freshfeed:{site.store.live().version}")}
    assert shelves == {"histories", "people", "aliases", "devices", "lists"}
    assert f"freshfeed:ready:{ANN}" in before.redis
    assert set("jfmld") <= before.keys.keys()
    assert all(before.lists)
    assert not before.feed["fallback"]


def test_she_leaves_redis_at_once_with_her_devices(site, before, forgotten):
    api, store = site.api, site.store
    assert forgotten == {"digest": digest_of(ANN), "ids": 3}
    assert in_redis(store, HER) == {}
    assert [keys_of(store, user) for user in (ANN, TV, PHONE)] == [{"j": FORGOTTEN}] * 3
    assert [personal_list(store, user) for user in (ANN, BOB)] == [None, before.lists[1]]
    assert keys_of(store, BOB) == before.his_keys
    assert site.home.json("recommend", ANN)["fallback"]
    assert site.home.json("forget", ANN) == {"digest": digest_of(ANN), "ids": 1}
    listed = api.admin("GET", "erasures")
    assert (listed["pending"], listed["done"], {each["state"] for each in listed["erasures"]}) == (3, 0, {"asked"})


def test_her_ids_are_anonymous_from_then_on(site, forgotten):
    api, log = site.api, site.log
    ends = log.ends(30)
    for user in (ANN, TV, PHONE):
        page = api.feed(user)
        assert (page["fallback"], page["degraded"], ids(page)) == (True, False, api.peek(None))
        receipt = api.post("events", [*clicks([user])[:1], {"user_id": user, "type": "unheard of"}])
        assert (receipt["accepted"], {each["reason"] for each in receipt["rejected"]}) == (0, {"the user is forgotten"})
        assert api.post("users", {"user_id": user, "attributes": {"country": "no"}})["accepted"] == 0
    eventually(lambda: sum(log.ends(30)[Topic.SERVED].offsets) == sum(ends[Topic.SERVED].offsets) + 3)
    assert str(records_of(log, Topic.SERVED)).count('"user_id":null') == 3
    assert all(log.ends(30)[topic] == ends[topic] for topic in (Topic.EVENTS, Topic.USERS, Topic.REJECTS))
    assert in_redis(site.store, HER) == {}


def test_no_trace_is_left_anywhere_even_after_late_events(site, erased):
    home = site.home
    assert erased == {"deleted": 3, "finished": 3, "pending": 0}
    assert in_redis(site.store, HER) == {}
    assert [keys_of(site.store, user) for user in (ANN, TV, PHONE)] == [{"j": FORGOTTEN}] * 3
    assert in_topics(site.log, HER) == set()
    eventually(lambda: not in_files(home.path / "kafka", HER), 60)  # the broker's own clean-up
    assert in_files(home.folder, HER) == set()
    [shown] = home.json("erase", "--user", TV)["erasures"]
    assert (shown["digest"], shown["state"]) == (digest_of(TV), "done")
    assert home.run("erase", "--list").out.endswith("0 pending, 3 done.\n")
    assert home.json("erase", "--now") == {"deleted": 0, "finished": 0, "pending": 0}


def test_bob_is_untouched(site, before, erased):
    home, rows = site.home, rows_with(site.home, HIS)
    assert all(before.his_rows.values())
    assert all(set(before.his_rows[name]) <= set(rows[name]) for name in before.his_rows)
    assert len(rows["events"]) == len(before.his_rows["events"]) + 5  # which were only in Kafka
    assert "'aliases': ['own']" in rows_with(home, "'u1'")["users"][0]
    assert keys_of(site.store, BOB) == before.his_keys
    assert home.ids("recommend", BOB) == before.his_items
    for name, version in home.lake.stamp(PUBLISHED)["tables"].items():
        assert LakeReader(home.settings).open(name, version).table.to_pyarrow_dataset().to_table().num_rows


@pytest.mark.long
def test_a_new_host_knows_his_blocks_and_that_she_is_forgotten(site, erased):
    """His second block is in no published table, the topic was cut, and this host's Redis is empty."""
    home = site.home
    other_host = SimpleNamespace(folder=home.folder, path=home.folder / "other host", config=home.config)
    shared = {"LAKE__URL": home.settings.lake_url, "REDIS__URL": site.store.url, "REDIS__PREFIX": "empty:"}
    shared |= {"KAFKA__SERVERS": site.log.client["bootstrap.servers"], "KAFKA__CLIENT": json.dumps(site.log.client)}
    with Api(other_host, **{f"FRESHFEED_{name}": value for name, value in shared.items()}) as api:
        authors = {ITEMS[int(item[1:])]["author_id"] for item in api.peek(BOB, n=40)}
        assert authors == {"a2", "a3", "a4"}
        assert api.act(ANN, "click", "v1")["accepted"] == 0


@pytest.mark.long
def test_the_stream_clears_a_redis_that_missed_her_and_the_next_night_does_without_the_old_log(site, erased):
    home, store = site.home, site.store
    store.put(store.live().version, Shelf.PEOPLE, [(ANN.encode(), b"{}")])
    store.client.delete("freshfeed:forgotten", UserKeys.of(store.prefix, ANN).journal)
    assert site.api.feed(ANN)["fallback"]
    eventually(lambda: not in_redis(store, HER), 60)
    assert keys_of(store, ANN) == {"j": FORGOTTEN}
    home.load("items", [{"item_id": "hers", "author_id": ANN}])
    assert home.json("nightly", "--date", datetime.now(UTC).date())["profiles"].startswith("built from")
    assert {key.split(":")[2] for key in in_redis(store, HER)} == {"items"}
    assert tables_among(in_files(home.path, HER)) == {"items", "pool"}
