"""An editor's pins, boosts, bans, pools and sources that are off, and those of them that hold in a scene at a time."""

import math
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import AfterValidator, Field, StringConstraints, model_validator

from freshfeed.config.section import Name, Section
from freshfeed.events import MAX_ID_LENGTH, id_hash
from freshfeed.live.hashing import Keys, Records, new_table, put
from freshfeed.live.labels import Label, text_key

MAX_RULES = 10_000
FACTOR_UNIT, BANNED = 1_000_000, -1
Text = Annotated[str, StringConstraints(min_length=1, max_length=MAX_ID_LENGTH)]
LabelText = Annotated[Text, StringConstraints(strip_whitespace=True)]  # as an item's labels are
Time = Annotated[datetime, AfterValidator(lambda time: time.replace(tzinfo=time.tzinfo or UTC))]
_LABELS = {"author_id": Label.AUTHOR, "category": Label.CATEGORY, "tag": Label.TAG}
_OWN_FIELDS = {"pin": "position", "boost": "factor", "pool": "pool", "off": "source"}


class Rule(Section):
    action: Literal["pin", "boost", "ban", "pool", "off"]
    item_id: Text | None = None
    author_id: Text | None = None
    category: LabelText | None = None
    tag: LabelText | None = None
    position: int | None = Field(None, ge=1, le=1000, description="Of a pin, counted from 1 across a cursor's pages.")
    factor: float | None = Field(None, ge=0.001, le=1000, description="Of a boost: multiplies the score.")
    pool: Name | None = Field(None, description="The pool that the item joins; `editors` has a source by default.")
    # Left out when unset, so that the other rules keep their ids, and an older host can still read them.
    source: Name | None = Field(None, description="The source that is off.", exclude_if=lambda name: name is None)
    scene: Name | None = Field(None, description="Unset: every scene.")
    starts_at: Time | None = None
    ends_at: Time | None = None

    @model_validator(mode="after")
    def _is_complete(self) -> Self:
        targets = sum(getattr(self, name) is not None for name in ("item_id", *_LABELS))
        if self.action == "off" and targets:
            raise ValueError("off takes a source, and no item_id, author_id, category or tag")
        if self.action != "off" and targets != 1:
            raise ValueError("give exactly one of item_id, author_id, category and tag")
        if self.action in ("pin", "pool") and self.item_id is None:
            raise ValueError(f"a {self.action} needs item_id")
        for action, name in _OWN_FIELDS.items():
            if (getattr(self, name) is None) == (self.action == action):
                raise ValueError(f"the action {action} needs {name}, and no other takes it")
        if self.starts_at and self.ends_at and self.starts_at >= self.ends_at:
            raise ValueError("ends_at must come after starts_at")
        return self

    @property
    def target(self) -> int:
        if self.item_id is not None:
            return id_hash(self.item_id)
        return next(text_key(text, kind) for name, kind in _LABELS.items() if (text := getattr(self, name)))


class Edit(Section):
    """One entry of the record of changes. With no `rule`, it removes the rule of that id."""

    edit_id: str
    time: Time
    rule_id: str
    rule: Rule | None
    editor: str | None = None
    note: str | None = None


@dataclass(frozen=True)
class InForce:
    factors: Records  # an item's hash or a label's key -> BANNED, or a factor in millionths
    on_labels: bool
    pins: list[tuple[int, int]]  # position and item; of two for one position, the later rule first
    pools: dict[str, Keys]  # the latest first
    off: set[str]  # sources
    since: float
    until: float


class Rulebook:
    def __init__(self, rules: Collection[Rule] = ()) -> None:
        """`rules` come oldest first."""
        self._rules = rules
        self._scenes = {rule.scene for rule in rules}
        self._compiled: dict[str | None, InForce] = {}

    def in_force(self, scene: str, now: float) -> InForce:
        key = scene if scene in self._scenes else None
        known = self._compiled.get(key)
        if not known or not known.since <= now < known.until:
            known = self._compiled[key] = _compile([rule for rule in self._rules if rule.scene in (None, key)], now)
        return known


def _compile(rules: list[Rule], now: float) -> InForce:
    factors: dict[int, float] = defaultdict(lambda: 1.0)
    pools: dict[str, list[int]] = defaultdict(list)
    pins, off, on_labels, turns = [], set(), False, [-math.inf, math.inf]
    for rule in reversed(rules):
        start = rule.starts_at.timestamp() if rule.starts_at else -math.inf
        end = rule.ends_at.timestamp() if rule.ends_at else math.inf
        turns += start, end
        if not start <= now < end:
            continue
        on_labels |= rule.item_id is None and not rule.source
        if rule.source:
            off.add(rule.source)
        elif rule.position:
            pins.append((rule.position, rule.target))
        elif rule.pool:
            pools[rule.pool].append(rule.target)
        else:
            factors[rule.target] = min(factors[rule.target] * (rule.factor or 0), FACTOR_UNIT)
    table = new_table(len(factors))
    for key, factor in factors.items():
        put(table, key, math.ceil(factor * FACTOR_UNIT) or BANNED)
    return InForce(
        table,
        on_labels,
        sorted(pins, key=lambda pin: pin[0]),
        {name: np.array(items, np.int64) for name, items in pools.items()},
        off,
        since=max(turn for turn in turns if turn <= now),
        until=min(turn for turn in turns if turn > now),
    )
