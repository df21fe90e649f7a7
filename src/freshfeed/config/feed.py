"""The funnel's settings, which scenes and experiment arms overlay."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, field_validator, model_validator

from freshfeed.config.conditions import Filter
from freshfeed.config.section import Name, Section, Weight

MAX_SOURCES = 60
Overlay = dict[str, Any]
NetworkName = Literal["fm", "wide_deep", "deepfm"]
Scorer = Literal["linear", "trees", "online", NetworkName]
NETWORKS: tuple[NetworkName, ...] = get_args(NetworkName)
SourceKind = Literal[
    "lists",
    "live",
    "trending",
    "tags",
    "categories",
    "authors",
    "searches",
    "followed",
    "group",
    "candidates",
    "queries",
    "sequence",
    "pool",
    "all",
]
# An item is credited to the first source that finds it, so the personal ones come first.
BUILT_IN_SOURCES: Overlay = {
    "similar": {"kind": "lists", "quota": 120, "weight": 1.0},
    "next": {"kind": "live", "quota": 30, "weight": 0.1},
    "live": {"kind": "live", "quota": 40, "weight": 0.5},
    "searches": {"kind": "searches", "quota": 40, "weight": 1.0},
    "followed": {"kind": "followed", "quota": 30, "weight": 0.6, "order": "new"},
    "by_content": {"kind": "lists", "quota": 30, "weight": 0.2, "name": "content"},
    "new_by_content": {"kind": "lists", "quota": 15, "weight": 0.1, "name": "fresh"},
    "tags": {"kind": "tags", "quota": 50, "weight": 0.2},
    "categories": {"kind": "categories", "quota": 50, "weight": 0.2},
    "authors": {"kind": "authors", "quota": 30, "weight": 0.2},
    "new_in_categories": {"kind": "categories", "quota": 20, "weight": 0.1, "order": "new"},
    "editors": {"kind": "pool", "quota": 20, "weight": 0.5},
    "group": {"kind": "group", "quota": 30, "weight": 0.3},
    "group_trending": {"kind": "trending", "quota": 20, "weight": 0.2, "name": "group"},
    "trending": {"kind": "trending", "quota": 60, "weight": 0.2},
    "newest": {"kind": "all", "quota": 30, "weight": 0.05, "order": "new"},
}


def overlaid(base: Overlay, overlay: Overlay) -> Overlay:
    """Sections merge key by key; any other value is replaced."""
    both = {key for key in overlay if isinstance(overlay[key], dict) and isinstance(base.get(key), dict)}
    return base | {key: overlaid(base[key], value) if key in both else value for key, value in overlay.items()}


class Source(Section):
    kind: SourceKind = Field(description="What it recalls from.")
    quota: int = Field(50, ge=0, le=100_000, description="Items that it may bring. 0 turns it off.")
    weight: Weight = Field(0.5, description="What its best item adds to the `recall` feature.")
    order: Name = Field("hot", description="For a source that reads the index: one of `index.orders`.")
    name: Name | None = Field(
        None,
        description="The list, vector, input or pool (unset: the weighted lists, or its name); `scene` or `group`.",
    )


class Anchors(Section):
    recent: int = Field(10, ge=0, le=200, description="Latest positives whose lists are read.")
    long_term: int = Field(20, ge=0, le=200, description="Strongest items of the nightly history that join them.")
    negative: int = Field(3, ge=0, le=200, description="Latest dislikes and skips, whose neighbours lose score.")
    decay: float = Field(0.7, gt=0, le=1, description="Each later action multiplies an anchor's weight by this.")
    long_term_weight: NonNegativeFloat = Field(2, description="What those weigh in all, beside a click's 1.")


class Formula(Section):
    """A weight per feature."""

    recall: Weight = Field(2.0, description="The sum of the sources' scores.")
    popularity: Weight = Field(0.6, description="Log popularity, from 0 to 1.")
    freshness: Weight = Field(0.4, description="1 at publication, and a half after a day.")
    trending: Weight = Field(1.0, description="Log of its share of the new fans now; 0 without any, 3.5 at a tenth.")
    rising: Weight = Field(0.75, description="`trending`, less the same over the long term.")
    next: Weight = Field(2.0, description="Log of how much likelier it is after the user's last positive.")
    long_term: Weight = Field(0.5, description="Match with the nightly profile, from 0 to 1.")
    today: Weight = Field(0.5, description="Match with the last 24 hours, from -1 to 1.")
    recent: Weight = Field(1.0, description="Match with the last 200 actions, from -1 to 1.")


class Display(Section):
    category_gap: int = Field(1, ge=0, le=10, description="Other items between two with one first category.")
    author_gap: int = Field(2, ge=0, le=10, description="Other items between two of one author.")
    diversity: float = Field(0.2, ge=0, le=1, description="MMR's weight on likeness to the items before. 0: off.")
    fresh_slots: list[Annotated[int, Field(ge=1)]] = Field([5], description="Places of a page for fresh items.")
    fresh_hours: PositiveFloat = Field(24, description="An item is fresh for this long.")
    exploration: NonNegativeFloat = Field(1, description="Randomness of the pick for a fresh slot. 0: the best.")


class Feed(Section):
    sources: dict[Name, Source] = Field({}, max_length=MAX_SOURCES, description="Laid over the built-in sources.")
    anchors: Anchors = Anchors()
    filter: Filter = Field({}, description="Conditions by item attribute. A scene, an arm or a request only adds more.")
    deadline_ms: PositiveFloat = Field(150, description="Sources that have not answered by then are skipped.")
    fine: int = Field(200, ge=1, le=5000, description="Candidates that pass from the coarse to the fine rank.")
    ranker: Literal["champion", "formula"] | PositiveInt = Field(
        "champion", description="Which model ranks: `champion`, a version's number, or none with `formula`."
    )
    scorer: Scorer = Field(
        "online", description="Which part of it: `online` (trees and FTRL), `trees`, `linear`, or a trained network."
    )
    goals: dict[Name, Annotated[float, Field(ge=0, le=1000)]] = Field(
        {}, description="A weight per objective. Unset: 1, and 10 for `conversion`."
    )
    combine: Literal["sum", "product"] = Field(
        "sum", description="The sum of weight x probability, or the product of probability^weight."
    )
    formula: Formula = Formula()
    display: Display = Display()
    lapse_seconds: int | None = Field(
        600, ge=0, le=30_000, description="A served item that no impression confirms returns after this. `null`: a day."
    )

    @field_validator("goals")
    @classmethod
    def _over_usual_goals(cls, goals: dict[str, float]) -> dict[str, float]:
        return {"conversion": 10} | goals

    @field_validator("sources", mode="before")
    @classmethod
    def _over_built_in(cls, sources: Any) -> Any:
        if not isinstance(sources, dict):
            return sources
        added = {name: source for name, source in sources.items() if name not in BUILT_IN_SOURCES}
        return added | overlaid(BUILT_IN_SOURCES, sources)


class Arm(Section):
    share: float = Field(ge=0, le=1, description="Of the layer's users. 0: only for requests that name it.")
    feed: Overlay = Field({}, description="Keys of `feed` that differ in this arm.")


class Experiment(Section):
    arms: dict[Name, Arm] = Field(min_length=1, description="Users beyond the shares' sum are in no arm.")
    layer: Name | None = Field(None, description="Experiments of one layer share no user. Unset: its own name.")
    scenes: list[Name] | None = Field(None, description="Where it runs. Unset: everywhere.")

    @property
    def shares(self) -> dict[str, float]:
        """Of the arms that take users. An experiment with none is not running."""
        return {name: arm.share for name, arm in self.arms.items() if arm.share}


class Order(Section):
    popularity: NonNegativeFloat = Field(1, description="Power on 1 + popularity.")
    half_life_hours: PositiveFloat | None = Field(None, description="The score halves at this age. Unset: never.")

    @model_validator(mode="after")
    def _orders_something(self) -> Self:
        if not self.popularity and not self.half_life_hours:
            raise ValueError("give popularity or half_life_hours")
        return self


BUILT_IN_ORDERS = {"hot": Order(), "new": Order(popularity=0, half_life_hours=24)}


class Index(Section):
    orders: dict[Name, Order] = Field({}, max_length=8, description="Chain orders, laid over `hot` and `new`.")
    chain_length: int = Field(2000, ge=1, le=100_000, description="Items kept per label and order.")

    @field_validator("orders")
    @classmethod
    def _over_built_in(cls, orders: dict[str, Order]) -> dict[str, Order]:
        return BUILT_IN_ORDERS | orders
