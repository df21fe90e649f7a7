"""The rankers' kernels beside XGBoost and naive references, and the online learner with its files."""

import io
import json
import math
import pickle
import zipfile
from itertools import product

import numpy as np
import pytest
import xgboost
from hypothesis import given
from hypothesis import strategies as st
from worlds import planted

from freshfeed.config import Settings
from freshfeed.config.feed import Formula
from freshfeed.errors import FreshfeedError
from freshfeed.feed.plans import Plans
from freshfeed.models import balance, ftrl, packing
from freshfeed.models.balance import HOLD_SECONDS, Balance
from freshfeed.models.columns import Column, Use
from freshfeed.models.files import model_file, read_learner, read_served, read_snapshot, snapshot_file
from freshfeed.models.forest import flattened
from freshfeed.models.metrics import auc, summary, total_loss
from freshfeed.models.online import Learner
from freshfeed.models.ranker import EDGES, Card, Goal, Ranker, numbers_of
from freshfeed.training.fit import fit

# The id lies between numbers, so a tree's features are not the inputs of the same number.
COLUMNS = [Column.of(name, Use.ID if name == "id" else Use.NUMBER) for name in ("a", "id", "b", "flag")]
NUMBERS = numbers_of(COLUMNS)


def inputs_with_gaps(rows, seed):
    random = np.random.default_rng(seed)
    inputs = random.normal(size=(rows, len(COLUMNS) + 1)).round(1).astype(np.float32)  # values meet thresholds
    inputs[:, 3] = 1  # only whether it is there can tell anything
    inputs[random.random(inputs.shape) < 0.2] = np.nan
    return inputs


def boosted(depth, goals):
    """XGBoost's models, and the ranker that is made of them."""
    inputs, boosters = inputs_with_gaps(2000, 0), []
    for goal in range(goals):
        margins = np.nan_to_num(inputs[:, [0, 2, 3, 4]], nan=-1) @ np.roll([1, -1, 1, 0.5], goal) - goal
        labels = margins + np.random.default_rng(goal).logistic(size=len(inputs)) > 0
        parameters = {"objective": "binary:logistic", "max_depth": depth, "gamma": 1, "nthread": 1}
        boosters.append(xgboost.train(parameters, xgboost.QuantileDMatrix(inputs[:, NUMBERS], labels), 20))
    models = [json.loads(each.save_raw("json")) for each in boosters]
    nodes, leaves, bases = zip(*[flattened(each, depth, NUMBERS.tolist()) for each in models], strict=True)
    card = Card(
        features=COLUMNS,
        goals=[Goal(name=str(base), base=base, value=None, mean_value=1, max_value=1) for base in bases],
        origin="served",
        trained_until=0,
        formula=Formula(),
        bits=10,
        rates=ftrl.Rates(1, 1, 0, 0),
    )
    edges = np.tile(np.arange(EDGES, dtype=np.float32), (len(NUMBERS), 1))
    return boosters, Ranker(card, {"nodes": np.concatenate(nodes), "leaves": np.concatenate(leaves), "edges": edges})


@pytest.mark.parametrize(("depth", "goals"), [(1, 1), (2, 3), (5, 2), (8, 1)])
def test_the_walk_finds_xgboosts_leaves_and_margins(depth, goals):
    boosters, ranker = boosted(depth, goals)
    inputs = inputs_with_gaps(333, 1)
    inputs[::7, 0], inputs[::11, 2], inputs[::5, 3], inputs[1::5, 3] = np.inf, -np.inf, np.inf, -np.inf
    slots, margins = ranker.encode(inputs)
    matrix = xgboost.DMatrix(inputs[:, NUMBERS].clip(-1e30, 1e30))  # it refuses an infinity
    assert margins == pytest.approx(np.stack([each.predict(matrix, output_margin=True) for each in boosters]), abs=1e-5)
    leaves = np.hstack([each.predict(matrix, pred_leaf=True) for each in boosters])
    for tree, (own, theirs) in enumerate(zip(slots.T[: ranker.trees], leaves.T, strict=True)):
        assert len(set(own)) == len(set(theirs)) == len(set(zip(own, theirs, strict=True)))
        assert set(own >> depth) == {tree}
    assert depth < 5 or any(each.count("leaf") < 2**depth for each in boosters[0].get_dump()), "no early leaf"


