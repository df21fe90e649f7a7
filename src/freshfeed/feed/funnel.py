"""The funnel: profile, recall, coarse rank, fine rank and display, as functions of a query and the world.

It does no I/O. `prepare` says which lists it lacks; the caller supplies them, then calls `rank` and `page`.
"""

import logging
import math
import time
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from freshfeed.feed import display
from freshfeed.feed.features import features_of
from freshfeed.feed.gate import admitted, gate_for
from freshfeed.feed.profile import profile_of
from freshfeed.feed.pulse import add_pulse, want_last_lists
from freshfeed.feed.query import Query, World
from freshfeed.feed.ranking import Ranked, coarse_rank, fine_rank
from freshfeed.feed.recall import Recall, blend
from freshfeed.feed.sources import KINDS, Scope, Turn, list_weights
from freshfeed.incremental.counters import OVERALL, slice_of
from freshfeed.live.catalogue import Items
from freshfeed.live.hashing import NO_KEYS, Keys, Records, find, find_each
from freshfeed.live.hot_lists import Lists
from freshfeed.live.labels import text_key
from freshfeed.models.forest import Floats

Json = dict[str, Any]
PIN, CATALOGUE = "pin", "catalogue"
_SLOTS = {display.OPEN: None, display.FRESH: "fresh", display.PINNED: "pin"}
# Quotas are meant for pages up to this size, and grow with a larger one.
_USUAL_PAGE = 50


@dataclass(slots=True)
class Trace:
    """What happened in one request, for the metrics and for `explain`. `deadline` is on the `perf_counter` clock."""

    deadline: float = math.inf
    seconds: dict[str, float] = field(default_factory=dict)
    recalled: dict[str, int] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    candidates: Records | None = None  # all that were recalled
    _last: float = field(default_factory=time.perf_counter)

    def done(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage], self._last = self.seconds.get(stage, 0) + now - self._last, now


class Page(NamedTuple):
    items: list[Json]
    hashes: list[int]
    is_fallback: bool
    features: Floats  # of the items that are no pins


def prepare(query: Query, world: World) -> tuple[Scope, dict[str, list[str]]]:
    """What the sources will read, and for each source that is on, the names of the lists that it needs."""
    person = query.person
    entries = person.state.entries
    group = person.group(world.settings.popular.group_by)
    gate, profile = gate_for(query, world, entries), profile_of(query, world, entries)
    scope = Scope(query, world, gate, profile, world.nightly_lists(), Lists(world.live_lists), group)
    want_last_lists(world, profile, scope.live_lists)
    sources, off = query.plan.feed.sources.items(), world.rules.in_force(query.scene, query.now).off
    return scope, {
        name: KINDS[each.kind].want(scope, name, each) for name, each in sources if each.quota and name not in off
    }


def rank(scope: Scope, needs: dict[str, list[str]], trace: Trace) -> Ranked:
    query, feed, catalogue = scope.query, scope.query.plan.feed, scope.world.items.arrays
    recall = _recall(scope, needs, trace)
    candidates = trace.candidates = recall.candidates
    add_pulse(scope.world, scope.profile, scope.live_lists, candidates)
    trace.done("recall")
    keep = max(int(feed.fine * query.width), 2 * query.n)
    fresh_since = query.now - 3600 * feed.display.fresh_hours if feed.display.fresh_slots else math.inf
    formula = scope.world.formula_of(query.plan)
    candidates = coarse_rank(catalogue, scope.gate, scope.profile.interests, candidates, formula, keep, fresh_since)
    trace.done("coarse")
    features = features_of(scope, recall, candidates)
    trace.done("features")
    ranked = fine_rank(scope, candidates, features)
    trace.done("fine")
    return ranked


def given_features(scope: Scope, needs: dict[str, list[str]], rows: Keys, trace: Trace) -> tuple[Records, Floats]:
    """Of the caller's own candidates. The sources run as for a page, so a feature means the same on every route."""
    recall = _recall(scope, needs, trace)
    candidates = recall.given(rows)
    add_pulse(scope.world, scope.profile, scope.live_lists, candidates)
    return candidates, features_of(scope, recall, candidates)


def still_admitted(scope: Scope, ranked: Ranked) -> Ranked:
    """What is left of an earlier ranking for this request."""
    return ranked.take(np.flatnonzero(admitted(scope.world.items.arrays, scope.gate, ranked.candidates["row"].copy())))


def page(scope: Scope, ranked: Ranked, explain: bool = False, seed: int = 0) -> Page:
    """A `seed` fixes the draw for the fresh slots."""
    query, items = scope.query, scope.world.items
    pins = _pins(scope)
    if pins:
        ranked = ranked.take(np.flatnonzero(~np.isin(ranked.candidates["row"], list(pins))))
    rows = np.zeros(min(query.n, len(ranked.scores) + len(pins)), np.int64)
    for row, wanted in list(pins.items())[: len(rows)]:  # a pin whose place is taken gets the nearest free one
        free = np.flatnonzero(rows == 0)
        rows[free[min(int(np.searchsorted(free, wanted)), len(free) - 1)]] = row
    before = find_each(items.arrays.row_of, query.tail) if len(query.tail) else NO_KEYS
    seed = seed or text_key(f"{query.person.ids}{query.now}")
    ranked_rows = ranked.candidates["row"].astype(np.int64)
    picks, slots = display.arrange(
        items.arrays, ranked_rows, ranked.scores, rows, before, query.plan.feed.display, query.now, seed
    )
    return _described(scope, ranked, rows, picks, slots, explain)


