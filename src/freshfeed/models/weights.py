"""FTRL's weights in a few figures that people can follow over time."""

import numpy as np

from freshfeed.models.forest import Floats
from freshfeed.models.ranker import EDGES, Ranker, numbers_of

BIAS, POSITION = "(bias)", "(position)"


def tilts_of(ranker: Ranker, online: Floats) -> dict[str, dict[str, float]]:
    """Per goal, in log odds: the bias, and what each number's highest learnt bucket adds over its lowest."""
    names = [*(column.name for column in ranker.card.features), POSITION]
    numbers = [names[at] for at in numbers_of(ranker.card.features)]
    tilts = {}
    for goal, weights in zip(ranker.goals, online, strict=True):
        buckets = weights[ranker.arrays["leaves"].size : ranker.first_id - 1].reshape(len(numbers), -1)
        tilts[goal] = {BIAS: round(float(weights[ranker.first_id - 1]), 4)}
        for name, own in zip(numbers, buckets[:, : EDGES + 1] * ranker.values[ranker.trees], strict=True):
            learnt = own[np.flatnonzero(own)]
            tilts[goal][name] = round(float(learnt[-1] - learnt[0]), 4) if len(learnt) else 0
    return tilts
