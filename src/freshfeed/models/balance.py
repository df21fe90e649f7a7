"""Ele.me's buffer: it holds back a burst of one class, so that the online model meets both at a steady ratio."""

import math

import numpy as np
from numpy.typing import NDArray

from freshfeed.live.hashing import Records
from freshfeed.models.ftrl import Examples

MEMORY = 50_000  # samples, over which the usual ratio is averaged
HOLD_SECONDS = 1800  # after this a surplus is taken for the truth
MAX_HELD = 50_000
_CHANCE = 3  # standard deviations that are no burst


class Balance:
    """Nothing is dropped. `arrays` is all its state."""

    def __init__(self, arrays: dict[str, Records]) -> None:
        self.arrays = arrays

    @classmethod
    def starting(cls, fields: int, negatives: int, positives: int) -> "Balance":
        held = Examples(np.zeros((0, fields), np.uint32), *[np.zeros(0, np.float32)] * 3)
        counts = np.array([negatives + 1.0, positives + 1.0])
        return cls({**held._asdict(), "since": np.zeros(0), "counts": counts * min(1, MEMORY / counts.sum())})

    def pass_on(self, new: Examples, now: float) -> Examples:
        """The oldest of each class that keep the ratio, evenly mixed."""
        arrays = self.arrays
        held = Examples(*[np.concatenate([arrays[name], more]) for name, more in new._asdict().items()])
        since = np.append(arrays["since"], np.full(len(new.labels), now))
        classes = [np.flatnonzero(held.labels == label) for label in (0, 1)]
        going = []
        for label, rows in enumerate(classes):
            ratio = arrays["counts"][label] / arrays["counts"][1 - label]
            expected = len(classes[1 - label]) * ratio
            # Negative binomial: where the other class is rare, long runs without it are usual.
            spread = math.sqrt((expected + max(ratio, 1)) * (1 + ratio))
            overdue = max(int((since[rows] <= now - HOLD_SECONDS).sum()), len(rows) - MAX_HELD)
            going.append(rows[: max(int(expected + _CHANCE * spread), overdue)])
        staying = np.sort(np.concatenate([rows[len(gone) :] for rows, gone in zip(classes, going, strict=True)]))
        counts = arrays["counts"] + [len(rows) for rows in going]
        self.arrays = held.take(staying)._asdict() | {
            "since": since[staying],
            "counts": counts * min(1, MEMORY / counts.sum()),
        }
        return held.take(_mixed(going))


def _mixed(classes: list[NDArray[np.intp]]) -> NDArray[np.intp]:
    places = np.concatenate([(np.arange(len(rows)) + 0.5) / max(len(rows), 1) for rows in classes])
    return np.concatenate(classes)[np.argsort(places, kind="stable")]
