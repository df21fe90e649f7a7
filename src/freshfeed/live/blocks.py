"""Who blocks which author. It is in every server's memory, so that it holds while Redis is down."""

import numpy as np

from freshfeed.live.catalogue_writer import Allocate, in_memory
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import SLOT, Keys, Records, find, put, put_each, slots_for

_SPARE = 30_000


@kernel
def is_blocked(table: Records, user: int, author: int) -> bool:
    return find(table, user ^ author) & 1 == 1


class BlockWriter:
    """Maps a user and an author to twice the microsecond of the last word, plus 1 for a block; a follow lifts it.

    A user who ever blocked is a key too, so that the filter can skip the look-ups for all others.
    """

    def __init__(self, entries: int, allocate: Allocate = in_memory) -> None:
        self._room, self._used = 2 * entries + _SPARE, 0
        self.table = allocate("blocks", SLOT, slots_for(self._room))

    def has_room(self, words: int) -> bool:
        return self._used + 2 * words <= self._room

    def grown(self, words: int, allocate: Allocate) -> "BlockWriter":
        taken = self.table[self.table["key"] != 0]
        larger = BlockWriter(len(taken) + words, allocate)
        put_each(larger.table, taken["key"].copy(), taken["value"].copy())
        larger._used = len(taken)
        return larger

    def put(self, users: Keys, authors: Keys, micros: Keys, blocks: Keys) -> None:
        self._used += 2 * len(users)
        _put_each(self.table, users, authors, 2 * micros + blocks.astype(np.int64))


@kernel
def _put_each(table: Records, users: Keys, authors: Keys, words: Keys) -> None:
    for at in range(len(users)):
        key = users[at] ^ authors[at]
        put(table, key, max(words[at], find(table, key)))
        if words[at] & 1:
            put(table, users[at], 1)
