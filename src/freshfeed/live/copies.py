"""Near-duplicates as the gate reads them: a table from each copy to the next of its family, in a ring."""

import numpy as np

from freshfeed.live.catalogue_writer import Allocate, in_memory
from freshfeed.live.hashing import SLOT, Records, put_each, read_only, slots_for
from freshfeed.store import SCORED_ITEM


def ring_of(entries: Records, allocate: Allocate = in_memory) -> Records:
    """From the entry `COPIES`, where a score of 1 starts a family."""
    table, starts = allocate("copies", SLOT, slots_for(len(entries))), np.flatnonzero(entries["score"])
    following = np.arange(1, len(entries) + 1)
    following[np.roll(starts, -1) - 1] = starts
    put_each(table, entries["item"].copy(), entries["item"][following])
    return read_only({"copies": table})["copies"]


NO_COPIES = ring_of(np.zeros(0, SCORED_ITEM))
