"""The bits that an item takes in a Bloom filter, and the fixed filter of a long nightly history.

`advance` and `bit_of` work on NumPy arrays as they are, so that `recommend` needs no compiler, and compile for the API.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

Words = NDArray[np.int64]
NIGHTLY_PROBES = 10  # one false positive in 1,024


def advance(state: Any) -> Any:
    """Knuth's MMIX generator, seeded with the item's hash. Double hashing would raise a small filter's error."""
    # Unsigned, since Numba leaves signed overflow undefined.
    return np.int64(np.uint64(state) * np.uint64(6364136223846793005) + np.uint64(1442695040888963407))


def bit_of(state: Any, words: int) -> Any:
    return (state >> 33 & 0x7FFFFFFF) * (words * 64) >> 31


def words_for(items: float, probes: int) -> int:
    """The size at which half the bits end up set, so that each probe halves the false positives."""
    return math.ceil(items * probes / math.log(2) / 64)


def filter_of(items: NDArray[np.int64]) -> bytes:
    words = words_for(len(items), NIGHTLY_PROBES)
    bits = np.zeros(words * 64, np.bool_)
    for places in _places(items, words):
        bits[places] = True
    return np.packbits(bits, bitorder="little").tobytes()


def holds_each(packed: bytes, items: NDArray[np.int64]) -> NDArray[np.bool_]:
    if not packed:
        return np.zeros(len(items), np.bool_)
    bits = np.unpackbits(np.frombuffer(packed, np.uint8), bitorder="little")
    return np.asarray(np.all([bits[places] for places in _places(items, len(packed) // 8)], axis=0))


def _places(states: NDArray[np.int64], words: int) -> Iterator[NDArray[np.int64]]:
    for _ in range(NIGHTLY_PROBES):
        states = advance(states)
        yield bit_of(states, words)
