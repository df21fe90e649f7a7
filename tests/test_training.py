"""Fitting and the promotion gate, on samples whose true chances are planted."""

from dataclasses import replace

import numpy as np
import pytest
from worlds import planted

from freshfeed.config import Settings
from freshfeed.config.feed import Feed
from freshfeed.errors import TooFewSamplesError
from freshfeed.feed.model import combined, model_scores
from freshfeed.feed.plans import HOME, Plans
from freshfeed.models.metrics import auc
from freshfeed.models.ranker import chances, inputs_of
from freshfeed.models.samples import joined
from freshfeed.models.serving import Model
from freshfeed.training.fit import fit
from freshfeed.training.gate import contest

TRAINING = {"trees": 40, "depth": 3, "learning_rate": 0.3, "min_positives": 50, "holdout": 0.2}
FORMULA = {"recall": 2, "popularity": 0.6, "freshness": 0.4}
SETTINGS = Settings(training=TRAINING, online={"bits": 10, "alpha": 0.05}, feed={"formula": FORMULA})
COLUMNS = Plans(SETTINGS).features.columns
NAMES = [column.name for column in COLUMNS]
SCORERS = ("linear", "trees", "online")
VARYING = ["recall", "popularity", "freshness", "duration"]


def appeal(x):
    """Of which the formula knows nothing."""
    return 4 * x["duration"] - 4


def noise(x):
    return 0 * x["duration"] - 2


def log(count=10_000, seed=0, start=0, **margins):
    return planted(margins or {"click": appeal}, COLUMNS, VARYING, count, seed, start)


def feature(samples, name):
    return samples.features[:, NAMES.index(name)]


def trained(samples):
    return fit(samples, "served", SETTINGS)[0]


def served(ranker, samples, scorer="trees", online=None):
    """[goal, sample]: the chances as a server finds them, which knows no position."""
    return chances(ranker.margins(inputs_of(samples.features, ranker.places_in(COLUMNS)), scorer, online))


def agreement(one, other):
    return np.corrcoef(one.argsort().argsort(), other.argsort().argsort())[0, 1]


def downsampled(samples, rate):
    rates = np.where(samples.labels, 1, rate).astype(np.float32)
    rates[np.random.default_rng(0).random(rates.shape) >= rates] = 0
    return replace(samples, rates=rates).take(rates.any(axis=1))


@pytest.mark.parametrize("scorer", SCORERS)
@pytest.mark.parametrize("position", [1, np.nan])
def test_chances_stay_calibrated_when_negatives_are_downsampled(position, scorer):
    margins = {"click": appeal, "conversion": lambda x: 2 * x["recall"] - 4}
    samples, later = downsampled(log(60_000, **margins), [0.5, 0.1]), log(seed=1)
    samples.facts["position"] = position
    learner = contest(samples, "served", SETTINGS, None).learner
    truth = chances(np.stack([each({name: feature(later, name) for name in VARYING}) for each in margins.values()]))
    for found, true in zip(served(learner.ranker, later, scorer, learner.served), truth, strict=True):
        high = true > np.median(true)
        assert found.mean() == pytest.approx(true.mean(), rel=0.1)
        assert found[high].mean() == pytest.approx(true[high].mean(), rel=0.15)


@pytest.mark.parametrize(("goal", "value"), [("conversion", "amount"), ("long_watch", "watched")])
def test_the_value_of_a_positive_changes_the_order_and_not_the_level(goal, value):
    samples = log(20_000, **{goal: lambda x: -2 - (x["duration"] > 0.5)})
    is_dear = feature(samples, "duration") > 0.5
    [alike] = served(trained(samples), samples)
    samples.facts[value] = np.where(is_dear, 60, 10)
    [valued] = served(trained(samples), samples)
    assert alike[is_dear].mean() < 0.6 * alike[~is_dear].mean()
    assert valued[is_dear].mean() > 1.6 * valued[~is_dear].mean()
    assert valued.mean() == pytest.approx(alike.mean(), rel=0.2)