def test_numbers_fall_into_buckets_and_ids_spread_over_their_slots():
    _, ranker = boosted(1, 1)
    inputs = np.zeros((2000, 5), np.float32)
    inputs[:7, 0], inputs[:, 1] = [-np.inf, 0, 0.5, 1, 15, np.inf, np.nan], [np.nan, *range(1999)]
    slots = ranker.encode(inputs)[0]
    assert (slots[:7, ranker.trees] - slots[0, ranker.trees]).tolist() == [0, 0, 1, 1, 15, 16, 17]
    assert (slots.max(axis=0)[:-1] < slots.min(axis=0)[1:]).all(), "fields share a slot"
    assert slots.max() < ranker.size
    assert len(set(slots[:, -1])) == pytest.approx(1024 * (1 - math.exp(-2000 / 1024)), rel=0.05)


def examples_of(slots, offsets, labels, weights):
    return ftrl.Examples(
        np.array(slots, np.uint32), *[np.array(each, np.float32) for each in (offsets, labels, weights)]
    )


def test_ftrl_follows_a_worked_example():
    state, rates = np.zeros(1, ftrl.STATE), ftrl.Rates(alpha=0.1, beta=1, l1=0.1, l2=1)
    for label, weight, *expected in [
        (1, 1, 0.5, -0.5, 0.25, 0.025),
        (1, 2, 0.506250, -1.639218, 1.225158, 0.069747),
        (0, 1, 0.517430, -1.201976, 1.492891, 0.047461),
    ]:
        [margin] = ftrl.learn(state, np.ones(1, np.float32), examples_of([[0]], [0], [label], [weight]), rates)
        found = 1 / (1 + math.exp(-margin)), *state[["z", "n", "weight"]].item(0)
        assert found == pytest.approx(expected, abs=2e-6)


def naive_ftrl(values, examples, rates, size):
    z, n, margins = np.zeros(size), np.zeros(size), []

    def weights():
        shrunk = -(z - np.sign(z) * rates.l1) / ((rates.beta + np.sqrt(n)) / rates.alpha + rates.l2)
        return np.where(abs(z) <= rates.l1, 0, shrunk)

    for slots, offset, label, weight in zip(*examples, strict=True):
        x, w = np.bincount(slots, values, size), weights()
        margins.append(offset + w @ x)
        gradient = weight * (1 / (1 + math.exp(-np.clip(margins[-1], -35, 35))) - label) * x
        z += gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / rates.alpha * w
        n += gradient**2
    return margins, weights()


@given(
    st.sampled_from([1, 2, 7, 16, 37]),
    st.lists(st.tuples(st.sampled_from([0, -2, 1, 200, -200]), st.booleans(), st.floats(0.25, 4)), min_size=1),
    st.builds(ftrl.Rates, st.floats(0.01, 0.3), st.floats(0.5, 2), st.sampled_from([0, 0.1, 1]), st.floats(0, 2)),
    st.integers(0, 100),
)
def test_ftrl_equals_a_naive_reference(fields, rows, rates, seed):
    random, state = np.random.default_rng(seed), np.zeros(3 * fields, ftrl.STATE)
    slots = 3 * np.arange(fields) + random.integers(0, 3, (len(rows), fields))
    values, examples = random.uniform(0.1, 1, fields).astype(np.float32), examples_of(slots, *zip(*rows, strict=True))
    margins, weights = naive_ftrl(values, examples, rates, len(state))
    assert ftrl.learn(state, values, examples, rates) == pytest.approx(margins, abs=2e-4)
    assert state["weight"] == pytest.approx(weights, abs=2e-5)
    assert ftrl.state_of(state["z"].copy(), state["n"].copy(), rates).tolist() == state.tolist()
    scored = examples.offsets.copy()
    ftrl.add_weights(state["weight"].copy(), values, examples.slots, 0, scored)
    assert scored == pytest.approx(examples.offsets + weights[slots] @ values, abs=2e-4)


def test_two_ids_in_one_slot_both_learn():
    state, examples = np.zeros(1, ftrl.STATE), examples_of([[0, 0]], [0], [1], [1])
    ftrl.learn(state, np.ones(2, np.float32), examples, ftrl.Rates(alpha=0.1, beta=1, l1=0, l2=0))
    assert state["z"] == pytest.approx(-1, abs=0.1)


def naive_auc(rows):
    """Each positive's share of its group's negatives that lie below it, averaged."""
    shares, weights = [], []
    for score, _, weight, group in [row for row in rows if row[1]]:
        if negatives := [(other, size) for other, label, size, own in rows if own == group and not label]:
            others, sizes = np.array(negatives).T
            shares.append(np.average((others < score) + (others == score) / 2, weights=sizes))
            weights.append(weight)
    return np.average(shares, weights=weights) if shares else None


