"""The catalogue and its index, against plain dictionaries."""

import math
from itertools import product

import numpy as np
import orjson
import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from worlds import DAY, NOW, Site

from freshfeed.backtest import site as simulated
from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.feed.gate import gate_for
from freshfeed.feed.plans import HOME
from freshfeed.feed.profile import Seeds
from freshfeed.feed.query import Query
from freshfeed.feed.recall import Recall
from freshfeed.live import catalogue_writer
from freshfeed.live.catalogue import Items, vector_key, vector_of
from freshfeed.live.compiled import kernel
from freshfeed.live.labels import Label
from freshfeed.live.person import Person
from freshfeed.live.pool import POOL_SCHEMA, Pool, batch_of
from freshfeed.serve.changes import Change
from freshfeed.serve.keepers import BlockKeeper, ItemKeeper
from freshfeed.serve.lake_reader import Snapshot
from freshfeed.serve.pool_table import pool_table
from freshfeed.serve.shared import Part, Sharer

TAGS = ["a", "b", "c"]
WRITE = st.fixed_dictionaries(
    {"item_id": st.integers(0, 25).map("v{}".format)},
    optional={
        "tags": st.lists(st.sampled_from(TAGS), unique=True),
        "hidden": st.booleans(),
        "published_at": st.integers(1, 10**6).map(lambda age: NOW - age),
    },
)
FEATURES = {"looks": {"vector": "image"}, "reads": {"vector": "Text"}}
VECTORS = st.dictionaries(
    st.sampled_from(["image", "Image", "text", "sound"]),
    st.lists(st.sampled_from([0.0, 0.0, 1.0, -2.5, 3e38, 1e-30, 1e39, math.nan]), max_size=3)
    | st.sampled_from([[0.5] * 4096, [0.5] * 4097]),
    max_size=1,
)
VECTOR_WRITE = st.fixed_dictionaries(
    {"item_id": st.integers(0, 4).map("v{}".format), "updated_at": st.integers(-1, 1).map(NOW.__add__)},
    optional={"vectors": VECTORS, "published_at": st.sampled_from([NOW - DAY, NOW])},  # which moves it to a new row
)


def vector(items, item_id, name):
    return vector_of(items.arrays, items.row(item_id), vector_key(name)).tolist()


@kernel
def sum_in_a_kernel(catalogue, row, key):
    total = 0.0
    for value in vector_of(catalogue, row, key):
        total += value
    return total


def naive_unit(values):
    is_usable = any(values) and len(values) <= 4096 and all(abs(value) < 3.4e38 for value in values)
    return [value / math.hypot(*values) for value in values] if is_usable else []


def chain(site, tag, order, quota=100, person=None):
    query = Query(person or Person(), site.plans.plan(HOME, None), NOW)
    recall = Recall(site.items, gate_for(query, site.world, query.person.state.entries), quota)
    recall.from_chains(Seeds(np.array([site.items.token(tag, Label.TAG)]), np.ones(1)), order, 0, quota, 1.0)
    return [site.items.name(row)[0] for row in recall.candidates["row"]]


@hypothesis_settings(max_examples=40)
@given(st.lists(st.lists(WRITE, min_size=1, max_size=6), max_size=8))
def test_chains_hold_the_servable_items_of_their_label_in_order(batches):
    records = {f"v{at}": {"item_id": f"v{at}", "tags": [TAGS[at % 3]], "published_at": NOW - at} for at in range(10)}
    site = Site(list(records.values()))
    for batch in batches:
        site.write(*batch)
        for write in batch:
            records[write["item_id"]] = records.get(write["item_id"], {}) | write
    for tag in TAGS:
        expected = {
            name: each for name, each in records.items() if tag in each.get("tags", ()) and not each.get("hidden")
        }
        newest, hottest = chain(site, tag, "new"), chain(site, tag, "hot")
        assert sorted(newest) == sorted(hottest) == sorted(expected)
        times = [expected[name].get("published_at", NOW) for name in newest]
        assert times == sorted(times, reverse=True)
        popularity = [max(10 - int(name[1:]), 0) for name in hottest]
        assert popularity == sorted(popularity, reverse=True)


@hypothesis_settings(max_examples=30)
@given(st.lists(VECTORS, min_size=3, max_size=3), st.lists(st.lists(VECTOR_WRITE, min_size=1, max_size=6), max_size=5))
def test_named_vectors_merge_by_name_and_are_stored_at_length_one(published, batches):
    items = [
        {"item_id": f"v{at}", "vectors": each, "field_times": {f"vectors.{name}": NOW for name in each}}
        for at, each in enumerate(published)
    ]
    site = Site(items, features=FEATURES)
    for batch in batches:
        site.write(*batch)
    writes = [each | {"updated_at": NOW} for each in items] + [write for batch in batches for write in batch]
    latest = {
        (write["item_id"], name.lower()): values
        for write in sorted(writes, key=lambda write: write["updated_at"])
        for name, values in write.get("vectors", {}).items()
    }
    rebuilt = Items(site.pool.write(site.settings.index, NOW).arrays, [], is_whole=True)
    for item_id, name in product(map("v{}".format, range(6)), ("image", "text", "sound")):
        expected = [] if name == "sound" else naive_unit(latest.get((item_id, name), []))
        assert vector(site.items, item_id, name) == vector(rebuilt, item_id, name)
        assert np.array(vector(site.items, item_id, name)) == pytest.approx(np.array(expected), abs=1e-6)


