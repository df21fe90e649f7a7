"""Online matrix factorisation against a naive reference, on tables in memory."""

import math
from collections import defaultdict
from itertools import pairwise

import numpy as np
import pytest
from test_incremental import NOW, Sums, event, hashes
from worlds import Site as World

from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.incremental import descent
from freshfeed.incremental import tables as names
from freshfeed.incremental.factors import FRESH_LENGTH, factor_dtype, read_factors
from freshfeed.incremental.steps import item_step, together
from freshfeed.incremental.tables import MemoryTables, Write, each_packed
from freshfeed.live.seen import next_random, uniform_of
from freshfeed.stream.rebuild import layout_of
from freshfeed.synthetic import planted_log


class Model(Sums):
    def __init__(self, categories=(), refresh=(), **config):
        super().__init__(lists={"mf": {"method": "mf"} | config}, refresh=dict(refresh))
        self.config = self.settings.stream.lists["mf"]
        self.categories = {id_hash(item_id): category for item_id, category in dict(categories).items()}

    def categories_of(self, items):
        return np.array([self.categories.get(item, 0) for item in items.tolist()], np.int64)

    def weights(self, *item_ids):
        return read_factors(self.tables, "mf", self.config, hashes(*item_ids))["weights"]

    def set(self, **weights):
        factors = np.zeros(len(weights), factor_dtype(self.config))
        factors["item"], factors["weights"] = hashes(*weights), list(weights.values())
        factors["category"] = self.categories_of(factors["item"])
        self.tables.commit([Write(names.FACTORS + "mf", hashes(*weights), each_packed(factors))])

    def take_in_tasks(self, events, tasks):
        parts = [
            self.users_step([each for each in events if id_hash(each["user_id"]) % tasks == task])
            for task in range(tasks)
        ]
        changes = together(parts, self.clock)
        self.batch, self.clock, self.ids = self.batch + 1, changes.clock, self.ids | changes.names
        self.tables.commit(item_step(self.tables, changes, self.settings.stream))


def naive(log, model, reach):
    """The weights of each item, and when each pair last formed. `log` has each user's item once, in order of time."""
    config, item_ids = model.config, sorted({each["item_id"] for each in log})
    fresh = read_factors(MemoryTables(), "mf", config, hashes(*item_ids))["weights"].astype(float)
    y, b = dict(zip(item_ids, fresh[:, :-1], strict=True)), defaultdict(float)
    likes, formed = defaultdict(list), {}

    def step(item_id, rate, gradient):
        moved = y[item_id] + rate * (gradient - config.l2 * y[item_id])
        y[item_id] = moved / max(np.linalg.norm(moved), 1)

    for place, each in enumerate(log):
        item_id, time, weight = each["item_id"], each["time"].timestamp(), model.settings.feedback.weights[each["type"]]
        recent = {q: w for q, t, w in likes[each["user_id"]][-config.span :] if time - t <= 3600 * config.link_hours}
        shares = {q: w / sum(recent.values()) for q, w in recent.items()}
        x = sum((share * y[q] for q, share in shares.items()), np.zeros(config.factors))
        targets, state = [(item_id, 1)], id_hash(item_id) ^ int(time * 1000)
        for _ in range(config.negatives):
            state = next_random(state)
            drawn = log[place - math.ceil(uniform_of(state) * min(place, reach))]["item_id"]
            targets += [(drawn, 0)] if drawn != item_id and drawn not in recent else []
        eta, pull = config.rate + config.confidence_rate * weight, 0
        for p, r in targets:
            error = r - (1 / (1 + config.negatives) + b[p] + x @ y[p])
            pull += error * y[p]
            b[p] += eta * (error - config.l2 * b[p])
            step(p, eta, error * x)
        for q, share in shares.items():
            step(q, eta * share, pull)
            formed[item_id, q] = formed[q, item_id] = time
        likes[each["user_id"]].append((item_id, time, weight))
    return {item_id: np.append(y[item_id], b[item_id]) for item_id in item_ids}, formed


