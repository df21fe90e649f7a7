"""Where the items' sums are kept: tables from a 64-bit key to bytes, cut into virtual shards by item."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from freshfeed.config.streaming import LiveList

Keys = NDArray[np.int64]
Records = NDArray[Any]

COUNTS = "counts"  # `counters.keys_of` -> COUNTER
NAMES = "names"  # item -> its id
REFRESHED = "refreshed"  # item -> when its lists were last rebuilt
AGENDAS = "agendas"  # shard -> the anchors that wait for a refresh
SWEEPS = "sweeps"  # shard -> how far its sweep has got
# And per live list, behind one of these prefixes, by anchor:
PAIRS, TOTALS, LISTS = "pairs.", "totals.", "lists."
# Only with lists of the method `mf`:
FACTORS = "factors."  # per list: item -> its vector, bias and category
LATEST = "latest"  # 0 -> the last positives of all users


def table_names(lists: Mapping[str, LiveList]) -> list[str]:
    factors = [FACTORS + name for name, each in lists.items() if each.method == "mf"]
    return [
        COUNTS,
        NAMES,
        REFRESHED,
        AGENDAS,
        SWEEPS,
        *(each + name for name in lists for each in (PAIRS, TOTALS, LISTS)),
        *([*factors, LATEST] if factors else []),
    ]


def shard_of(keys: Any, shards: int) -> Any:
    """By the low bits, which all of an item's keys share."""
    return (keys & 0xFFFFFF) % shards


class Write(NamedTuple):
    table: str
    keys: Keys
    values: Sequence[bytes]  # an empty one deletes its key


class Tables(Protocol):
    shards: int

    def get(self, table: str, keys: Keys) -> list[bytes]:
        """Empty for a key that is absent."""

    def sizes(self, table: str, shards: Sequence[int]) -> list[int]: ...

    def scan(self, table: str, shard: int, cursor: int, count: int) -> tuple[int, list[bytes]]:
        """About `count` values, and the cursor to go on from. A lap starts and ends at 0, and misses no key."""


class MemoryTables:
    """One shard, in this process."""

    shards = 1

    def __init__(self) -> None:
        self._tables: dict[str, dict[int, bytes]] = defaultdict(dict)
        self._laps: dict[str, list[int]] = {}

    def get(self, table: str, keys: Keys) -> list[bytes]:
        get = self._tables[table].get
        return [get(key, b"") for key in keys.tolist()]

    def sizes(self, table: str, shards: Sequence[int]) -> list[int]:
        return [len(self._tables[table])]

    def scan(self, table: str, shard: int, cursor: int, count: int) -> tuple[int, list[bytes]]:
        if not cursor:  # keys that come later are appended, so a lap that is under way goes on
            self._laps[table] = list(dict.fromkeys([*self._laps.get(table, ()), *self._tables[table]]))
        keys = self._laps[table]
        values = filter(None, map(self._tables[table].get, keys[cursor : cursor + count]))
        return cursor + count if cursor + count < len(keys) else 0, list(values)

    def commit(self, writes: Iterable[Write]) -> None:
        for table, keys, values in writes:
            held = self._tables[table]
            held.update(zip(keys.tolist(), values, strict=True))
            for key in () if all(values) else keys[[not value for value in values]].tolist():
                del held[key]


def joined(values: Sequence[bytes], dtype: np.dtype) -> tuple[Records, Keys]:
    """The records of all values, and where each value's start, with the end last."""
    starts = np.zeros(len(values) + 1, np.int64)
    np.cumsum(np.fromiter(map(len, values), np.int64, len(values)), out=starts[1:])
    return np.frombuffer(b"".join(values), dtype), starts // dtype.itemsize


def split(records: Records, starts: Keys) -> list[bytes]:
    """The inverse of `joined`."""
    packed = records[: starts[-1]].tobytes()
    return [packed[start:end] for start, end in pairwise((starts * records.itemsize).tolist())]


def each_packed(records: Records) -> list[bytes]:
    return list(np.ascontiguousarray(records).view(f"V{records.itemsize}").tolist())


def one_each(values: Sequence[bytes], dtype: np.dtype) -> Records:
    """From values of one record; zeros for an absent one."""
    zeros = bytes(dtype.itemsize)
    return np.frombuffer(bytearray().join([value or zeros for value in values]), dtype)
