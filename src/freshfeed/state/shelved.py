"""What the stream reads of the published version: facts of items, and the owners and groups of users."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import orjson
from numpy.typing import NDArray

from freshfeed.events import id_hash
from freshfeed.incremental.tables import NAMES, Tables
from freshfeed.live.labels import Label, text_key
from freshfeed.store import Shelf, Store


def item_records(store: Store, version: str, hashes: Sequence[int]) -> list[dict[str, Any]]:
    return [orjson.loads(text or b"{}") for text in store.get(version, Shelf.ITEMS, list(map(str, hashes)))]


def known_records(
    store: Store, version: str, hashes: Sequence[int], live_tables: Callable[[], Tables | None]
) -> list[dict[str, Any]]:
    """An item that is on no shelf yet may be known by its events alone. Only then are the live tables opened."""
    records = item_records(store, version, hashes)
    if all(records) or not (tables := live_tables()):
        return records
    names = tables.get(NAMES, np.array(hashes, np.int64))
    return [record or ({"item_id": name.decode()} if name else {}) for record, name in zip(records, names, strict=True)]


def born_of(store: Store, version: str, hashes: NDArray[np.int64]) -> NDArray[np.float64]:
    return np.array([record.get("from", 0) for record in item_records(store, version, hashes.tolist())], np.float64)


def categories_of(store: Store, version: str, hashes: NDArray[np.int64]) -> NDArray[np.int64]:
    """The key of each item's first category; 0 if it has none."""
    labels = [record.get("categories") for record in item_records(store, version, hashes.tolist())]
    return np.array([text_key(each[0], Label.CATEGORY) if each else 0 for each in labels], np.int64)


class ShelvedFacts:
    def __init__(self, store: Store, version: str, item_ids: Iterable[str]) -> None:
        item_ids = list(item_ids)
        self._records = dict(zip(item_ids, item_records(store, version, list(map(id_hash, item_ids))), strict=True))

    def duration(self, item_id: str) -> float:
        """Rounded as the API holds it, so that both weigh a watch alike."""
        return float(np.float32(min(self._records[item_id].get("duration_seconds", 0), 1e38)))

    def author_key(self, item_id: str) -> int:
        author = self._records[item_id].get("author_id")
        return text_key(author, Label.AUTHOR) if author else 0
