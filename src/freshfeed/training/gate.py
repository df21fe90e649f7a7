"""The promotion gate: a new ranker must order later samples better than the formula, and than the champion."""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import xgboost

from freshfeed.config import Settings
from freshfeed.config.feed import Feed, Scorer
from freshfeed.errors import TooFewSamplesError
from freshfeed.feed.feature_set import OF_USER, REQUEST_IDS
from freshfeed.feed.model import combined
from freshfeed.feed.profile import Weights
from freshfeed.feed.ranking import formula_margins
from freshfeed.models.forest import Floats
from freshfeed.models.metrics import auc, summary
from freshfeed.models.online import Learner
from freshfeed.models.ranker import Origin, Ranker, chances, inputs_of
from freshfeed.models.samples import Samples
from freshfeed.training.fit import Boost, boost_here, fit, trainable
from freshfeed.training.networks import with_networks

MAX_HOLDOUT = 100_000  # a larger one would only make the model older
_FOLDS, _LEAST_NOTICED = 10, 0.1


class Contest(NamedTuple):
    learner: Learner  # with the new ranker
    boosters: dict[str, xgboost.Booster]
    metrics: dict[str, float]
    has_won: bool
    reason: str


class _Rival(NamedTuple):
    folds: Weights  # its AUC in each
    is_alike: bool  # it has learnt from samples of the same origin


class _Verdict(NamedTuple):
    has_won: bool
    reason: str
    metrics: dict[str, float]


def contest(
    samples: Samples,
    origin: Origin,
    settings: Settings,
    champion: Ranker | None,
    boost: Boost = boost_here,
    *,
    force: bool = False,
) -> Contest:
    """Trains on the earlier samples, and judges on the later. They come in the order of `closed`."""
    earlier, later = split(samples, settings)
    ranker, boosters = fit(earlier, origin, settings, boost)
    ranker = with_networks(ranker, earlier, settings.training)
    metrics = _level(ranker, later) | {"samples": float(len(earlier)), "holdout": float(len(later))}
    verdicts = _verdicts(ranker, champion, later, settings.feed)
    reasons = [verdicts["trees"].reason]
    for scorer, verdict in verdicts.items():
        prefix = "" if scorer == "trees" else f"{scorer}."
        metrics |= {prefix + name: value for name, value in verdict.metrics.items()}
        if prefix:
            reasons.append(f"{scorer} {'passed' if verdict.has_won else 'did not pass'}. {verdict.reason}")
    if force and not all(verdict.has_won for verdict in verdicts.values()):
        reasons.append("It was forced.")
    winners = [scorer for scorer, verdict in verdicts.items() if verdict.has_won or force]
    learner = Learner.starting(ranker.passing(winners), samples)
    return Contest(learner, boosters, metrics, "trees" in winners, " ".join(reasons))


def _verdicts(ranker: Ranker, champion: Ranker | None, later: Samples, feed: Feed) -> dict[Scorer, _Verdict]:
    """For the trees and each network. A network must also beat those trees, which would rank in its place."""
    later = later.take(later.facts["closed"] > champion.card.trained_until) if champion else later
    order = partial(_order, ranker.goals, _as_pages(later), _noticed(ranker, later), feed)
    rivals = {"formula": _Rival(order(None), is_alike=False)}
    if champion:
        rivals["champion"] = _Rival(order(champion), is_alike=champion.card.origin == ranker.card.origin)
    trees = _Rival(order(ranker), is_alike=True)
    of_networks = {name: _judged(order(ranker, name), rivals | {"trees": trees}) for name in ranker.networks}
    return {"trees": _judged(trees.folds, rivals), **of_networks}


def _judged(own: Weights, rivals: dict[str, _Rival]) -> _Verdict:
    if len(own) < 2:
        return _Verdict(False, "Too few later pages have both a positive and a negative.", {})
    metrics, has_won, figures = {"gate": float(own.mean())}, True, []
    for name, (theirs, is_alike) in rivals.items():
        # A fresher model of the same kind needs no proof. Any other must win by two standard errors.
        doubt = 0 if is_alike else 2 * np.std(own - theirs, ddof=1) / np.sqrt(len(own))
        metrics[f"gate_{name}"], has_won = float(theirs.mean()), has_won and bool(own.mean() > theirs.mean() + doubt)
        figures.append(f"{theirs.mean():.4f}{f' ± {doubt:.4f}' if doubt else ''} for the {name}")
    return _Verdict(has_won, f"On later pages its AUC is {own.mean():.4f}, against {' and '.join(figures)}.", metrics)


