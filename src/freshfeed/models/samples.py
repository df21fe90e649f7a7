"""Labelled samples as arrays, the same from the table `samples` and from the backtest."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.hashing import Records
from freshfeed.models.columns import Column
from freshfeed.models.forest import Floats
from freshfeed.models.ranker import Goal, Ranker, inputs_of

# Samples of one `group` competed with each other. `closed` is when the label was known.
FACT = np.dtype([("closed", "<f8"), ("group", "<i8"), ("position", "<f4"), ("amount", "<f4"), ("watched", "<f4")])


@dataclass(frozen=True)
class Samples:
    columns: Sequence[Column]
    objectives: Sequence[str]
    features: Floats  # [sample, column]
    facts: Records
    labels: NDArray[np.bool_]  # [sample, objective]
    rates: Floats  # [sample, objective]: the chance that it was kept; 0 if it is no sample of that objective

    def __len__(self) -> int:
        return len(self.facts)

    def take(self, rows: NDArray[np.intp] | NDArray[np.bool_] | slice) -> "Samples":
        return replace(self, **{name: getattr(self, name)[rows] for name in _ARRAYS})

    def of(self, objective: str) -> tuple[NDArray[np.intp], NDArray[np.bool_], Floats]:
        """An objective's rows and labels, and the weights that undo the downsampling."""
        if objective not in self.objectives:
            return np.zeros(0, np.intp), np.zeros(0, np.bool_), np.zeros(0, np.float32)
        at = self.objectives.index(objective)
        rows = np.flatnonzero(self.rates[:, at])
        return rows, self.labels[rows, at], 1 / self.rates[rows, at]

    def weighed(self, goal: Goal) -> tuple[NDArray[np.intp], NDArray[np.bool_], Floats]:
        """As `of`, with each positive weighed by its value. Those weights average 1, so the mean prediction holds."""
        rows, labels, weights = self.of(goal.name)
        if goal.value:
            values = self.facts[goal.value][rows[labels]]
            weights[labels] *= np.where(values > 0, np.minimum(values, goal.max_value) / goal.mean_value, 1)
        return rows, labels, weights

    def inputs(self, ranker: Ranker) -> Floats:
        return inputs_of(self.features, ranker.places_in(self.columns), self.facts["position"])


_ARRAYS = ("features", "facts", "labels", "rates")


def joined(parts: Sequence[Samples]) -> Samples:
    """In the order in which their labels were known. All have the same columns and objectives."""
    arrays = [np.concatenate([getattr(each, name) for each in parts]) for name in _ARRAYS]
    whole = Samples(parts[0].columns, parts[0].objectives, *arrays)
    return whole.take(np.argsort(whole.facts["closed"], kind="stable"))
