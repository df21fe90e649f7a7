"""An experiment's report. A figure that the data cannot support is None, never 0. Times are Unix seconds."""

from typing import NamedTuple

from pydantic import BaseModel


class Metric(NamedTuple):
    title: str
    is_percentage: bool
    is_yes_or_no: bool = False  # for each user


METRICS = {
    "ctr": Metric("CTR", True),
    "clicks": Metric("Clicks per user", False),
    "watch_seconds": Metric("Watch seconds per user", False),
    "conversion": Metric("Conversion", True, True),
    "next_day_return": Metric("Next-day return", True, True),
}


class Estimate(BaseModel, frozen=True):
    value: float | None = None
    low: float | None = None
    high: float | None = None


class Result(Estimate, frozen=True):
    """One metric in one arm. The control has no `difference`, `lift` or `p_value`."""

    users: int = 0  # those who are in its denominator
    difference: Estimate | None = None
    lift: Estimate | None = None  # 0.05 is 5% above the control
    p_value: float | None = None  # corrected, as the intervals of the two above are, for the number of arms
    significant: bool = False


class Arm(BaseModel, frozen=True):
    users: int
    imported: bool = False
    expected_share: float | None = None  # of the users of the arms that have one
    metrics: dict[str, Result]


class SampleRatio(BaseModel, frozen=True):
    p_value: float | None = None
    mismatch: bool = False
    assumed_equal: bool = False  # since no shares were given


class LeftOut(BaseModel, frozen=True):
    """Users who are in no arm of the report."""

    forced: int = 0  # a request of theirs named an arm
    ambiguous: int = 0  # in two arms, of which neither came first
    inactive: int = 0  # with no event, where served and imported arms meet


class Report(BaseModel, frozen=True):
    experiment: str
    time: float  # when it was made
    start: float | None = None  # None: from the start of the log
    end: float | None = None  # how far the log had got, or the period's end
    day_seconds: float = 86_400
    confidence: float = 0.95
    control: str | None = None
    arms: dict[str, Arm] = {}  # the control first
    sample_ratio: SampleRatio = SampleRatio()
    crossed: int = 0  # users who met a second arm later, and count in their first
    left_out: LeftOut = LeftOut()
    warnings: list[str] = []  # a sentence for each reason to doubt the result
    notes: list[str] = []