@given(st.lists(st.tuples(st.integers(-2, 2), st.booleans(), st.sampled_from([0.5, 1, 10]), st.integers(-1, 2))))
def test_auc_equals_a_count_of_pairs(rows):
    kinds = (np.float32, np.bool_, np.float32, np.int64)
    *arrays, groups = [np.array([row[at] for row in rows], kind) for at, kind in enumerate(kinds)]
    assert auc(*arrays, groups) == pytest.approx(naive_auc(rows))
    assert auc(*arrays) == pytest.approx(naive_auc([(*row[:3], 0) for row in rows]))


def test_the_summary_is_weighted():
    margins, weights = np.log([4, 1 / 4], dtype=np.float32), np.array([1, 3], np.float32)
    assert summary(margins, np.array([True, False]), weights) == pytest.approx(
        {"auc": 1, "log_loss": -math.log(0.8), "mean_prediction": (0.8 + 3 * 0.2) / 4, "rate": 0.25}
    )


def numbered(negatives, positives, first=0):
    """Each row's slot is its number."""
    labels = np.repeat([0, 1], [negatives, positives])
    return examples_of(first + np.arange(len(labels))[:, None], 0 * labels, labels, 1 + 0 * labels)


def classes(examples):
    return np.bincount(examples.labels.astype(int), minlength=2).tolist()


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300), st.integers(0, HOLD_SECONDS)), max_size=12))
def test_the_buffer_drops_nothing_and_keeps_each_class_in_order(slices):
    buffer, now, count, passed = Balance.starting(1, 900, 100), 0, 0, []
    for negatives, positives, wait in [*slices, (0, 0, HOLD_SECONDS)]:
        passed.append(buffer.pass_on(numbered(negatives, positives, count), now := now + wait))
        count += negatives + positives
    numbers = np.concatenate([each.slots[:, 0] for each in passed]).astype(int)
    labels = np.concatenate([each.labels for each in passed])
    assert sorted(numbers) == list(range(count))
    assert all((np.diff(numbers[labels == label]) > 0).all() for label in (0, 1))


def test_late_positives_and_their_negatives_pass_at_the_usual_ratio_evenly_mixed():
    buffer = Balance.starting(1, 9000, 1000)
    assert len(buffer.pass_on(numbered(9000, 0), 0).labels) < 30
    passed = buffer.pass_on(numbered(0, 1000), 60)
    assert classes(passed)[1] == 1000
    assert all(part.mean() == pytest.approx(0.1, abs=0.01) for part in np.array_split(passed.labels, 20))


def test_a_burst_is_spread_out_and_let_go_after_the_hold():
    buffer = Balance.starting(1, 9000, 1000)
    first, second = buffer.pass_on(numbered(900, 1100), 0), buffer.pass_on(numbered(900, 0), 60)
    assert all(classes(each)[0] == 900 and 100 <= classes(each)[1] < 140 for each in (first, second))
    assert classes(buffer.pass_on(numbered(0, 0), HOLD_SECONDS - 1))[1] < 5
    assert classes(buffer.pass_on(numbered(0, 0), HOLD_SECONDS))[1] > 800


@pytest.mark.parametrize(("rate", "size"), list(product([0.005, 0.1, 0.5], [100, 5000])))
def test_steady_traffic_is_not_held_back(rate, size):
    buffer = Balance.starting(1, round(50_000 * (1 - rate)), round(50_000 * rate))
    positives = np.random.default_rng(0).binomial(size, rate, 200)
    passed = [buffer.pass_on(numbered(size - each, each), 60 * at) for at, each in enumerate(positives)]
    assert np.mean([len(each.labels) == size for each in passed]) > 0.9


def test_the_buffer_holds_only_so_much(monkeypatch):
    monkeypatch.setattr(balance, "MAX_HELD", 100)
    assert classes(Balance.starting(1, 900, 100).pass_on(numbered(0, 1000), 0)) == [0, 900]


SETTINGS = Settings(training={"trees": 5, "depth": 2, "min_positives": 20}, online={"bits": 10, "alpha": 0.1})
FEATURES = Plans(SETTINGS).features.columns
CHECK = 200


