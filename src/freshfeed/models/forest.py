"""Boosted trees as complete binary trees in flat arrays, and a walk without branches that gives each row's leaves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Records

Floats = NDArray[np.float32]
Slots = NDArray[np.uint32]
# Input i is read at 2i if a missing value goes left, and at 2i + 1 if it goes right.
NODE = np.dtype([("input", "<u4"), ("threshold", "<f4")])
_BLOCK = 32  # rows that walk together: their steps overlap in the processor, and their inputs stay in its first cache


def flattened(model: Mapping[str, Any], depth: int, inputs: Sequence[int]) -> tuple[Records, Floats, float]:
    """From XGBoost's JSON: nodes [tree, node from 1], leaf values [tree, leaf], and the margin they start from.

    `inputs` has the input of each of its features.
    """
    learner, width = model["learner"], 2**depth
    trees = learner["gradient_booster"]["model"]["trees"]
    nodes, values = np.zeros((len(trees), width), NODE), np.zeros((len(trees), width), np.float32)
    nodes["threshold"] = math.nan  # below an early leaf, every row goes left
    for at, tree in enumerate(trees):
        open_nodes = [(0, 1)]
        while open_nodes:
            node, place = open_nodes.pop()
            if (left := tree["left_children"][node]) < 0:
                values[at, (place << depth + 1 - place.bit_length()) - width] = tree["split_conditions"][node]
                continue
            read_at = 2 * inputs[tree["split_indices"][node]] + (not tree["default_left"][node])
            nodes[at, place] = read_at, tree["split_conditions"][node]
            open_nodes += (left, 2 * place), (tree["right_children"][node], 2 * place + 1)
    base = float(learner["learner_model_param"]["base_score"].strip("[]"))
    return nodes, values, math.log(base / (1 - base))


def find_leaves(nodes: Records, inputs: Floats, slots: Slots) -> None:
    """Sets `slots[row, tree]` to the leaf's number among the leaves of all trees."""
    _walk(nodes, inputs, slots, np.empty(_BLOCK * 2 * inputs.shape[1], np.float32), np.empty(_BLOCK, np.uint32))


@kernel
def _walk(nodes: Records, inputs: Floats, slots: Slots, doubled: Floats, places: Slots) -> None:
    width, stride = np.uint64(nodes.shape[1]), np.uint64(2 * inputs.shape[1])
    for first in range(0, len(inputs), _BLOCK):
        rows = np.uint64(min(_BLOCK, len(inputs) - first))
        for row in range(rows):
            for at in range(np.uint64(inputs.shape[1])):
                value, place = inputs[first + np.int64(row), at], row * stride + at + at
                doubled[place] = value if value == value else -np.inf
                doubled[place + np.uint64(1)] = value if value == value else np.inf
        for tree in range(np.uint64(len(nodes))):
            root = nodes[tree, 1]
            for row in range(rows):
                places[row] = 2 + (doubled[row * stride + root["input"]] >= root["threshold"])
            level = np.uint64(2)
            while level < width:
                for row in range(rows):
                    node = nodes[tree, places[row]]
                    places[row] += places[row] + (doubled[row * stride + node["input"]] >= node["threshold"])
                level += level
            for row in range(rows):
                slots[np.uint64(first) + row, tree] = tree * width + places[row] - width
