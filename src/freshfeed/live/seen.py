"""A user's exposure filter: generations of Bloom filters that grow with the user and age out.

The generations lie in one array of words, each behind a header, the newest and largest first. A generation is closed
when half its bits are set, so k probes give at most 2^-k false positives; and each new one takes at most a quarter of
what the living ones leave of the budget. The sum therefore stays within the budget, however many there are.
"""

import math
from collections.abc import Iterator

import numpy as np

from freshfeed import bloom
from freshfeed.bloom import Words
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys

# With the 0.1% of the nightly filter, this leaves room below 1%.
FALSE_POSITIVES = 0.008
FIRST_CAPACITY, MAX_CAPACITY = 100, 1_000_000
# A generation is sized to last a sixth of the lifetime, and is closed after twice that.
GENERATIONS = 6
WORDS, PROBES, ONES, OPENED, EXPIRES, LIFETIME, HEADER = range(7)

next_random, _bit_of = kernel(bloom.advance), kernel(bloom.bit_of)


@kernel
def uniform_of(state: int) -> float:
    """A state of `next_random` as a number strictly between 0 and 1."""
    return ((state >> 32) + 2**31 + 0.5) / 2**32


@kernel
def has_bits(words: Words, start: int, size: int, probes: int, item: int) -> bool:
    """Whether the filter in `words[start : start + size]` holds the item."""
    for _ in range(0, probes, 4):  # four at a time, since a branch per probe is mispredicted half the time
        found = 1
        for _ in range(min(probes, 4)):
            item = next_random(item)
            bit = _bit_of(item, size)
            found &= words[start + (bit >> 6)] >> (bit & 63)
        if not found:
            return False
        probes -= 4
    return True


@kernel
def holds(filters: Words, item: int, now: float) -> bool:
    at = 0
    while at < len(filters):
        size = filters[at + WORDS]
        if now < filters[at + EXPIRES] and has_bits(filters, at + HEADER, size, filters[at + PROBES], item):
            return True
        at += HEADER + size
    return False


def added(filters: Words, items: Keys, now: float, lifetime: int) -> Words:
    """The filters, less those that have aged out, with the items in them for at least `lifetime` seconds."""
    living = [each.copy() for each in _generations(filters) if now < each[EXPIRES]]
    last = next((each for each in living if each[LIFETIME] == lifetime), None)
    while len(items):
        if last is None or _is_full(last) or now - last[OPENED] > 2 * lifetime / GENERATIONS:
            last = _next_generation(living, last, now, lifetime)
            living.insert(0, last)
        last[EXPIRES] = max(last[EXPIRES], math.ceil(now) + lifetime)
        items = items[_fill(last, items) :]
    return np.concatenate([filters[:0], *living])


def _generations(filters: Words) -> Iterator[Words]:
    while len(filters):
        end = HEADER + filters[WORDS]
        yield filters[:end]
        filters = filters[end:]


def _next_generation(living: list[Words], last: Words | None, now: float, lifetime: int) -> Words:
    capacity = float(FIRST_CAPACITY)
    if last is not None:
        bits = 64 * last[WORDS]
        held = -bits / last[PROBES] * math.log(1 - last[ONES] / bits)
        at_this_rate = held * lifetime / GENERATIONS / max(now - last[OPENED], 1)
        capacity = max(capacity, min(2 * held, at_this_rate, MAX_CAPACITY))
    left = FALSE_POSITIVES - sum(0.5 ** int(each[PROBES]) for each in living)
    probes = math.ceil(math.log2(4 / left))
    generation = np.zeros(HEADER + bloom.words_for(capacity, probes), np.int64)
    generation[[WORDS, PROBES, OPENED, LIFETIME]] = len(generation) - HEADER, probes, int(now), lifetime
    return generation


@kernel
def _is_full(generation: Words) -> bool:
    return bool(generation[ONES] + generation[PROBES] > 32 * generation[WORDS])


@kernel
def _fill(generation: Words, items: Keys) -> int:
    """Add items until the generation is full, and return how many."""
    for done in range(len(items)):
        if _is_full(generation):
            return done
        state = items[done]
        for _ in range(generation[PROBES]):
            state = next_random(state)
            bit = _bit_of(state, generation[WORDS])
            generation[ONES] += ~generation[HEADER + (bit >> 6)] >> (bit & 63) & 1
            generation[HEADER + (bit >> 6)] |= 1 << (bit & 63)
    return len(items)
