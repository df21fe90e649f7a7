"""A ranker as the funnel uses it: bound to this config's features, with its goals combined into one score."""

from collections.abc import Sequence

import numpy as np

from freshfeed.config.feed import Feed
from freshfeed.feed.features import DISLIKED, DISLIKED_LABELS
from freshfeed.feed.plans import Plan
from freshfeed.feed.profile import Weights
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys
from freshfeed.models.forest import Floats
from freshfeed.models.ranker import chances, inputs_of
from freshfeed.models.serving import Model

_SMALLEST = 1e-300
_ABOVE = 1.5  # an item that is lifted all the way scores this many times the best


def model_scores(model: Model, plan: Plan, features: Floats) -> Weights:
    scores = learnt_scores(model, plan, features)
    _lift(features, model.is_unlearnt, plan.source_columns, plan.source_weights, scores)
    return scores


def learnt_scores(model: Model, plan: Plan, features: Floats) -> Weights:
    """Each from its own row alone."""
    scorer = model.ranker.serving(plan.feed.scorer)
    margins = model.ranker.margins(inputs_of(features, model.places), scorer, model.online)
    return combined(chances(margins), model.ranker.goals, plan.feed)


def combined(of_goals: Weights, goals: Sequence[str], feed: Feed) -> Weights:
    """From the chances [goal, candidate]."""
    weights = np.array([feed.goals.get(name, 1.0) for name in goals])
    scores: Weights = weights @ of_goals if feed.combine == "sum" else np.exp(weights @ np.log(of_goals))
    return scores


@kernel
def _lift(features: Floats, is_unlearnt: np.ndarray, columns: Keys, weights: Weights, scores: Weights) -> None:
    """A source that the model never met would never reach a page, and so never be learnt. Nor would a dislike count.

    Until then, a source's weighted score moves an item that share of the way to the top, and a dislike to the bottom.
    """
    lowest, highest = np.inf, _SMALLEST
    for score in scores:
        lowest, highest = min(lowest, max(score, _SMALLEST)), max(highest, score)
    for at in range(len(scores)):
        lift = (
            features[at, DISLIKED_LABELS] * is_unlearnt[DISLIKED_LABELS]
            - features[at, DISLIKED] * is_unlearnt[DISLIKED]
        )
        for source in range(len(columns)):
            if is_unlearnt[columns[source]]:
                lift += weights[source] * features[at, columns[source]]
        if lift:
            share, end = min(abs(lift), 1), highest * _ABOVE if lift > 0 else lowest / _ABOVE
            scores[at] = max(scores[at], _SMALLEST) ** (1 - share) * end**share
