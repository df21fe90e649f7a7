"""The parts of forgetting that need neither Spark nor Kafka."""

import asyncio
import json
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from redis_servers import Servers
from test_watchdog import COMMAND, MIDNIGHT, Bench, write_table
from traces import dump, in_files, in_redis

from freshfeed.cli import main
from freshfeed.config import Settings, load_settings
from freshfeed.ingest.forwarding import Forwarder
from freshfeed.live.entries import served_entries
from freshfeed.serve.changes import Change, ChangeCopy, Mark
from freshfeed.serve.people import People
from freshfeed.state import erasures
from freshfeed.state.journals import FORGOTTEN, UserKeys
from freshfeed.state.link import RedisLink
from freshfeed.state.tombstones import Digests, Tombstone, digest_of, registered
from freshfeed.state.user_writes import UserWrites
from freshfeed.store import Manifest, Shelf, Store
from freshfeed.stream import by_user, ready
from freshfeed.stream.job import Job
from freshfeed.supervision.eraser import Eraser

NOW = datetime.now(UTC)
ENTRIES = served_entries(list(range(1, 100)), NOW.timestamp(), None)  # enough to be folded


@pytest.fixture(scope="module", params=["single", "cluster"])
def url(request, tmp_path_factory):
    with Servers(tmp_path_factory.mktemp("redis")) as servers:
        yield getattr(servers, request.param)()


class Site:
    def __init__(self, url, folder):
        self.settings, self.store = load_settings(home=folder), Store(url, "f:")
        self.store.client.flushall()
        self.run = (loop := asyncio.new_event_loop()).run_until_complete
        self.loop, self.link = loop, RedisLink(url, 30)
        self.people = People(self.link, self.store, self.settings)
        self._users = UserWrites(self.link, self.people.journals, "f:")

    def write_user(self, user_id, *aliases):
        records = [{"user_id": user_id, "updated_at": NOW, "attributes": {"a": "b"}, "aliases": aliases}]
        self.run(self._users.merge(records, self.run(self._users.stored([user_id]))))
        self.run(self.people.add(self.run(self._users.claim(records)), NOW.timestamp()))

    def publish(self, version, **shelves):
        self.store.begin(version)
        for shelf, entries in shelves.items():
            self.store.put(version, Shelf(shelf), [(key.encode(), value.encode()) for key, value in entries.items()])
        self.store.go_live(Manifest(version, "2024-03-01", [], 1), keep=2)

    def forget(self, user_id):
        erasures.clear(self.store, self.settings, user_ids := erasures.ids_of_person(self.store, user_id))
        return set(user_ids)


@pytest.fixture
def site(url, tmp_path):
    yield (site := Site(url, tmp_path))
    site.run(site.link.close())
    site.loop.close()


def test_any_of_a_persons_ids_finds_the_others_but_no_shared_device(site):
    site.publish("old", people={"ann": "{}", "bob": "{}"})
    site.publish("new", people={"ann": "{}"}, aliases={"ann-tv": "ann"}, devices={"ann": '["ann-tv"]'})
    for _ in range(2):
        site.write_user("ann", "ann-phone", "kiosk")
        site.write_user("bob", "kiosk", "pc")
    site.write_user("ann-phone", "ann-watch")
    hers = {"ann", "ann-tv", "ann-phone", "ann-watch"}
    assert all(set(erasures.ids_of_person(site.store, each)) == hers for each in hers)
    assert erasures.ids_of_person(site.store, "kiosk") == ["kiosk"]
    assert site.forget("ann-watch") == hers
    assert in_redis(site.store, "ann") == {}
    assert site.store.get("old", Shelf.PEOPLE, ["bob"]) == [b"{}"]
    assert set(erasures.ids_of_person(site.store, "bob")) == {"bob", "pc"}


def test_a_forgotten_shared_device_takes_neither_claimant_along(site):
    site.write_user("ann", "kiosk")
    site.write_user("bob", "kiosk")
    assert site.forget("kiosk") == {"kiosk"}
    assert in_redis(site.store, "kiosk") == {}


def test_no_write_brings_her_back_not_even_from_a_workers_copy(site):
    people, now, keys = site.people, NOW.timestamp(), UserKeys.of("f:", "ann")
    site.run(people.add({"ann": ENTRIES}, now))
    person, _ = site.run(people.read("ann", None, now))
    assert person.state.folded
    site.forget("ann")
    marked = dump(site.store)
    assert marked == {keys.journal: FORGOTTEN, "f:forgotten": [digest_of("ann").encode()]}
    assert not site.run(people.commit(person, ENTRIES[:16], now))
    assert site.run(people.journals.swap({keys: (b"", person.state)})) == [False]
    site.run(people.add({"ann": ENTRIES}, now))
    site.write_user("ann", "her-new-phone")
    assert site.run(people.read("ann", None, now))[0].ids == ()
    assert dump(site.store) == marked
    assert site.store.client.ttl(keys.journal) == -1
    site.write_user("bob", "ann")
    assert (in_redis(site.store, "ann"), erasures.ids_of_person(site.store, "bob")) == ({}, ["bob"])


def test_a_batch_that_read_her_a_moment_before_writes_nothing(site):
    job = Job(Settings(redis={"prefix": "f:"}), site.store.url, "v", "1", 1, 0, is_rebuild=False, is_held=False)
    keys = UserKeys.of("f:", "ann")
    site.forget("ann")
    marked = dump(site.store)
    site.run(
        site.link.run_each(by_user._WRITE, [((keys.marks, keys.likes, keys.journal), (b"m" * 12, 9, b"l" * 12, 9))])
    )
    assert dump(site.store) == marked
    site.run(ready.write_ready_lists(job, site.people.journals, ["ann", "bob"]))
    assert [key for key in dump(site.store) if "ready" in key] == ["f:ready:bob"]


