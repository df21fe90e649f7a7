"""The lists that a server holds in memory, and the set of lists that one request reads."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from freshfeed.events import id_hash
from freshfeed.live.catalogue_writer import Allocate, in_memory
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import SLOT, Keys, Records, find, find_each, put_each, slots_for, span_of, spans_of, within
from freshfeed.store import SCORED_ITEM

NEWER = 1 << 62
DTYPES = {"span_of": SLOT, "entries": SCORED_ITEM}


class HotLists(NamedTuple):
    span_of: Records  # an anchor's hash, mixed with the list's name -> span of `entries`
    entries: Records
    whole: Collection[str] = ()  # the lists of which Redis has no more


def write_hot_lists(
    batches: Iterable[pa.RecordBatch], lists: int, entries: int, allocate: Allocate = in_memory
) -> dict[str, Records]:
    """From rows of `list`, `anchor`, `items` and `scores`, with hashes for ids, and their totals."""
    table, heap = allocate("span_of", SLOT, slots_for(lists)), allocate("entries", SCORED_ITEM, entries + 1)
    used = 1
    for batch in batches:
        items, scores = (batch[name].flatten().to_numpy() for name in ("items", "scores"))
        heap["item"][used : used + len(items)], heap["score"][used : used + len(items)] = items, scores
        keys = batch["anchor"].to_numpy() ^ np.array([salt_of(name) for name in batch["list"].to_pylist()], np.int64)
        put_each(table, keys, spans_of(used, batch["items"].value_lengths().to_numpy()))
        used += len(items)
    return {"span_of": table, "entries": heap}


class Lists:
    """Per list name, a span for each wanted anchor: positive into `hot`, negative into `cold`, 0 for no list.

    With the bit `NEWER`, it is into `newer`: the near-line refresh has rebuilt that list since the night.
    """

    def __init__(self, hot: HotLists, newer: HotLists | None = None, salts: Mapping[str, int] | None = None) -> None:
        """`salts` has, for each list that may be in `newer`, what its anchors are mixed with there."""
        self._hot, self._newer, self._salts = hot, newer or hot, salts or {}
        self.hot, self.cold, self.newer = hot.entries, _NO_ENTRIES, self._newer.entries
        self.spans: dict[str, Keys] = {}
        self.look_ups = 0
        self._missing: dict[str, tuple[str, int]] = {}

    def want(self, name: str, anchors: Keys, key: str | None = None) -> None:
        """Redis knows an item's list by the anchor's hash, and any other by its `key`."""
        if name in self.spans:
            return
        spans = self.spans[name] = find_each(self._hot.span_of, anchors ^ salt_of(name))
        if name in self._salts:
            _prefer(self._newer.span_of, anchors, self._salts[name], spans)
        self.look_ups += len(anchors)
        if name not in self._hot.whole:
            for at in np.flatnonzero(spans == 0).tolist():
                self._missing[f"{name}:{key or anchors[at]}"] = name, at

    @property
    def missing(self) -> list[str]:
        """Fields of the lists' shelf in Redis."""
        return list(self._missing)

    def entries(self, name: str) -> Records:
        """Of the first anchor that was wanted, in a list that is not refreshed."""
        span = self.spans[name].item(0)
        entries: Records = within(self.hot if span >= 0 else self.cold, abs(span))
        return entries

    def lacks(self, name: str) -> bool:
        return any(name == each for each, _ in self._missing.values())

    def supply(self, packed: Sequence[bytes | None]) -> None:
        """Takes the values of `missing`."""
        used = 0
        for (name, at), value in zip(self._missing.values(), packed, strict=True):
            length = len(value or b"") // SCORED_ITEM.itemsize
            self.spans[name][at] = -span_of(used, length)
            used += length
        self.cold = np.frombuffer(b"".join(filter(None, packed)), SCORED_ITEM)
        self._missing = {}


@kernel
def _prefer(table: Records, anchors: Keys, salt: int, spans: Keys) -> None:
    for at in range(len(anchors)):
        span = find(table, anchors[at] ^ salt)
        if span:
            spans[at] = span | NEWER


_NO_ENTRIES = np.frombuffer(b"", SCORED_ITEM)
salt_of = cache(id_hash)
