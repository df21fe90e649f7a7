"""The settings of the stream: counters, live lists and their refresh."""

from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator

from freshfeed.config.feed import overlaid
from freshfeed.config.section import Name, Section

TRENDING = "trending"


class LiveList(Section):
    method: Literal["min", "next", "mf"] = Field(
        "min", description="Min co-rating, which item comes next, or online matrix factorisation."
    )
    k: int = Field(100, ge=1, le=2000, description="Neighbours kept per item.")
    half_life_hours: PositiveFloat | None = Field(72, description="A count halves at this age. `null`: no decay.")
    link_hours: PositiveFloat | None = Field(24, description="Positives further apart make no pair. `null`: any.")
    span: int = Field(10, ge=1, le=1000, description="`min`, `mf`: a positive pairs with this many before it.")
    max_pairs: int = Field(256, ge=1, le=100_000, description="Counts kept per anchor.")
    min_count: NonNegativeFloat = Field(0.02, description="A pair is pruned when its count has decayed below this.")
    shrink: NonNegativeFloat = Field(5, description="`min`, `next`: distrust of anchors with few users.")
    factors: int = Field(32, ge=2, le=256, description="`mf`: the size of an item's vector.")
    rate: float = Field(0.05, ge=0, le=1, description="`mf`: the learning rate of any positive.")
    confidence_rate: float = Field(0.05, ge=0, le=1, description="`mf`: what each unit of its weight adds to that.")
    l2: float = Field(0.01, ge=0, le=0.5, description="`mf`: the pull of each step towards zero.")
    negatives: int = Field(3, ge=1, le=50, description="`mf`: items drawn as negatives per positive.")
    category_share: float = Field(0.1, ge=0, le=1, description="`mf`: the part of a score that is the same category.")


BUILT_IN_LISTS = {"live": LiveList(), "next": LiveList(method="next", half_life_hours=1, link_hours=1, shrink=20)}


class Counters(Section):
    half_lives_hours: tuple[PositiveFloat, PositiveFloat, PositiveFloat, PositiveFloat] = Field(
        (0.125, 2, 24, 168), description="Four, ascending. The third stands for today, the last for the long term."
    )
    conversions: list[Name] = Field(["purchase"], description="The event types that count as conversions.")
    prior: PositiveFloat = Field(
        300, description="Fans at which trending trusts a half-life as much as the longer ones."
    )
    keep_days: PositiveFloat = Field(28, description="An item's sums go when it has had no event for this long.")

    @field_validator("conversions")
    @classmethod
    def _have_no_counter(cls, types: list[str]) -> list[str]:
        if {"impression", "click"} & set(types):
            raise ValueError("impressions and clicks have counters of their own")
        return types

    @field_validator("half_lives_hours")
    @classmethod
    def _ascend(cls, hours: tuple[float, ...]) -> tuple[float, ...]:
        if sorted(set(hours)) != list(hours):
            raise ValueError("each must be longer than the one before")
        return hours


class Refresh(Section):
    per_second: PositiveFloat = Field(2000, description="The budget: anchors whose live lists are rebuilt.")
    cap_seconds: PositiveFloat = Field(3600, description="Waiting longer adds nothing to an anchor's claim.")
    sweep_share: float = Field(0.1, gt=0, lt=1, description="The most of the budget that the sweep takes.")
    sweep_hours: PositiveFloat = Field(6, description="The sweep visits all anchors in this time, if its share allows.")
    agenda: PositiveInt = Field(
        100_000, description="Anchors that may wait. Those of lower priority wait for the sweep."
    )


class Stream(Section):
    lists: dict[Name, LiveList] = Field({}, max_length=8, description="Live lists, laid over `live` and `next`.")
    counters: Counters = Counters()
    refresh: Refresh = Refresh()
    history: int = Field(100, ge=2, le=100_000, description="A user's latest positives that count once and can pair.")
    history_days: PositiveFloat = Field(14, description="They are forgotten this long after the user's last.")
    duplicate_hours: PositiveFloat = Field(24, description="A copy of an event that arrives within this counts once.")
    replay_days: PositiveInt = Field(3, description="Days of the log from which the live state is rebuilt.")
    shards: int = Field(16, ge=1, le=4096, description="Virtual shards of the items; at least the executors' cores.")
    batch_size: PositiveInt = Field(300_000, description="The most messages that the live query takes in one batch.")
    ready_list: int = Field(0, ge=0, le=200, description="Items in each acting user's ready list. 0: off.")

    @property
    def factor_lists(self) -> dict[str, LiveList]:
        return {name: each for name, each in self.lists.items() if each.method == "mf"}

    @field_validator("lists", mode="before")
    @classmethod
    def _over_built_in(cls, lists: object) -> object:
        built_in = {name: each.model_dump() for name, each in BUILT_IN_LISTS.items()}
        if isinstance(lists, dict) and TRENDING in lists:
            raise ValueError(f"the name {TRENDING!r} is taken")
        return overlaid(built_in, lists) if isinstance(lists, dict) else lists
