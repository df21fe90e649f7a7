"""What the console says of a page, against the funnel itself and against plain references."""

import asyncio
import itertools
import math
import threading
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError
from worlds import DAY, NOW, Site, planted

from freshfeed.config import Settings
from freshfeed.console import cards
from freshfeed.console.background import MAX_WAITING, Aside, Cached
from freshfeed.console.item_page import item_page, wanted_lists
from freshfeed.console.shapley import contributions
from freshfeed.console.user_page import user_page
from freshfeed.console.why import Showing
from freshfeed.events import id_hash
from freshfeed.feed import funnel, related
from freshfeed.feed.gate import admitted
from freshfeed.feed.model import learnt_scores
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query
from freshfeed.feed.rules import Rule, Rulebook
from freshfeed.incremental.counters import COUNTER, FANS, IMPRESSIONS
from freshfeed.incremental.refresh import priorities
from freshfeed.live import user
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.copies import ring_of
from freshfeed.live.entries import served_entries
from freshfeed.live.hashing import read_only
from freshfeed.live.labels import Label, text_key
from freshfeed.live.person import Past
from freshfeed.models.online import Learner
from freshfeed.models.ranker import inputs_of
from freshfeed.models.serving import CHAMPION, Model
from freshfeed.models.weights import BIAS, tilts_of
from freshfeed.serve.metrics import SECONDS
from freshfeed.serve.traffic import _latency
from freshfeed.store import SCORED_ITEM
from freshfeed.training.fit import fit

COLUMNS = Plans(Settings()).features.columns
AT = {column.name: at for at, column in enumerate(COLUMNS)}
LEARNT = ["recall", "popularity", "recent", "freshness", "from_similar"]
ODD = {
    "v50": {"hidden": True},
    "v51": {"expires_at": NOW - 1},
    "v52": {"published_at": NOW + 9},
    "v53": {"author_id": "reader"},
    "v54": {"author_id": "bore"},
    "v55": {"attributes": {"age": "18"}},
    "v56": {"published_at": NOW - 60},
}
ITEMS = [
    {"item_id": f"v{at}", "title": f"Part {at} of {('jazz', 'chess', 'golf')[at % 3]}", "categories": [f"c{at % 6}"]}
    | {"author_id": f"a{at % 40}", "published_at": NOW - 9 * DAY, "attributes": {"age": "6"}}
    | ODD.get(f"v{at}", {})
    for at in range(400)
]
ONLY_LISTS = {name: {"quota": 0} for name in Settings().feed.sources} | {"similar": {"quota": 30}}


@pytest.fixture(scope="module")
def learner():
    goals = {
        "click": lambda x: 5 * x["recall"] * x["popularity"] + x["recent"] - 3,
        "long_watch": lambda x: 3 * (x["freshness"] > 0.5) * x["from_similar"] - 2 * x["popularity"] - 1,
    }
    samples = planted(goals, COLUMNS, LEARNT, 6000)
    return Learner.starting(fit(samples, "served", Settings(training={"trees": 20}, online={"bits": 10}))[0], samples)


def site_of(rules=(), **feed):
    lists = {"v0": [f"v{at}" for at in range(6, 200, 2)]}
    site = Site(ITEMS, lists, rules, feed={"filter": {"age": {"at_most": 12}}} | feed)
    family = np.array([(id_hash("v60"), 1), (id_hash("v61"), 0), (id_hash("v8"), 1), (id_hash("v9"), 0)], SCORED_ITEM)
    blocks = BlockWriter(1)
    blocks.put(*np.array([[text_key("reader")], [text_key("bore", Label.AUTHOR)], [1], [1]], np.int64))
    site.world = replace(site.world, copies=ring_of(family), blocks=read_only({"": blocks.table})[""])
    return site


def with_model(site, learner):
    site.world = replace(site.world, models={CHAMPION: Model.of(learner.ranker, learner.served, COLUMNS, model="1")})
    return site


def prepared(site, person, n=10):
    return funnel.prepare(Query(person, site.plans.plan(HOME, None), NOW, n), site.world)


def test_each_filter_is_named():
    site = site_of([{"action": "ban", "category": "c5"}])
    history = np.array([(id_hash("v20"), 1)], SCORED_ITEM).tobytes()
    person = site.person(("click", "v0"), ("impression", "v1"), ("click", "v60"), past=Past.of(history))
    old = site.person(*[("impression", f"v{at}") for at in range(300, 350)]).state.folded_up(NOW, 30 * DAY)
    state = old.with_entries(person.state.news.tobytes() + served_entries([id_hash("v2")], NOW - 5, 600))
    showing = Showing(*prepared(site, replace(person, state=state)))
    expected = {
        "unknown": ("availability", "not in the catalogue"),
        "v50": ("availability", "hidden"),
        "v51": ("availability", "expired"),
        "v52": ("availability", "not published yet"),
        "v54": ("block", "blocked its author"),
        "v55": ("condition", 'age fails {"at_most":12.0}'),
        "v11": ("ban", "banned"),
        "v0": ("seen", "acted on it"),
        "v1": ("seen", "was shown"),
        "v2": ("seen", "was served"),
        "v20": ("seen", "nightly history"),
        "v300": ("seen", "Bloom filter"),
        "v61": ("copy", "near-duplicate"),
    }
    for item_id, (name, words) in expected.items():
        why = showing.why(item_id)
        assert (why["stage"], [each["filter"] for each in why["filters"]]) == ("filter", [name]), item_id
        assert words in why["text"]
    assert [each["filter"] for each in showing.why("v53")["filters"]] == ["own", "ban"]
    assert showing.why("v61")["filters"][0]["item"]["item_id"] == "v60"
    assert showing.why("v2")["filters"][0]["time"] == NOW - 5


def test_each_later_stage_is_named():
    display = {"diversity": 0, "fresh_slots": [], "author_gap": 0}
    pin = {"action": "pin", "item_id": "v399", "position": 4}
    site = site_of([pin], sources=ONLY_LISTS, fine=12, display=display)
    showing = Showing(*prepared(site, site.person(("click", "v0")), n=4))
    assert [each["item_id"] for each in showing.page.items] == ["v6", "v8", "v12", "v399"]
    expected = {
        "v6": (None, "shown at place 1."),
        "v399": (None, "where an editor pinned it"),
        "v18": ("display", "number 4 by score, and lost its place to several display rules together"),
        "v14": ("fine", "by score, and the page holds 4"),
        "v58": ("coarse", "which passed on 12"),
        "v190": ("recall", "these would: similar"),
        "v7": ("recall", "none that is on would"),
        "v9": ("recall", "near-duplicate v8 is a candidate"),
    }
    for item_id, (stage, words) in expected.items():
        why = showing.why(item_id)
        assert (why["stage"], words in why["text"]) == (stage, True), why["text"]
    first = showing.why("v6")
    assert (first["sources"], first["because"]["name"]) == (["similar"], "v0")
    assert [tuple(each.values()) for each in first["ranks"].values()] == [(1, 30), (1, 30), (1, 12), (1, 4)]
    spaced = Showing(*prepared(site, site.person(("click", "v0")), n=2))
    assert spaced.why("v12")["text"].endswith("lost its place to the gap between items of one category.")
    pinned = Showing(*prepared(site_of([pin | {"position": 1}], sources=ONLY_LISTS), site.person(("click", "v0")), n=1))
    assert pinned.why("v6")["text"].endswith("lost its place to a pin.")


ITEM_IDS = st.sampled_from([f"v{at}" for at in (*range(14), *range(48, 64), 190, 399)])
EVENTS = st.lists(st.tuples(st.sampled_from(["click", "impression", "dislike", "like"]), ITEM_IDS), max_size=6)
RULES = st.lists(
    st.one_of(
        st.builds(dict, action=st.just("ban"), item_id=ITEM_IDS),
        st.builds(dict, action=st.just("boost"), item_id=ITEM_IDS, factor=st.sampled_from([0.1, 7])),
        st.builds(dict, action=st.just("pin"), item_id=ITEM_IDS, position=st.integers(1, 12)),
        st.builds(dict, action=st.just("off"), source=st.sampled_from(["similar", "trending", "categories"])),
    ),
    max_size=4,
)
SITE = site_of(fine=40)


@settings(max_examples=25)
@given(EVENTS, RULES, st.booleans(), st.lists(ITEM_IDS, min_size=3, max_size=3))
def test_it_agrees_with_the_funnel_and_adds_up_to_the_served_score(learner, events, rules, has_model, asked):
    SITE.world = replace(SITE.world, rules=Rulebook([Rule(**each) for each in rules]), models={})
    site = with_model(SITE, learner) if has_model else SITE
    scope, needs = prepared(site, site.person(*events))
    showing, ranked = Showing(scope, needs), funnel.rank(scope, needs, funnel.Trace())
    served = dict(zip(ranked.candidates["row"].tolist(), ranked.scores.tolist(), strict=True))
    page = [each["item_id"] for each in showing.page.items]
    for item_id in (*asked, page[0]):
        why, row = showing.why(item_id), site.items.row(item_id)
        assert bool(why["filters"]) != admitted(site.items.arrays, scope.gate, np.array([row], np.int32))[0]
        assert (why["stage"] is None) == (item_id in page)
        assert why["ranks"]["fine"]["rank"] == (list(served).index(row) + 1 if row in served else None)
        if why["stage"] == "coarse":
            assert why["ranks"]["coarse"]["rank"] > 40
        score = why["score"]
        learnt = score["usual"] + sum(each["contribution"] for each in score["features"])
        assert learnt == pytest.approx(score["learnt"], abs=1e-9)
        assert learnt + score["lift"] + score["boost"] == pytest.approx(served.get(row, score["total"]), abs=1e-9)


