"""Online matrix factorisation: one step of SGD per positive, whose rate grows with its weight (Huang et al. 2016).

A user's vector is the weighted mean of those of the likes that the positive pairs with, so users need no further
state, and their step goes to those items. A task steps through its positives in order of time on its own copy of the
factors, and hands on how far each item moved: a large batch learns as much as many small ones.
"""

from collections.abc import Callable

import numpy as np

from freshfeed.config.streaming import LiveList
from freshfeed.incremental.factors import dot, move_dtype, read_factors, shorten
from freshfeed.incremental.likes import Partners
from freshfeed.incremental.tables import LATEST, Keys, Records, Tables, Write
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import distinct
from freshfeed.live.seen import next_random, uniform_of
from freshfeed.similarity.rows import Floats

# Negatives are drawn from the site's last positives. An item is then pushed away as often as it is pulled, so that
# vectors hold taste and not popularity.
POSITIVE = np.dtype([("item", "<i8"), ("time", "<f8")])
LATEST_POSITIVES = 1024
_ONLY_KEY = np.zeros(1, np.int64)

CategoriesOf = Callable[[Keys], Keys]  # the key of each item's first category; 0 if it has none


def latest_of(gains: Records) -> Records:
    return gains[-LATEST_POSITIVES:][["item", "time"]].astype(POSITIVE)


def add_latest(tables: Tables, positives: Records) -> Write:
    """Every task works this out, and the one with the first shard commits it."""
    latest = np.concatenate([_latest(tables), positives])
    return Write(LATEST, _ONLY_KEY, [latest_of(latest[np.argsort(latest["time"], kind="stable")]).tobytes()])


def learn(
    tables: Tables, name: str, config: LiveList, gains: Records, partners: Partners, categories_of: CategoriesOf
) -> Records:
    """The moves of all items that took part."""
    if not len(gains):
        return np.empty(0, move_dtype(config))
    targets = np.empty((len(gains), 1 + config.negatives), np.int64)
    _draw(np.concatenate([_latest(tables)["item"], gains["item"]]), gains, targets)
    items, places = distinct(np.concatenate([targets.ravel(), partners.items]))
    targets, partners = places[: targets.size].reshape(targets.shape), partners._replace(items=places[targets.size :])
    # A like that grows, as a click does by its watch, takes only the rest of its rate.
    rates = np.minimum(config.rate * gains["is_new"] + config.confidence_rate * gains["weight"], 1).astype(np.float32)

    old = read_factors(tables, name, config, items)["weights"]
    weights, efforts = old.copy(), np.zeros((len(items), 2), np.float32)
    _descend(weights, efforts, targets, partners, rates, np.float32(config.l2), np.empty((2, old.shape[1]), np.float32))

    moves, liked = np.zeros(len(items), move_dtype(config)), np.unique(targets[:, 0])
    moves["item"], moves["weights"], moves["efforts"] = items, weights - old, efforts
    moves["is_liked"][liked], moves["category"][liked] = True, categories_of(items[liked])
    return moves


def _latest(tables: Tables) -> Records:
    return np.frombuffer(tables.get(LATEST, _ONLY_KEY)[0], POSITIVE)


@kernel
def _draw(sequence: Keys, gains: Records, targets: Keys) -> None:
    """Each positive, then its negatives. `sequence` ends with the `gains`' items."""
    for step in range(len(gains)):
        place = len(sequence) - len(gains) + step
        state, reach = sequence[place] ^ np.int64(gains[step]["time"] * 1000), min(place, LATEST_POSITIVES)
        targets[step, 0] = sequence[place]
        for at in range(1, targets.shape[1]):
            state = next_random(state)
            targets[step, at] = sequence[place - int(np.ceil(uniform_of(state) * reach))]


@kernel
def _descend(
    weights: Floats, efforts: Floats, targets: Keys, partners: Partners, rates: Floats, l2: np.float32, work: Floats
) -> None:
    """Items are rows of `weights` here."""
    user, pull, mean = work[0], work[1], 1 / targets.shape[1]
    for step in range(len(targets)):
        first, last, rate = partners.starts[step], partners.starts[step + 1], rates[step]
        own, shares = partners.items[first:last], partners.shares[first:last]
        user[:], pull[:] = 0, 0
        for at in range(len(own)):
            _mix(user, np.float32(1), weights[own[at]], shares[at])
        curvature = dot(user, user) + l2
        for at in range(targets.shape[1]):
            row = targets[step, at]
            if at and (row == targets[step, 0] or _is_among(row, own)):
                continue
            item, keep = weights[row], np.float32(1) - rate * l2
            error = np.float32((at == 0) - (mean + item[-1] + dot(user, item)))
            _mix(pull, np.float32(1), item, error)
            _mix(item, keep, user, rate * error)
            item[-1] = keep * item[-1] + rate * error
            shorten(item)
            efforts[row, 0] += rate * curvature
            efforts[row, 1] += rate
        for at in range(len(own)):
            part = rate * shares[at]
            _mix(weights[own[at]], np.float32(1) - part * l2, pull, part)
            shorten(weights[own[at]])
            efforts[own[at], 0] += part * curvature


@kernel
def _mix(vector: Floats, keep: np.float32, other: Floats, take: np.float32) -> None:
    """The bias stays."""
    for at in range(len(vector) - 1):
        vector[at] = keep * vector[at] + take * other[at]


@kernel
def _is_among(row: int, rows: Keys) -> bool:
    found = False
    for each in rows:
        found |= each == row
    return found