def test_a_redis_that_went_back_is_cleared_by_the_digests_alone(site):
    site.publish("v", people={"ann": "{}", "bob": "{}"}, histories={"ann": "x"}, aliases={"ann-tv": "ann"})
    site.write_user("ann", "ann-phone")
    site.store.client.set(erasures.ready_key("f:", "ann"), "[]")
    erasures.mend(site.store, site.settings, [Tombstone.of(each) for each in ("ann", "ann-tv", "ann-phone")])
    assert (in_redis(site.store, "ann"), registered(site.store)) == ({}, 3)
    assert len(in_redis(site.store, "bob")) == 1


def test_an_inputs_topic_does_not_forward_her(site, tmp_path):
    def forwarded(url):
        settings = Settings(inputs={"plays": {"topic": "plays"}}, redis={"prefix": "f:"})
        [batch] = Forwarder(settings, "plays", url)([pa.RecordBatch.from_pylist(rows)])
        return [(topic, b"ann" in value) for topic, _, value in zip(*batch.to_pydict().values(), strict=True)]

    events = [{"user_id": user, "type": "block", "author_id": "a", "time": 1.7e9} for user in ("ann", "bob")]
    rows = [{"fields": text, "_line": text, "reason": why} for text in map(json.dumps, events) for why in (None, "bad")]
    site.forget("ann")
    assert forwarded(site.store.url) == [("events", False), ("changes", False), ("rejects", False)]
    assert len(forwarded(f"unix://{tmp_path}/none")) == 6


def test_she_is_anonymous_while_redis_is_down(tmp_path):
    async def read():
        link, forgotten = RedisLink(url := f"unix://{tmp_path}/none", 1), set()
        people = People(link, Store(url, "f:"), load_settings(home=tmp_path), forgotten.__contains__)
        people.remember("ann", ENTRIES, NOW.timestamp())
        known, _ = await people.read("ann", None, NOW.timestamp())
        forgotten.add("ann")
        return known, (await people.read("ann", None, NOW.timestamp()))[0]

    known, anonymous = asyncio.run(read())
    assert (len(known.state.entries), len(anonymous.state.entries), anonymous.ids) == (99, 0, ())


@given(st.lists(st.lists(st.text(max_size=3), max_size=8), max_size=4), st.text(max_size=3))
def test_digests_are_a_set(batches, other):
    digests, plain = Digests(), set()
    for batch in batches:
        digests, plain = digests.plus(list(map(digest_of, batch))), plain | set(batch)
    assert len(digests) == len(plain)
    assert all(each in digests for each in plain)
    assert (other in digests) == (other in plain)


def test_a_hosts_copy_of_the_changes_keeps_no_byte_of_her(tmp_path):
    copy, forgotten = ChangeCopy(tmp_path / "copy"), Digests().plus([digest_of("ann"), digest_of("7")])
    blocks = [{"user_id": "ann"}, {"user_id": "tv", "person": "ann"}, {"user_id": 7}, {"user_id": "bob"}, []] * 300
    copy.add(Mark("t"), list(range(len(blocks))), [Change(b"events", json.dumps(each).encode()) for each in blocks])
    copy.trim(Mark("t", 500))
    assert in_files(tmp_path, "ann")
    after = copy.erase(forgotten)
    assert in_files(tmp_path, "ann") == set()
    copy.add(Mark("t"), [9000], [Change(b"events", b'{"user_id": "ann"}')])
    copy.erase(forgotten, after)
    assert in_files(tmp_path, "ann") == set()
    assert [each.value for _, some in copy.since(Mark()) for each in some] == [b'{"user_id": "bob"}', b"[]"] * 200


def test_up_erases_what_the_night_has_left(tmp_path):
    def look(hours, error=""):
        (tmp_path / "runs").write_text("")
        (tmp_path / "error").write_text(error)
        eraser.look(MIDNIGHT + timedelta(hours=hours))
        return (tmp_path / "runs").read_text().split()[:1] == ["erase"]

    def store(**hours):
        times = {name: hours.get(name) and MIDNIGHT.timestamp() + 3600 * hours[name] for name in Tombstone._fields[2:]}
        columns = {name: pa.array([time], pa.float64()) for name, time in times.items()}
        write_table(bench.settings, "erasures", {"digest": ["d"], "key": ["k"], **columns})

    with Bench(tmp_path) as bench:
        eraser = Eraser(bench.settings, [*COMMAND, tmp_path], bench.context)
        assert not look(3)
        store(asked=12)
        assert [look(13), look(25), look(26.1)] == [False, False, True]
        store(asked=12, deleted=26.1, due=194.1)
        assert [look(27), look(195), look(218, "Error: No Java."), look(218.01), look(219)] == [0, 0, 1, 0, 1]
        assert "No Java" in bench.heard("Alert")[0]
        store(asked=12, deleted=26.1, due=194.1, done=219)
        assert not look(300)


@pytest.mark.parametrize("user", ["", "x" * 513, "\udcff"], ids=["empty", "long", "not UTF-8"])
def test_a_bad_id_is_refused_before_anything_starts(tmp_path, capsys, user):
    with pytest.raises(SystemExit, match="1"):
        main(["forget", user, "--home", str(tmp_path)])
    assert "The user must be an id of at most 512 characters" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == []
