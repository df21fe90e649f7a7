"""The funnel as a function of arrays, with each kernel beside a naive reference."""

import math
import subprocess
import sys
import time
from collections import Counter
from datetime import UTC, datetime
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from pydantic import TypeAdapter
from worlds import DAY, NOW, Site, comparable

from freshfeed.config import Settings, load_settings
from freshfeed.config.conditions import Filter
from freshfeed.errors import FreshfeedError
from freshfeed.feed import sources
from freshfeed.feed.feature_set import FORMULA
from freshfeed.feed.funnel import Trace
from freshfeed.feed.gate import gate_for
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query
from freshfeed.live.person import Past, Person
from freshfeed.serve.load import NARROWEST, Load

PLAIN = {"display": {"category_gap": 0, "author_gap": 0, "diversity": 0, "fresh_slots": []}}
ITEMS = [
    {
        "item_id": f"v{at}",
        "title": f"About {'jazz' if at == 150 else 'things'}",
        "categories": [f"c{at % 5}"],
        "author_id": f"a{at % 20}",
        "duration_seconds": 100,
    }
    for at in range(200)
]
LISTS = {f"v{at}": [f"v{(at + 5 * step) % 200}" for step in range(1, 11)] for at in range(200)}
filter_of = TypeAdapter(Filter).validate_python


@pytest.fixture(scope="module")
def site():
    return Site(ITEMS, LISTS, feed=PLAIN)


def categories(ids):
    return Counter(int(each[1:]) % 5 for each in ids)


@pytest.mark.parametrize(
    ("event", "sign"),
    [
        (("click", "v1"), 1),
        (("share", "v1"), 1),
        (("watch", "v1", {"watch_seconds": 60}), 1),
        (("rating", "v1", {"value": 5}), 1),
        (("dislike", "v1"), -1),
        (("watch", "v1", {"watch_seconds": 2}), -1),
        (("rating", "v1", {"value": 1}), -1),
    ],
)
def test_each_kind_of_action_moves_the_next_page(site, event, sign):
    before, after = site.ids(site.person(("impression", "v1"))), site.ids(site.person(event))
    assert "v1" not in after
    assert sign * (categories(after)[1] - categories(before)[1]) > 0


def test_a_search_and_a_follow_move_the_next_page(site):
    first = site.page(site.person(("search", None, {"query": "about Jazz!"})))[0]
    assert (first["item_id"], first["because"]) == ("v150", "jazz")
    first = site.page(site.person(("follow", None, {"author_id": "a13"})))[0]
    assert (first["source"], first["because"]) == ("followed", "a13")


def test_heartbeats_are_one_positive_and_a_dislike_stands_until_a_like(site):
    beats = [("watch", "v1", {"watch_seconds": seconds}) for seconds in (5, 50, 95)]
    assert comparable(site.page(site.person(*beats))) == comparable(site.page(site.person(beats[-1])))
    disliked = [("like", "v1"), ("dislike", "v1"), ("click", "v1")]
    assert categories(site.ids(site.person(*disliked)))[1] == 0
    assert categories(site.ids(site.person(*disliked, ("like", "v1"))))[1] == 10


def test_several_anchors_each_bring_their_own_neighbours(site):
    page = site.page(site.person(("click", "v101"), ("click", "v102")))
    page = [item for item in page if item["source"] == "similar"]
    assert {item["because"] for item in page} == {"v101", "v102"}
    assert all(item["item_id"] in LISTS[item["because"]] for item in page)


