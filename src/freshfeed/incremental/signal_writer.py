"""The one writer of the live signals: it loads them from the tables, then takes each change."""

from collections.abc import Iterator, Sequence

import numpy as np

from freshfeed.config import Settings
from freshfeed.config.streaming import TRENDING
from freshfeed.incremental.counters import COUNTER, FANS, LONG_TERM, OVERALL, keys_of, rates_of, sums_at
from freshfeed.incremental.refresh import BornOf, priorities
from freshfeed.incremental.signals import DTYPES
from freshfeed.incremental.tables import COUNTS, LISTS, Keys, Records, Tables, Write, joined
from freshfeed.incremental.trending import LENGTH, Chart, blend_of
from freshfeed.live.catalogue_writer import Allocate, in_memory
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import NO_KEYS, bounds, find, find_each, put, put_each, slots_for, span_of
from freshfeed.live.hot_lists import salt_of
from freshfeed.store import REFRESHED_MARK, SCORED_ITEM

_SPARE, _PIECE, _SMALLEST_SLOT = 20_000, 2000, 8
MAX_CHARTS = 5000  # scenes and groups that have a trending list


class SignalWriter:
    """Holds all counters up to `pool.counters`, and the lists of the anchors with the highest priority."""

    def __init__(self, settings: Settings, counters: int = 0, allocate: Allocate = in_memory) -> None:
        self._settings, self._rates = settings, rates_of(settings.stream.counters)
        self._room = min(2 * counters + _SPARE, settings.pool.counters)
        self._budget = 1 + int(settings.pool.live_lists_mb * 2**20) // SCORED_ITEM.itemsize
        built = sum(each.is_built for each in settings.lists.values()) * settings.building.max_items
        self._list_room = min(self._room * len(settings.stream.lists) + built, self._budget // _SMALLEST_SLOT)
        lengths = {
            "row_of": slots_for(self._room),
            "tallies": self._room + 1,
            "moment": 1,
            "span_of": slots_for(self._list_room + MAX_CHARTS),
            "entries": self._budget + MAX_CHARTS * LENGTH,
        }
        self.arrays = {name: allocate(name, dtype, lengths[name]) for name, dtype in DTYPES.items()}
        self.arrays["moment"]["rates"] = self._rates
        self._rows, self._used = 0, np.array([1, 0])  # of `entries`, and of `span_of`
        self._charts = {OVERALL: (self._budget, Chart())}  # each with its place in `entries`
        self._unranked: set[int] = set()
        self._clock = 0.0
        self._liked: list[Keys] = []
        self.has_all_lists, self.has_refreshed = True, False
        self.is_outgrown = False  # it has left out something that a new writer would hold, or would fetch

    @classmethod
    def load(
        cls, tables: Tables, settings: Settings, now: float, born_of: BornOf, allocate: Allocate = in_memory
    ) -> "SignalWriter":
        counters = np.frombuffer(b"".join(_all_values(tables, COUNTS)), COUNTER)
        writer = cls(settings, len(counters), allocate)
        # A scan may give a key twice. If there are too many, the latest stay, with room for new ones.
        counters = counters[::-1][np.unique(keys_of(counters)[::-1], return_index=True)[1]]
        counters = counters[np.argsort(-counters["time"], kind="stable")[: settings.pool.counters * 9 // 10 + 1]]
        writer._put_counters(counters)
        writer._rank()
        overall = counters[counters["slice"] == OVERALL]
        clock, items = writer._clock, overall["item"].copy()
        items = items[np.argsort(-priorities(overall, born_of(items), now, clock, settings.pool, settings.stream))]
        for first in range(0, len(items), _PIECE):
            some = items[first : first + _PIECE]
            writer.put([Write(LISTS + name, some, tables.get(LISTS + name, some)) for name in settings.stream.lists])
            if writer._used[0] > writer._budget * 3 // 4:  # the rest is for lists that grow, and for new anchors
                writer.has_all_lists &= first + _PIECE >= len(items) and not writer.is_outgrown
                break
        writer.has_all_lists &= not writer.is_outgrown and len(counters) < writer._room * 9 // 10
        writer.is_outgrown = False
        return writer

    @property
    def whole(self) -> list[str]:
        """The lists of which Redis has no more."""
        return [TRENDING, *(self._settings.stream.lists if self.has_all_lists else ())]

    def put(self, writes: Sequence[Write]) -> None:
        """Takes any writes, and keeps those that requests read."""
        for table, keys, values in writes:
            if table == COUNTS and len(keys):
                self._put_counters(np.frombuffer(b"".join(values), COUNTER))
            elif table.startswith(LISTS) and len(keys):
                # A refreshed list has the night's to fall back on, so it leaves the last room to the live lists.
                is_refreshed = REFRESHED_MARK in table
                self.has_refreshed |= is_refreshed
                room = tuple(each * (7 if is_refreshed else 8) // 8 for each in (self._budget, self._list_room))
                heap = self.arrays["span_of"], self.arrays["entries"], self._used, room
                if not _put_lists(*heap, keys ^ salt_of(table.removeprefix(LISTS)), *joined(values, SCORED_ITEM)):
                    self.is_outgrown |= self.has_all_lists and not is_refreshed
        if self._unranked:
            self._rank()

    def liked(self, since: int = 0) -> tuple[Keys, int]:
        """The items that got their first fan, and a number to give for only later ones."""
        return np.concatenate([NO_KEYS, *self._liked[since:]]), len(self._liked)

    def _put_counters(self, counters: Records) -> None:
        keys, tallies = keys_of(counters), self.arrays["tallies"]
        rows = find_each(self.arrays["row_of"], keys)
        new = np.flatnonzero(rows == 0)
        self.is_outgrown |= self._rows + len(new) > self._room
        new = new[: self._room - self._rows]
        rows[new] = self._rows + 1 + np.arange(len(new))
        self._rows += len(new)
        counters, keys, rows = counters[rows > 0], keys[rows > 0], rows[rows > 0]
        had_fans, has_fans = tallies["sums"][rows, FANS, LONG_TERM] > 0, counters["sums"][:, FANS, LONG_TERM] > 0
        tallies["sums"][rows], tallies["time"][rows] = counters["sums"], counters["time"]
        put_each(self.arrays["row_of"], keys, rows)
        if len(first_liked := counters["item"][has_fans & ~had_fans & (counters["slice"] == OVERALL)]):
            self._liked.append(first_liked)
        clock = float(counters["time"].max(initial=self._clock))
        counters = counters[had_fans | has_fans]
        fans = sums_at(counters, clock, self._rates)[:, FANS]
        order = np.argsort(counters["slice"], kind="stable")
        slices, starts = np.unique(counters["slice"][order], return_index=True)
        for each, own in zip(slices.tolist(), np.split(order, starts[1:]), strict=False):
            if each not in self._charts and len(self._charts) < MAX_CHARTS:
                self._charts[each] = self._budget + len(self._charts) * LENGTH, Chart()
            if each in self._charts:
                self._charts[each][1].put(counters["item"][own], fans[own], clock, self._rates)
                self._unranked.add(each)
        self._clock = clock
        self._unranked.add(OVERALL)  # its weights depend on the clock

    def _rank(self) -> None:
        prior, moment = self._settings.stream.counters.prior, self.arrays["moment"]
        for slice_ in self._unranked:
            start, chart = self._charts[slice_]
            entries, totals = chart.ranking(self._clock, self._rates, prior)
            self.arrays["entries"][start : start + len(entries)] = entries
            put(self.arrays["span_of"], slice_ ^ salt_of(TRENDING), span_of(start, len(entries)))
            if slice_ == OVERALL:
                blend, moment["totals"] = blend_of(totals, prior), totals
                moment["blend"], moment["usual"] = blend, blend @ totals / max(totals[LONG_TERM], 1e-9)
        moment["clock"], self._unranked = self._clock, set()


def _all_values(tables: Tables, table: str) -> Iterator[bytes]:
    for shard in range(tables.shards):
        cursor = None
        while cursor != 0:
            cursor, values = tables.scan(table, shard, cursor or 0, _PIECE)
            yield from values


@kernel
def _put_lists(
    table: Records, heap: Records, used: Keys, room: tuple[int, ...], keys: Keys, entries: Records, starts: Keys
) -> bool:
    """Whether all found room. A list is overwritten in its slot, so for an instant a reader may get a mix of two."""
    has_room = True
    for at in range(len(keys)):
        length, span = starts[at + 1] - starts[at], find(table, keys[at])
        start, end = bounds(span)
        if not span and not length:
            continue
        if not span or length > _slot(end - start):
            if used[0] + _slot(length) > room[0] or (not span and used[1] >= room[1]):
                has_room = False
                if span:
                    put(table, keys[at], 0)
                continue
            start = used[0]
            used[0], used[1] = start + _slot(length), used[1] + (not span)
        for entry in range(length):
            heap[start + entry] = entries[starts[at] + entry]
        put(table, keys[at], span_of(start, length))
    return has_room


@kernel
def _slot(length: int) -> int:
    size = _SMALLEST_SLOT
    while size < length:
        size *= 2
    return size
