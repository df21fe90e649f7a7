"""`similar` and `recommend`, answered from the published version in Redis. No Spark, and no compiler."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshfeed.bloom import holds_each
from freshfeed.config.lists import CONTENT_LIST
from freshfeed.errors import FreshfeedError
from freshfeed.events import id_hash
from freshfeed.incremental.tables import LISTS
from freshfeed.similarity.blend import BY_CATEGORY, OVERALL, Sources, blend
from freshfeed.similarity.rows import Rows
from freshfeed.state.shards import RedisTables
from freshfeed.state.shelved import known_records
from freshfeed.store import COPIES, SCORED_ITEM, Manifest, Shelf, Store, is_servable

MAX_ITEMS = 1000
Json = dict[str, Any]


@dataclass(frozen=True)
class Published:
    """One version, so that an answer never mixes two."""

    store: Store
    manifest: Manifest

    @classmethod
    def live(cls, store: Store) -> "Published":
        if manifest := store.live():
            return cls(store, manifest)
        raise FreshfeedError("Nothing is published yet. Run `freshfeed import events FILE`, then `freshfeed nightly`.")

    def similar(
        self, item_id: str, n: int, now: datetime, list_name: str | None = None, is_held: Callable[[], bool] = bool
    ) -> Json:
        """An item's neighbours. Without any, those by content; or else, as a fallback, its category's popular items.

        No live list is read while a rollback `is_held`. That takes a moment to find out, so it is asked last.
        """
        _check_count(n)
        names = [name for name, _ in self.manifest.lists]
        source = list_name or names[0]
        if source not in names and source not in self._live_lists:
            known = ", ".join([*names, *self._live_lists])
            raise FreshfeedError(f"No list named {source!r} is published. There are: {known}.")
        anchor = id_hash(item_id)
        if not (record := self._records([anchor])[0]):
            raise FreshfeedError(
                f"The item {item_id!r} is in neither the log nor the catalogue of {self.manifest.day}."
            )
        because: Json = {"because": item_id, "because_title": record.get("title")}
        [entries] = self._scored(Shelf.LISTS, [f"{source}:{anchor}"])
        wants_live = source not in names or not (list_name or len(entries))
        if wants_live and self._live_tables and self._live_lists and not is_held():
            source = list_name or self._live_lists[0]
            entries = np.frombuffer(self._live_tables.get(LISTS + source, np.array([anchor]))[0], SCORED_ITEM)
        if not (list_name or len(entries)) and CONTENT_LIST in names:
            source, [entries] = CONTENT_LIST, self._scored(Shelf.LISTS, [f"{CONTENT_LIST}:{anchor}"])
        if fallback := not len(entries) and bool(record.get("categories")):
            source, because = BY_CATEGORY, {"because": record["categories"][0], "because_title": None}
            [entries] = self._scored(Shelf.LISTS, [f"{source}:{because['because']}"])
        hashes = entries["item"].tolist()
        # One item of each family of copies, and none of the anchor's.
        items: dict[int, Json] = {self._family(anchor): {}}
        for item, each, score in zip(hashes, self._records(hashes), entries["score"], strict=True):
            if is_servable(each, now.timestamp()):
                items.setdefault(self._family(item), _entry(each, score, source) | because)
        return {"items": list(items.values())[1 : n + 1], "fallback": fallback, "versions": self._versions()}

    def recommend(self, user_id: str, n: int, now: datetime) -> Json:
        """The blend of the lists of the user's strongest items, filled up from the popular lists."""
        _check_count(n)
        [owner] = self.store.get(self.manifest.version, Shelf.ALIASES, [user_id])
        person = owner.decode() if owner else user_id
        [history] = self._scored(Shelf.HISTORIES, [person])
        [record] = self.store.get(self.manifest.version, Shelf.PEOPLE, [person])
        [overflow] = self.store.get(self.manifest.version, Shelf.OVERFLOWS, [person])
        items = self._best(person, history, overflow or b"", json.loads(record or "{}").get("fallbacks", {}), n, now)
        return {
            "request_id": None,  # nothing is logged as served
            "items": items,
            "cursor": None,
            "fallback": all(item["source"].startswith(OVERALL) for item in items),
            "degraded": False,
            "arms": {},
            "versions": self._versions(),
        }

    def _best(
        self,
        person: str,
        history: NDArray[np.void],
        overflow: bytes,
        fallbacks: dict[str, float],
        n: int,
        now: datetime,
    ) -> list[Json]:
        weights = {name: weight for name, weight in self.manifest.lists if weight}
        anchors = history["item"][history["score"] > 0][: self.manifest.anchors]
        own = {f"{name}:{id_hash(person)}": weight for name, weight in self.manifest.personal if weight}
        names = [*(f"{name}:{anchor}" for anchor in anchors for name in weights), *own, *fallbacks, f"{OVERALL}:"]
        personal = len(anchors) * len(weights)
        lists = self._scored(Shelf.LISTS, names)
        hashes = np.unique(np.concatenate([each["item"] for each in [history, *lists]]))
        row_of = np.full((len(hashes), len(weights)), -1)
        row_of[np.searchsorted(hashes, anchors)] = np.arange(personal).reshape(len(anchors), len(weights))
        servable = ~holds_each(overflow, hashes)
        of_items, overall = np.array([*weights.values()], float), len(names) - 1
        sources = Sources(_rows(lists, hashes), row_of, of_items, overall, servable, self.manifest.popular)
        theirs = Rows.of([len(own)], personal + np.arange(len(own)), list(own.values()))
        spare = Rows.of([len(fallbacks)], np.arange(personal + len(own), overall), list(fallbacks.values()))
        # Only the records of the winners are read. If some may not be served, look further down, then blend again.
        depth = n
        while True:
            items, scores, rows = (
                each[0] for each in blend(_rows([history], hashes), theirs, spare, sources, len(anchors), depth)
            )
            items = items[items >= 0]
            records = self._records(hashes[items].tolist())
            servable[items] = [is_servable(record, now.timestamp()) for record in records]
            if servable[items[:n]].all():
                break
            depth = min(4 * depth, 4 * MAX_ITEMS)
        reasons = [names[row].split(":", 1) for row in rows[: min(n, len(items))]]
        return [
            _entry(record, score, source) | self._because(source, key)
            for record, score, (source, key) in zip(records, scores, reasons, strict=False)
        ]

    def _because(self, source: str, key: str) -> Json:
        if source.startswith(OVERALL):
            return {"because": key or None, "because_title": None}
        if source in dict(self.manifest.personal):
            return {"because": None, "because_title": None}
        [anchor] = self._records([int(key)])
        return {"because": anchor["item_id"], "because_title": anchor.get("title")}

    def _family(self, item: int) -> int:
        return self._originals.get(item, item)

    @cached_property
    def _originals(self) -> dict[int, int]:
        [entries] = self._scored(Shelf.LISTS, [COPIES])
        originals = entries["item"][entries["score"] > 0][entries["score"].cumsum(dtype=np.int64) - 1]
        return dict(zip(entries["item"].tolist(), originals.tolist(), strict=True))

    def _records(self, hashes: Sequence[int]) -> list[Json]:
        return known_records(self.store, self.manifest.version, hashes, lambda: self._live_tables)

    @cached_property
    def _live_lists(self) -> list[str]:
        return self._live_tables.lists if self._live_tables else []

    @cached_property
    def _live_tables(self) -> RedisTables | None:
        from freshfeed.state.progress import read_progress  # it loads Kafka's client, and most answers need neither

        progress = read_progress(self.store)
        return RedisTables(self.store, progress.epoch, progress.shards) if progress else None

    def _scored(self, shelf: Shelf, fields: Sequence[str]) -> list[NDArray[np.void]]:
        return [
            np.frombuffer(packed or b"", SCORED_ITEM) for packed in self.store.get(self.manifest.version, shelf, fields)
        ]

    def _versions(self) -> Json:
        return {"lists": self.manifest.version, "day": self.manifest.day}


def _check_count(n: int) -> None:
    if not 1 <= n <= MAX_ITEMS:
        raise FreshfeedError(f"n must be from 1 to {MAX_ITEMS:,}, not {n}.")


def _rows(lists: Sequence[NDArray[np.void]], hashes: NDArray[np.int64]) -> Rows:
    entries = np.concatenate(lists)
    return Rows.of([len(each) for each in lists], np.searchsorted(hashes, entries["item"]), entries["score"])


def _entry(record: Json, score: float, source: str) -> Json:
    return {
        "item_id": record["item_id"],
        "title": record.get("title"),
        "score": float(f"{score:.7g}"),
        "source": source,
    }
