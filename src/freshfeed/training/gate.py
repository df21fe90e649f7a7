"""The promotion gate: a new ranker must order later samples better than the formula, and than the champion."""

from typing import NamedTuple

import numpy as np
import xgboost

from freshfeed.config import Settings
from freshfeed.config.feed import Feed, Scorer
from freshfeed.errors import FreshfeedError
from freshfeed.feed.model import combined
from freshfeed.feed.ranking import formula_margins
from freshfeed.models.metrics import auc, summary
from freshfeed.models.online import Learner
from freshfeed.models.ranker import Origin, Ranker, chances, inputs_of
from freshfeed.models.samples import Samples
from freshfeed.training.fit import Boost, boost_here, fit, trainable

MAX_HOLDOUT = 100_000  # a larger one would only make the model older


class TooFewSamplesError(FreshfeedError): ...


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
    rivals = {}
    if champion:
        later = later.take(later.facts["closed"] > champion.card.trained_until)
        rivals["champion"] = champion
    orders = {
        name: _order(each, ranker.goals, later, settings.feed) for name, each in {"formula": None, **rivals}.items()
    }
    learner = Learner.starting(ranker, samples)
    if (own := _order(ranker, ranker.goals, later, settings.feed)) is None:
        return Contest(
            learner, boosters, metrics, False, "No later page has both a positive and a negative to compare on."
        )
    rival, best = max(((name, value or 0) for name, value in orders.items()), key=lambda pair: pair[1])
    metrics |= {"gate": own} | {f"gate_{name}": value or 0 for name, value in orders.items()}
    return Contest(
        learner, boosters, metrics, own > best, f"Its AUC within pages is {own:.4f}, and the {rival}'s {best:.4f}."
    )


def split(samples: Samples, settings: Settings) -> tuple[Samples, Samples]:
    """Raises unless some objective can be trained."""
    closed, config = samples.facts["closed"], settings.training
    held = max(min(int(config.holdout * len(closed)), MAX_HOLDOUT), 1)
    cut = int(np.searchsorted(closed, closed[-held])) if len(closed) else 0
    earlier = samples.take(slice(cut))
    if not trainable(earlier, settings):
        counts = {name: np.bincount(earlier.of(name)[1], minlength=2) for name in settings.trained_objectives}
        found = "; ".join(f"{name} has {yes:,} and {no:,}" for name, (no, yes) in counts.items() if yes or no)
        raise TooFewSamplesError(
            f"No objective has {config.min_positives:,} positives and as many negatives ({found or 'there are no samples'})."
        )
    return earlier, samples.take(slice(cut, None))


def _order(ranker: Ranker | None, objectives: list[str], samples: Samples, feed: Feed) -> float | None:
    """The mean over the objectives of the AUC within groups, at the position that is served.

    Across groups, a model could win by telling keen users from idle ones, which orders no page.
    """
    if ranker:
        of_goals = chances(ranker.margins(inputs_of(samples.features, ranker.places_in(samples.columns)), "trees"))
        overall, own = combined(of_goals, ranker.goals, feed), dict(zip(ranker.goals, of_goals, strict=True))
    else:
        overall, own = formula_margins(np.nan_to_num(samples.features), feed.formula), {}
    found = []
    for name in objectives:
        rows, labels, weights = samples.of(name)
        if (value := auc(own.get(name, overall)[rows], labels, weights, samples.facts["group"][rows])) is not None:
            found.append((value, labels.sum()))
    return float(np.average([value for value, _ in found], weights=[count for _, count in found])) if found else None


def _level(ranker: Ranker, samples: Samples) -> dict[str, float]:
    metrics, (slots, of_trees) = {}, ranker.encode(samples.inputs(ranker))
    scorers: tuple[Scorer, ...] = ("linear", "trees")
    for scorer in scorers:
        for goal, margins in zip(ranker.goals, ranker.scored(slots, of_trees, scorer), strict=True):
            rows, labels, weights = samples.of(goal)
            found = summary(margins[rows], labels, weights) if len(rows) else {}
            metrics |= {f"{goal}.{scorer}.{name}": value for name, value in found.items() if value is not None}
    return metrics
