"""Learning attractiveness from what people did with the items that the built lists recommended."""

from typing import Any, NamedTuple

import numpy as np

from freshfeed.builder.build import Builder
from freshfeed.builder.features import Pairs
from freshfeed.builder.judge import fit_judge
from freshfeed.config.lists import ITEM_FEATURES, PAIR_FEATURES
from freshfeed.live.hashing import Records
from freshfeed.models.metrics import auc
from freshfeed.similarity.rows import Floats

_TREES, _HOLDOUT, _FOLDS = 60, 0.2, 10
_PARAMETERS = {"max_depth": 4, "min_child_weight": 10, "reg_lambda": 20}


class Clicks(NamedTuple):
    """Shown items in order of time. The pairs know each candidate's counts as they were before it was served."""

    pairs: Pairs
    labels: Records
    biases: Floats  # the log of the position, and whether the page was a feed


def fit_attractiveness(builder: Builder, name: str, clicks: Clicks) -> dict[str, Any]:
    """Keeps the model if it orders later pages better than relevance does, by two standard errors."""
    # A learnt vector has seen these very clicks.
    allowed = (*builder.library.encoder.names, *PAIR_FEATURES, *ITEM_FEATURES)
    if not (features := [each for each in builder.features(name) if each in allowed]):
        return {}
    pairs, labels, biases = clicks
    is_later = np.arange(len(labels)) >= (1 - _HOLDOUT) * len(labels)
    earlier, later = pairs.take(~is_later), pairs.take(is_later)
    judge = fit_judge(earlier, labels[~is_later], features, _TREES, _PARAMETERS, biases=biases[~is_later])
    # Compared at one position on one route, since the list that was served chose the positions.
    groups = np.unique(biases[is_later], axis=0, return_inverse=True)[1].ravel()
    orders, gaps = (judge.chances(later), np.nan_to_num(builder.relevance(name, later))), []
    folds, later_labels = later.both("hash")[0] % _FOLDS, labels[is_later]
    for fold in range(_FOLDS):
        own = folds == fold
        ones = np.ones(own.sum(), np.float32)
        if None not in (found := [auc(each[own], later_labels[own], ones, groups[own]) for each in orders]):
            gaps.append(found)
    if len(gaps) < 2:
        return {}
    ours, theirs = np.array(gaps).T
    if ours.mean() > theirs.mean() + 2 * np.std(ours - theirs, ddof=1) / np.sqrt(len(ours)):
        judge = fit_judge(pairs, labels, features, _TREES, _PARAMETERS, biases=biases)
        builder.models[name] = builder.models[name]._replace(attractiveness=judge)
    return {"shown": len(labels), "attractiveness_auc": float(ours.mean()), "relevance_order_auc": float(theirs.mean())}
