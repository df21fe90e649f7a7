"""Exact top-k item-to-item lists, one anchor at a time, in one dense accumulator (Gustavson's sparse product)."""

from typing import Any

import numpy as np
from llvmlite import ir  # type: ignore[import-untyped]
from numba import njit, types
from numba.extending import intrinsic

from freshfeed.similarity.rows import Floats, Indices, Offsets, Rows
from freshfeed.similarity.selection import pick_best

HEAVY_SHARE = 0.5  # with this many additions per catalogue item, scanning all totals beats listing the touched ones
NO_SCORE = np.float32(-1)
USERS_AHEAD = 8  # how early a user's row is requested from memory
LEAST_AHEAD = 64  # entries requested even of a short row, so that the loop's length is mostly predictable
MOST_AHEAD = 256  # the processor follows a longer row by itself
LINE = 16  # entries per cache line


def transpose(rows: Rows, width: int) -> Rows:
    """Swap rows and columns, dropping zeros. Each output row keeps the order of the input rows."""
    _check_width(rows, width)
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
    _check_width(anchors, len(items_of.offsets) - 1)
    _check_width(items_of, items)
    additions = _additions(anchors, items_of.offsets)
    room = np.minimum(additions, min(k, items)).sum()
    best = Rows(np.zeros(stop - start + 1, np.int64), np.empty(room, np.uint32), np.empty(room, np.float32))
    anchor_norm, item_norm = [np.require(norm, np.float32, ["C", "W"]) for norm in (anchor_norm, item_norm)]
    _fill(best, anchors, items_of, additions, anchor_norm, item_norm, k, np.float32(shrink), minimum, start)
    best.columns.resize(best.offsets[-1], refcheck=False)
    best.values.resize(best.offsets[-1], refcheck=False)
    return best


def _check_width(rows: Rows, width: int) -> None:
    """Compiled code checks no bounds, so a stray column would corrupt memory."""
    columns = rows.columns[rows.offsets[0] : rows.offsets[-1]]
    if len(columns) and columns.max() >= width:
        raise ValueError(f"column {columns.max()} does not fit in a width of {width}")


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
    count, last = np.uint64(0), len(anchors.columns) - 1
    for entry in range(anchors.offsets[row], anchors.offsets[row + 1]):
        # Users' rows lie scattered in memory; on a large log, waiting for each one would double the time.
        _prefetch(items_of.offsets, anchors.columns[min(entry + 2 * USERS_AHEAD, last)])
        soon = anchors.columns[min(entry + USERS_AHEAD, last)]
        first = items_of.offsets[soon]
        span = items_of.offsets[soon + 1] - first + LINE - 1
        for ahead in range(0, min(max(span, LEAST_AHEAD), MOST_AHEAD), LINE):
            _prefetch(items_of.columns, first + ahead)
            _prefetch(items_of.values, first + ahead)

        user, weight = anchors.columns[entry], anchors.values[entry]
        # Unsigned indices spare Numba's test for negative ones.
        for at in range(np.uint64(items_of.offsets[user]), np.uint64(items_of.offsets[user + 1])):
            item, value = items_of.columns[at], items_of.values[at]
            total = totals[item]
            totals[item] = total + (min(weight, value) if minimum else weight * value)
            if not heavy:  # always write, and advance only past a new item: no branch to mispredict
                touched[count] = item
                count += np.uint64(total == 0)
    return int(np.int64(count))


def _prefetch_definition(typing_context: Any, array: Any, index: Any) -> Any:
    """Hint that `array[index]` will be read soon. An index past the end is harmless."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address = builder.gep(context.make_array(array)(context, builder, args[0]).data, [args[1]])
        operands = [address, *map(ir.IntType(32), (0, 3, 1))]  # for reading, into every cache level, as data
        kind = ir.FunctionType(ir.VoidType(), [operand.type for operand in operands])
        builder.call(builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind), operands)

    return types.void(array, types.int64), emit


_prefetch: Any = intrinsic(_prefetch_definition)
