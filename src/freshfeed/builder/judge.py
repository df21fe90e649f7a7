"""A small forest over the features of pairs. Relevance and attractiveness are one each."""

import json
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from freshfeed.builder.features import Pairs
from freshfeed.live.hashing import Records
from freshfeed.models.forest import find_leaves, flattened
from freshfeed.models.ftrl import add_weights
from freshfeed.models.ranker import chances
from freshfeed.similarity.rows import Floats


class Judge(NamedTuple):
    """Its inputs are the `features`, then `biases` that explain a label but are 0 when it judges."""

    features: list[str]
    biases: int
    base: float
    nodes: Records
    leaves: Floats

    def chances(self, pairs: Pairs) -> Floats:
        inputs = np.zeros((len(pairs), len(self.features) + self.biases), np.float32)
        inputs[:, : len(self.features)] = pairs.matrix(self.features)
        slots, margins = np.empty((len(pairs), len(self.nodes)), np.uint32), np.full(len(pairs), self.base, np.float32)
        find_leaves(self.nodes, inputs, slots)
        add_weights(self.leaves.ravel(), np.ones(len(self.nodes), np.float32), slots, 0, margins)
        return chances(margins).astype(np.float32)


def fit_judge(
    pairs: Pairs,
    labels: Records,
    features: Sequence[str],
    trees: int,
    parameters: dict[str, Any],
    rising: Collection[str] = (),
    biases: Floats | None = None,
) -> Judge:
    """More of a `rising` feature is never worse. The biases get trees of their own, so they change no order."""
    import xgboost  # slow to import, and only a night with labels or clicks needs it

    inputs = pairs.matrix(features) if biases is None else np.column_stack([pairs.matrix(features), biases])
    own, others = list(range(len(features))), list(range(len(features), inputs.shape[1]))
    constraints = {
        "monotone_constraints": str(tuple([int(name in rising) for name in features] + [0] * len(others))),
        "interaction_constraints": json.dumps([own, others] if others else [own]),
    }
    options = {"objective": "binary:logistic", "learning_rate": 0.12, "nthread": 1} | parameters | constraints
    booster = xgboost.train(options, xgboost.DMatrix(inputs, labels), trees)
    nodes, leaves, base = flattened(json.loads(booster.save_raw("json")), parameters["max_depth"], own + others)
    return Judge(list(features), len(others), base, nodes, leaves)