def test_the_features_follow_their_definitions(site):
    old = {"time": datetime.fromtimestamp(NOW - 2 * DAY, UTC)}
    past = Past.of(record=b'{"categories": {"c1": 0.25, "c2": 0.75}}')
    person = site.person(("click", "v2", old), ("like", "v1"), ("dislike", "v3"), past=past)
    decay = 0.5 ** (1 / 8)
    windows = {"today": {1: 3, 3: -3}, "recent": {2: decay**2, 1: 3 * decay, 3: -3}}
    formula = site.settings.feed.formula
    for item in site.page(person, n=100):
        at, features = int(item["item_id"][1:]), {name: item["features"][name] for name in FORMULA}
        expected = {"long_term": {1: 0.25, 2: 0.75}.get(at % 5, 0) / math.sqrt(2)}
        for name, strengths in windows.items():
            shared = sum(each * ((other % 5 == at % 5) + (other % 20 == at % 20)) for other, each in strengths.items())
            expected[name] = shared / (1 + sum(map(abs, strengths.values()))) / math.sqrt(2)
        expected |= {"popularity": math.log1p(200 - at) / math.log1p(200), "freshness": DAY / (DAY + NOW)}
        assert features == pytest.approx(
            expected | {"recall": features["recall"], "trending": 0, "rising": 0, "next": 0}, abs=1e-6
        )
        total = sum(getattr(formula, name) * value for name, value in features.items())
        assert item["score"] == pytest.approx(1 / (1 + math.exp(4 - total)), rel=1e-5)


def test_recall_is_the_sum_of_the_anchors_lists():
    off = {name: {"quota": 0} for name in Settings().feed.sources if name != "similar"}
    site, expected = Site(ITEMS, LISTS, feed=PLAIN | {"sources": off}), Counter()
    for anchor, weight in (("v10", 3 * 0.7), ("v0", 1)):
        expected.update({other: weight * 5 / (5 + at) for at, other in enumerate(LISTS[anchor]) if other != "v10"})
    page = site.page(site.person(("like", "v10"), ("click", "v0")), n=11)
    recall = {item["item_id"]: item["features"]["recall"] for item in page}
    assert recall == pytest.approx({item: total / max(expected.values()) for item, total in expected.items()})


def test_the_coarse_rank_keeps_what_the_fine_rank_would_choose(site):
    person = site.person(("click", "v1"), ("click", "v7"))
    narrow = Site(ITEMS, LISTS, feed=PLAIN | {"fine": 20})
    assert narrow.ids(person) == site.ids(person)


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        ("br", "list pipes"),
        (["US", "xx"], "pipes"),
        ("US, CA", "commas"),
        ({"none_of": "us"}, "list number text"),
        ({"none_of": []}, "list pipes commas number text postgres"),
        ({"none_of": {"context": "nothing"}}, ""),
        ({"context": "Country"}, "list"),
        ({"user": "nothing"}, ""),
        ([], ""),
        (12, "number"),
        (12.0, "number"),
        ({"at_least": 12, "at_most": {"user": "age"}}, "number"),
        ({"at_most": 11.5}, ""),
        ({"at_most": {"context": "country"}}, ""),
    ],
)
def test_conditions_and_missing_values(condition, expected):
    values = {
        "list": '["BR", "PT"]',
        "pipes": "br|us",
        "commas": "US, CA",
        "number": "12",
        "text": "12+",
        "long": "x" * 5000,
        "object": '{"US": true}',
        "objects": '[{"code": "US"}]',
        "postgres": "{US,CA}",
    }
    site = Site(
        [{"item_id": "none"}, *({"item_id": name, "attributes": {"Key": each}} for name, each in values.items())]
    )
    person = Person(("reader",), cells={"attributes.age": (0, "13")})
    assert sorted(site.ids(person, filter=filter_of({"key": condition}), context={"country": "pt"})) == sorted(
        expected.split()
    )


def test_yaml_keeps_a_filters_values_as_they_are_written(tmp_path):
    (tmp_path / "config.yaml").write_text(
        "feed: {filter: {region: {none_of: [NO, 010, true]}}}\nlists: {a: {binary: yes}}"
    )
    settings = load_settings(tmp_path / "config.yaml")
    assert (settings.feed.filter["region"].none_of, settings.lists["a"].binary) == (["NO", "010", "true"], True)


def test_a_repeated_key_is_refused(tmp_path):
    (tmp_path / "config.yaml").write_text("feed:\n  filter: {a: b}\n  filter: {c: d}")
    with pytest.raises(FreshfeedError, match=r"(?s)'filter' is repeated.*line 3"):
        load_settings(tmp_path / "config.yaml")


