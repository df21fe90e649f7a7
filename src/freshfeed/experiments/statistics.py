"""Intervals and tests from per-arm moments. The user is the unit: one person's impressions are not independent."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from scipy import stats

from freshfeed.experiments.report import Estimate, Result

MIN_USERS = 10  # who add to a metric. With fewer, a variance says too little for an interval
_BORROWED_USERS = 1000  # at this size, an arm trusts its own variance as much as a far larger arm's
_ROUNDING = 1e-12


class Moments(NamedTuple):
    """Over an arm's users, of the numerator x and the denominator y of a metric, which is sum(x) / sum(y)."""

    users: int = 0
    with_x: int = 0
    with_y: int = 0
    mean_x: float = 0
    mean_y: float = 0
    variance_x: float = 0
    variance_y: float = 0
    covariance: float = 0

    @property
    def ratio(self) -> float:
        return self.mean_x / self.mean_y

    @property
    def variance(self) -> float:
        """Of the ratio, by the delta method (Deng, Knoblich and Lu 2018)."""
        apart = self.variance_x + self.ratio**2 * self.variance_y
        spread = apart - 2 * self.ratio * self.covariance
        return spread / (self.users * self.mean_y**2) if spread > _ROUNDING * (apart + self.mean_x**2) else 0


class _Mean(NamedTuple):
    value: float
    variance: float
    freedom: float


def estimate(arm: Moments, is_yes_or_no: bool, confidence: float) -> Result:
    """An arm by itself."""
    if not arm.with_y:
        return Result()
    low = high = None
    if is_yes_or_no:
        low, high = stats.binomtest(arm.with_x, arm.with_y).proportion_ci(confidence, "wilson")
    elif min(arm.with_x, arm.with_y) >= MIN_USERS and arm.variance:
        margin = _critical(confidence, arm.with_y - 1) * math.sqrt(arm.variance)
        low, high = max(arm.ratio - margin, 0), arm.ratio + margin
    return Result(value=arm.ratio, low=low, high=high, users=arm.with_y)


def compare(arm: Moments, control: Moments, is_yes_or_no: bool, confidence: float, comparisons: int = 1) -> Result:
    """An arm against the control. With several `comparisons`, `confidence` holds for all at once (Bonferroni)."""
    own = estimate(arm, is_yes_or_no, confidence)
    if not arm.with_y or not control.with_y:
        return own.model_copy(update={"difference": Estimate(), "lift": Estimate()})
    difference, lift = arm.ratio - control.ratio, arm.ratio / control.ratio - 1 if control.ratio else None
    bare = own.model_copy(update={"difference": Estimate(value=difference), "lift": Estimate(value=lift)})
    if min(arm.with_y, control.with_y) < MIN_USERS or not (is_yes_or_no or is_expected(arm, control)):
        return bare
    mine, theirs = (_share(arm), _share(control)) if is_yes_or_no else (_mean(arm, control), _mean(control, arm))
    if not (variance := mine.variance + theirs.variance):
        return bare
    freedom = 1 / max(sum((each.variance / variance) ** 2 / each.freedom for each in (mine, theirs)), 1e-9)  # Welch
    critical = _critical(1 - (1 - confidence) / comparisons, freedom)
    centre, error = mine.value - theirs.value, math.sqrt(variance)
    return own.model_copy(
        update={
            "difference": Estimate(value=difference, low=centre - critical * error, high=centre + critical * error),
            "lift": Estimate() if lift is None else _lift(lift, mine, theirs, critical),
            "p_value": min(2 * comparisons * float(stats.t.sf(abs(centre) / error, freedom)), 1),
            "significant": abs(centre) > critical * error,
        }
    )


def is_expected(*arms: Moments) -> bool:
    """Whether, were the arms alike, even the smallest would have enough users who add to the metric."""
    share = sum(arm.with_x for arm in arms) / max(sum(arm.users for arm in arms), 1)
    return share * min(arm.users for arm in arms) >= MIN_USERS


def sample_ratio_p(users: Sequence[int], shares: Sequence[float]) -> float | None:
    """The chance of a split at least this far from the shares, or None if the users are too few to tell."""
    expected = [sum(users) * share / sum(shares) for share in shares]
    if len(users) < 2 or not sum(users):
        return None
    if min(expected) >= 5:
        return float(stats.chisquare(users, expected).pvalue)
    # Chi-squared would raise false alarms here, so each arm is tested exactly against the rest.
    each = [stats.binomtest(n, sum(users), e / sum(users)).pvalue for n, e in zip(users, expected, strict=True)]
    return min(float(min(each)) * (len(users) if len(users) > 2 else 1), 1)


def _mean(arm: Moments, other: Moments) -> _Mean:
    """A small arm beside a large one borrows some of its relative spread. Equal arms, and large ones, keep their own.

    A small arm that happens to lack heavy users has a low mean and a low variance at once, and so looks significant.
    """
    variance = arm.variance
    if arm.with_y < other.with_y and other.ratio / 2 < arm.ratio < other.ratio * 2:
        theirs = other.variance * (arm.ratio / other.ratio) ** 2 * other.with_y / arm.with_y
        weight = _BORROWED_USERS / (_BORROWED_USERS + arm.with_y) * (1 - arm.with_y / other.with_y)
        variance += weight * (theirs - variance)
    return _Mean(arm.ratio, variance, arm.with_y - 1)


def _share(arm: Moments) -> _Mean:
    """With one more yes and one more no (Agresti and Caffo 2000): else an arm with no conversion would seem certain."""
    share = (arm.with_x + 1) / (arm.with_y + 2)
    return _Mean(share, share * (1 - share) / (arm.with_y + 2), math.inf)


def _lift(value: float, mine: _Mean, theirs: _Mean, critical: float) -> Estimate:
    """Fieller's interval: it leaves out 0 just when the difference's does, and has no end if the control may be 0."""
    square, middle = theirs.value**2 - critical**2 * theirs.variance, mine.value * theirs.value
    if square <= 0:
        return Estimate(value=value)
    half = critical * math.sqrt(mine.variance * square + mine.value**2 * theirs.variance)
    return Estimate(value=value, low=max((middle - half) / square - 1, -1), high=(middle + half) / square - 1)


def _critical(confidence: float, freedom: float) -> float:
    return float(stats.t.isf((1 - confidence) / 2, freedom))
