"""How the values of one feature compare with earlier ones. NaN is a missing value."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

Values = NDArray[np.floating]
BINS, LEAST_SHARE = 10, 1e-4


def coverage(values: Values) -> float:
    return float(np.mean(~np.isnan(values)))


def psi_of_shares(expected: Values, actual: Values) -> float:
    """The population stability index: below 0.1 is stable, and above 0.25 is a large change."""
    expected, actual = np.maximum(expected, LEAST_SHARE), np.maximum(actual, LEAST_SHARE)
    return float((actual - expected) @ np.log(actual / expected))


def psi(reference: Values, current: Values) -> float:
    """Over the reference's deciles, and a bin for missing values."""
    edges = _edges(reference)
    return psi_of_shares(_shares(reference, edges), _shares(current, edges))


def usual_psi(days: Sequence[Values]) -> float:
    """The most by which one day differs from the others. It is large for a feature that moves by nature."""
    return max(psi(np.concatenate([*days[:at], *days[at + 1 :]]), day) for at, day in enumerate(days))


def outlier_share(reference: Values, current: Values) -> float | None:
    """Of the known values, those further from the reference's middle 98% than that range is wide."""
    reference, current = _known(reference), _known(current)
    if not len(reference) or not len(current):
        return None
    low, high = np.quantile(reference, [0.01, 0.99], method="nearest").astype(np.float64)
    return float(np.mean((current < low - (high - low)) | (current > high + (high - low))))


def _known(values: Values) -> Values:
    return values[~np.isnan(values)]


def _edges(reference: Values) -> Values:
    """Each bin includes its upper edge. A value that spans deciles gets its own, so a flag that flips is noticed."""
    if not len(known := np.sort(_known(reference))):
        return known
    deciles, repeats = np.unique(known[np.arange(1, BINS) * (len(known) - 1) // BINS], return_counts=True)
    return np.union1d(deciles, np.nextafter(deciles[repeats > 1], -np.inf))


def _shares(values: Values, edges: Values) -> Values:
    counts = np.bincount(np.searchsorted(edges, known := _known(values)), minlength=len(edges) + 1)
    shares: Values = np.append(counts, len(values) - len(known)) / len(values)
    return shares
