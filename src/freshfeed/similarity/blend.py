"""From a user's history and the lists to their top N.

`blend` is one self-contained function in the subset of Python that Numba compiles. The nightly job compiles it; the
`recommend` command runs it as it is for one user, which is quicker than loading Numba.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.similarity.rows import Rows

OVERALL, BY_CATEGORY, BY_GROUP = "popular", "popular_category", "popular_group"
# A category's list weighs that category's share of the profile.
GROUP_WEIGHT, OVERALL_WEIGHT = 0.5, 0.25
# Popular lists differ in scale, so they are blended by reciprocal rank (Cormack et al. 2009).
RANK_OFFSET = 5


class Sources(NamedTuple):
    lists: Rows  # item-to-item lists and popular lists, each best first
    row_of: NDArray[np.int64]  # [item, named list] -> row of `lists`, or -1
    weights: NDArray[np.float64]  # per named list
    overall: int  # row of the overall popular list, or -1
    servable: NDArray[np.bool_]  # per item
    popular: float = 0.0  # what the overall list weighs among the lists of a user who has any


def blend(
    histories: Rows, own: Rows, fallbacks: Rows, sources: Sources, anchors: int, n: int
) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.int64]]:
    """Per user, padded with -1: the best n items, their scores, and the row of the list that gave each the most.

    The lists of the user's strongest items come first, with their `own` lists, which weigh as all those items do.
    Popular lists fill what is left, at lower scores. `own` and `fallbacks` hold rows and weights.
    No item of the history is returned. Of equal scores, the one met first wins.
    """
    lists, row_of, weights, overall, servable, popular_weight = sources
    offsets, columns, values = lists
    users, width = len(histories.offsets) - 1, len(servable)
    items, scores, reasons = np.full((users, n), -1), np.zeros((users, n)), np.full((users, n), -1)
    total, most, reason = np.zeros(width), np.full(width, -1.0), np.zeros(width, np.int64)
    touched, taken_by = np.zeros(width, np.int64), np.full(width, -1)
    if overall >= 0 and popular_weight > 0:
        popular_weight /= values[offsets[overall] : offsets[overall + 1]].sum()
    for user in range(users):
        first, last = histories.offsets[user], histories.offsets[user + 1]
        taken_by[histories.columns[first:last]] = user
        personal = [
            (row_of[histories.columns[entry], named], histories.values[entry] * weights[named])
            for entry in range(first, min(last, first + anchors))
            for named in range(len(weights))
        ]
        strength = np.float64(np.maximum(histories.values[first : min(last, first + anchors)], 0).sum())
        for entry in range(own.offsets[user], own.offsets[user + 1]):
            personal.append((np.int64(own.columns[entry]), own.values[entry] * strength))  # noqa: PERF401
        personal.append((np.int64(overall), np.float64(popular_weight if strength else 0)))
        spare = range(fallbacks.offsets[user], fallbacks.offsets[user + 1])
        popular = [(np.int64(fallbacks.columns[entry]), np.float64(fallbacks.values[entry])) for entry in spare]
        popular.append((np.int64(overall), np.float64(OVERALL_WEIGHT)))
        filled = 0
        for by_rank, seeds in ((False, personal), (True, popular)):
            start, met = filled, 0
            if start == n:
                break
            for row, weight in seeds:
                if row < 0 or weight <= 0:
                    continue
                for place in range(offsets[row], offsets[row + 1]):
                    item = columns[place]
                    part = weight / (place - offsets[row] + RANK_OFFSET) if by_rank else weight * values[place]
                    total[item] += part
                    if part > most[item]:
                        if most[item] < 0:
                            touched[met] = item
                            met += 1
                        most[item], reason[item] = part, row
            best, best_scores = items[user], scores[user]
            for item in touched[:met]:
                score = total[item]
                total[item], most[item] = 0.0, -1.0
                if (filled < n or score > best_scores[n - 1]) and taken_by[item] != user and servable[item]:
                    place, filled = min(filled, n - 1), min(filled + 1, n)
                    while place > start and best_scores[place - 1] < score:
                        best[place], best_scores[place] = best[place - 1], best_scores[place - 1]
                        place -= 1
                    best[place], best_scores[place] = item, score
            taken_by[best[start:filled]] = user
            reasons[user, start:filled] = reason[best[start:filled]]
            if 0 < start < filled:
                best_scores[start:filled] *= best_scores[start - 1] / best_scores[start] / 2
    return items, scores, reasons
