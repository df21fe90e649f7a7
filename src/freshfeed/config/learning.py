"""The settings of the learning loop: features, samples, objectives, training and the online model."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, SecretStr, model_validator

from freshfeed.config.conditions import Key
from freshfeed.config.feed import NetworkName, Overlay
from freshfeed.config.section import Name, Section

# The counters that the stream always keeps. Any other name is an event type.
COUNTED = ("impressions", "clicks", "conversions", "fans")
MAX_FEATURES = 200
POSITIVE = "positive"
BUILT_IN_OBJECTIVES: Overlay = {
    "click": {"events": ["click"]},
    POSITIVE: {"unless": "click"},
    "long_watch": {"events": ["watch"], "min_seconds": 30, "min_share": 0.9, "value": "watched"},
    "conversion": {"events": ["purchase"], "window_minutes": 1440, "negatives": 0.25, "value": "amount"},
}


class Feature(Section):
    count: Name | None = Field(None, description=f"An item's counter: of an event type, or {', '.join(COUNTED)}.")
    per: Name | None = Field(None, description="Another counter, by which it is divided.")
    half_life_hours: PositiveFloat | None = Field(None, description="One of the stream's. Unset: the longest.")
    by: Literal["scene", "source", "group"] | None = Field(None, description="Count only within the request's.")
    item: Key | None = Field(None, description="An attribute of the item.")
    user: Key | None = Field(None, description="An attribute of the user.")
    context: Key | None = Field(None, description="A key of the request's context.")
    vector: Key | None = Field(None, description="The cosine of this vector with those of the user's positives.")
    cross: list[Name] | None = Field(None, min_length=2, max_length=4, description="Features, hashed together.")

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if (
            sum(each is not None for each in (self.count, self.item, self.user, self.context, self.vector, self.cross))
            != 1
        ):
            raise ValueError("give exactly one of count, item, user, context, vector and cross")
        if not self.count and (self.per or self.half_life_hours or self.by):
            raise ValueError("per, half_life_hours and by belong to count")
        if self.by and self.event_types:
            raise ValueError(f"only {', '.join(COUNTED)} are counted by {self.by}")
        return self

    @property
    def event_types(self) -> set[str]:
        """Those that the stream must count for it."""
        return {name for name in (self.count, self.per) if name and name not in COUNTED}


class Objective(Section):
    events: list[Name] = Field([], description="The event types that make a sample positive. None: any positive.")
    min_seconds: PositiveFloat | None = Field(None, description="A watch counts if it is this long,")
    min_share: float | None = Field(None, gt=0, le=1, description="or this share of the item. Both unset: any watch.")
    window_minutes: PositiveFloat = Field(30, le=43_200, description="How long after its impression an event counts.")
    negatives: float = Field(1, gt=0, le=1, description="The share of the negatives that is kept.")
    value: Literal["amount", "watched"] | None = Field(None, description="What weighs a positive. Unset: all alike.")
    unless: Name | None = Field(None, description="It is trained only if this other objective cannot be.")
    trained: bool = Field(True, description="`false` turns a built-in one off.")


class Samples(Section):
    log_share: float = Field(1, ge=0, le=1, description="The share of users whose served features are logged.")
    max_position: PositiveInt = Field(100, le=200, description="Deeper positions are neither logged nor learnt from.")
    late_minutes: PositiveFloat = Field(30, description="An item must be shown within this of being served.")
    grace_seconds: NonNegativeFloat = Field(60, description="A closed window waits this long for events on their way.")
    every_seconds: PositiveFloat = Field(60, description="Between slices of samples.")
    keep_features_days: PositiveInt = Field(7, description="Logged features are deleted after this.")
    keep_days: PositiveInt = Field(30, description="Samples are deleted after this.")


class Networks(Section):
    factors: int = Field(4, ge=1, le=64, description="The length of each bucket's and each id's vector.")
    hidden: list[Annotated[int, Field(ge=1, le=1024)]] = Field(
        [32], min_length=1, max_length=4, description="The widths of the deep part's layers."
    )
    epochs: int = Field(10, ge=1, le=1000, description="The most passes over the samples. It usually stops earlier.")
    learning_rate: float = Field(0.005, gt=0, le=1, description="AdamW's.")
    decay: float = Field(1, ge=0, le=10, description="AdamW's weight decay.")


class Training(Section):
    nightly: bool = Field(True, description="`nightly` trains too.")
    every_minutes: PositiveFloat | None = Field(60, description="How often `up` trains. `null`: only at night.")
    days: PositiveInt = Field(7, description="Days of samples that a model learns from.")
    min_positives: int = Field(300, ge=2, description="An objective needs this many positives, and as many negatives.")
    max_samples: PositiveInt = Field(1_000_000, description="The most that one process holds: the latest.")
    holdout: float = Field(0.1, gt=0, le=0.5, description="The latest share of the samples, on which the gate decides.")
    trees: int = Field(100, ge=1, le=2000, description="Per objective.")
    depth: int = Field(5, ge=1, le=8, description="Of each tree.")
    learning_rate: float = Field(0.08, gt=0, le=1, description="XGBoost's `eta`.")
    workers: PositiveInt | None = Field(None, description="Tasks of `xgboost.spark`. Unset: 1 locally, else the cores.")
    replayed: PositiveInt = Field(20_000, description="Requests that the backtest makes for a first ranker.")
    networks: list[NetworkName] = Field([], description="Trained beside the trees: `fm`, `wide_deep`, `deepfm`.")
    network: Networks = Networks()


class Online(Section):
    enabled: bool = Field(True, description="The stream updates the champion's FTRL weights.")
    alpha: PositiveFloat = Field(0.05, description="FTRL's learning rate.")
    beta: PositiveFloat = Field(1, description="Its smoothing.")
    l1: NonNegativeFloat = Field(0, description="Its L1 penalty.")
    l2: NonNegativeFloat = Field(1, description="Its L2 penalty.")
    bits: int = Field(20, ge=10, le=24, description="Ids are hashed into two to this power of weights.")
    check_samples: PositiveInt = Field(200, description="Later samples on which a snapshot is scored before it serves.")
    pull_seconds: PositiveFloat = Field(300, description="How often a server asks Redis for the latest snapshot.")
    save_seconds: PositiveFloat = Field(900, description="Between the snapshots in the lake, from which it resumes.")


class Mlflow(Section):
    url: SecretStr | None = Field(None, description="The tracking server or database. Unset: SQLite in the home.")
    artifacts: str | None = Field(None, description="Where a new experiment keeps files. Unset: the server's choice.")
    name: str = Field("freshfeed", min_length=1, description="Of the experiment and of the registered model.")
