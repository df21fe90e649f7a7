"""Which of the gate's tests stop an item. The real gate decides each, with all its other tests taken out."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from freshfeed.console.cards import card, row_of, unavailable
from freshfeed.feed.funnel import Json
from freshfeed.feed.gate import Gate, admitted, gate_for
from freshfeed.feed.query import Query, World
from freshfeed.feed.rules import Rulebook
from freshfeed.feed.sources import Scope
from freshfeed.live import user
from freshfeed.live.copies import NO_COPIES
from freshfeed.live.hashing import Records, find
from freshfeed.live.person import Person
from freshfeed.store import MAX_FAMILY


def stopping(scope: Scope, row: int) -> list[Json]:
    """Each with its `filter` and a `text`; perhaps the `time` of an event, or another `item`."""
    if reason := unavailable(scope.world.items, row, scope.query.now):
        return [{"filter": "availability", "text": f"It is {reason}."}]
    tests = _Tests(scope)
    return [*tests.forbidding(row), *tests.failed_conditions(row), *tests.exposure(row)]


def copies_of(world: World, row: int) -> list[int]:
    """The rows of its near-duplicates."""
    own = copy = int(world.items.hashes[row])
    rows: list[int] = []
    while len(rows) < MAX_FAMILY and (copy := find(world.copies, copy)) not in (0, own):
        rows.append(row_of(world.items, copy))
    return list(filter(None, rows))


class _Tests:
    def __init__(self, scope: Scope) -> None:
        self._scope, query = scope, scope.query
        self._world = replace(scope.world, rules=Rulebook(), copies=NO_COPIES)
        self._nobody = Query(Person(), replace(query.plan, conditions=[]), query.now)

    def forbidding(self, row: int) -> Iterator[Json]:
        if self._stops(self._with("own_authors"), row):
            yield {"filter": "own", "text": "The user is its author."}
        if self._stops(self._with("blockers"), row):
            yield {"filter": "block", "text": "The user blocked its author, or is that author under another id."}
        if self._stops(self._with("factors", "factors_on_labels"), row):
            yield {"filter": "ban", "text": "An editor banned it, its author, or one of its categories or tags."}

    def failed_conditions(self, row: int) -> Iterator[Json]:
        query = self._scope.query
        for name, condition in query.plan.conditions:
            plan = replace(query.plan, conditions=[(name, condition)])
            gate = gate_for(replace(query, plan=plan), self._world, None)
            if self._stops(self._with("is_shut", "tests", "operands", of=gate), row):
                text = f"Its attribute {name} fails {condition.model_dump_json(exclude_none=True)}."
                lack = " The user or the context lacks the value to compare with." if gate.is_shut else ""
                yield {"filter": "condition", "text": text + lack}

    def exposure(self, row: int) -> Iterator[Json]:
        met = self._with("excluded", "seen", "overflow")
        if self._stops(met, row):
            yield {"filter": "seen", **self._meeting(row)}
        elif self._stops(met._replace(copies=self._scope.gate.copies), row):
            seen = (each for each in copies_of(self._scope.world, row) if not self._stops(self._with(), each))
            copy = next((card(self._world.items, each) for each in seen if self._stops(met, each)), None)
            yield {"filter": "copy", "text": "The user has met a near-duplicate of it.", "item": copy}

    def _meeting(self, row: int) -> Json:
        entries, item = self._scope.profile.entries, self._world.items.hashes[row]
        kinds = entries["kind"]
        for text, kind, counted in (
            ("The user acted on it.", kinds >= user.ACTION, kinds >= user.ACTION),
            ("It was shown to the user.", kinds == user.IMPRESSION, kinds == user.IMPRESSION),
            ("It was served to the user, and may return if no impression follows.", kinds == user.SERVED, kinds > 0),
        ):
            if self._stops(self._gate(entries[counted]), row):
                times = entries["time"][kind & (entries["key"] == item)]
                return {"text": text, "time": int(times.max()) if len(times) else None}
        if item in self._scope.query.person.past.history["item"]:
            return {"text": "It is in the user's nightly history."}
        return {"text": "The Bloom filter of the user's older activity holds it. Rarely, that is a false positive."}

    def _gate(self, entries: Records | None = None) -> Gate:
        return gate_for(self._nobody, self._world, entries)

    def _with(self, *fields: str, of: Gate | None = None) -> Gate:
        """A gate that lets all through, but for these parts of the real one."""
        return self._gate()._replace(**{name: getattr(of or self._scope.gate, name) for name in fields})

    def _stops(self, gate: Gate, row: int) -> bool:
        return not admitted(self._world.items.arrays, gate, np.array([row], np.int32))[0]
