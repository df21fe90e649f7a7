"""The promotion gate: a new ranker must order later samples better than the formula, and than the champion."""

from dataclasses import replace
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

MAX_HOLDOUT = 100_000  # a larger one would only make the model older
_FOLDS, _LEAST_NOTICED = 10, 0.1


class Contest(NamedTuple):
    learner: Learner  # with the new ranker
    boosters: dict[str, xgboost.Booster]
    metrics: dict[str, float]
    has_won: bool
    reason: str


def contest(
    samples: Samples, origin: Origin, settings: Settings, champion: Ranker | None, boost: Boost = boost_here
) -> Contest:
    """Trains on the earlier samples, and judges on the later. They come in the order of `closed`."""
    earlier, later = split(samples, settings)
    ranker, boosters = fit(earlier, origin, settings, boost)
    metrics = _level(ranker, later) | {"samples": len(earlier), "holdout": len(later)}
    later = later.take(later.facts["closed"] > champion.card.trained_until) if champion else later
    noticed, later = _noticed(ranker, later), _as_pages(later)
    rivals: dict[str, Ranker | None] = {"formula": None, **({"champion": champion} if champion else {})}
    own, *others = (_order(each, ranker.goals, later, noticed, settings.feed) for each in (ranker, *rivals.values()))
    learner = Learner.starting(ranker, samples)
    if len(own) < 2:
        return Contest(learner, boosters, metrics, False, "Too few later pages have both a positive and a negative.")
    metrics["gate"], has_won, figures = own.mean(), True, []
    for (name, rival), theirs in zip(rivals.items(), others, strict=True):
        # A fresher model of the same kind needs no proof. Any other must win by two standard errors.
        is_alike = rival is not None and rival.card.origin == origin
        doubt = 0 if is_alike else 2 * np.std(own - theirs, ddof=1) / np.sqrt(len(own))
        metrics[f"gate_{name}"], has_won = theirs.mean(), has_won and own.mean() > theirs.mean() + doubt
        figures.append(f"{theirs.mean():.4f}{f' ± {doubt:.4f}' if doubt else ''} for the {name}")
    reason = f"On later pages its AUC is {own.mean():.4f}, against {' and '.join(figures)}."
    return Contest(learner, boosters, {name: float(each) for name, each in metrics.items()}, bool(has_won), reason)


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


def _order(ranker: Ranker | None, objectives: list[str], samples: Samples, noticed: Floats, feed: Feed) -> Weights:
    """The AUC within groups, over all objectives, in each of several folds of the groups that has one.

    Across groups, a model could win by telling keen users from idle ones, which orders no page.
    """
    if ranker:
        of_goals = chances(ranker.margins(inputs_of(samples.features, ranker.places_in(samples.columns)), "trees"))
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
    scorers: tuple[Scorer, ...] = ("linear", "trees")
    for scorer in scorers:
        for goal, margins in zip(ranker.goals, ranker.scored(slots, of_trees, scorer), strict=True):
            rows, labels, weights = samples.of(goal)
            found = summary(margins[rows], labels, weights) if len(rows) else {}
            metrics |= {f"{goal}.{scorer}.{name}": value for name, value in found.items() if value is not None}
    return metrics
