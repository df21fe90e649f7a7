"""Pair counts per anchor, and the lists that are made of them. Counts are stored, and divided at each refresh.

A row is a head, whose `item` is an era and whose `score` is the anchor's own total, then the pairs by ascending item.
An era is a whole number of half-lives since 1970 at which the counts stand, so ageing them rounds nothing.
The method `mf` keeps the largest of a pair's changes and not their sum: it tells when the pair last formed.
"""

import math

import numpy as np
from numba import njit

from freshfeed.config.streaming import LiveList
from freshfeed.incremental.tables import LISTS, PAIRS, TOTALS, Keys, Records, Tables, Write, each_packed, joined, split
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import distinct
from freshfeed.live.seen import next_random, uniform_of
from freshfeed.similarity.rows import Floats, Indices
from freshfeed.similarity.selection import Bits, count_from, pick_best
from freshfeed.store import SCORED_ITEM

# A change of 2^(level - era) to a count. With OWN as `other`, to the anchor's total.
PAIR = np.dtype([("anchor", "<i8"), ("other", "<i8"), ("level", "<f8"), ("sign", "i1")])
OWN = -(2**63)
_ROUNDING = 1e-6  # what is left of a count that was taken back


_Ragged = tuple[Records, Keys]  # the records of several values, and where each starts


def rate_of(config: LiveList) -> float:
    """Half-lives per second."""
    return 1 / (3600 * config.half_life_hours) if config.half_life_hours else 0.0


def add_pairs(tables: Tables, name: str, config: LiveList, changes: Records, clock: float) -> list[Write]:
    anchors, places = distinct(changes["anchor"].copy())
    old, old_starts = joined(tables.get(PAIRS + name, anchors), SCORED_ITEM)
    rows, starts = np.empty(len(old) + len(changes) + len(anchors), SCORED_ITEM), np.zeros_like(old_starts)
    now, has_total = clock * rate_of(config), np.zeros(len(anchors), np.bool_)
    order, firsts = np.empty(len(changes), np.int64), np.cumsum(np.bincount(places + 2, minlength=len(anchors) + 2))
    _group(places, np.argsort(changes["other"]), order, firsts)
    scratch = np.empty(np.diff(old_starts).max() + np.diff(firsts).max(), np.float32)
    limits = now, config.max_pairs, float(config.min_count), config.method == "mf"
    _add((old, old_starts), changes, order, firsts, limits, (rows, starts), has_total, scratch)
    writes = [Write(PAIRS + name, anchors, split(rows, starts))]
    if config.method == "min":  # each list divides by its neighbours' totals, which must be cheap to fetch
        writes.append(Write(TOTALS + name, anchors[has_total], each_packed(rows[starts[:-1][has_total]])))
    return writes


def build_lists(tables: Tables, name: str, config: LiveList, anchors: Keys, clock: float) -> Write:
    """The best neighbours of those anchors that have counts."""
    anchors, rows, starts = counted(tables, name, anchors)
    others, places = distinct(np.delete(rows["item"], starts[:-1]) if config.method == "min" else anchors[:0])
    totals, total_starts = joined(tables.get(TOTALS + name, others), SCORED_ITEM)
    rules = config.method == "min", float(config.shrink), float(config.min_count), clock * rate_of(config)
    aged, scores = np.zeros(len(others)), np.empty(len(rows), np.float32)
    aged[np.diff(total_starts) > 0] = totals["score"] * np.exp2(totals["item"] - rules[-1])
    _score((rows, starts), aged, places, rules, scores)
    return Write(LISTS + name, anchors, best_of(rows, starts, scores, config.k))


def counted(tables: Tables, name: str, anchors: Keys) -> tuple[Keys, Records, Keys]:
    """Those anchors that have a row, their rows, and where each starts."""
    values = tables.get(PAIRS + name, anchors)
    has_row = np.fromiter(map(bool, values), np.bool_, len(values))
    return anchors[has_row], *joined(list(filter(None, values)), SCORED_ITEM)


def best_of(rows: Records, starts: Keys, scores: Floats, k: int) -> list[bytes]:
    """Each row's list. `scores` lie beside `rows`, and a negative one leaves its pair out."""
    lists, list_starts = np.empty(min(len(rows), k * (len(starts) - 1)), SCORED_ITEM), np.zeros_like(starts)
    longest = int(max(np.diff(starts).max(initial=0), 2 * k + 64))
    work = np.arange(longest, dtype=np.uint32), np.empty(longest, np.int64)
    _rank((rows, starts), scores, (lists, list_starts), work, (np.empty(k, np.float32), np.empty(k, np.uint32)))
    return split(lists, list_starts)


@kernel
def _group(groups: Keys, order: Keys, grouped: Keys, firsts: Keys) -> None:
    """A counting sort of `order`. `firsts` comes one place late, and ends as where each group starts."""
    for at in order:
        grouped[firsts[groups[at] + 1]] = at
        firsts[groups[at] + 1] += 1


