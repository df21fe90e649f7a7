"""The coarse rank, which reads one record per candidate, and the fine rank, which scores every feature."""

import math
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.config.feed import Formula
from freshfeed.feed.feature_set import FORMULA
from freshfeed.feed.features import FIRST_WINDOW, FRESHNESS, NEXT, POPULARITY, RECALL, RISING, TRENDING, freshness
from freshfeed.feed.gate import Gate, factor_of
from freshfeed.feed.model import model_scores
from freshfeed.feed.profile import Interests, Weights
from freshfeed.feed.sources import Scope
from freshfeed.live.catalogue import Catalogue
from freshfeed.live.compiled import kernel, prefetch
from freshfeed.live.hashing import AHEAD, Records, find
from freshfeed.models.forest import Floats
from freshfeed.models.ranker import chances

# Keeps the formula's scores low on the logistic curve, where a better sum is a clearly better score.
BIAS = -4.0
# Fresh items that pass the coarse rank beside the best, so that a fresh slot has a choice.
FRESH_RESERVE = 20


class Ranked(NamedTuple):
    """Best first."""

    candidates: Records
    scores: Weights
    features: Floats  # [candidate, feature]

    def take(self, places: NDArray[np.intp]) -> "Ranked":
        return Ranked(self.candidates.take(places), self.scores.take(places), self.features.take(places, axis=0))


def coarse_rank(
    catalogue: Catalogue,
    gate: Gate,
    interests: Interests,
    candidates: Records,
    formula: Formula,
    keep: int,
    fresh_since: float,
) -> Records:
    """The best `keep` candidates in no order, and the best few that were born from `fresh_since` on."""
    if len(candidates) <= keep:
        return candidates
    costs, born = coarse_costs(catalogue, gate, interests, candidates, formula)
    order = costs.argpartition(keep)
    rest = order[keep:]
    if not len(fresh := rest[born[rest] >= fresh_since]):
        return candidates.take(order[:keep])
    if len(fresh) > FRESH_RESERVE:
        fresh = fresh[np.argpartition(costs[fresh], FRESH_RESERVE)[:FRESH_RESERVE]]
    return candidates.take(np.concatenate([order[:keep], fresh]))


def coarse_costs(
    catalogue: Catalogue, gate: Gate, interests: Interests, candidates: Records, formula: Formula
) -> tuple[Floats, Weights]:
    """The lowest is the best. And when each was born."""
    weights = _weights(formula)
    costs, born = np.empty(len(candidates), np.float32), np.empty(len(candidates))
    affinities = interests.windows @ weights[FIRST_WINDOW:]
    _coarse_costs(catalogue, gate, interests.place_of, affinities, candidates, weights, costs, born)
    return costs, born


def fine_rank(scope: Scope, candidates: Records, features: Floats) -> Ranked:
    """The score is the model's, or else the logistic of the formula; times the editor's boosts."""
    plan = scope.query.plan
    if model := scope.world.model_of(plan):
        scores = model_scores(model, plan, features)
    else:
        scores = formula_scores(features, plan.feed.formula)
    if len(scope.gate.factors) > 1:
        _boost(scope.world.items.arrays, scope.gate, candidates, scores)
    return Ranked(candidates, scores, features).take((-scores).argsort(kind="stable"))


def formula_scores(features: Floats, formula: Formula) -> Weights:
    return chances(formula_margins(features, formula))


def formula_margins(features: Floats, formula: Formula) -> Weights:
    margins: Weights = np.einsum("cf,f->c", features[:, : len(FORMULA)], _weights(formula)) + BIAS
    return margins


@lru_cache(1024)
def _weights(formula: Formula) -> Weights:
    return np.array([getattr(formula, name) for name in FORMULA])


@kernel
def _boost(catalogue: Catalogue, gate: Gate, candidates: Records, scores: Weights) -> None:
    for at in range(len(scores)):
        scores[at] *= factor_of(catalogue, gate, candidates[at]["row"])


@kernel
def _coarse_costs(
    catalogue: Catalogue,
    gate: Gate,
    place_of: Records,
    affinities: Weights,
    candidates: Records,
    weights: Weights,
    costs: NDArray[np.float32],
    born: Weights,
) -> None:
    """The formula, negated, with the first category and the author standing in for all labels."""
    has_rules = len(gate.factors) > 1
    for at in range(len(candidates)):
        prefetch(catalogue.items, candidates[min(at + 2 * AHEAD, len(candidates) - 1)]["row"])
        candidate = candidates[at]
        item = catalogue.items[candidate["row"]]
        born[at] = item["born"]
        match = affinities[find(place_of, item["category"])] + affinities[find(place_of, item["author"])]
        score = weights[RECALL] * candidate["recall"] + weights[POPULARITY] * item["popularity"]
        score += weights[TRENDING] * candidate["trending"] + weights[RISING] * candidate["rising"]
        score += weights[NEXT] * candidate["next"]
        score += weights[FRESHNESS] * freshness(born[at], gate.now) + match / 2
        costs[at] = -score - (math.log(factor_of(catalogue, gate, candidates[at]["row"])) if has_rules else 0.0)