def test_the_page_fills_from_beyond_every_chain():
    items = [{"item_id": f"v{at}", "attributes": {"language": "eu" if at % 500 == 499 else "en"}} for at in range(5000)]
    page = Site(items, index={"chain_length": 50}).page(filter=filter_of({"language": "eu"}))
    assert [(item["item_id"], item["source"]) for item in page] == [
        (f"v{at}", "catalogue") for at in range(499, 5000, 500)
    ]


def test_an_item_is_served_only_within_its_time():
    site = Site([{"item_id": "v0", "published_at": NOW + 10, "expires_at": NOW + 20}])
    assert [site.ids(now=NOW + later) for later in (9, 10, 19, 20)] == [[], ["v0"], ["v0"], []]


def test_a_failed_late_or_unavailable_source_is_counted_and_skipped(site, monkeypatch):
    cold, trace = Site(ITEMS, whole=False), Trace()
    assert len(cold.page(cold.person(("click", "v1")), trace=trace)) == 10
    assert trace.skipped == {"similar": "unavailable"}

    def slow(*_):
        time.sleep(0.6)
        return 1 / 0

    monkeypatch.setitem(sources.KINDS, "group", sources.Kind(slow, None))
    trace = Trace(deadline=time.perf_counter() + 0.5)
    assert len(site.page(trace=trace)) == 10
    assert trace.skipped == {"group": "failed", "group_trending": "late", "trending": "late", "newest": "late"}


def test_load_narrows_the_funnel_and_it_recovers(site):
    load = Load(0.025)
    for lag in (0.3, 0, 0.3, 0):
        load.observe(lag)
        assert load.width == 1
    for _ in range(10):
        load.observe(0.1)
    trace = Trace()
    assert len(site.page(trace=trace, width=load.width)) == 10
    assert (load.width, trace.recalled["trending"]) == (NARROWEST, 15)
    for _ in range(20):
        load.observe(0)
    assert load.width == 1


@hypothesis_settings(max_examples=30)
@given(
    st.lists(st.tuples(st.integers(0, 2), st.integers(0, 3), st.sets(st.sampled_from("xyz"))), min_size=1, max_size=25),
    st.integers(0, 2),
    st.integers(0, 3),
    st.sampled_from([0, 0.2, 0.7]),
)
def test_display_equals_a_naive_greedy_choice(drawn, category_gap, author_gap, diversity):
    items = [
        {"item_id": f"v{at}", "categories": [f"c{c}"], "author_id": f"a{a}", "tags": sorted(tags)}
        for at, (c, a, tags) in enumerate(drawn)
    ]
    display = {"category_gap": category_gap, "author_gap": author_gap, "diversity": diversity, "fresh_slots": []}
    page = Site(items, feed={"display": display}).page(n=25)
    scores = {int(item["item_id"][1:]): item["score"] for item in page}
    labels = [{f"c{c}", f"a{a}", *tags} for c, a, tags in drawn]
    chosen = []

    def value(at):
        likeness = [
            len(labels[at] & labels[other]) / math.sqrt(len(labels[at]) * len(labels[other])) for other in chosen[-10:]
        ]
        spaced = [
            all(drawn[at][field] != drawn[other][field] for other in chosen[::-1][:gap])
            for field, gap in ((1, author_gap), (0, category_gap))
        ]
        return *spaced, (1 - diversity) * scores[at] / max(scores.values()) - diversity * max(likeness, default=0)

    while left := [at for at in scores if at not in chosen]:
        chosen.append(max(left, key=value))
    assert list(scores) == chosen


def test_spacing_holds_across_pages_and_beside_pins():
    site = Site(ITEMS, LISTS, [{"action": "pin", "item_id": "v196", "position": 2}])
    person = site.person(("like", "v1"))
    first = site.ids(person, n=5)
    hashes = site.items.hashes[[site.items.row(each) for each in first]]
    both = first + site.ids(person, n=5, offset=5, tail=hashes, excluded=hashes)
    assert both[1] == "v196"
    assert all(int(one[1:]) % 5 != int(other[1:]) % 5 for one, other in pairwise(both))