@kernel
def _add(
    before: _Ragged,
    changes: Records,
    order: Keys,
    firsts: Keys,
    limits: tuple[float, int, float, bool],
    after: _Ragged,
    has_total: Records,
    scratch: Floats,
) -> None:
    """Merge each row with its changes, which `order` has by anchor and then by item."""
    (old, old_starts), (rows, starts), (now, max_pairs, min_count, keeps_latest) = before, after, limits
    era = math.floor(now)
    least = min_count * np.exp2(now - era)
    for anchor in range(len(has_total)):
        row, own = old[old_starts[anchor] : old_starts[anchor + 1]], order[firsts[anchor] : firsts[anchor + 1]]
        ageing = np.exp2(np.float64(row[0]["item"] - era)) if len(row) else 0.0
        has_total[anchor] = changes[own[0]]["other"] == OWN
        start = end = starts[anchor]
        at, change, item = 0, 0, OWN
        while True:
            count = 0.0
            if at < len(row) and (at == 0 or row[at]["item"] == item):
                count, at = row[at]["score"] * ageing, at + 1
            peak = count
            while change < len(own) and changes[own[change]]["other"] == item:
                amount = np.exp2(changes[own[change]]["level"] - era)
                count, peak, change = count + changes[own[change]]["sign"] * amount, max(peak, amount), change + 1
            count = peak if keeps_latest else count
            if item == OWN or (count > peak * _ROUNDING and count >= least):
                rows[end]["item"], rows[end]["score"] = era if item == OWN else item, max(count, 0.0)
                end += 1
            if at == len(row) and change == len(own):
                break
            item = row[at]["item"] if at < len(row) else changes[own[change]]["other"]
            item = min(item, changes[own[change]]["other"]) if change < len(own) else item
        seed = changes[own[-1]]["other"] ^ np.int64(now * 2.0**32 % 2.0**62)
        starts[anchor + 1] = start + 1 + _make_room(rows[start + 1 : end], max_pairs, scratch, seed)


@kernel
def _make_room(pairs: Records, room: int, claims: Floats, seed: int) -> int:
    """Drop pairs until `room` are left, and return their number.

    The largest three quarters stay. Of the others, a pair goes with a chance inverse to its count: if the smallest
    always went, a full row would never let a new pair grow.
    """
    if len(pairs) <= room:
        return len(pairs)
    for at in range(len(pairs)):
        claims[at] = pairs[at]["score"]
    bits, end = claims[: len(pairs)].view(np.int32), 0
    unsafe = _nth_largest(bits, room * 3 // 4 + 1)
    for at in range(len(pairs)):
        draw = next_random(next_random(pairs[at]["item"] ^ seed))
        claims[at] = np.inf if bits[at] > unsafe else claims[at] * -math.log(uniform_of(draw))
    cut = _nth_largest(bits, room)
    ties = room - count_from(np.int32(cut + 1), bits)
    for at in range(len(pairs)):
        ties -= bits[at] == cut
        if bits[at] > cut or (bits[at] == cut and ties >= 0):
            pairs[end] = pairs[at]
            end += 1
    return end


@kernel
def _nth_largest(bits: Bits, n: int) -> int:
    """The bits of floats that are not negative sort as the floats do."""
    found = 0
    for bit in range(30, -1, -1):
        found |= int(count_from(np.int32(found | 1 << bit), bits) >= n) << bit
    return found


@kernel
def _score(
    counts: _Ragged, totals: Records, places: Keys, rules: tuple[bool, float, float, float], scores: Floats
) -> None:
    """`places` has, for each pair, where its item's total is."""
    (rows, starts), (is_symmetric, shrink, min_count, now) = counts, rules
    for anchor in range(len(starts) - 1):
        head, pairs = rows[starts[anchor]], rows[starts[anchor] + 1 : starts[anchor + 1]]
        ageing, own = np.exp2(head["item"] - now), scores[starts[anchor] + 1 :]
        for at in range(len(pairs)):
            count = pairs[at]["score"] * ageing
            norm = max(head["score"] * ageing, count)  # a total that has been dropped was at least the count
            if is_symmetric:
                norm = math.sqrt(norm * max(totals[places[starts[anchor] - anchor + at]], count))
            own[at] = count / (norm + shrink) if count >= max(min_count, 1e-30) else -1.0


@njit(cache=True, nogil=True, error_model="numpy")
def _rank(
    counts: _Ragged, scores: Floats, ranked: _Ragged, work: tuple[Indices, Keys], best: tuple[Floats, Indices]
) -> None:
    (rows, starts), (lists, list_starts), (columns, scratch), (best_scores, best_places) = counts, ranked, work, best
    for anchor in range(len(starts) - 1):
        first, last, start = starts[anchor] + 1, starts[anchor + 1], list_starts[anchor]
        pairs, found = rows[first:last], pick_best(scores[first:last], columns, scratch, best_scores, best_places)
        for at in range(found):
            lists[start + at]["item"], lists[start + at]["score"] = pairs[best_places[at]]["item"], best_scores[at]
        list_starts[anchor + 1] = start + found
