"""The near-line refresh's lists in Redis. They replace the night's within its version, so a newer night always wins."""

from collections.abc import Iterator, Sequence

import numpy as np

from freshfeed.incremental.tables import LISTS, Keys, Records, Tables, Write, joined
from freshfeed.state.change_feed import announce
from freshfeed.store import SCORED_ITEM, Shelf, Store, refreshed_list


def put_refreshed(store: Store, version: str, epoch: str | None, writes: Sequence[Write]) -> None:
    """Each write is named for its list. Servers hold the night's lists in memory, so they are told."""
    for name, anchors, values in writes:
        fields = [f"{name}:{anchor}".encode() for anchor in anchors.tolist()]
        store.put(version, Shelf.LISTS, zip(fields, values, strict=True))
        store.put(version, Shelf.REFRESHED, ((field, b"1") for field in fields))
    if epoch:
        announce(store, epoch, [each._replace(table=LISTS + refreshed_list(each.table, version)) for each in writes])


def refreshed(store: Store, version: str) -> Iterator[Write]:
    """All that were announced for a version, for a server that starts."""
    for fields in store.fields(version, Shelf.REFRESHED):
        entries = list(zip(fields, store.get(version, Shelf.LISTS, fields), strict=True))
        for name in {field.partition(":")[0] for field in fields}:
            own = {
                int(field.partition(":")[2]): value or b"" for field, value in entries if field.startswith(f"{name}:")
            }
            yield Write(LISTS + refreshed_list(name, version), np.array(list(own), np.int64), list(own.values()))


def read_lists(
    store: Store, version: str, live: Tables | None, live_names: Sequence[str], name: str, anchors: Keys
) -> tuple[Records, Keys]:
    """The builder's `Lookup`, among the published and the live lists."""
    if name in live_names:
        return joined(live.get(LISTS + name, anchors) if live else [b""] * len(anchors), SCORED_ITEM)
    values = store.get(version, Shelf.LISTS, [f"{name}:{anchor}" for anchor in anchors.tolist()])
    return joined([value or b"" for value in values], SCORED_ITEM)