def test_one_huge_order_does_not_outweigh_the_others():
    samples = log(conversion=appeal)
    samples.facts["amount"] = 10
    [usual] = served(trained(samples), samples)
    samples.facts["amount"][np.argmax(samples.labels[:, 0] & (feature(samples, "duration") < 0.1))] = 1e9
    assert agreement(served(trained(samples), samples)[0], usual) > 0.9


def placed_by_popularity(count, seed=0):
    """Popular items were shown first, and first places get clicks. Popularity itself brings none."""
    samples = log(count, seed, click=lambda x: 2 * x["duration"] - 1 - 1.2 * np.log(x["position"]))
    feature(samples, "popularity")[:] += 1 - samples.facts["position"] / 5
    return samples


@pytest.fixture(scope="module")
def biased():
    return contest(placed_by_popularity(40_000), "served", SETTINGS, None).learner


@pytest.mark.parametrize("scorer", SCORERS)
def test_a_position_moves_every_items_margin_alike(biased, scorer):
    inputs, by_position = placed_by_popularity(2000, seed=1).inputs(biased.ranker), []
    for position in (1, 4, 10):
        inputs[:, -1] = position
        by_position.append(biased.ranker.margins(inputs, scorer, biased.served)[0])
    for lost in -np.diff(by_position, axis=0):
        assert lost.min() > 0
        assert np.ptp(lost) < 1e-4


@pytest.mark.parametrize("scorer", ["trees", "online"])
def test_the_order_follows_appeal_and_not_what_was_shown_first(biased, scorer):
    later = placed_by_popularity(2000, seed=1)
    assert agreement(served(biased.ranker, later, scorer, biased.served)[0], feature(later, "duration")) > 0.9


def test_a_model_that_beats_the_formula_is_promoted():
    outcome = contest(log(), "served", SETTINGS, None)
    assert outcome.has_won
    assert outcome.metrics["gate"] > 0.7 > 0.55 > outcome.metrics["gate_formula"]
    assert f"{outcome.metrics['gate']:.4f}" in outcome.reason


def test_a_model_that_was_trained_on_noise_is_refused():
    later = log(2000, 1, 800, click=lambda x: 3 * x["recall"] - 3)
    outcome = contest(joined([log(8000, click=noise), later]), "served", SETTINGS, None)
    assert not outcome.has_won
    assert outcome.metrics["gate"] == pytest.approx(0.5, abs=0.1)


