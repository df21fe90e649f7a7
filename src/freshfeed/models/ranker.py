"""A trained ranker: trees per objective, a logistic regression, any networks, and the slots of FTRL's weights."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel

from freshfeed.config.feed import NETWORKS, Formula, NetworkName, Scorer
from freshfeed.errors import FreshfeedError
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys, Records, read_only
from freshfeed.models.columns import Column, Use
from freshfeed.models.forest import Floats, Slots, find_leaves
from freshfeed.models.ftrl import Rates, add_weights
from freshfeed.models.network import ON_TREES, Network

Origin = Literal["served", "impressions", "candidates"]
EDGES = 16  # per number; with one bucket above them and one for a missing value
_BUCKETS = EDGES + 2
_MAX_VALUE = 10  # medians
TOP = 1  # the position that every candidate is scored at
CHUNK = 20_000  # rows whose slots are held at once
CHEAPER: Scorer = "online"  # ranks whenever a network cannot


class Goal(BaseModel, frozen=True):
    name: str
    base: float  # the trees' starting margin
    value: Literal["amount", "watched"] | None
    mean_value: float  # of the capped values
    max_value: float

    @classmethod
    def valuing(cls, name: str, value: Literal["amount", "watched"] | None, values: NDArray[np.floating]) -> "Goal":
        """From the known values of its positives. One huge order must not outweigh a day, so they are capped."""
        cap = _MAX_VALUE * float(np.median(values)) if len(values) else 1
        mean = float(np.minimum(values, cap).mean()) if len(values) else 1
        return cls(name=name, base=0, value=value, mean_value=mean, max_value=cap)


class Card(BaseModel, frozen=True):
    """The inputs are the `features`, then the position."""

    features: list[Column]
    goals: list[Goal]
    origin: Origin
    trained_until: float  # when the last window that the trees saw had closed
    formula: Formula  # learnt, for the coarse rank and the choice of interests
    bits: int
    rates: Rates
    networks: dict[NetworkName, bool] = {}  # whether each has passed the gate

    @property
    def array_names(self) -> list[str]:
        return ["nodes", "leaves", "edges", "linear", *(["vocabulary", *self.networks] if self.networks else [])]


class Ranker:
    """`arrays` has `nodes` and `leaves` for the trees of all goals, `edges` [number, edge], and `linear` [goal, slot].
    Networks add their ONNX bytes, each under its name, and the `vocabulary` of slots that they know.

    The fields of a row are the trees, the numbers, a bias and the ids; the slots are in that order too.
    """

    def __init__(self, card: Card, arrays: Mapping[str, Records]) -> None:
        self.card, self.arrays = card, read_only(arrays)
        self.goals = [goal.name for goal in card.goals]
        self._numbers, self._ids = numbers_of(card.features), _places(card.features, (Use.ID, Use.VALUE))
        self._nodes, self._leaves, self._edges = (self.arrays[name] for name in ("nodes", "leaves", "edges"))
        self._bases = np.array([[goal.base] for goal in card.goals], np.float32)
        self.first_id = self._leaves.size + len(self._numbers) * _BUCKETS + 1
        self.size = self.first_id + 2**card.bits
        self.trees, self.plain_fields = len(self._nodes), len(self._numbers) + 1
        # Leaves and buckets are many and alike, so each kind is scaled to move a margin about as one id does.
        fields = (self.trees, len(self._numbers), 1 + len(self._ids))
        self.values = np.repeat([1 / math.sqrt(fields[0]), 1 / math.sqrt(fields[1]), 1], fields).astype(np.float32)
        self._ones = np.ones(max(self.trees, self.plain_fields), np.float32)
        self.networks: dict[Scorer, Network] = {
            name: Network(self.arrays[name], self.arrays["vocabulary"], self.size, self.first_field(name))
            for name in card.networks
        }

    @property
    def scorers(self) -> list[Scorer]:
        return ["linear", "trees", "online", *self.networks]

    def passing(self, networks: Collection[str]) -> "Ranker":
        """With these networks marked as having passed the gate."""
        verdicts = {name: name in networks for name in self.card.networks}
        return Ranker(self.card.model_copy(update={"networks": verdicts}), self.arrays)

    def serving(self, wanted: Scorer) -> Scorer:
        """The scorer that ranks when this one is asked for."""
        return CHEAPER if wanted in NETWORKS and not self.card.networks.get(wanted) else wanted

    def first_field(self, network: NetworkName) -> int:
        return 0 if network == ON_TREES else self.trees

    def offsets(self, of_trees: Floats, scorer: Scorer) -> Floats:
        """What a scorer adds to."""
        is_on_trees = scorer in ("trees", "online", ON_TREES)
        return of_trees.copy() if is_on_trees else self._bases.repeat(of_trees.shape[1], axis=1)

    def places_in(self, columns: Sequence[Column]) -> Keys:
        """Where each of its features is among these. Others may have been added."""
        place_of, names = {column: at for at, column in enumerate(columns)}, {column.name for column in columns}
        for column in self.card.features:
            if column not in place_of:
                raise FreshfeedError(
                    f"Its feature {column.name} {'has changed' if column.name in names else 'is gone'}."
                )
        return np.array([place_of[column] for column in self.card.features], np.int64)

    def encode(self, inputs: Floats) -> tuple[Slots, Floats]:
        """Each row's slots, and the trees' margins [goal, row]."""
        slots = np.empty((len(inputs), len(self.values)), np.uint32)
        find_leaves(self._nodes, inputs, slots)
        _find_buckets(self._edges, self._numbers, inputs, self._leaves.size, slots, self.trees)
        _hash_ids(self._ids, inputs, self.first_id, self.card.bits, slots)
        margins, each = self._bases.repeat(len(inputs), axis=1), self.trees // len(self.goals)
        for goal, own in enumerate(margins):
            add_weights(self._leaves.ravel(), self._ones[:each], slots, goal * each, own)
        return slots, margins

    def margins(self, inputs: Floats, scorer: Scorer, online: Floats | None = None) -> Floats:
        """[goal, row]. `online` are FTRL's weights [goal, slot], which add to the trees' margins."""
        if len(inputs) > CHUNK:
            return np.hstack(
                [self.margins(inputs[at : at + CHUNK], scorer, online) for at in range(0, len(inputs), CHUNK)]
            )
        return self.scored(*self.encode(inputs), scorer, online)

    def scored(self, slots: Slots, of_trees: Floats, scorer: Scorer, online: Floats | None = None) -> Floats:
        margins = self.offsets(of_trees, scorer)
        if scorer in NETWORKS:
            margins += self.networks[scorer].margins(slots)
        for goal, own in enumerate(margins):
            if scorer == "linear":
                add_weights(self.arrays["linear"][goal], self._ones[: self.plain_fields], slots, self.trees, own)
            elif scorer == "online" and online is not None:
                add_weights(online[goal], self.values, slots, 0, own)
        return margins


def numbers_of(features: Sequence[Column]) -> Keys:
    """The inputs that the trees split on."""
    return np.append(_places(features, (Use.NUMBER, Use.RISING, Use.VALUE)), len(features))


def inputs_of(features: Floats, places: Keys, positions: NDArray[np.floating] | float = TOP) -> Floats:
    inputs = features.take(np.append(places, 0), axis=1)
    inputs[:, -1] = positions
    return inputs


def chances(margins: NDArray[np.floating]) -> NDArray[np.float64]:
    odds_against: NDArray[np.float64] = np.exp(-np.maximum(margins, -50, dtype=np.float64))
    return 1 / (1 + odds_against)


def _places(features: Sequence[Column], uses: tuple[Use, ...]) -> Keys:
    return np.array([at for at, column in enumerate(features) if column.use in uses], np.int64)


@kernel
def _find_buckets(
    edges: Floats, numbers: Keys, inputs: Floats, first_slot: int, slots: Slots, first_field: int
) -> None:
    for row in range(len(inputs)):
        own = slots[row, first_field:]
        for number in range(np.uint64(len(numbers))):
            value, below = inputs[row, np.uint64(numbers[number])], np.int32(0)
            for edge in range(EDGES):
                below = np.int32(below + (edges[number, edge] < value))
            own[number] = first_slot + np.int64(number) * _BUCKETS + (below if value == value else EDGES + 1)
        own[len(numbers)] = first_slot + len(numbers) * _BUCKETS


@kernel
def _hash_ids(ids: Keys, inputs: Floats, first_slot: int, bits: int, slots: Slots) -> None:
    """A missing id has a slot too. The multiplier is odd, and the top bits of a product depend on all of a key's."""
    for row in range(len(inputs)):
        for at in range(len(ids)):
            value = inputs[row, ids[at]]
            key = np.uint64(np.float32(value).view(np.uint32) if value == value else 1) | np.uint64(
                at + 1
            ) << np.uint64(32)
            mixed = key * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ mixed >> np.uint64(32)) * np.uint64(0x9E3779B97F4A7C15)
            slots[row, slots.shape[1] - len(ids) + at] = first_slot + np.int64(mixed >> np.uint64(64 - bits))