def describe(items: Items, row: int, score: float, source: str, because: tuple[str | None, str | None]) -> Json:
    item_id, title = items.name(row)
    return {
        "item_id": item_id,
        "title": title,
        "score": float(f"{score:.7g}"),
        "source": source,
        "because": because[0],
        "because_title": because[1],
    }


def finders(scope: Scope, found_by: int) -> list[str]:
    """The sources that found a candidate."""
    return [name for at, name in enumerate(scope.query.plan.feed.sources) if found_by >> at & 1]


def _recall(scope: Scope, needs: dict[str, list[str]], trace: Trace) -> Recall:
    query, sources = scope.query, scope.query.plan.feed.sources
    scale = query.width * max(1, query.n / _USUAL_PAGE)
    turns = [
        Turn(name, config, number, math.ceil(config.quota * scale))
        for number, (name, config) in enumerate(sources.items())
        if name in needs
    ]
    recall = Recall(scope.world.items, scope.gate, sum(turn.quota for turn in turns) + 2 * query.n, len(sources) + 1)
    for turn in turns:
        lists = scope.live_lists if KINDS[turn.config.kind].is_live else scope.lists
        if any(map(lists.lacks, needs[turn.name])):
            trace.skipped[turn.name] = "unavailable"
        elif time.perf_counter() > trace.deadline:
            trace.skipped[turn.name] = "late"
        else:
            try:
                trace.recalled[turn.name] = KINDS[turn.config.kind].recall(scope, recall, turn)
            except Exception:
                logging.getLogger(__name__).exception("The source %s failed", turn.name)
                trace.skipped[turn.name] = "failed"
    if len(recall) < 2 * query.n:
        trace.recalled[CATALOGUE] = recall.from_everything(len(sources), 2 * query.n - len(recall))
    disliked = scope.profile.disliked
    for turn in turns if len(disliked.keys) else ():
        if turn.config.kind == "lists":
            weights = list_weights(scope.world.list_weights, turn.config)
            recall.demote(blend(scope.lists, weights, disliked, first=len(scope.profile.anchors.keys)))
    return recall


def _pins(scope: Scope) -> dict[int, int]:
    """The row of each pin that belongs on this page and passes the gate, with its place."""
    query, catalogue = scope.query, scope.world.items.arrays
    pins: dict[int, int] = {}
    for position, item in scope.world.rules.in_force(query.scene, query.now).pins:
        if query.offset < position <= query.offset + query.n:
            row = find(catalogue.row_of, item)
            if admitted(catalogue, scope.gate, np.array([row], np.int32))[0]:
                pins.setdefault(row, position - query.offset - 1)
    return pins


def _described(scope: Scope, ranked: Ranked, rows: Keys, picks: Keys, slots: Keys, explain: bool) -> Page:
    items, sources = scope.world.items, list(scope.query.plan.feed.sources.items())
    described, is_fallback = [], True
    for place, (pick, slot) in enumerate(zip(picks.tolist(), slots.tolist(), strict=True)):
        if pick < 0:
            entry = describe(items, int(rows[place]), ranked.scores.max(initial=1), PIN, (None, None))
        else:
            rows[place], number, because, found_by, *_ = candidate = ranked.candidates.item(pick)
            name, reason = CATALOGUE, (None, None)  # type: str, tuple[str | None, str | None]
            if number < len(sources):
                name, kind = sources[number][0], KINDS[sources[number][1].kind]
                is_fallback &= not kind.is_personal
                reason = reason_of(scope, kind.because, because)
            entry = describe(items, candidate[0], ranked.scores.item(pick), name, reason)
            if explain:
                entry |= {
                    "rank": pick + 1,
                    "features": dict(zip(scope.query.plan.features.names, ranked.features[pick].tolist(), strict=True)),
                    "sources": finders(scope, found_by),
                    "counters": _counters(scope, items.hashes[rows[place : place + 1]], name),
                }
        entry["slot"] = _SLOTS[slot]
        described.append(entry)
    return Page(described, items.hashes[rows].tolist(), is_fallback, ranked.features[picks[picks >= 0]])


def _counters(scope: Scope, item: Keys, source: str) -> Json:
    """Overall, and in this request's scene, source and group: per kind, the sum at each half-life."""
    values = {"scene": scope.query.scene, "source": source, "group": scope.group}
    slices = {"overall": OVERALL} | {name: slice_of(name, value) for name, value in values.items() if value}
    return {
        name: {kind: sums[0].tolist() for kind, sums in scope.world.signals.counters(item, each).items()}
        for name, each in slices.items()
        if scope.world.signals.clock
    }


def reason_of(scope: Scope, sort: str | None, because: int) -> tuple[str | None, str | None]:
    items = scope.world.items
    if sort == "item":
        return items.as_anchor(find(items.arrays.row_of, because), scope.query.now)
    return (items.label(because) if sort == "label" else scope.group if sort == "group" else None), None
