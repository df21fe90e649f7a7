"""A GRU that turns a user's latest positives into a vector, whose inner product with an item's says what comes next."""

from collections.abc import Mapping

import numpy as np

from freshfeed.live.hashing import Keys, Records
from freshfeed.similarity.rows import Floats


def states_of(sequences: Keys, weights: Mapping[str, Records]) -> Floats:
    """From [user, step]: rows of `weights["items"]`, oldest first, with -1 for no step. It follows PyTorch's GRU.

    A state ends with a 1, which meets the bias that an item's vector ends with.
    """
    size = weights["hidden"].shape[1]
    state = np.zeros((len(sequences), size), np.float32)
    for rows in sequences.T:
        own = np.flatnonzero(rows >= 0)
        given = weights["items"][rows[own], :size] @ weights["input"].T + weights["input_bias"]
        held = state[own] @ weights["hidden"].T + weights["hidden_bias"]
        gates = (1 + np.tanh((given + held)[:, : 2 * size] / 2)) / 2
        reset, kept = gates[:, :size], gates[:, size:]
        state[own] = (1 - kept) * np.tanh(given[:, 2 * size :] + reset * held[:, 2 * size :]) + kept * state[own]
    return np.column_stack([state, np.ones(len(state), np.float32)])


def windows_of(users: Keys, tokens: Keys, ends: Keys, length: int) -> Keys:
    """[end, step]: the tokens before each end that belong to the user of the last, padded in front with -1."""
    places = ends[:, None] - np.arange(length, 0, -1)
    return np.where((places >= 0) & (users[places.clip(0)] == users[ends - 1, None]), tokens[places.clip(0)], -1)
