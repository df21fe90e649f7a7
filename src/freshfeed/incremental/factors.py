"""Items' factors in the tables, and Tencent Video's similar-item lists that are made of them (Huang et al. 2016).

An item's `weights` are its vector and then its bias. No vector is longer than 1, so a dot product is on the scale of
the category's 0 or 1.
"""

import math

import numpy as np

from freshfeed.config.streaming import LiveList
from freshfeed.incremental.pairs import best_of, counted, rate_of
from freshfeed.incremental.tables import FACTORS, LISTS, Keys, Records, Tables, Write, each_packed, one_each
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import distinct
from freshfeed.live.seen import next_random, uniform_of
from freshfeed.similarity.rows import Floats

FRESH_LENGTH = 0.3


def factor_dtype(config: LiveList) -> np.dtype:
    """`category` is the key of the item's first as of its latest positive, or 0."""
    return np.dtype([("item", "<i8"), ("category", "<i8"), ("weights", "<f4", (config.factors + 1,))])


def move_dtype(config: LiveList) -> np.dtype:
    """What one task's steps added to an item's weights.

    `efforts` are about the share of the way to their optimum that the steps went: for the vector, and for the bias.
    """
    return np.dtype([*factor_dtype(config).descr, ("efforts", "<f4", (2,)), ("is_liked", "?")])


def read_factors(tables: Tables, name: str, config: LiveList, items: Keys) -> Records:
    """An item that has none comes with 0 as its `item`, and a fresh vector that is the same in every task."""
    factors = one_each(tables.get(FACTORS + name, items), factor_dtype(config))
    _seed(factors["item"], items, factors["weights"])
    return factors


def add_moves(tables: Tables, name: str, config: LiveList, moves: Records) -> Write:
    """Tasks learn side by side from the same factors. Small moves add up; those that each went far are averaged."""
    items, places = distinct(moves["item"].copy())
    factors, liked = read_factors(tables, name, config, items), moves["is_liked"]
    efforts = np.zeros((len(items), 2), np.float32)
    np.add.at(efforts, places, np.minimum(moves["efforts"], 1))
    _move(factors["weights"], moves["weights"], places, np.maximum(efforts, 1))
    # Only a positive gives an item factors: it has a counter then, with which they are buried.
    factors["item"][places[liked]], factors["category"][places[liked]] = moves["item"][liked], moves["category"][liked]
    factors = factors[factors["item"] != 0]
    return Write(FACTORS + name, factors["item"].copy(), each_packed(factors))


def build_factor_lists(tables: Tables, name: str, config: LiveList, anchors: Keys, clock: float) -> Write:
    anchors, rows, starts = counted(tables, name, anchors)
    named, scores = rows["item"].copy(), np.empty(len(rows), np.float32)
    named[starts[:-1]] = anchors
    items, places = distinct(named)
    factors = one_each(tables.get(FACTORS + name, items), factor_dtype(config))
    rules = float(config.category_share), float(config.min_count), clock * rate_of(config)
    _score(rows, starts, places, factors["weights"].copy(), factors["category"].copy(), rules, scores)
    return Write(LISTS + name, anchors, best_of(rows, starts, scores, config.k))


@kernel
def dot(one: Floats, other: Floats) -> float:
    """Of two items' vectors, without their biases."""
    total = np.float32(0)
    for at in range(len(one) - 1):
        total += one[at] * other[at]
    return float(total)


@kernel
def shorten(weights: Floats) -> None:
    squared = dot(weights, weights)
    if squared > 1:
        scale = np.float32(1 / math.sqrt(squared))
        for at in range(len(weights) - 1):
            weights[at] *= scale


@kernel
def _seed(stored: Keys, items: Keys, weights: Floats) -> None:
    size = weights.shape[1] - 1
    for row in range(len(items)):
        state = items[row]
        for at in range(0 if stored[row] else size):
            state = next_random(state)
            weights[row, at] = (2 * uniform_of(state) - 1) * FRESH_LENGTH * math.sqrt(3 / size)


@kernel
def _move(weights: Floats, moves: Floats, places: Keys, overshoots: Floats) -> None:
    bias = moves.shape[1] - 1
    for move in range(len(moves)):
        for at in range(bias + 1):
            weights[places[move], at] += moves[move, at] / overshoots[places[move], int(at == bias)]
    for row in range(len(weights)):
        shorten(weights[row])


@kernel
def _score(
    rows: Records,
    starts: Keys,
    places: Keys,
    weights: Floats,
    categories: Keys,
    rules: tuple[float, float, float],
    scores: Floats,
) -> None:
    """A pair's count is 1 when it forms, so what is left of it is the decay. `places` has each row's factors."""
    category_share, min_count, now = rules
    for anchor in range(len(starts) - 1):
        own, ageing = places[starts[anchor]], np.exp2(rows[starts[anchor]]["item"] - now)
        for at in range(starts[anchor] + 1, starts[anchor + 1]):
            other, decay = places[at], rows[at]["score"] * ageing
            is_alike = categories[own] != 0 and categories[own] == categories[other]
            score = decay * ((1 - category_share) * dot(weights[own], weights[other]) + category_share * is_alike)
            scores[at] = score if score > 0 and decay >= min_count else -1.0
