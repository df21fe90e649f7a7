"""Shapley values of any scorer, by walks over random orders of the features (Štrumbelj and Kononenko 2014)."""

import math
from collections.abc import Callable

import numpy as np

from freshfeed.feed.profile import Weights
from freshfeed.models.forest import Floats

WALKS = 200  # at the least, each taken forwards and backwards; and the most others
_ROWS = 2000  # scored at once, so that no call holds the interpreter for long


def contributions(score: Callable[[Floats], Weights], item: Floats, others: Floats) -> tuple[float, Weights]:
    """The others' mean score, and what each feature adds to make it the item's.

    A walk turns another item into this one, a feature at a time, and credits each with the change in score. So the
    sum is exact, and only the split between features that interact is an estimate.
    """
    others = others[:: math.ceil(len(others) / WALKS)]
    varying = np.flatnonzero(((others != item) & ~(np.isnan(others) & np.isnan(item))).any(axis=0))
    starts, steps = others.repeat(math.ceil(WALKS / len(others)), axis=0), np.arange(len(varying) + 1)
    totals, random = np.zeros(len(item)), np.random.default_rng(0)
    for some in np.array_split(starts, min(math.ceil(2 * len(starts) * len(steps) / _ROWS), len(starts))):
        turns = random.permuted(np.tile(steps[:-1], (len(some), 1)), axis=1)  # [walk, feature]: the step it changes at
        turns, rows = np.vstack([turns, len(varying) - 1 - turns]), np.vstack([some, some])[:, None]
        has_changed = np.zeros((len(turns), len(steps), len(item)), np.bool_)
        has_changed[:, :, varying] = turns[:, None] < steps[:, None]
        scores = score(np.where(has_changed, item, rows).reshape(-1, len(item))).reshape(len(turns), len(steps))
        totals[varying] += np.take_along_axis(np.diff(scores), turns, axis=1).sum(axis=0)
    return float(score(np.ascontiguousarray(others)).mean()), totals / (2 * len(starts))