@pytest.mark.parametrize("seed", range(20))
def test_factors_and_lists_equal_a_naive_descent_whatever_the_copies_and_the_batches(seed):
    random = np.random.default_rng(seed)
    # The first log outgrows the positives from which negatives are drawn.
    count = 150 if seed else descent.LATEST_POSITIVES + 200
    log = [
        event(f"u{pair // 15}", str(random.choice(["click", "like", "purchase"])), f"v{pair % 15}", 15_000 * at / count)
        for at, pair in enumerate(random.permutation(2 * count)[:count].tolist())
    ]
    categories = {f"v{at}": at % 3 for at in range(15)}
    rules = {"span": int(random.integers(1, 5)), "negatives": int(random.integers(1, 4)), "link_hours": 1}
    model = Model(categories, factors=5, half_life_hours=2, l2=0.05, category_share=0.3, **rules)
    for first, last in pairwise(sorted([0, count, *random.integers(count, size=int(random.integers(40)))])):
        sent = random.permutation(log[max(first - 3, 0) : last] + log[first:last:2]).tolist()
        if random.random() < 0.5:  # a run that died before the items' step
            model.users_step(sent)
        model.take(sent)

    weights, formed = naive(log, model, descent.LATEST_POSITIVES)
    assert model.weights(*weights) == pytest.approx(np.array(list(weights.values())), abs=1e-4)
    scores = {
        (p, q): 0.5 ** ((model.clock - time) / 7200)
        * (0.7 * weights[p][:-1] @ weights[q][:-1] + 0.3 * (categories[p] == categories[q] != 0))
        for (p, q), time in formed.items()
    }
    assert model.scores("mf") == pytest.approx({pair: each for pair, each in scores.items() if each > 0}, abs=1e-4)


def test_the_worked_step():
    """A weight of 2 gives the rate 0.03, and a prediction of 0.4 then a bias of 0.018."""
    model = Model(factors=2, rate=0.01, confidence_rate=0.01, l2=0.01, negatives=3)
    model.take([event("u", "click", "q")])
    model.set(q=[0.5, 0, 0], p=[0.3, 0.4, 0])  # 1/4 + 0.15; the only negative, q, is the user's own
    model.take([event("u", "watch", "p", 1, watch_seconds=model.settings.feedback.default_duration_seconds / 10**0.5)])
    p, q = model.weights("p", "q")
    assert p == pytest.approx([0.3 + 0.03 * (0.3 - 0.003), 0.4 - 0.03 * 0.004, 0.018])
    assert q == pytest.approx([0.5 + 0.03 * (0.18 - 0.005), 0.03 * 0.24, 0])


def test_the_worked_similarity():
    model = Model({"p": 7, "q": 7}, factors=2, half_life_hours=1, category_share=0.2)
    model.take([event("u", "click", "p"), event("u", "click", "q"), event("v", "impression", "p", 3600)])
    model.set(p=[1, 0, 0.5], q=[0.6, 0.8, 0.5])
    assert model.scores("mf") == pytest.approx({("p", "q"): 0.34, ("q", "p"): 0.34})


def test_watch_time_sets_the_rate_and_only_a_gain_in_weight_trains():
    def bias(*batches):
        model = Model(rate=0.001, confidence_rate=0.001, negatives=1)
        for at, (kind, seconds) in enumerate(batches):
            model.take([event("u", kind, "p", at, watch_seconds=seconds)])
        return model.weights("p")[0, -1] / 0.5 / 0.001  # in rates, since the error is about a half

    whole = Settings().feedback.default_duration_seconds
    shares = [bias(("watch", whole * share)) for share in (0.01, 0.1, 0.3, 0.5, 1)]
    assert shares == pytest.approx([0, 2.5, 2.977, 3.199, 3.5], abs=1e-3)
    assert bias(("click", 0), ("watch", whole), ("watch", whole), ("click", 0)) == pytest.approx(3.5, abs=0.01)
    assert bias(("impression", 0), ("dislike", 0), ("click", 0)) == 0


def test_a_fresh_vector_depends_on_the_id_alone():
    vectors = Model().weights(*[f"v{at}" for at in range(500)])
    assert (Model().weights("v7") == vectors[7]).all()
    assert np.linalg.norm(vectors, axis=1).mean() == pytest.approx(FRESH_LENGTH, rel=0.03)
    assert np.abs(np.corrcoef(vectors[:, :-1].T) - np.eye(32)).max() < 0.25


def test_small_moves_of_several_tasks_add_up_and_large_ones_do_not_overshoot():
    for users, expected in ((8, 8 * 0.002 * 0.5), (8000, 0.5 / 1.01)):
        model = Model(rate=0.002 if users == 8 else 0.5, confidence_rate=0, negatives=1, l2=0.01)
        model.take_in_tasks([event(f"u{at}", "click", "hot") for at in range(users)], 16)
        assert model.weights("hot")[0, -1] == pytest.approx(expected, rel=0.02)