def test_an_item_that_no_source_found_has_the_score_that_rank_gives_it(learner):
    site = with_model(site_of([{"action": "boost", "item_id": "v398", "factor": 3}]), learner)
    scope, needs = prepared(site, site.person(("click", "v0")))
    why = Showing(scope, needs).why("v398")
    [ranked] = related.ordered(scope, needs, ["v398"], funnel.Trace()).items
    assert (why["stage"], why["score"]["total"]) == ("recall", pytest.approx(ranked["score"], rel=1e-6))
    assert why["score"]["boost"] == pytest.approx(2 * why["score"]["learnt"])


def exact_shapley(score, item, others, players):
    """By the definition: every coalition, with the others standing in for the features outside it."""

    def worth(coalition):
        rows = others.copy()
        rows[:, list(coalition)] = item[list(coalition)]
        return score(rows).mean()

    values = np.zeros(len(item))
    for player, size in itertools.product(players, range(len(players))):
        for coalition in itertools.combinations(set(players) - {player}, size):
            gain = worth((*coalition, player)) - worth(coalition)
            values[player] += gain / len(players) / math.comb(len(players) - 1, size)
    return values


@pytest.mark.parametrize("scorer", ["online", "trees", "linear"])
@pytest.mark.parametrize("others", [1, 30, 200])
def test_contributions_are_the_shapley_values(learner, scorer, others):
    model = Model.of(learner.ranker, learner.served, COLUMNS)
    plan = Plans(Settings(feed={"scorer": scorer})).plan(HOME, None)
    features = planted({"click": lambda x: x["recall"]}, COLUMNS, LEARNT, others + 5, seed=others).features
    features[::3, AT["recent"]] = features[:, AT["duration"]] = np.nan
    for item in features[:5]:
        arguments = lambda rows: learnt_scores(model, plan, rows), item, features[5:]
        (usual, found), exact = contributions(*arguments), exact_shapley(*arguments, [AT[name] for name in LEARNT])
        assert np.abs(found - exact).max() <= 0.02 * np.abs(exact).sum()
        assert usual + found.sum() == pytest.approx(learnt_scores(model, plan, item[None])[0], abs=1e-9)


def test_a_sum_is_split_exactly_and_an_item_among_its_equals_has_no_contributions():
    rows = np.random.default_rng(0).random((40, 6), np.float32)
    weights = np.arange(6.0) - 2
    assert contributions(lambda x: x @ weights, rows[0], rows)[1] == pytest.approx(
        weights * (rows[0] - rows.mean(axis=0)), abs=1e-6
    )
    assert not contributions(lambda x: x @ weights, rows[0], rows[:1])[1].any()


def test_a_tilt_is_what_ftrl_adds_from_a_features_lowest_value_to_its_highest(learner):
    ranker, online = learner.ranker, learner.served.copy()
    online[:, : ranker.arrays["leaves"].size] = 0  # a feature moves the leaves too
    rows = np.zeros((3, len(COLUMNS)), np.float32)
    rows[1, AT["recall"]] = rows[2, AT["popularity"]] = 1
    inputs, tilts = inputs_of(rows, ranker.places_in(COLUMNS)), tilts_of(ranker, online)
    added = ranker.margins(inputs, "online", online) - ranker.margins(inputs, "trees")
    for goal, own in zip(ranker.goals, added, strict=True):
        assert [tilts[goal]["recall"], tilts[goal]["popularity"]] == pytest.approx(own[1:] - own[0], abs=1e-4)
        assert all(tilts[goal][name] for name in ("recall", "popularity", BIAS))


def test_a_source_that_is_off_is_as_one_without_a_quota_and_only_where_its_rule_holds():
    def page(site, **more):
        return [(each["item_id"], each["score"]) for each in site.page(site.person(("click", "v0")), **more)]

    off = {"action": "off", "source": "similar"}
    usual, without = page(site_of()), page(site_of(sources={"similar": {"quota": 0}}))
    assert usual != without == page(site_of([off]))
    limited = site_of([off | {"scene": "shop"}, off | {"ends_at": NOW - 1}])
    assert (page(limited), page(limited, scene="shop")) == (usual, without)
    nothing_on = site_of([off | {"source": name} for name in Settings().feed.sources])
    assert {each["source"] for each in nothing_on.page()} == {funnel.CATALOGUE}
    for bad in ({"action": "off"}, off | {"tag": "x"}, {"action": "ban", "item_id": "x", "source": "similar"}):
        with pytest.raises(ValidationError, match="source"):
            Rule(**bad)
    assert "source" not in Rule(action="ban", item_id="x").model_dump_json()  # rule ids are made from this


