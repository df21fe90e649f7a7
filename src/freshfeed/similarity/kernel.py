"""Exact top-k item-to-item lists, one anchor at a time, in one dense accumulator (Gustavson's sparse product)."""

import numpy as np
from numba import njit

from freshfeed.similarity.rows import Floats, Indices, Offsets, Rows
from freshfeed.similarity.selection import pick_best

HEAVY_SHARE = 0.5  # with this many additions per catalogue item, scanning all totals beats listing the touched ones
NO_SCORE = np.float32(-1)


def transpose(rows: Rows, width: int) -> Rows:
    """Swap rows and columns, dropping zeros. Each output row keeps the order of the input rows."""
    if len(rows.columns) and rows.columns.max() >= width:
        raise ValueError(f"column {rows.columns.max()} does not fit in a width of {width}")
    size = np.count_nonzero(rows.values)
    result = Rows(np.zeros(width + 1, np.int64), np.empty(size, np.uint32), np.empty(size, np.float32))
    _transpose(rows, result)
    return result


def top_k(
    users_of: Rows,
    items_of: Rows,
    anchor_norm: Floats,
    item_norm: Floats,
    *,
    k: int,
    shrink: float = 0.0,
    minimum: bool = False,
    start: int = 0,
    stop: int | None = None,
) -> Rows:
    """The k best other items for each anchor in `start..stop`, by descending score, ties to the lower column.

    With `a = users_of[i, u]` and `b = items_of[u, j]`, `total(i, j)` is the sum of `a * b`, or of `min(a, b)`, and
    `score(i, j) = total(i, j) / (anchor_norm[i] * item_norm[j] + shrink)`. Pairs with no total are left out.
    Values and norms must be positive, and a user holds an item at most once.

    Each step rounds to float32 and sums follow the stored order of the anchor's users, so a list does not depend on
    which other items and users are present. The GIL is released: threads can share the input and split the anchors.
    """
    items = len(users_of.offsets) - 1
    stop = items if stop is None else stop
    if not 0 <= start <= stop <= items:
        raise ValueError(f"anchors {start}..{stop} are not within the {items} items")
    if not len(anchor_norm) == len(item_norm) == items:
        raise ValueError(f"both norms need one entry for each of the {items} items")
    if k < 1 or shrink < 0:
        raise ValueError(f"k must be positive and shrink not negative, got {k} and {shrink}")
    anchors = users_of._replace(offsets=users_of.offsets[start : stop + 1])
    additions = _additions(anchors, items_of.offsets)
    room = np.minimum(additions, min(k, items)).sum()
    best = Rows(np.zeros(stop - start + 1, np.int64), np.empty(room, np.uint32), np.empty(room, np.float32))
    norms = [np.require(norm, np.float32, ["C", "W"]) for norm in (anchor_norm, item_norm)]
    _fill(best, anchors, items_of, additions, *norms, k, np.float32(shrink), minimum, start)
    best.columns.resize(best.offsets[-1], refcheck=False)
    best.values.resize(best.offsets[-1], refcheck=False)
    return best


@njit(cache=True, nogil=True)
def _transpose(rows: Rows, result: Rows) -> None:
    # Entry c + 1 of the offsets counts column c, then marks where its next entry goes, and so ends as its end.
    cursor = result.offsets[1:]
    for at in range(rows.offsets[0], rows.offsets[-1]):
        cursor[rows.columns[at]] += rows.values[at] != 0
    filled = 0
    for column in range(len(cursor)):
        cursor[column], filled = filled, filled + cursor[column]
    for row in range(len(rows.offsets) - 1):
        for at in range(rows.offsets[row], rows.offsets[row + 1]):
            if rows.values[at] != 0:
                to = cursor[rows.columns[at]]
                cursor[rows.columns[at]] = to + 1
                result.columns[to] = row
                result.values[to] = rows.values[at]


@njit(cache=True, nogil=True)
def _additions(anchors: Rows, user_offsets: Offsets) -> Offsets:
    """How many terms each anchor sums, which also bounds the length of its list."""
    additions = np.zeros(len(anchors.offsets) - 1, np.int64)
    for row in range(len(additions)):
        for at in range(anchors.offsets[row], anchors.offsets[row + 1]):
            user = anchors.columns[at]
            additions[row] += user_offsets[user + 1] - user_offsets[user]
    return additions


@njit(cache=True, nogil=True, error_model="numpy")
def _fill(
    best: Rows,
    anchors: Rows,
    items_of: Rows,
    additions: Offsets,
    anchor_norm: Floats,
    item_norm: Floats,
    k: int,
    shrink: np.float32,
    minimum: bool,
    start: int,
) -> None:
    items = len(item_norm)
    totals, scores = np.zeros(items, np.float32), np.empty(items, np.float32)
    touched, everything = np.empty(items, np.uint32), np.empty(items, np.uint32)
    keys = np.empty(items, np.int64)
    for item in range(items):
        everything[item] = item
    for row in range(len(additions)):
        heavy = additions[row] > HEAVY_SHARE * items
        count = _accumulate(anchors, row, items_of, minimum, heavy, totals, touched)
        totals[start + row] = 0
        norm = anchor_norm[start + row]
        if heavy:
            count = items
            for item in range(items):
                scores[item] = _score(totals[item], norm, item_norm[item], shrink)
                totals[item] = 0
        else:
            for at in range(count):
                column = touched[at]
                scores[at] = _score(totals[column], norm, item_norm[column], shrink)
                totals[column] = 0
        to = best.offsets[row]
        columns = everything if heavy else touched
        kept = pick_best(scores[:count], columns, keys, best.values[to : to + k], best.columns[to : to + k])
        best.offsets[row + 1] = to + kept


@njit(cache=True, nogil=True, error_model="numpy")
def _score(total: np.float32, anchor_norm: np.float32, item_norm: np.float32, shrink: np.float32) -> np.float32:
    score = total / (anchor_norm * item_norm + shrink)
    return score if total > 0 else NO_SCORE


@njit(cache=True, nogil=True)
def _accumulate(
    anchors: Rows, row: int, items_of: Rows, minimum: bool, heavy: bool, totals: Floats, touched: Indices
) -> int:
    """Add the rows of one anchor's users into `totals`; unless heavy, list the items touched and count them."""
    count = np.uint64(0)
    for entry in range(anchors.offsets[row], anchors.offsets[row + 1]):
        user, weight = anchors.columns[entry], anchors.values[entry]
        for at in range(np.uint64(items_of.offsets[user]), np.uint64(items_of.offsets[user + 1])):
            item, value = items_of.columns[at], items_of.values[at]
            total = totals[item]
            totals[item] = total + (min(weight, value) if minimum else weight * value)
            if not heavy:
                touched[count] = item
                count += np.uint64(total == 0)
    return int(np.int64(count))
