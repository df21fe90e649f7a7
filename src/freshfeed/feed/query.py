"""What the funnel is given: one request, and the world as it stands."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from freshfeed.config import Settings
from freshfeed.config.conditions import Condition
from freshfeed.config.feed import Formula
from freshfeed.feed.plans import HOME, Plan
from freshfeed.feed.rules import Rulebook
from freshfeed.incremental.signals import NO_LISTS, NO_SIGNALS, Signals
from freshfeed.live.catalogue import Items
from freshfeed.live.copies import NO_COPIES
from freshfeed.live.hashing import NO_KEYS, Keys, Records
from freshfeed.live.hot_lists import HotLists, Lists
from freshfeed.live.person import Person
from freshfeed.models.serving import Model


@dataclass(frozen=True, slots=True)
class World:
    settings: Settings
    items: Items
    hot_lists: HotLists
    list_weights: Mapping[str, float]  # of the published item-to-item lists, in their order
    blocks: Records
    rules: Rulebook
    signals: Signals = NO_SIGNALS
    live_lists: HotLists = NO_LISTS
    is_held: bool = False  # by a rollback, whose bad day is in the live lists too
    models: Mapping[str | int, Model] = field(default_factory=dict)  # by what `feed.ranker` says
    personal_weights: Mapping[str, float] = field(default_factory=dict)  # of the published lists per user
    refreshed: Mapping[str, int] = field(default_factory=dict)  # each built list's salt in `live_lists`
    copies: Records = field(default_factory=lambda: NO_COPIES)
    sequences: Mapping[str, Mapping[str, Records]] = field(default_factory=dict)  # the arrays of each GRU

    @property
    def without_signals(self) -> "World":
        """As it is where no stream runs."""
        return replace(self, signals=NO_SIGNALS, live_lists=NO_LISTS)

    def nightly_lists(self) -> Lists:
        """For one request."""
        return Lists(self.hot_lists, self.live_lists, self.refreshed if not self.is_held else None)

    def model_of(self, plan: Plan) -> Model | None:
        return self.models.get(plan.feed.ranker)

    def formula_of(self, plan: Plan) -> Formula:
        """For the coarse rank and the choice of interests."""
        return model.ranker.card.formula if (model := self.model_of(plan)) else plan.feed.formula

    @property
    def live_names(self) -> Collection[str]:
        """The live lists that may be read."""
        return self.settings.stream.lists if self.signals.clock and not self.is_held else ()


@dataclass(frozen=True, slots=True)
class Query:
    person: Person
    plan: Plan
    now: float
    n: int = 10
    scene: str = HOME
    categories: Sequence[str] = ()
    filter: Mapping[str, Condition] = field(default_factory=dict)
    context: Mapping[str, str] = field(default_factory=dict)
    excluded: Keys = field(default_factory=lambda: NO_KEYS)  # item hashes; their upper halves will do
    # For a later page of a cursor: how many items came before it, and the hashes of the last few.
    offset: int = 0
    tail: Keys = field(default_factory=lambda: NO_KEYS)
    forced: tuple[str, ...] = ()  # the experiments whose arm the request named
    width: float = 1  # the share of each quota, and of the fine rank, that the load allows