def test_the_three_windows_and_the_actions():
    site = site_of()
    past = Past.of(record=orjson.dumps({"categories": {"c3": 0.7, "c1": 0.3}}))
    person = site.person(("click", "v0"), ("dislike", "v1"), ("search", None, {"query": "jazz"}), past=past)
    old = user.pack_entry(id_hash("v2"), int(NOW - 2 * DAY), user.ACTION, 32)
    page = user_page(*prepared(site, replace(person, state=person.state.with_entries(old))), None)
    signs = {
        name: {each["text"]: np.sign(each["share"]) for each in labels if each["kind"] == "category"}
        for name, labels in page["windows"].items()
    }
    assert signs == {
        "long_term": {"c3": 1, "c1": 1},
        "today": {"c0": 1, "c1": -1},
        "recent": {"c0": 1, "c2": 1, "c1": -1},
    }
    assert [(each["action"], each.get("text") or each["item"]["item_id"]) for each in page["actions"]] == [
        ("searched for", "jazz"),
        ("disliked", "v1"),
        ("clicked", "v0"),
        ("acted on", "v2"),
    ]


def test_an_items_lists_and_its_priority_are_those_of_the_stream():
    site, when = site_of(), datetime.fromtimestamp(NOW, UTC)
    acts = [("click", "v56"), ("click", "v3"), ("impression", "v56")]
    site.stream(
        [{"user_id": f"u{at}", "type": kind, "item_id": item, "time": when} for at in range(7) for kind, item in acts]
    )

    def page(item_id):
        return item_page(site.world, id_hash(item_id), *wanted_lists(site.world, id_hash(item_id)), NOW)

    lists = {each["name"]: [item["item_id"] for item in each["items"]] for each in page("v56")["lists"]}
    assert (lists["list"], lists["live"]) == ([], ["v3"])
    [nightly, *_] = page("v0")["lists"]
    assert (nightly["length"], nightly["items"][0]["item_id"], nightly["items"][0]["score"]) == (
        97,
        "v6",
        pytest.approx(0.2),
    )
    counter = np.zeros(1, COUNTER)
    counter["time"], counter["sums"][0, [FANS, IMPRESSIONS]] = NOW, 7
    [expected] = priorities(counter, np.array([NOW - 60]), NOW, NOW, site.settings.pool, site.settings.stream)
    assert sum(page("v56")["priority"].values()) == pytest.approx(expected)


def test_search_finds_an_id_then_titles_and_an_edited_item_once():
    site = site_of()
    site.write({"item_id": "v3", "published_at": NOW - 5})

    def found(text):
        return [each["item_id"] for each in cards.search(site.items, text)]

    assert found("v50") == ["v50"]
    assert found("JAZZ 3 pa") == ["v3"]
    assert found("golf")[:3] == ["v2", "v5", "v8"]
    assert (len(found("")), found("polka"), found("<>")) == (cards.FOUND, [], [])


def test_a_slow_read_is_shared_and_leaves_the_loop_free_and_a_long_queue_is_refused():
    release, reads = threading.Event(), []

    def read():
        reads.append(release.wait(60))  # only the event loop sets it
        return len(reads)

    async def ask(call, count):
        release.clear()
        asyncio.get_running_loop().call_later(0.05, release.set)
        return await asyncio.gather(*[call() for _ in range(count)], return_exceptions=True)

    assert (asyncio.run(ask(Cached(read), 20)), reads) == ([1] * 20, [True])
    *done, refused = asyncio.run(ask(partial(Aside(), read), MAX_WAITING + 1))
    assert (len(set(done)), all(reads), refused.status_code) == (MAX_WAITING, True, 429)
    [failed] = asyncio.run(ask(Cached(lambda: 1 / 0), 1))
    assert (failed.status_code, failed.detail) == (503, "ZeroDivisionError: division by zero")


def test_latency_is_read_off_a_histogram():
    def latency(seconds):
        bounds = {str(float(each)): each for each in SECONDS} | {"+Inf": math.inf}
        return _latency(
            Counter({name: int((seconds <= each).sum()) for name, each in bounds.items()}, sum=seconds.sum())
        )

    even = np.linspace(0, 0.016, 1601)[1:]
    assert latency(even) == pytest.approx({"mean": 8, "p50": 8, "p99": 15.84}, abs=0.02)
    assert latency(np.array([9.0])) == {"mean": 9000, "p50": 5000, "p99": 5000}
    assert latency(np.array([])) == {"mean": None, "p50": None, "p99": None}
