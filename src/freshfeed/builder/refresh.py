"""The near-line refresh of the built lists: new items first, then the anchors with the strongest claim."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from freshfeed.builder.build import BATCH, Builder, Lookup
from freshfeed.builder.copies import family_entries, join_families
from freshfeed.builder.facts import CONTENT, Described
from freshfeed.builder.library import NEAR
from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.incremental.counters import COUNTER, FANS, IMPRESSIONS, LONG_TERM, OVERALL
from freshfeed.incremental.tables import COUNTS, Write, split
from freshfeed.live.cells import Cells, cells_of, merged, record_of
from freshfeed.live.hashing import Keys, Records
from freshfeed.live.user import DAY
from freshfeed.store import SCORED_ITEM

CONTENT_FIELDS = ("title", "text", "tags", "vectors")
_TOUCHED = 20  # a new item's nearest neighbours by each vector, whose lists it may enter
_NEW, _DUE = 2, 1


class Refresher:
    """An edit to an item that had content at night waits for the next night. A takedown is the gate's business."""

    def __init__(self, builder: Builder, settings: Settings) -> None:
        self.builder, self._settings, library = builder, settings, builder.library
        self._at_night, self._written = len(library), dict[str, Cells]()
        self._due, self._last = np.zeros(len(library), np.int8), np.full(len(library), -np.inf)
        self.families = family_entries(library)  # replaced when it changes
        # Then an item that it lacks may be an old one, and a sync of those must not take the room of the new.
        self.is_cut = len(library) >= settings.building.max_items
        # Only these change with the counters.
        self.follows_counts = any(
            models.attractiveness or set(builder.sources(name)) & settings.stream.lists.keys()
            for name, models in builder.models.items()
        )

    @property
    def room(self) -> int:
        """For new items, until the next night."""
        return self._at_night + self._settings.building.max_items - len(self.builder.library)

    def is_new(self, hashes: Keys) -> Records:
        """Whether the night knew no content of each."""
        library = self.builder.library
        rows = library.rows_of(hashes)
        has_content = np.any([library.has(name, rows) for name in library.encoder.names], axis=0)
        return np.asarray((rows < 0) | (rows >= self._at_night) | ~has_content)

    def add(self, writes: Iterable[Mapping[str, Any]], now: float) -> None:
        """Takes writes to items, with times in Unix seconds."""
        writes, changed = list(writes), dict[str, dict[str, Any]]()
        hashes = np.array([id_hash(write["item_id"]) for write in writes], np.int64)
        for write, is_new in zip(writes, self.is_new(hashes), strict=True):
            if is_new and len(changed) < self.room:
                before = self._written.get(write["item_id"], {"born": (-np.inf, now)})
                cells = self._written[write["item_id"]] = merged(before, cells_of(write, {}, write["updated_at"]))
                record = _content(cells)
                is_old = self.is_cut and record["born"] < now - DAY
                if not is_old and record != _content(before) and any(record[name] for name in CONTENT_FIELDS):
                    changed[write["item_id"]] = record
        if changed:
            self._join(self.builder.library.add(Described(pa.Table.from_pylist(list(changed.values()), CONTENT))), now)

    def count(self, writes: Iterable[Write], now: float) -> None:
        """Takes any writes of the stream. Its counters know only the last days, so they never lower the night's."""
        library, packed = self.builder.library, (b"".join(values) for table, _, values in writes if table == COUNTS)
        counters = np.frombuffer(b"".join(packed), COUNTER)
        rows = library.rows_of(counters["item"])
        is_known = (rows >= 0) & (counters["slice"] == OVERALL)
        rows, sums = rows[is_known], counters["sums"][is_known][:, :, LONG_TERM]
        for name, kind in (("fans", FANS), ("impressions", IMPRESSIONS)):
            library.facts[name][rows] = np.maximum(library.facts[name][rows], sums[:, kind])
        rested = rows[now - self._last[rows] >= self._settings.building.rest_seconds]
        self._due[rested] = np.maximum(self._due[rested], _DUE)

    def cycle(self, lookup: Lookup, now: float, seconds: float) -> list[Write]:
        """Rebuild as many anchors as so many seconds' budget allows. Each write is named for its list."""
        settings, library, waiting = self._settings, self.builder.library, np.flatnonzero(self._due)
        facts = library.facts[["born", "impressions", "fans"]][waiting]
        hours = np.nan_to_num((now - facts["born"]) / 3600, nan=np.inf).clip(0)
        waited = np.minimum(now - self._last[waiting], settings.stream.refresh.cap_seconds)
        claims = settings.pool.priority(hours, facts["impressions"], facts["fans"]) * waited
        anchors = waiting[
            np.lexsort((-claims, -self._due[waiting]))[: math.ceil(settings.building.per_second * seconds)]
        ]
        writes = []
        for some in np.split(anchors, range(BATCH, len(anchors), BATCH)) if len(anchors) else ():
            for name in library.lists:
                lists = self.builder.build(name, some, lookup, now)
                entries = np.empty(len(lists.columns), SCORED_ITEM)
                entries["item"], entries["score"] = library.facts["hash"][lists.columns], lists.values
                writes.append(Write(name, library.facts["hash"][some], split(entries, lists.offsets)))
        self._due[anchors], self._last[anchors] = 0, now
        return writes

    def _join(self, rows: Keys, now: float) -> None:
        library = self.builder.library
        self._due = np.append(self._due, np.full(len(rows), _NEW, np.int8))
        self._last = np.append(self._last, np.full(len(rows), -np.inf))
        if self.builder.copy_limits is not None:
            join_families(library, rows, self.builder.copy_limits)
            if not np.array_equal(entries := family_entries(library), self.families):
                self.families = entries
        for name in library.encoder.names:
            cosines, near = library.index(name, NEAR, now).search(library.vectors(name, rows), _TOUCHED)
            np.maximum.at(self._due, near[(near >= 0) & (cosines > 0)], _DUE)
        self._due[library.facts["until"] == -np.inf] = 0


def _content(cells: Cells) -> dict[str, Any]:
    record = record_of(cells)
    times = {
        "born": record.get("published_at", record["born"]),
        "until": 0 if record.get("hidden") else record.get("expires_at"),
    }
    return {name: record.get(name) for name in CONTENT.names} | times