def test_a_fresh_slot_explores_the_fresh_items():
    fresh = [{"item_id": f"new{at}", "published_at": NOW - 3600, "popularity": 0} for at in range(8)]
    site = Site(ITEMS + fresh, LISTS, feed={"fine": 20, "display": PLAIN["display"] | {"fresh_slots": [5]}})
    fifths = [site.page(site.person(("like", "v1")), NOW + at)[4] for at in range(100)]
    assert {(item["item_id"], item["slot"]) for item in fifths} == {(f"new{at}", "fresh") for at in range(8)}
    assert {item["slot"] for item in site.page(now=NOW + DAY)} == {None}


def test_rules_keep_to_their_scene_their_time_and_the_filters():
    start = datetime.fromtimestamp(NOW + 100, UTC)
    rules = [
        {"action": "pin", "item_id": "v100", "position": 1},
        {"action": "pin", "item_id": "v101", "position": 1},
        {"action": "pin", "item_id": "v102", "position": 12},
        {"action": "ban", "author_id": "a1", "starts_at": start},
        {"action": "boost", "author_id": "a1", "factor": 1000},
        {"action": "boost", "category": "c4", "factor": 0.001, "scene": "shop"},
    ]
    site = Site(ITEMS, rules=rules, feed=PLAIN, scenes={"shop": {}})
    assert site.ids(n=3) == ["v101", "v100", "v1"]
    assert site.ids(now=NOW + 100, n=5) == ["v100", "v0", "v2", "v3", "v4"]
    assert site.ids(now=NOW + 100, n=5, scene="shop") == ["v100", "v0", "v2", "v3", "v5"]
    assert site.ids(offset=10)[1] == "v102"
    assert "v100" not in site.ids(site.person(("impression", "v100")), n=200)


def test_two_index_orders_run_side_by_side():
    items = [each | {"published_at": NOW - 10 * DAY + 3600 * at} for at, each in enumerate(ITEMS)]
    arms = {
        name: {"share": 0.5, "feed": {"sources": {"trending": {"order": name, "weight": 9}}}}
        for name in ("hot", "rising")
    }
    site = Site(
        items, feed=PLAIN, index={"orders": {"rising": {"half_life_hours": 4}}}, experiments={"order": {"arms": arms}}
    )
    assert site.ids(arm="hot", n=1) == ["v0"]
    best = max(range(200), key=lambda at: (201 - at) * 2 ** (at / 4))
    assert site.ids(arm="order/rising", n=1) == [f"v{best}"]


def test_layers_are_independent_and_experiments_in_one_share_no_user():
    halves = {"arms": {"a": {"share": 0.25}, "b": {"share": 0.25}}}
    plans = Plans(Settings(experiments={"x": halves | {"layer": "one"}, "y": halves | {"layer": "one"}, "z": halves}))
    counts = Counter(tuple(plans.plan(HOME, f"u{user}").arms.items()) for user in range(16_000))
    assert len(counts) == 12
    for arms, count in counts.items():
        assert count == pytest.approx(1000 if len(arms) == 2 else 2000, rel=0.1)
    # Pinned, since a new hash would reassign the users of every running experiment.
    assert [plans.plan(HOME, user).arms for user in ("u1", "u2")] == [{"y": "a", "z": "b"}, {"x": "a"}]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"scenes": {"kids": {"fliter": {}}}}, r"scenes.kids. fliter"),
        ({"scenes": {"kids": {"sources": {"tags": {"order": "old"}}}}}, "no order is named 'old'"),
        ({"feed": {"sources": {"mine": {"kind": "candidates"}}}}, "no input of candidates is named 'mine'"),
        ({"experiments": {"x": {"arms": {"a": {"share": 1, "feed": {"fine": 0}}}}}}, r"x.arms.a.feed. fine"),
        ({"experiments": {"x": {"arms": {"a": {"share": 0.6}, "b": {"share": 0.6}}}}}, "more than 1"),
    ],
)
def test_a_bad_overlay_stops_the_start(config, words):
    with pytest.raises(FreshfeedError, match=words):
        Plans(Settings(**config))


