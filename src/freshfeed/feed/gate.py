"""The one test of whether an item may be shown to a user now. Every source, pin, cursor and route goes through it."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.bloom import NIGHTLY_PROBES, Words
from freshfeed.config.conditions import Condition, Reference, Values
from freshfeed.feed.query import Query, World
from freshfeed.feed.rules import BANNED, FACTOR_UNIT
from freshfeed.live import seen, user
from freshfeed.live.blocks import is_blocked
from freshfeed.live.catalogue import Catalogue
from freshfeed.live.cells import fold
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import NO_KEYS, Keys, Records, bounds, find, new_table, put
from freshfeed.live.labels import Label, attribute_key, number_of, parts_of, text_key, values_of
from freshfeed.live.person import NO_PAST
from freshfeed.store import MAX_FAMILY

ANY_OF, NONE_OF, AT_LEAST, AT_MOST = range(4)
# `first` and `last` bound the test's values among the operands.
TEST = np.dtype([("name", "<i8"), ("kind", "<i8"), ("number", "<f8"), ("first", "<i8"), ("last", "<i8")])
_NO_TESTS = np.zeros(0, TEST)
_NO_STATE = user.UserState()
_NO_ENTRIES = _NO_STATE.entries
_Test = tuple[int, float, list[int]]


class Gate(NamedTuple):
    now: float
    is_shut: bool  # a condition lacks its value, so nothing passes
    excluded: Records  # marks of the items that are known exactly
    seen: Words
    overflow: Words
    copies: Records  # near-duplicates, in rings
    own_authors: Keys  # tokens
    blockers: Keys  # those of the user's ids that ever blocked an author
    blocks: Records
    factors: Records
    factors_on_labels: bool
    categories: Keys  # tokens, of which an item needs one
    tests: Records
    operands: Keys


def gate_for(query: Query, world: World, entries: Records | None) -> Gate:
    """With the user's `entries` it leaves out what they saw or were served; with None, only what is forbidden."""
    person, items = query.person, world.items
    state, past = (_NO_STATE, NO_PAST) if entries is None else (person.state, person.past)
    entries = _NO_ENTRIES if entries is None else entries
    excluded = new_table(2 * (len(entries) + len(past.history) + len(query.excluded)))
    _exclude(excluded, entries, past.history, query.excluded, query.now, world.settings.seen.days * user.DAY)
    rules = world.rules.in_force(query.scene, query.now)
    categories = [items.token(category, Label.CATEGORY) for category in query.categories]
    tests, operands, is_shut = _tests(query)
    return Gate(
        query.now,
        is_shut or (bool(categories) and not any(categories)),
        excluded,
        state.filters,
        past.overflow,
        world.copies,
        _keys([token for each in person.ids if (token := items.token(each, Label.AUTHOR))]),
        _keys([key for key in map(text_key, person.ids) if find(world.blocks, key)]),
        world.blocks,
        rules.factors,
        rules.on_labels,
        _keys(categories),
        tests,
        operands,
    )


def admitted(catalogue: Catalogue, gate: Gate, rows: NDArray[np.int32]) -> NDArray[np.bool_]:
    flags = np.empty(len(rows), np.bool_)
    _admit_each(catalogue, gate, rows, flags)
    return flags


def unseen(gate: Gate, items: Keys) -> NDArray[np.bool_]:
    """The exposure filter alone, which needs no catalogue."""
    flags = np.empty(len(items), np.bool_)
    _unseen_each(gate, items, flags)
    return flags


@kernel
def _unseen_each(gate: Gate, items: Keys, flags: NDArray[np.bool_]) -> None:
    for at in range(len(items)):
        flags[at] = not is_excluded(gate, items[at])


@kernel
def is_allowed(catalogue: Catalogue, gate: Gate, row: int) -> bool:
    """All but the exposure filter, which scans ask first: it needs only a hash, and turns most items away."""
    item = catalogue.items[row]
    if gate.is_shut or not item["since"] <= gate.now < item["until"]:
        return False
    for token in gate.own_authors:
        if item["author"] == token:
            return False
    for blocker in gate.blockers:
        if item["author"] and is_blocked(gate.blocks, blocker, catalogue.tokens[item["author"]]["key"]):
            return False
    if len(gate.categories):
        matches = False
        for token in gate.categories:
            matches |= has_label(catalogue, row, token)
        if not matches:
            return False
    for at in range(len(gate.tests)):
        if not _passes(catalogue.attributes, item["attributes"], gate.tests[at], gate.operands):
            return False
    return factor_of(catalogue, gate, row) > 0


@kernel
def is_excluded(gate: Gate, item: int) -> bool:
    """Meeting one copy counts for all."""
    copy = item
    for _ in range(MAX_FAMILY):
        if _was_met(gate, copy):
            return True
        copy = find(gate.copies, copy)
        if copy in (0, item):
            break
    return False


@kernel
def _was_met(gate: Gate, item: int) -> bool:
    if find(gate.excluded, _mark(item)):
        return True
    if len(gate.overflow) and seen.has_bits(gate.overflow, 0, len(gate.overflow), NIGHTLY_PROBES, item):
        return True
    return seen.holds(gate.seen, item, gate.now)


