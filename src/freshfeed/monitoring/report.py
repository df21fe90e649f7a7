"""The stamp of the table `monitoring`: what the last check found. A figure that too few samples support is None."""

from pydantic import BaseModel


class Feature(BaseModel, frozen=True):
    coverage: float
    usual_coverage: float | None = None
    psi: float | None = None
    usual_psi: float | None = None  # the most by which one earlier day differed from the others
    outliers: float | None = None


class Calibration(BaseModel, frozen=True):
    predicted: float
    observed: float
    samples: int
    positives: int


class Model(BaseModel, frozen=True):
    version: int
    origin: str
    refused: str | None = None  # why it cannot serve with the stream's config


class EventType(BaseModel, frozen=True):
    count: int
    expected: float | None = None
    seen: float | None = None  # when a check last found one among the recent events


class Clicks(BaseModel, frozen=True):
    named: int = 0  # those with a `request_id`
    orphans: int = 0

    @property
    def orphan_share(self) -> float | None:
        return self.orphans / self.named if self.named else None


class Report(BaseModel, frozen=True):
    time: float = 0  # the end of the recent window
    samples: int = 0  # that were looked at
    earlier_days: int = 0  # with enough samples to compare
    pages: int = 0
    features: dict[str, Feature] = {}
    model: Model | None = None
    calibration: dict[str, Calibration] = {}
    events: dict[str, EventType] = {}
    clicks: Clicks = Clicks()
    faults: dict[str, str] = {}  # a sentence for each, by kind, or by `stopped.TYPE`
