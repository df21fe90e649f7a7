"""The features of pairs of an anchor and a candidate: one float32 matrix, with NaN for what is not known."""

from collections.abc import Sequence

import numpy as np

from freshfeed.builder.library import Library
from freshfeed.live.compiled import kernel, prefetch
from freshfeed.live.hashing import AHEAD, Keys, Records
from freshfeed.similarity.rows import Floats

SETS = ("categories", "tags", "title", "keywords")


class Pairs:
    """Rows of the library. Each feature is computed when it is first asked for."""

    def __init__(self, library: Library, anchors: Keys, others: Keys, now: float | Records) -> None:
        self.library, self.anchors, self.others, self._now = library, anchors, others, now
        self.known: dict[str, Floats] = {}

    def __len__(self) -> int:
        return len(self.anchors)

    def take(self, places: Records) -> "Pairs":
        now = self._now[places] if isinstance(self._now, np.ndarray) else self._now
        some = Pairs(self.library, self.anchors[places], self.others[places], now)
        some.known = {name: values[places] for name, values in self.known.items()}
        return some

    def __getitem__(self, name: str) -> Floats:
        if name not in self.known:
            self.known[name] = np.asarray(self._computed(name), np.float32)
        return self.known[name]

    def matrix(self, names: Sequence[str]) -> Floats:
        return np.column_stack([self[name] for name in names])

    def both(self, fact: str) -> tuple[Records, Records]:
        values = self.library.facts[fact]
        return values[self.anchors], values[self.others]

    def shared(self, name: str) -> Records:
        """[pair]: how many terms of a set both have, and how many each has."""
        counts = np.empty((3, len(self)), np.float32)
        _count_shared(self.library.facts[name], self.anchors, self.others, counts)
        return counts

    def mean_cosine(self, names: Sequence[str]) -> Floats:
        """Over the vectors that both have."""
        cosines = np.array([self[name] for name in names], np.float32).reshape(len(names), len(self))
        known = np.isfinite(cosines).sum(axis=0, dtype=np.float32)
        return np.asarray(np.nansum(cosines, axis=0) / np.where(known, known, np.nan))

    def _computed(self, name: str) -> Records:
        arrays, facts = self.library.arrays, self.library.facts
        if (codes := arrays.get(f"codes.{name}")) is not None:
            cosines = np.empty(len(self), np.float32)
            _cosines(codes, arrays[f"scales.{name}"], self.anchors, self.others, cosines)
            return cosines
        if name in SETS:
            shared, mine, theirs = self.shared(name)
            return np.asarray(shared / np.sqrt(np.where(mine * theirs, mine * theirs, np.nan)))
        match name:
            case "author":
                mine, theirs = self.both("author")
                return np.where((mine != 0) & (theirs != 0), mine == theirs, np.nan)
            case "duration_ratio":
                return np.asarray(np.abs(np.subtract(*np.log(self.both("duration")))))
            case "age_gap":
                return np.asarray(np.abs(np.subtract(*self.both("born"))) / 3600)
            case "age":
                return np.asarray((self._now - facts["born"][self.others]) / 3600)
            case "fan_rate":
                return np.where(self["impressions"] > 0, (self["fans"] + 0.5) / (self["impressions"] + 10), np.nan)
        return facts[name][self.others]


@kernel
def _cosines(codes: Records, scales: Floats, anchors: Keys, others: Keys, cosines: Floats) -> None:
    for at in range(len(anchors)):
        prefetch(codes, others[min(at + AHEAD, len(others) - 1)] * codes.shape[1])
        mine, theirs, total = codes[anchors[at]], codes[others[at]], np.int32(0)
        for place in range(len(mine)):
            total = np.int32(total + np.int16(mine[place]) * np.int16(theirs[place]))
        scale = scales[anchors[at]] * scales[others[at]]
        cosines[at] = total * scale if scale else np.nan


@kernel
def _count_shared(sets: Records, anchors: Keys, others: Keys, counts: Floats) -> None:
    """A merge without branches, of sets that descend to their padding."""
    for at in range(len(anchors)):
        mine, theirs, one, other, shared = sets[anchors[at]], sets[others[at]], 0, 0, 0
        sizes = _filled(mine), _filled(theirs)
        while one < sizes[0] and other < sizes[1]:
            left, right = mine[one], theirs[other]
            shared, one, other = shared + (left == right), one + (left >= right), other + (right >= left)
        counts[0, at], counts[1, at], counts[2, at] = shared, sizes[0], sizes[1]


@kernel
def _filled(terms: Records) -> int:
    count = 0
    for at in range(len(terms)):
        count += terms[at] != 0
    return count
