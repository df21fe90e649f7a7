"""A user's live state: a snapshot, and a short journal of what happened since.

Every change is an append to the journal, and an entry means the same whether it is there once or twice. A long journal
is folded into a new snapshot, which keeps the latest actions and served items exactly, the rest in Bloom filters.
"""

import os
import struct
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from freshfeed.bloom import Words
from freshfeed.errors import FreshfeedError
from freshfeed.live import seen
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Records
from freshfeed.store import MAX_FOLLOWS

DAY = 86_400
RECENT_ACTIONS, TODAY_ACTIONS, MAX_SERVED = 200, 500, 500
MAX_JOURNAL = 48  # entries
KEPT_IMPRESSIONS = 32  # and as many marks of clicks, for the user's click rate

ENTRY = np.dtype([("key", "<i8"), ("time", "<u4"), ("kind", "<i2"), ("value", "<i2")])
pack_entry = struct.Struct("<qIhh").pack
# Up to SKIP, the key is an item; then a word or an author. The value is a weight in 32nds, or for SERVED the seconds
# after which it lapses (-1: never). SERVED and IMPRESSION carry the time of arrival, and the others the event's own.
# CLICK is a mark beside a click's ACTION. An action with its kind negated takes that action back.
SERVED, IMPRESSION, ACTION, APPROVAL, REJECTION, SKIP, SEARCH, FOLLOW, BLOCK, CLICK = range(1, 11)
WEIGHT_UNIT = 32

FORMAT = 1
_HEADER = struct.Struct("<HHI8s")  # format, entries in the snapshot, entries folded so far, a random name
HEADER_BYTES = _HEADER.size
FIRST_HEADER = _HEADER.pack(FORMAT, 0, 0, b"")
LONG_JOURNAL_BYTES = HEADER_BYTES + MAX_JOURNAL * ENTRY.itemsize