def test_telling_keen_users_from_idle_ones_wins_nothing():
    samples = log(click=lambda x: x["recall"] + 4 * (x["group"] // 10 % 2) - 3)
    feature(samples, "duration")[:] = samples.facts["group"] // 10 % 2
    outcome = contest(samples, "served", SETTINGS, None)
    assert outcome.metrics["click.trees.auc"] > 0.85
    assert not outcome.has_won


def test_a_model_must_beat_the_champion_too():
    def both(x):
        return appeal(x) - 4 * (x["freshness"] - 0.5)

    later = log(2000, 1, 9000, click=both)
    weak, strong = (log(8000, 2, 8000, click=each) for each in (appeal, both))
    worse = contest(joined([weak, later]), "served", SETTINGS, trained(strong))
    assert worse.metrics["gate_formula"] < worse.metrics["gate"] < worse.metrics["gate_champion"]
    assert not worse.has_won
    assert contest(joined([strong, later]), "served", SETTINGS, trained(weak)).has_won
    assert not contest(joined([strong, later]), "served", SETTINGS, trained(strong)).has_won


def test_the_gate_judges_only_on_samples_that_neither_model_saw():
    earlier, seen = log(8000), log(1500, 1, 800, click=lambda x: -4 * x["duration"])
    samples = joined([earlier, seen, log(500, 2, 950)])
    outcome = contest(samples, "served", SETTINGS, trained(seen))
    ranker = outcome.learner.ranker
    assert ranker.card.trained_until == earlier.facts["closed"].max()
    assert np.array_equal(served(ranker, seen), served(trained(earlier), seen))
    assert outcome.has_won
    assert outcome.metrics["gate_champion"] < 0.4
    unjudged = contest(samples, "served", SETTINGS, trained(samples))
    assert (unjudged.has_won, unjudged.reason[:7]) == (False, "Too few")


def test_the_champion_gets_no_credit_for_the_positions_that_it_chose():
    champion = trained(log(start=-1000, click=lambda x: 4 * x["popularity"] - 3))
    samples = placed_by_popularity(40_000)
    rows, labels, weights = samples.of("click")
    naive = [
        auc(scores[rows], labels, weights, samples.facts["group"])
        for scores in (served(champion, samples)[0], feature(samples, "duration"))
    ]
    assert naive[0] > naive[1]
    assert contest(samples, "served", SETTINGS, champion).has_won


@pytest.mark.parametrize(
    ("count", "margin", "words"),
    [
        (1000, -99, "click has 0 and 800"),
        (1000, 99, "click has 800 and 0"),
        (1, 0, "No objective"),
        (0, 0, "no samples"),
    ],
)
def test_one_class_alone_gets_a_plain_message(count, margin, words):
    with pytest.raises(TooFewSamplesError, match=words):
        contest(log(count, click=lambda x: 0 * x["recall"] + margin), "served", SETTINGS, None)


def test_features_that_never_vary_win_nothing():
    samples = log(2000)
    samples.features[:] = np.nan
    assert not contest(samples, "served", SETTINGS, None).has_won


def test_positive_is_trained_only_where_there_are_no_clicks():
    outcome = contest(log(click=lambda x: appeal(x) - 99, positive=appeal), "served", SETTINGS, None)
    assert (outcome.learner.ranker.goals, outcome.has_won) == (["positive"], True)
    assert trained(log(2000, click=appeal, positive=appeal)).goals == ["click"]


def test_the_coarse_formula_moves_toward_the_planted_weights():
    def margins(x):
        return 3 * x["popularity"] - 2 * x["freshness"] - 1 - np.log(x["position"])

    formula, configured = trained(downsampled(log(60_000, click=margins), 0.5)).card.formula, SETTINGS.feed.formula
    assert (formula.popularity, formula.freshness) == pytest.approx((3, -2), abs=0.3)
    assert formula.recall == configured.recall / 2, "recall keeps a part of its weight"
    assert formula.trending == configured.trending, "it never varied"


def test_goals_combine_as_a_weighted_sum_or_product():
    of_goals, goals = np.array([[0.5, 0.1], [0.01, 0.2], [0.3, 0.4]]), ["click", "conversion", "long_watch"]
    assert combined(of_goals, goals, Feed(goals={"conversion": 10})) == pytest.approx([0.9, 2.5])
    feed = Feed(goals={"click": 2, "conversion": 0.5, "long_watch": 0}, combine="product")
    assert combined(of_goals, goals, feed) == pytest.approx([0.25 * 0.1, 0.01 * 0.2**0.5])


@pytest.mark.parametrize("combine", ["sum", "product"])
def test_the_weights_of_the_goals_decide_the_order(combine):
    samples = log(click=appeal, conversion=lambda x: -1 - 4 * x["duration"])
    ranker = trained(samples)
    model = Model.of(ranker, np.zeros((2, ranker.size), np.float32), COLUMNS)
    for goals, sign in (({"click": 5, "conversion": 0.1}, 1), ({"click": 0.1, "conversion": 5}, -1)):
        plan = Plans(Settings(feed={"goals": goals, "combine": combine})).plan(HOME, None)
        assert sign * agreement(model_scores(model, plan, samples.features), feature(samples, "duration")) > 0.8