def test_tasks_that_each_move_a_hot_vector_to_its_optimum_move_it_there_once():
    """There each weight is the error, 0.1, over `l2`; only about, since negatives shorten some users' vectors."""
    moved = []
    for tasks in (1, 16):
        model = Model(factors=2, rate=0.1, confidence_rate=0, l2=0.5, negatives=1)
        model.take([event(f"u{at}", "click", f"v{at}") for at in range(2000)])
        model.set(hot=[0, 0.5, 0], **{f"v{at}": [1, 0, 0] for at in range(2000)})
        model.take_in_tasks([event(f"u{at}", "click", "hot", 1) for at in range(2000)], tasks)
        moved.append(model.weights("hot")[0])
    assert moved[0] == pytest.approx([0.2, 0, 0.2], abs=0.03)
    assert moved[1] == pytest.approx(moved[0], abs=0.03)


def test_the_largest_rates_and_weights_leave_all_values_bounded():
    model = Model(rate=1, confidence_rate=1, l2=0, negatives=50, factors=2, max_pairs=3)
    model.settings = model.settings.model_copy(
        update={"feedback": Settings(feedback={"weights": {"x": 1000}}).feedback}
    )
    random = np.random.default_rng(0)
    for batch in range(10):
        items = random.zipf(1.5, 500) % 8
        model.take_in_tasks([event(f"{batch}/{at // 4}", "x", f"v{item}", batch) for at, item in enumerate(items)], 8)
        weights = model.weights(*model.ids.values())
        assert np.linalg.norm(weights[:, :-1], axis=1).max() < 1.0001
        assert np.abs(weights[:, -1]).max() < 3
    assert 0 < len(model.scores("mf")) <= 3 * 8


@pytest.mark.parametrize(("batches", "tasks"), [(1, 1), (10, 4)])
def test_it_learns_the_planted_topics(batches, tasks):
    log = planted_log(events=20_000, users=1000, items=300, topics=10, seed=1)
    order = np.random.default_rng(0).permutation(20_000).tolist()
    events = [event(f"u{log.users[at]}", "click", str(log.items[at]), time) for time, at in enumerate(order)]

    def on_topic(model):
        for some in np.array_split(events, batches):
            model.take_in_tasks(some, tasks)
        return np.mean([int(p) % 10 == int(q) % 10 for p, q in model.scores("mf")])

    assert on_topic(Model(k=10)) > 0.8
    assert on_topic(Model(k=10, rate=0, confidence_rate=0)) < 0.3


def test_factors_are_buried_with_the_counters_and_a_negative_does_not_bring_them_back():
    model = Model(refresh={"sweep_hours": 1e-6})
    model.take([event("u", "click", item) for item in "AB"])
    model.cycle(NOW)
    for at, item in enumerate("CD"):
        model.take([event(f"v{at}", "click", item, 29 * 86_400)], arrival=NOW + 10**7)
        model.cycle(NOW + 1 + at)
        assert {key for table in model.tables._tables.values() for key in table} == {0, *hashes(*"CD"[: at + 1])}


def test_only_the_settings_that_shape_the_factors_change_the_layout():
    assert layout_of(Settings()) == layout_of(Sums(lists={"live": {"factors": 8}}).settings) == "530171e0d1a5a374"
    shaping = {"factors": 8, "rate": 0.5, "confidence_rate": 0.5, "l2": 0.5, "negatives": 9, "span": 2}
    layouts = [layout_of(Model(**{name: value}).settings) for name, value in shaping.items()]
    assert len({*layouts, layout_of(Model().settings)}) == len(shaping) + 1
    assert layout_of(Model(category_share=0.9, k=5).settings) == layout_of(Model().settings)


def test_a_live_source_recalls_from_it_with_the_catalogues_categories():
    items = [{"item_id": "A", "categories": ["x", "y"]}, {"item_id": "B", "categories": ["x"]}]
    items += [{"item_id": "C", "categories": ["y"]}]
    lists = {"mf": {"method": "mf", "category_share": 1}}
    sources = {name: {"quota": 0} for name in Settings().feed.sources} | {"mf": {"kind": "live"}}
    site = World(items, stream={"lists": lists}, feed={"sources": sources})
    site.stream([event("u", "click", item) for item in "ABC"])
    page = site.page(site.person(("click", "A")))
    assert [each["item_id"] for each in page if each["source"] == "mf"] == ["B"]
