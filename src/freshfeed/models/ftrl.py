"""FTRL-Proximal (McMahan et al. 2013, Algorithm 1), on rows that each have one slot per field."""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.compiled import kernel, prefetch
from freshfeed.models.forest import Floats, Slots

# A slot's weight is a function of z and n. It is kept beside them, with the root of n, so that a step takes one root.
STATE = np.dtype([("z", "<f4"), ("n", "<f4"), ("root", "<f4"), ("weight", "<f4")])
_AHEAD = 2  # rows


class Rates(NamedTuple):
    alpha: float
    beta: float
    l1: float
    l2: float


class Examples(NamedTuple):
    slots: Slots  # [row, field]
    offsets: Floats  # a fixed part of each margin
    labels: Floats
    weights: Floats

    def take(self, rows: NDArray[np.intp]) -> "Examples":
        return Examples._make(each[rows] for each in self)


def learn(state: NDArray[np.void], values: Floats, examples: Examples, rates: Rates) -> Floats:
    """One step per row, in order. `values` has each field's x. Returns each row's margin before its step."""
    margins = np.empty(len(examples.labels), np.float32)
    _learn(state, values, examples, np.array(rates, np.float32), margins)
    return margins


def state_of(z: Floats, n: Floats, rates: Rates) -> NDArray[np.void]:
    state = np.zeros(len(z), STATE)
    state["z"], state["n"] = z, n
    _derive(state, np.array(rates, np.float32))
    return state


@kernel
def add_weights(weights: Floats, values: Floats, slots: Slots, first: int, margins: Floats) -> None:
    """Adds the fields from `first` on, as many as there are `values`."""
    for row in range(len(slots)):
        own, even, odd = slots[row, first:], np.float32(0), np.float32(0)
        for field in range(np.uint64(len(values))):  # two sums, so that an addition need not wait for the last
            even, odd = odd, even + weights[own[field]] * values[field]
        margins[row] += even + odd


@kernel
def _settle(slot: np.void, rates: Floats) -> None:
    excess = max(abs(slot["z"]) - rates[2], np.float32(0))
    slot["weight"] = -np.copysign(excess, slot["z"]) * rates[0] / (rates[1] + slot["root"] + rates[3] * rates[0])


@kernel
def _derive(state: NDArray[np.void], rates: Floats) -> None:
    for at in range(len(state)):
        state[at]["root"] = np.sqrt(state[at]["n"])
        _settle(state[at], rates)


@kernel
def _learn(state: NDArray[np.void], values: Floats, examples: Examples, rates: Floats, margins: Floats) -> None:
    slots, per_alpha = examples.slots, np.float32(1) / rates[0]
    for row in range(len(slots)):
        own, coming, margin = slots[row], slots[min(row + _AHEAD, len(slots) - 1)], examples.offsets[row]
        for field in range(np.uint64(len(values))):
            prefetch(state, coming[field])
            margin += state[own[field]]["weight"] * values[field]
        margins[row] = margin
        chance = 1 / (1 + math.exp(-min(max(margin, -35), 35)))
        error = np.float32(examples.weights[row] * (chance - examples.labels[row]))
        for field in range(np.uint64(len(values))):
            slot, gradient = state[own[field]], error * values[field]
            slot["n"] += gradient * gradient
            root = np.sqrt(slot["n"])
            slot["z"] += gradient - (root - slot["root"]) * per_alpha * slot["weight"]
            slot["root"] = root
            _settle(slot, rates)
