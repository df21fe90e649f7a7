"""Learning relevance from labelled pairs, and the threshold at which a set share of a list is relevant."""

import math
from typing import Any

import numpy as np

from freshfeed.builder.build import Builder, Candidates
from freshfeed.builder.features import SETS, Pairs
from freshfeed.builder.judge import Judge, fit_judge
from freshfeed.config.lists import ITEM_FEATURES
from freshfeed.live.hashing import Records
from freshfeed.models.metrics import auc
from freshfeed.similarity.rows import Floats

_FOLDS, _TREES, _THRESHOLDS = 5, 50, 100
_LEAST_ABOVE = 10  # labelled pairs above the strictest threshold
_PARAMETERS = {"max_depth": 3, "min_child_weight": 2, "reg_lambda": 5}
_SURE = 2.33  # standard errors above the target, since the labels are a sample, and many thresholds are tried
_LEAST_LEFT = 0.5  # of a list's output, by a threshold that rests on the weak signal


def fit_relevance(builder: Builder, name: str, pairs: Pairs, labels: Records) -> tuple[Floats, dict[str, Any]]:
    """Keeps the model if it beats the mean cosine on pairs that it has not seen. Returns those pairs' scores."""
    features = [each for each in builder.features(name) if each not in ITEM_FEATURES]
    plain, learnt = np.nan_to_num(builder.relevance(name, pairs)), np.zeros(len(pairs), np.float32)

    def fitted(places: Records) -> Judge:
        rising = [*builder.library.vector_names, *SETS]
        return fit_judge(pairs.take(places), labels[places], features, _TREES, _PARAMETERS, rising)

    folds = np.argsort(np.argsort(labels, kind="stable")) % _FOLDS
    for fold in range(_FOLDS if features else 0):
        learnt[folds == fold] = fitted(folds != fold).chances(pairs.take(folds == fold))
    own, usual = (auc(each, labels, np.ones(len(labels), np.float32)) or 0 for each in (learnt, plain))
    if own > usual:
        builder.models[name] = builder.models[name]._replace(relevance=fitted(folds >= 0))
    return learnt if own > usual else plain, {"labels": len(labels), "relevance_auc": own, "cosine_auc": usual}


def weakly_labelled(pairs: Pairs) -> tuple[Pairs, Records]:
    """Two items count as relevant if they share a category or a tag. A pair that has neither to compare is left out."""
    overlaps = pairs.matrix(["categories", "tags"])
    known = np.flatnonzero(np.isfinite(overlaps).any(axis=1))
    return pairs.take(known), np.nansum(overlaps[known], axis=1) > 0


def calibrate(
    builder: Builder, name: str, sample: Candidates, scores: Floats, labels: Records, is_weak: bool
) -> tuple[float, bool]:
    """Sets the lowest threshold at which the sample's lists surely reach the share, or else the best one.

    Returns the share that is expected, and whether the labels are enough to be sure.
    """
    from sklearn.isotonic import IsotonicRegression  # slow to import, and many logs have no content

    target, relevance = builder.library.lists[name].relevant_share or 0, builder.relevance(name, sample.pairs)
    is_known = np.isfinite(relevance)
    sample, relevance = sample.take(is_known), relevance[is_known]
    if not len(relevance):
        return np.nan, False
    chances = IsotonicRegression(out_of_bounds="clip").fit(scores, labels).predict(relevance)
    ranks, whole, best = builder.rank_scores(name, sample), 0, (-np.inf, -np.inf, -np.inf)
    steps = 1 - np.geomspace(1, _LEAST_ABOVE / len(scores), _THRESHOLDS)
    for threshold in [-np.inf, *np.unique(np.quantile(scores, steps.clip(0))).tolist()]:
        passing = np.flatnonzero(relevance >= threshold)
        output = passing[builder.best(name, sample.take(passing), ranks[passing])]
        whole = whole or len(output)
        if len(output) <= whole * _LEAST_LEFT * is_weak:
            break
        share = float(chances[output].mean())
        lead = (share - target) / math.sqrt(target * (1 - target) / (scores >= threshold).sum())
        # A lead of under one standard error says little, and then the highest share is the safer choice.
        if (found := (lead if lead >= 1 else 0, share, threshold))[:2] > best[:2]:
            best = found
        if lead >= _SURE:
            break
    builder.models[name] = builder.models[name]._replace(threshold=best[2])
    return best[1], best[0] >= _SURE
