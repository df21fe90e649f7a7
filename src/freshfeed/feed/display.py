"""From ranked candidates to a page: pins, fresh slots, spacing, and maximal marginal relevance."""

import math

import numpy as np
from numpy.typing import NDArray

from freshfeed.config.feed import Display
from freshfeed.feed.profile import Weights
from freshfeed.live.catalogue import Catalogue
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys, Records, bounds
from freshfeed.live.seen import next_random, uniform_of

# How many of the items before a place count for spacing and likeness.
WINDOW = 10
OPEN, FRESH, PINNED = range(3)
_COMPARED_LABELS = 16


def arrange(
    catalogue: Catalogue,
    rows: Keys,
    scores: Weights,
    page: Keys,
    before: Keys,
    config: Display,
    now: float,
    seed: int,
) -> tuple[Keys, Keys]:
    """Fill `page`, which holds the rows of pins and else 0, from `rows`, best first. `before` ended the last page.

    Returns per place its index into `rows` (-1 for a pin), and what kind of slot it was.
    """
    slots = [
        PINNED if row else FRESH if place in config.fresh_slots else OPEN for place, row in enumerate(page.tolist(), 1)
    ]
    kinds, picks, tickets = np.array(slots, np.int64), np.empty(len(page), np.int64), np.empty(len(rows))
    _draw_tickets(catalogue.items, rows, scores, now - 3600 * config.fresh_hours, config.exploration, seed, tickets)
    rules = config.category_gap, config.author_gap, config.diversity
    _pick(
        catalogue,
        rows,
        scores,
        tickets,
        np.concatenate([before, page]),
        rules,
        kinds,
        picks,
        np.zeros(len(rows), np.bool_),
    )
    return picks, kinds


@kernel
def _draw_tickets(
    items: Records, rows: Keys, scores: Weights, fresh_since: float, exploration: float, state: int, tickets: Weights
) -> None:
    """The highest ticket wins a fresh slot. With Gumbel noise, a fresh item's chance is in proportion to its score."""
    for at in range(len(rows)):
        tickets[at] = -math.inf
        if items[rows[at]]["born"] >= fresh_since:
            state = next_random(state)
            tickets[at] = math.log(max(scores[at], 1e-300)) - exploration * math.log(-math.log(uniform_of(state)))


@kernel
def _pick(
    catalogue: Catalogue,
    rows: Keys,
    scores: Weights,
    tickets: Weights,
    shown: Keys,
    rules: tuple[int, int, float],
    slots: Keys,
    picks: Keys,
    taken: NDArray[np.bool_],
) -> None:
    category_gap, author_gap, diversity = rules
    for place in range(len(picks)):
        picks[place] = -1
        if slots[place] == PINNED:
            continue
        here = len(shown) - len(picks) + place
        best, best_value = -1, -math.inf
        if slots[place] == FRESH:
            for at in range(len(tickets)):
                is_better = not taken[at] and tickets[at] > best_value
                if is_better and _is_spaced(catalogue.items, rows[at], shown, here, category_gap, author_gap):
                    best, best_value = at, tickets[at]
            slots[place] = FRESH if best >= 0 else OPEN
        # Spacing gives way, by category first, only when no candidate keeps it.
        for gaps in ((category_gap, author_gap), (0, author_gap), (category_gap, 0), (0, 0)):
            if best >= 0:
                break
            for at in range(len(rows)):
                relevance = (1 - diversity) * scores[at] / max(scores[0], 1e-300)
                if relevance <= best_value:  # likeness only subtracts, so no later one can win
                    break
                if not taken[at] and _is_spaced(catalogue.items, rows[at], shown, here, gaps[0], gaps[1]):
                    likeness = 0.0
                    for other in shown[max(here - WINDOW, 0) : here]:
                        likeness = max(likeness, _likeness(catalogue, rows[at], other))
                    if relevance - diversity * likeness > best_value:
                        best, best_value = at, relevance - diversity * likeness
        picks[place], shown[here], taken[best] = best, rows[best], True


@kernel
def _is_spaced(items: Records, row: int, shown: Keys, here: int, category_gap: int, author_gap: int) -> bool:
    """Looks ahead too, where pins already stand."""
    item, reach = items[row], max(category_gap, author_gap)
    for place in range(max(here - reach, 0), min(here + reach + 1, len(shown))):
        other, distance = items[shown[place]], abs(place - here)
        if distance <= category_gap and item["category"] and item["category"] == other["category"]:
            return False
        if distance <= author_gap and item["author"] and item["author"] == other["author"]:
            return False
    return True


@kernel
def _likeness(catalogue: Catalogue, one: int, other: int) -> float:
    """The cosine of two items' sets of labels."""
    start, end = bounds(catalogue.items[one]["labels"])
    mine = catalogue.labels[start : min(end, start + _COMPARED_LABELS)]
    start, end = bounds(catalogue.items[other]["labels"])
    theirs = catalogue.labels[start : min(end, start + _COMPARED_LABELS)]
    shared = 0
    for label in mine:
        for their_label in theirs:
            shared += label == their_label
    return shared / math.sqrt(len(mine) * len(theirs)) if shared else 0.0