def split(samples: Samples, settings: Settings) -> tuple[Samples, Samples]:
    """Raises unless some objective can be trained."""
    closed, config = samples.facts["closed"], settings.training
    held = max(min(int(config.holdout * len(closed)), MAX_HOLDOUT), 1)
    cut = int(np.searchsorted(closed, closed[-held])) if len(closed) else 0
    earlier = samples.take(slice(cut))
    if not trainable(earlier, settings):
        counts = {name: np.bincount(earlier.of(name)[1], minlength=2) for name in settings.trained_objectives}
        found = "; ".join(f"{name} has {yes:,} and {no:,}" for name, (no, yes) in counts.items() if yes or no)
        wanted = f"{config.min_positives:,} positives and as many negatives"
        raise TooFewSamplesError(f"No objective has {wanted} ({found or 'there are no samples'}).")
    return earlier, samples.take(slice(cut, None))


def _noticed(ranker: Ranker, samples: Samples) -> Floats:
    """[goal, sample]: how much of its chance at the top an item had at its position, by the new trees.

    The champion chose the positions, and would otherwise get the credit for every click that a high one brought.
    """
    at_top = inputs_of(samples.features, ranker.places_in(samples.columns))
    lost = ranker.margins(samples.inputs(ranker), "trees") - ranker.margins(at_top, "trees")
    noticed: Floats = np.exp(lost).clip(_LEAST_NOTICED, 1 / _LEAST_NOTICED)
    return noticed


def _as_pages(samples: Samples) -> Samples:
    """Each group with the user as its first sample found them, as on one page.

    An imported log has no pages, and there a click would raise the scores of that user's later items.
    """
    _, firsts, group = np.unique(samples.facts["group"], return_index=True, return_inverse=True)
    of_request = [at for at, column in enumerate(samples.columns) if column.name in (*OF_USER, *REQUEST_IDS)]
    features = samples.features.copy()
    features[:, of_request] = features[:, of_request][firsts[group]]
    return replace(samples, features=features)


def _order(
    objectives: list[str],
    samples: Samples,
    noticed: Floats,
    feed: Feed,
    ranker: Ranker | None,
    scorer: Scorer = "trees",
) -> Weights:
    """The AUC within groups, over all objectives, in each of several folds of the groups that has one.

    Across groups, a model could win by telling keen users from idle ones, which orders no page.
    """
    if ranker:
        of_goals = chances(ranker.margins(inputs_of(samples.features, ranker.places_in(samples.columns)), scorer))
        overall, own = combined(of_goals, ranker.goals, feed), dict(zip(ranker.goals, of_goals, strict=True))
    else:
        overall, own = formula_margins(np.nan_to_num(samples.features), feed.formula), {}
    parts = []
    for at, name in enumerate(objectives):
        rows, labels, weights = samples.of(name)
        weights[labels] /= noticed[at, rows[labels]]
        groups = samples.facts["group"][rows]
        parts.append((own.get(name, overall)[rows], labels, weights, groups ^ at << 32, groups % _FOLDS))
    scores, labels, weights, groups, folds = map(np.concatenate, zip(*parts, strict=True))
    masks = [folds == fold for fold in range(_FOLDS)]
    found = [auc(scores[mask], labels[mask], weights[mask], groups[mask]) for mask in masks]
    return np.array([each for each in found if each is not None])


def _level(ranker: Ranker, samples: Samples) -> dict[str, float]:
    metrics: dict[str, float] = {}
    slots, of_trees = ranker.encode(samples.inputs(ranker))
    scorers: tuple[Scorer, ...] = ("linear", "trees", *ranker.networks)
    for scorer in scorers:
        for goal, margins in zip(ranker.goals, ranker.scored(slots, of_trees, scorer), strict=True):
            rows, labels, weights = samples.of(goal)
            found = summary(margins[rows], labels, weights) if len(rows) else {}
            metrics |= {f"{goal}.{scorer}.{name}": value for name, value in found.items() if value is not None}
    return metrics
