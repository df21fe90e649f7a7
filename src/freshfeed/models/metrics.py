"""How good predictions are: their order, their likelihood and their level."""

import numpy as np
from numpy.typing import NDArray

from freshfeed.models.forest import Floats
from freshfeed.models.ranker import chances

Labels = NDArray[np.bool_]


def auc(
    scores: NDArray[np.floating], labels: Labels, weights: Floats, groups: NDArray[np.int64] | None = None
) -> float | None:
    """The share of the pairs of a positive and a negative that are in order; with `groups`, of the pairs within one.

    Each group counts by its positives. A tie is half right. None if there is no pair.
    """
    if not len(scores):
        return None
    groups = np.zeros(len(scores), np.int64) if groups is None else groups
    order = np.lexsort((scores, groups))
    scores, groups, labels, sized = scores[order], groups[order], labels[order], weights[order].astype(np.float64)
    is_first = np.append(True, groups[1:] != groups[:-1])
    ties = np.flatnonzero(is_first | np.append(True, scores[1:] != scores[:-1]))
    positive, negative = np.add.reduceat(sized * labels, ties), np.add.reduceat(sized * ~labels, ties)
    group = np.cumsum(is_first[ties]) - 1
    negatives = np.bincount(group, negative)
    below = np.cumsum(negative) - (np.cumsum(negatives) - negatives)[group] - negative / 2
    counted = negatives[group] > 0
    if not (total := positive[counted].sum()):
        return None
    return float((positive * below)[counted] @ (1 / negatives[group][counted]) / total)


def total_loss(margins: Floats, labels: NDArray[np.bool_] | Floats, weights: Floats) -> float:
    return float(np.logaddexp(0, np.where(labels, -margins, margins), dtype=np.float64) @ weights)


def summary(margins: Floats, labels: Labels, weights: Floats) -> dict[str, float | None]:
    total = float(weights.sum(dtype=np.float64))
    return {
        "auc": auc(margins, labels, weights),
        "log_loss": total_loss(margins, labels, weights) / total,
        "mean_prediction": float(chances(margins) @ weights) / total,
        "rate": float(weights[labels].sum(dtype=np.float64)) / total,
    }