def traffic(seed, taste=1, count=2000):
    """`taste` is how much a popular item is liked. At -1, what the trees have learnt is wrong."""
    margins = {"click": lambda x: taste * 4 * (x["popularity"] - 0.5), "conversion": lambda x: x["recall"] - 2}
    return planted(margins, FEATURES, ["popularity", "recall", "item"], count, seed)


@pytest.fixture(scope="module")
def ranker():
    return fit(traffic(0), "served", SETTINGS)[0]


@pytest.fixture
def learner(ranker):
    return Learner.starting(ranker, traffic(0))


def served_loss(learner, samples):
    margins = learner.ranker.margins(samples.inputs(learner.ranker), "online", learner.served)
    return total_loss(margins[0], *samples.of("click")[1:]) / len(samples)


def test_a_snapshot_serves_once_later_samples_show_it_to_be_better(learner):
    before = served_loss(learner, traffic(9, -1))
    assert not learner.feed(traffic(1, -1), 0, CHECK)
    assert not learner.feed(traffic(2, -1, CHECK - 10), 60, CHECK)
    assert served_loss(learner, traffic(9, -1)) == before
    assert learner.feed(traffic(3, -1, 10), 120, CHECK)
    assert served_loss(learner, traffic(9, -1)) < before - 0.1
    assert learner.trials[["passed", "held_back"]].item(0) == (1, 0)


def test_a_snapshot_that_scores_worse_is_held_back(learner):
    before = learner.served[0].copy()
    learner.feed(traffic(1, -1), 0, CHECK)
    learner.feed(traffic(2), 60, CHECK)
    assert np.array_equal(learner.served[0], before)
    assert learner.trials[["passed", "held_back"]].item(0) == (0, 1)


def test_a_run_that_is_saved_and_read_back_equals_an_unbroken_one(learner):
    resumed, burst = read_learner(model_file(learner)), traffic(7)
    slices = [
        traffic(1, -1),
        burst.take(burst.labels[:, 0]),
        traffic(2, -1, 50),
        traffic(3, -1),
        traffic(4),
        traffic(5),
    ]
    for minute, samples in enumerate(slices):
        assert resumed.feed(samples, 60 * minute, CHECK) == learner.feed(samples, 60 * minute, CHECK)
        assert np.array_equal(resumed.served, learner.served)
        resumed = read_learner(model_file(resumed))
    assert learner.trials["passed"].all()
    np.testing.assert_equal(resumed.arrays, learner.arrays)


def test_held_samples_are_learnt_after_the_hold_even_if_their_goal_gets_no_more(learner):
    burst = traffic(1)
    learner.feed(burst.take(burst.labels[:, 0]), 0, CHECK)
    assert len(learner.arrays["click/labels"]) > 900
    learner.feed(burst.take(slice(0)), HOLD_SECONDS, CHECK)
    assert not len(learner.arrays["click/labels"])


def test_a_server_reads_the_scores_that_were_saved(learner):
    (ranker, weights), inputs = read_served(model_file(learner)), traffic(1).inputs(learner.ranker)
    assert ranker.card == learner.ranker.card
    for scorer in ("linear", "trees", "online"):
        expected = learner.ranker.margins(inputs, scorer, learner.served)
        assert np.array_equal(ranker.margins(inputs, scorer, weights), expected)


def test_a_snapshot_serves_only_with_its_own_trees(learner):
    file = snapshot_file(learner.served, "one", "noon")
    np.testing.assert_equal(read_snapshot(file, "one"), ("noon", learner.served))
    assert read_snapshot(file, "another") is None


def test_a_model_file_holds_only_plain_arrays(learner):
    with zipfile.ZipFile(io.BytesIO(model_file(learner))) as file:
        arrays = [np.lib.format.read_array(file.open(name), allow_pickle=True) for name in file.namelist()]
    assert arrays
    assert not any(each.dtype.hasobject for each in arrays)


def test_another_format_is_refused(learner, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(packing, "FORMAT", 99)
        file = model_file(learner)
    with pytest.raises(FreshfeedError, match="format 99"):
        read_served(file)


def test_a_pickle_or_a_damaged_file_is_refused_plainly(learner):
    with_pickle, foreign, whole = io.BytesIO(), io.BytesIO(), model_file(learner)
    np.savez(with_pickle, **np.load(io.BytesIO(whole)), extra=np.array([{}]))
    np.savez(foreign, weights=np.ones(3))
    for file in (pickle.dumps({}), with_pickle.getvalue(), foreign.getvalue(), whole[: len(whole) // 2], b""):
        with pytest.raises(FreshfeedError, match="damaged"):
            read_served(file)