def test_vectors_take_no_room_unless_they_are_named():
    site = Site([{"item_id": "v0"}])
    records = site.pool.merge([{"item_id": "v0", "updated_at": NOW, "vectors": {"image": [3.0, 4.0]}}])
    assert (records[0]["vectors"], site.writer.has_room(batch_of(records))) == ({}, True)
    assert site.items.arrays.vectors.nbytes + site.items.arrays.vector_span_of.nbytes < 64
    assert (vector(site.items, "v0", "image"), site.items.arrays.items.itemsize) == ([], 64)


def test_a_pool_table_without_vectors_loads_and_outgrows_its_heap_of_them(tmp_path, monkeypatch):
    monkeypatch.setattr(catalogue_writer, "_SPARE_PER_VECTOR_NAME", 4)
    rows = pa.Table.from_pylist([{"item_id": "old", "hash": id_hash("old")}], POOL_SCHEMA)
    write_deltalake(tmp_path / "pool", rows.drop_columns("vectors"))
    pool = Pool(pool_table(Snapshot(DeltaTable(tmp_path / "pool"))), ["image"])
    keeper = ItemKeeper(pool, "", Settings(), Sharer(tmp_path).draft)
    for at in range(6):
        keeper.apply([Change(b"items", orjson.dumps({"item_id": f"v{at}", "vectors": {"image": [0] * at + [2]}}))])
    assert (len(keeper.items), vector(keeper.items, "old", "image")) == (7, [])
    assert [vector(keeper.items, f"v{at}", "image") for at in range(6)] == [[0] * at + [1] for at in range(6)]
    assert sum_in_a_kernel(keeper.items.arrays, keeper.items.row("v5"), vector_key("image")) == 1


def test_the_backtest_has_the_vectors_of_items_that_are_published_before_and_during_it():
    rows = [
        {"item_id": name, "hash": id_hash(name), "published_at": time, "vectors": {"image": [0.0, size]}}
        for name, time, size in (("before", NOW - DAY, 2.0), ("during", NOW + DAY, -3.0))
    ]
    settings = Settings(features=FEATURES)
    site = simulated.Site(settings, pa.Table.from_pylist(rows, POOL_SCHEMA), {}, settings.feedback)
    site.wake(None, NOW)
    site.publish_items(NOW + DAY)
    assert [vector(site.world.items, name, "image") for name in ("before", "during")] == [[0, 1], [0, -1]]


def test_a_chain_is_cut_off_and_seen_items_use_no_quota():
    items = [{"item_id": f"v{at}", "tags": ["a"], "published_at": NOW - DAY + at} for at in range(30)]
    site = Site(items, index={"chain_length": 8})
    assert chain(site, "a", "hot") == [f"v{at}" for at in range(8)]
    site.write({"item_id": "new", "tags": ["a"]})
    assert chain(site, "a", "new") == ["new", *(f"v{at}" for at in range(29, 22, -1))]
    assert chain(site, "a", "hot", 3, site.person(("impression", "v0"), ("click", "v2"))) == ["v1", "v3", "v4"]


def test_hiding_an_item_leaves_the_chains_as_they_are():
    site = Site([{"item_id": f"v{at}", "tags": ["a"]} for at in range(3)])
    before = site.writer.arrays["chains"][:1000].copy()
    site.write({"item_id": "v1", "hidden": True})
    assert chain(site, "a", "hot") == ["v0", "v2"]
    assert (site.writer.arrays["chains"][:1000] == before).all()


def test_a_write_does_not_bring_in_an_item_that_the_pool_left_out():
    pool = Pool(pa.Table.from_pylist([{"hash": id_hash("maybe hidden")}], POOL_SCHEMA))
    merged = pool.merge({"item_id": name, "title": "new", "updated_at": NOW} for name in ("maybe hidden", "unknown"))
    assert ([record["item_id"] for record in merged], pool.is_whole) == (["unknown"], False)


def test_a_full_catalogue_is_rebuilt_larger_and_shared(tmp_path, monkeypatch):
    monkeypatch.setitem(catalogue_writer._SPARE, "items", 10)
    sharer = Sharer(tmp_path)
    keeper = ItemKeeper(Pool(), "", Settings(), sharer.draft)
    keeper.share()
    for at in range(0, 100, 5):
        keeper.apply(
            [Change(b"items", b'{"item_id": "v%d"}' % each) for each in range(at, at + 5)] + [Change(b"items", b"{")]
        )
    assert [keeper.items.name(keeper.items.row(f"v{at}"))[0] for at in range(100)] == [f"v{at}" for at in range(100)]
    assert sharer.board[Part.CATALOGUE] > 1
    assert [folder.name for folder in tmp_path.glob("catalogue-*")] == [f"catalogue-{sharer.board[Part.CATALOGUE]}"]


def test_the_table_of_blocks_grows_and_keeps_the_last_word(tmp_path):
    site, sharer = Site([{"item_id": "v0", "author_id": "author"}]), Sharer(tmp_path)
    keeper = BlockKeeper(None, sharer.draft)
    keeper.share()
    said = b'{"user_id": "u%d", "type": "%s", "item_id": "v0", "time": %d}'
    keeper.apply([Change(b"events", said % (at, b"follow", NOW + at % 2 * 9)) for at in range(10)], site.items)
    keeper.apply([Change(b"events", said % (at, b"block", NOW + 1)) for at in range(20_000)], site.items)
    table = np.fromfile(tmp_path / f"blocks-{sharer.board[Part.BLOCKS]}" / "blocks", site.world.blocks.dtype)
    table.flags.writeable = False
    object.__setattr__(site.world, "blocks", table)
    assert [site.ids(Person((f"u{at}",))) for at in (0, 1, 19_999, 20_000)] == [[], ["v0"], [], ["v0"]]
