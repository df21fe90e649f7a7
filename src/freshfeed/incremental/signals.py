"""The live signals as a request reads them: counters and lists, in arrays that one process writes and workers map."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.incremental.counters import COUNTER, FANS, HALF_LIVES, KINDS, TODAY, sums_at
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import SLOT, Keys, Records, find, find_each, read_only
from freshfeed.live.hot_lists import HotLists
from freshfeed.store import SCORED_ITEM

TALLY = np.dtype([("time", "<f8"), ("sums", "<f4", COUNTER["sums"].shape)])
# An item's share of the new fans is its fans at each half-life, by `blend`.
# Its long-term share is its long-term fans by `usual`. Over all items, the two shares have the same sum.
MOMENT = np.dtype(
    [
        ("clock", "<f8"),
        ("rates", "<f8", (HALF_LIVES,)),
        ("blend", "<f8", (HALF_LIVES,)),
        ("usual", "<f8"),
        ("totals", "<f8", (HALF_LIVES,)),
    ]
)
DTYPES = {"row_of": SLOT, "tallies": TALLY, "moment": MOMENT, "span_of": SLOT, "entries": SCORED_ITEM}


class Signals(NamedTuple):
    row_of: Records  # a counter's key -> row of `tallies`; row 0 is all zeros
    tallies: Records
    moment: Records  # one

    @property
    def clock(self) -> float:
        """The time of the log's latest event, by which all counts decay. 0 without a stream."""
        return float(self.moment["clock"][0])

    def counters(self, items: Keys, slice_: int) -> dict[str, NDArray[np.float64]]:
        """Per kind: [item, half-life]."""
        tallies = self.tallies[find_each(self.row_of, items ^ (slice_ << 32))]
        sums = sums_at(tallies, self.clock, self.moment["rates"][0])
        return {kind: sums[:, at] for at, kind in enumerate(KINDS)}


def viewed(arrays: dict[str, Records], whole: Collection[str]) -> tuple[Signals, HotLists]:
    views = read_only(arrays)
    return Signals(*[views[name] for name in Signals._fields]), HotLists(views["span_of"], views["entries"], whole)


NO_SIGNALS, NO_LISTS = viewed({name: np.zeros(1, dtype) for name, dtype in DTYPES.items()}, ())


@kernel
def shares_of(signals: Signals, item: int) -> tuple[float, float]:
    """The item's share of the new fans now, and over the long term."""
    row = find(signals.row_of, item)
    if not row:
        return 0.0, 0.0
    tally, moment, now, fans = signals.tallies[row], signals.moment[0], 0.0, 0.0
    for life in range(HALF_LIVES):
        fans = tally["sums"][FANS, life] * np.exp2(min(tally["time"] - moment["clock"], 0.0) * moment["rates"][life])
        now += moment["blend"][life] * fans
    return now, fans * moment["usual"]


@kernel
def growth_of(signals: Signals, item: int) -> float:
    """The log of the item's share of the fans of the last hours, over its share of today's. NaN without a fan."""
    tally, moment = signals.tallies[find(signals.row_of, item)], signals.moment[0]
    fans, totals, rates = tally["sums"][FANS], moment["totals"], moment["rates"]
    if not fans[TODAY] > 0:
        return np.nan
    left = np.exp2(min(tally["time"] - moment["clock"], 0.0) * (rates[1] - rates[TODAY]))
    return float(np.log(0.01 + left * fans[1] / fans[TODAY] * (totals[TODAY] + 1) / (totals[1] + 1)))
