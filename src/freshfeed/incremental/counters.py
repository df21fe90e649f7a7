"""Item counters: decayed sums at four half-lives, overall and per scene, source and group.

An event type that a feature counts has a slice of its own, in which its events are the clicks.
"""

from functools import lru_cache

import numpy as np
import xxhash
from numpy.typing import NDArray

from freshfeed.config.learning import COUNTED
from freshfeed.config.streaming import Counters
from freshfeed.incremental.tables import COUNTS, Keys, Records, Tables, Write, each_packed, one_each
from freshfeed.live.compiled import kernel

# A fan is a user with a positive, however often they come back; the others count events.
KINDS = COUNTED
IMPRESSIONS, CLICKS, CONVERSIONS, FANS = range(len(KINDS))
HALF_LIVES, TODAY, LONG_TERM = 4, 2, 3
OVERALL, NO_SLICE = 0, -1

# The sums stand as of `time`, the latest of their events, so they do not depend on the order of arrival.
COUNTER = np.dtype([("item", "<i8"), ("slice", "<i8"), ("time", "<f8"), ("sums", "<f8", (len(KINDS), HALF_LIVES))])
COUNT = np.dtype([("item", "<i8"), ("time", "<f8"), ("slice", "<i4"), ("kind", "<i2"), ("amount", "<i2")])


@lru_cache(4096)
def slice_of(dimension: str, value: str | None) -> int:
    """The number of a scene, a source, a group or an event type."""
    return xxhash.xxh32_intdigest(f"{dimension}:{value}".encode()) >> 1 or 1 if value else NO_SLICE


def keys_of(records: Records) -> Keys:
    keys: Keys = records["item"] ^ (records["slice"].astype(np.int64) << 32)
    return keys


def rates_of(config: Counters) -> NDArray[np.float64]:
    """Half-lives per second."""
    return 1 / (3600 * np.array(config.half_lives_hours, np.float64))


def sums_at(counters: Records, clock: float, rates: NDArray[np.float64]) -> NDArray[np.float64]:
    """[counter, kind, half-life]."""
    ages = np.maximum(clock - counters["time"], 0)
    sums: NDArray[np.float64] = counters["sums"] * np.exp2(-ages[:, None, None] * rates)
    return sums


def add_counts(tables: Tables, counts: Records, config: Counters) -> tuple[Write, Keys]:
    """The counters afterwards, and the items that had none."""
    keys, places = np.unique(keys_of(counts), return_inverse=True)
    counters = one_each(tables.get(COUNTS, keys), COUNTER)
    is_new = counters["item"] == 0
    _add(counters, counts, places, rates_of(config))
    return Write(COUNTS, keys, each_packed(counters)), keys[is_new & (counters["slice"] == OVERALL)]


@kernel
def _add(counters: Records, counts: Records, places: Keys, rates: NDArray[np.float64]) -> None:
    for at in range(len(counts)):
        count, counter = counts[at], counters[places[at]]
        counter["item"], counter["slice"] = count["item"], count["slice"]
        ahead = count["time"] - counter["time"]
        for life in range(len(rates)):
            left = np.exp2(-abs(ahead) * rates[life])
            if ahead > 0:
                for kind in range(len(KINDS)):
                    counter["sums"][kind, life] *= left
            total = counter["sums"][count["kind"], life] + count["amount"] * (1.0 if ahead > 0 else left)
            counter["sums"][count["kind"], life] = max(total, 0.0)
        counter["time"] = max(counter["time"], count["time"])