def test_an_arm_cannot_lift_a_scenes_filter():
    items = [{"item_id": f"v{age}", "attributes": {"age": str(age)}} for age in (0, 12, 18)]
    arms = {"loose": {"share": 1, "feed": {"filter": {"age": {"at_least": 1, "at_most": 99}}}}}
    site = Site(items, scenes={"kids": {"filter": {"age": {"at_most": 12}}}}, experiments={"x": {"arms": arms}})
    assert site.ids(scene="kids", arm="loose") == ["v12"]


def test_a_scene_that_sets_the_formula_is_ranked_by_it():
    formula = {"formula": {"freshness": 5}}
    plans = Site(ITEMS, scenes={"news": formula, "both": formula | {"ranker": "champion"}}).plans
    rankers = [plans.plan(scene, None).feed.ranker for scene in (HOME, "news", "both")]
    assert rankers == ["champion", "formula", "champion"]


def test_warming_up_compiles_all_that_requests_need():
    """In a process of its own, where nothing else has compiled; which also shows that serving needs no Spark."""
    script = """
import sys
from freshfeed.serve import app, server, warm_up
from test_funnel import *
import numpy as np
from freshfeed.feed import funnel, related
from freshfeed.live.entries import served_entries
from freshfeed.live.hot_lists import Lists

rules = [{"action": "pool", "item_id": "v9", "pool": "editors"}]
site = Site([each | {"published_at": NOW} for each in ITEMS], LISTS, rules)
warm_up.warm_up()
modules = [module for name, module in sys.modules.items() if "freshfeed" in name]
kernels = {each for module in modules for each in vars(module).values() if hasattr(each, "py_func")}
before = {kernel: len(kernel.signatures) for kernel in kernels}
past = Past.of(bytes(24), bytes(8), b'{"tags": {"t": 1}, "follows": ["a1", "a2"], "attributes": {"gender": "f"}}')
events = [("click", "v1"), ("dislike", "v2"), ("search", None, {"query": "jazz"}), ("follow", "v3")]
for person in (Person(), site.person(events[0]), site.person(*events, past=past)):
    site.page(person, n=3, categories=["c1"])
    site.page(person, n=100)
    query, lists = Query(person, site.plans.plan(HOME, None), NOW), Lists(site.world.hot_lists)
    for given in ([], ["v1", "v199", "unknown"]):
        related.ordered(*funnel.prepare(query, site.world), given, Trace())
    lists.want("list", np.ones(1, np.int64))
    related.similar(query, site.world, "v1", lists, Lists(site.world.live_lists))
    person.state.with_entries(served_entries(list(range(1, 600)), NOW, None)).folded_up(NOW, DAY)
assert not (late := [kernel.__name__ for kernel in kernels if len(kernel.signatures) > before[kernel]]), late
assert "pyspark" not in sys.modules
"""
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parent, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stderr


def test_the_table_of_excluded_items_is_evenly_filled(site):
    """A signed product in the hash lets the compiler send every key to one slot: right answers, but slowly."""
    query = Query(Person(), site.plans.plan(HOME, None), NOW, excluded=site.items.hashes[1:201].copy())
    taken = gate_for(query, site.world, None).excluded["key"] != 0
    assert all(30 < quarter.sum() < 70 for quarter in taken.reshape(4, -1))


def test_the_title_of_a_hidden_anchor_is_not_shown():
    site = Site(ITEMS, LISTS)
    person = site.person(("click", "v1"))
    assert site.page(person)[0]["because_title"] == "About things"
    site.write({"item_id": "v1", "hidden": True})
    assert (site.page(person)[0]["because"], site.page(person)[0]["because_title"]) == ("v1", None)