class UserState(NamedTuple):
    """Both parts start with the same header, which names the snapshot."""

    snapshot: bytes = FIRST_HEADER
    journal: bytes = FIRST_HEADER

    @property
    def header(self) -> bytes:
        return self.journal[:HEADER_BYTES]

    @property
    def folded(self) -> int:
        return int(_HEADER.unpack_from(self.journal)[2])

    @property
    def is_long(self) -> bool:
        return len(self.journal) > LONG_JOURNAL_BYTES

    @property
    def news(self) -> Records:
        return np.frombuffer(self.journal, ENTRY, offset=HEADER_BYTES)

    @property
    def filters(self) -> Words:
        return np.frombuffer(self.snapshot, np.int64, offset=self._entries_end)

    @property
    def entries(self) -> Records:
        """Oldest first."""
        entries = np.frombuffer(self.snapshot[HEADER_BYTES : self._entries_end] + self.journal[HEADER_BYTES:], ENTRY)
        entries = _standing(entries)
        return entries.take(entries["time"].argsort(kind="stable"))

    @property
    def _entries_end(self) -> int:
        stored_format, kept, _, _ = _HEADER.unpack_from(self.snapshot)
        if stored_format != FORMAT:
            raise FreshfeedError(f"Redis holds users of format {stored_format}, not {FORMAT}. Upgrade Freshfeed.")
        return int(HEADER_BYTES + kept * ENTRY.itemsize)

    def with_entries(self, entries: bytes) -> "UserState":
        return UserState(self.snapshot, self.journal + entries)

    def lacks(self, entries: Records, now: float) -> bytes:
        """Those of the entries that have left no trace in this state."""
        own, filters = self.entries, self.filters
        latest, reports = {(key, kind): time for key, time, kind, _ in own.tolist()}, reports_impressions(own, now)
        lacking = []
        for key, time, kind, value in _standing(entries).tolist():
            if latest.get((key, kind), -1) >= time or (kind <= IMPRESSION and seen.holds(filters, key, now)):
                continue
            if kind != SERVED or is_held(time, value, reports, now):
                lacking.append((key, time, kind, value))
        return _packed(lacking)

    def folded_up(self, now: float, seen_seconds: int) -> "UserState":
        """The same state with an empty journal."""
        entries, news = self.entries, _standing(self.news)
        shown = (news["kind"] == IMPRESSION) & (news["time"] > now - seen_seconds)
        met = news["key"][shown | ((news["kind"] >= ACTION) & (news["kind"] <= SKIP))]
        filters = seen.added(self.filters, met, now, seen_seconds)
        held = np.zeros(len(entries), np.bool_)
        _mark_held(entries, filters, now, held)
        served = entries[held]
        if len(served) > MAX_SERVED:
            overflow, served = np.split(served, [len(served) - MAX_SERVED // 2])
            filters = seen.added(filters, overflow["key"].copy(), now, DAY)
        kinds = entries["kind"]
        kept = b"".join([_latest_items(entries[kinds == kind]) for kind in (IMPRESSION, CLICK)]) + served.tobytes()
        kept += _latest_actions(entries[(kinds >= ACTION) & (kinds != CLICK)], now)
        header = _HEADER.pack(FORMAT, len(kept) // ENTRY.itemsize, self.folded + len(self.news), os.urandom(8))
        return UserState(header + kept + filters.tobytes(), header)


def retractions(entries: bytes) -> bytes:
    """What takes back the actions among these entries."""
    actions = np.frombuffer(entries, ENTRY)
    return _packed((key, time, -kind, value) for key, time, kind, value in actions.tolist() if kind >= ACTION)


def _standing(entries: Records) -> Records:
    if not _has_retraction(entries):
        return entries
    said = entries[["key", "time", "kind"]].tolist()
    undone = {(key, time, -kind) for key, time, kind in said if kind < 0}
    return entries[[each[2] > 0 and each not in undone for each in said]]


@kernel
def _has_retraction(entries: Records) -> bool:
    lowest = 0
    for at in range(len(entries)):
        lowest = min(lowest, entries[at]["kind"])
    return lowest < 0


@kernel
def reports_impressions(entries: Records, now: float) -> bool:
    """Only then does a missing impression mean that an item was never shown."""
    for at in range(len(entries) - 1, -1, -1):
        if entries[at]["kind"] == IMPRESSION:
            return bool(entries[at]["time"] > now - DAY)
    return False


@kernel
def is_held(time: int, lapse: int, reports: bool, now: float) -> bool:
    """Whether an item that was served at `time` still counts as recommended today."""
    return now < time + (lapse if reports and lapse >= 0 else DAY)


@kernel
def _mark_held(entries: Records, filters: Words, now: float, held: Records) -> None:
    reports = reports_impressions(entries, now)
    for at in range(len(entries)):
        entry = entries[at]
        held[at] = entry["kind"] == SERVED and is_held(entry["time"], entry["value"], reports, now)
        held[at] = held[at] and not seen.holds(filters, entry["key"], now)


def _latest_items(entries: Records) -> bytes:
    latest: dict[int, int] = {}
    for at, key in enumerate(entries["key"][::-1].tolist()):
        if len(latest) == KEPT_IMPRESSIONS:
            break
        latest.setdefault(key, -1 - at)
    return entries[list(latest.values())[::-1]].tobytes()


def _latest_actions(actions: Records, now: float) -> bytes:
    """Per key and kind, the latest time and the weightiest value; for the keys that a profile window reads."""
    kept: dict[tuple[int, int], tuple[int, int, int, int]] = {}
    keys: set[int] = set()
    authors: set[int] = set()
    for entry in actions[::-1].tolist():
        key, time, kind, value = entry
        if key not in keys and len(keys) < (TODAY_ACTIONS if time > now - DAY else RECENT_ACTIONS):
            keys.add(key)
        if kind >= FOLLOW and len(authors) < MAX_FOLLOWS:
            authors.add(key)
        if key in keys or key in authors:
            latest = kept.setdefault((key, kind), entry)
            if abs(value) > abs(latest[3]):
                kept[key, kind] = (*latest[:3], value)
    return _packed(reversed(kept.values()))


def _packed(entries: Iterable[tuple[int, int, int, int]]) -> bytes:
    return b"".join([pack_entry(*entry) for entry in entries])