@kernel
def has_label(catalogue: Catalogue, row: int, token: int) -> bool:
    item = catalogue.items[row]
    if token in (item["category"], item["author"]):
        return token != 0
    for at in range(*bounds(item["labels"])):  # noqa: SIM110 - Numba has no generator expressions
        if catalogue.labels[at] == token:
            return True
    return False


@kernel
def factor_of(catalogue: Catalogue, gate: Gate, row: int) -> float:
    """The product of the editor's boosts for an item; 0 if it is banned."""
    item = catalogue.items[row]
    factor = _factor(gate.factors, item["hash"])
    if gate.factors_on_labels:
        for at in range(*bounds(item["labels"])):
            factor = min(factor * _factor(gate.factors, catalogue.tokens[catalogue.labels[at]]["key"]), FACTOR_UNIT)
    return factor


@kernel
def _factor(factors: Records, key: int) -> float:
    value = find(factors, key)
    return 0.0 if value == BANNED else value / FACTOR_UNIT if value else 1.0


@kernel
def _passes(attributes: Records, span: int, test: np.void, operands: Keys) -> bool:
    """An item without the attribute fails. Of several values, `any_of` needs one to pass, and the others all."""
    has_value = False
    for at in range(*bounds(span)):
        attribute = attributes[at]
        if attribute["name"] != test["name"] or (attribute["is_part"] and test["kind"] != NONE_OF):
            continue
        has_value = True
        if test["kind"] == AT_LEAST and not attribute["number"] >= test["number"]:
            return False
        if test["kind"] == AT_MOST and not attribute["number"] <= test["number"]:
            return False
        for operand in range(test["first"], test["last"]):
            if operands[operand] == attribute["value"]:
                return bool(test["kind"] == ANY_OF)
    return bool(has_value and test["kind"] != ANY_OF)


@kernel
def _mark(item: int) -> int:
    """The upper half of a hash, which is what a cursor carries. Never 0."""
    return (item >> 32) + (1 << 32)


@kernel
def _exclude(table: Records, entries: Records, history: Records, more: Keys, now: float, seen_seconds: float) -> None:
    reports = user.reports_impressions(entries, now)
    for at in range(len(entries)):
        entry = entries[at]
        was_shown = entry["kind"] == user.IMPRESSION and now < entry["time"] + seen_seconds
        was_served = entry["kind"] == user.SERVED and user.is_held(entry["time"], entry["value"], reports, now)
        if was_shown or was_served or user.ACTION <= entry["kind"] <= user.SKIP:
            put(table, _mark(entry["key"]), 1)
    for at in range(len(history)):
        put(table, _mark(history[at]["item"]), 1)
    for item in more:
        put(table, _mark(item), 1)


@kernel
def _admit_each(catalogue: Catalogue, gate: Gate, rows: NDArray[np.int32], flags: NDArray[np.bool_]) -> None:
    for at in range(len(rows)):
        flags[at] = is_allowed(catalogue, gate, rows[at]) and not is_excluded(gate, catalogue.items[rows[at]]["hash"])


def _tests(query: Query) -> tuple[Records, Keys, bool]:
    """The tests, their operands, and whether one of them can admit nothing."""
    if not (conditions := [*query.plan.conditions, *query.filter.items()]):
        return _NO_TESTS, NO_KEYS, False
    known = {
        "user": query.person.attributes,
        "context": {fold(name): value for name, value in query.context.items()},
    }
    tests, operands = [], []  # type: list[tuple[int, int, float, int, int]], list[int]
    for name, condition in conditions:
        for test in _tests_of(condition, known):
            if test is None:
                return _NO_TESTS, NO_KEYS, True
            kind, number, values = test
            tests.append((attribute_key(name), kind, number, len(operands), len(operands) + len(values)))
            operands += values
    return np.array(tests, TEST), _keys(operands), False


def _tests_of(condition: Condition, known: dict[str, dict[str, str]]) -> Iterator[_Test | None]:
    """None where the user or the context lacks the value to compare with."""
    for kind, given in ((ANY_OF, condition.any_of), (NONE_OF, condition.none_of)):
        if given is not None:
            values = _values(given, known)
            if kind == NONE_OF:
                values += [part for value in values for part in parts_of(value)]
            is_stated = values or (kind == NONE_OF and given == [])
            yield (kind, 0, list(map(attribute_key, values))) if is_stated else None
    for kind, limit, strictest in ((AT_LEAST, condition.at_least, np.max), (AT_MOST, condition.at_most, np.min)):
        if limit is not None:
            numbers = list(map(number_of, _values(limit, known))) if isinstance(limit, Reference) else [limit]
            yield (kind, float(strictest(numbers)), []) if numbers and np.isfinite(numbers).all() else None


def _values(given: Values, known: dict[str, dict[str, str]]) -> list[str]:
    if isinstance(given, Reference):
        origin, name = ("user", given.user) if given.user else ("context", given.context)
        return values_of(known[origin].get(fold(str(name)), ""))
    return [value for text in ([given] if isinstance(given, str) else given) for value in values_of(text)]


def _keys(values: list[int]) -> Keys:
    return np.array(values, np.int64) if values else NO_KEYS
