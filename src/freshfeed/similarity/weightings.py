"""Each similarity as a weighting in front of the one kernel."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.config import ItemList
from freshfeed.similarity.kernel import top_k, transpose
from freshfeed.similarity.rows import Rows

Doubles = NDArray[np.float64]


class Block(NamedTuple):
    """The histories of all users who count for some anchors, with item totals taken over the whole log."""

    histories: Rows  # per user: items and strengths
    counts: NDArray[np.bool_]  # per history entry: its item is an anchor here, and this user counts for it
    users: Doubles  # per item: number of users,
    total: Doubles  # sum of strengths,
    squares: Doubles  # and sum of squared strengths


class Catalogue(NamedTuple):
    """What BM25 needs to know of the whole log."""

    items: int
    pairs: int
    total: float


class Weighting(NamedTuple):
    """score(i, j) = sum over users of anchor_side * other_side / (anchor_norm[i] * other_norm[j] + shrink)."""

    anchor_side: Doubles
    other_side: Doubles
    anchor_norm: Doubles
    other_norm: Doubles


def neighbours(block: Block, config: ItemList, catalogue: Catalogue, max_users: int) -> Rows:
    """One row per item of the block; empty unless the item is one of its anchors."""
    if config.binary:
        ones = block.histories._replace(values=np.ones_like(block.histories.values))
        block = block._replace(histories=ones, total=block.users, squares=block.users)
        catalogue = catalogue._replace(total=catalogue.pairs)
    weighting = _WEIGHTINGS[config.method](block, config, catalogue)
    anchor_side = np.where(block.counts, weighting.anchor_side, 0).astype(np.float32)
    users_of = transpose(block.histories._replace(values=anchor_side), len(block.users))
    items_of = block.histories._replace(values=weighting.other_side.astype(np.float32))
    bounded = config.method in ("cosine", "min")
    lists = top_k(
        users_of,
        items_of,
        weighting.anchor_norm.astype(np.float32),
        weighting.other_norm.astype(np.float32),
        k=config.k,
        shrink=config.shrink if bounded else 0.0,
        minimum=config.method == "min",
    )
    # A capped anchor was scored on a sample of its users: scale up to all of them.
    scores = lists.values * lists.per_entry(np.maximum(block.users / max_users, 1))
    if bounded:
        scores = np.minimum(scores, 1)
    if config.normalize:
        scores = scores / _row_sums(lists, scores)
    return lists._replace(values=scores.astype(np.float32))


def _row_sums(rows: Rows, values: Doubles) -> Doubles:
    """For each entry, the sum of its row."""
    row = rows.per_entry(np.arange(len(rows.lengths)))
    return np.bincount(row, weights=values).astype(np.float64)[row]


def _strengths(block: Block) -> Doubles:
    return block.histories.values.astype(np.float64)


def _cosine(block: Block, config: ItemList, catalogue: Catalogue) -> Weighting:
    strengths, norm = _strengths(block), np.sqrt(block.squares)
    return Weighting(strengths, strengths, norm, norm)


def _min_co_rating(block: Block, config: ItemList, catalogue: Catalogue) -> Weighting:
    """TencentRec (Huang et al. 2015): the kernel takes the smaller side instead of the product."""
    strengths, norm = _strengths(block), np.sqrt(block.total)
    return Weighting(strengths, strengths, norm, norm)


def _bm25(block: Block, config: ItemList, catalogue: Catalogue) -> Weighting:
    """Items are the documents and users the terms. A user who has every item says nothing, and weighs 0."""
    strengths = _strengths(block)
    rarity = block.histories.per_entry(np.maximum(np.log(catalogue.items / (1 + block.histories.lengths)), 0))
    size = 1 - config.b + config.b * block.total * catalogue.items / catalogue.total
    weights = rarity * strengths * (config.k1 + 1) / (config.k1 * size[block.histories.columns] + strengths)
    return Weighting(weights, weights, np.ones_like(size), np.ones_like(size))


def _rp3beta(block: Block, config: ItemList, catalogue: Catalogue) -> Weighting:
    """A walk from item to user to item, less a penalty on popular ends (Paudel et al. 2016)."""
    strengths = _strengths(block)
    step = (strengths / _row_sums(block.histories, strengths)) ** config.alpha
    return Weighting(np.ones_like(step), step, block.users**config.alpha, block.users**config.beta)


_WEIGHTINGS: dict[str, Callable[[Block, ItemList, Catalogue], Weighting]] = {
    "cosine": _cosine,
    "min": _min_co_rating,
    "bm25": _bm25,
    "rp3beta": _rp3beta,
}
