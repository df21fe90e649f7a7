"""VK's near-line refresh: each cycle rebuilds, within a budget, the lists with the strongest claim.

An anchor joins its shard's agenda when its counts change, so a cycle reads the agendas and never the catalogue. Its
neighbours' totals change too, and its counts decay; for that, and for anchors that never win, a sweep visits all.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.config import Settings
from freshfeed.config.serving import Pool
from freshfeed.config.streaming import LiveList, Refresh, Stream
from freshfeed.incremental import tables as names
from freshfeed.incremental.counters import (
    COUNTER,
    FANS,
    IMPRESSIONS,
    LONG_TERM,
    OVERALL,
    TODAY,
    keys_of,
    rates_of,
    sums_at,
)
from freshfeed.incremental.factors import build_factor_lists
from freshfeed.incremental.pairs import build_lists
from freshfeed.incremental.tables import Keys, Records, Tables, Write, each_packed, one_each, shard_of, split

# A cycle after a pause takes no more than this many seconds' budget, so that it holds no batch up for long.
MAX_CYCLE_SECONDS = 5
# `priority` is 0 until a cycle has had to choose. `last` is the time of its last refresh.
WAITING = np.dtype([("item", "<i8"), ("priority", "<f8"), ("last", "<f8")])
# `credit` is the visits that are due. Every anchor was visited since `covered`, when the last whole lap began.
SWEEP = np.dtype([("cursor", "<i8"), ("credit", "<f8"), ("time", "<f8"), ("began", "<f8"), ("covered", "<f8")])
_TIME = np.dtype("<f8")

Times = NDArray[np.float64]
BornOf = Callable[[Keys], Times]  # each item's time of publication; 0 if it has none


class Cycle(NamedTuple):
    shards: Sequence[int]
    now: float
    clock: float
    seconds: float  # of budget


class Outcome(NamedTuple):
    refreshed: int
    waiting: int
    waiting_since: float | None
    swept: float


def priorities(counters: Records, born: Times, now: float, clock: float, config: Pool, stream: Stream) -> Times:
    sums = sums_at(counters, clock, rates_of(stream.counters))
    hours = np.maximum(now - born, 0) / 3600
    return np.asarray(config.priority(hours, sums[:, IMPRESSIONS, TODAY], sums[:, FANS, LONG_TERM]))


def put_on_agenda(tables: Tables, anchors: Keys) -> Write:
    shards = np.unique(shard_of(anchors, tables.shards))
    waiting = _agendas(tables, shards)
    joining = np.zeros(len(anchors), WAITING)
    joining["item"] = anchors
    # An anchor that already waits has new counts, and so a new priority.
    together = np.concatenate([joining, waiting])
    return _as_agendas(together[np.unique(together["item"], return_index=True)[1]], shards, tables.shards)


def run_cycle(tables: Tables, cycle: Cycle, settings: Settings, born_of: BornOf) -> tuple[list[Write], Outcome]:
    config, shards = settings.stream.refresh, np.array(cycle.shards, np.int64)
    share = len(shards) / tables.shards
    visited, sweeps = _sweep(tables, cycle, config)
    is_dead = visited["time"] < cycle.clock - 86_400 * settings.stream.counters.keep_days
    swept = visited["item"][(visited["slice"] == OVERALL) & ~is_dead]
    budget = math.ceil(config.per_second * cycle.seconds * share)
    # A sweep that was held up catches up at once, but never takes the others' share.
    budget -= min(len(swept), int(budget * config.sweep_share))

    waiting = _agendas(tables, shards)
    waiting = waiting[~np.isin(waiting["item"], swept)] if len(swept) else waiting
    if len(waiting) > budget:
        _appraise(tables, waiting, cycle, settings, born_of)
        claims = waiting["priority"] * np.minimum(cycle.now - waiting["last"], config.cap_seconds)
        waiting = waiting[np.argsort(-claims, kind="stable")]
    anchors, waiting = np.concatenate([waiting["item"][:budget], swept]), waiting[budget:]
    waiting = waiting[np.argsort(-waiting["priority"], kind="stable")[: math.ceil(config.agenda * share)]]

    writes = [lists_of(tables, name, each, anchors, cycle.clock) for name, each in settings.stream.lists.items()]
    writes += [
        Write(names.REFRESHED, anchors, [np.float64(cycle.now).tobytes()] * len(anchors)),
        _as_agendas(waiting, shards, tables.shards),
        Write(names.SWEEPS, shards, each_packed(sweeps)),
        *_burials(visited[is_dead], settings.stream),
    ]
    refreshed = waiting["last"][waiting["last"] > 0]
    return writes, Outcome(
        len(anchors), len(waiting), float(refreshed.min()) if len(refreshed) else None, float(sweeps["covered"].min())
    )


def lists_of(tables: Tables, name: str, config: LiveList, anchors: Keys, clock: float) -> Write:
    return (build_factor_lists if config.method == "mf" else build_lists)(tables, name, config, anchors, clock)


def _agendas(tables: Tables, shards: Keys) -> Records:
    return np.frombuffer(bytearray().join(tables.get(names.AGENDAS, shards)), WAITING)


def _as_agendas(waiting: Records, shards: Keys, count: int) -> Write:
    """`shards` ascend."""
    owners = shard_of(waiting["item"], count)
    order = np.argsort(owners, kind="stable")
    return Write(names.AGENDAS, shards, split(waiting[order], np.searchsorted(owners[order], np.append(shards, count))))


def _appraise(tables: Tables, waiting: Records, cycle: Cycle, settings: Settings, born_of: BornOf) -> None:
    new = np.flatnonzero(waiting["priority"] == 0)
    items = waiting["item"][new]
    counters = one_each(tables.get(names.COUNTS, items), COUNTER)
    waiting["priority"][new] = priorities(
        counters, born_of(items), cycle.now, cycle.clock, settings.pool, settings.stream
    )
    waiting["last"][new] = one_each(tables.get(names.REFRESHED, items), _TIME)


def _sweep(tables: Tables, cycle: Cycle, config: Refresh) -> tuple[Records, Records]:
    """The counters whose turn it is, and each shard's sweep afterwards."""
    sweeps, visited = one_each(tables.get(names.SWEEPS, np.array(cycle.shards, np.int64)), SWEEP), []
    most = config.per_second * config.sweep_share / tables.shards
    for shard, size, sweep in zip(cycle.shards, tables.sizes(names.COUNTS, cycle.shards), sweeps, strict=True):
        if not sweep["time"]:
            sweep["time"] = sweep["began"] = sweep["covered"] = cycle.now
        rate = min(size / (3600 * config.sweep_hours), most)
        due = sweep["credit"] + rate * max(cycle.now - sweep["time"], 0)
        sweep["credit"], sweep["time"] = min(due, size, max(most * cycle.seconds, 1)), cycle.now
        if sweep["credit"] >= 1 or not size:
            sweep["cursor"], values = tables.scan(
                names.COUNTS, shard, int(sweep["cursor"]), max(int(sweep["credit"]), 1)
            )
            sweep["credit"] -= len(values)
            visited += values
            if not sweep["cursor"]:
                sweep["covered"], sweep["began"] = sweep["began"], cycle.now
    return np.frombuffer(b"".join(visited), COUNTER), sweeps


def _burials(dead: Records, config: Stream) -> list[Write]:
    """An item's other sums go with its overall counter."""
    if not len(dead):
        return []
    items = dead["item"][dead["slice"] == OVERALL]
    by_item = set(names.table_names(config.lists)) - {names.COUNTS, names.AGENDAS, names.SWEEPS, names.LATEST}
    return [Write(names.COUNTS, keys_of(dead), [b""] * len(dead))] + [
        Write(table, items, [b""] * len(items)) for table in sorted(by_item)
    ]
