"""The near-line refresh of the built lists on a simulated site."""

from collections import deque
from collections.abc import Sequence

import numpy as np

from freshfeed.backtest.history import Night
from freshfeed.builder.refresh import Refresher
from freshfeed.config import Settings
from freshfeed.incremental.tables import LISTS, Keys, Records, Tables, Write, joined
from freshfeed.live.copies import NO_COPIES, ring_of
from freshfeed.live.hashing import find_each, within
from freshfeed.live.hot_lists import HotLists, salt_of
from freshfeed.store import SCORED_ITEM, refreshed_list


class NearLine:
    """For one night's version, which `version` tells from the others."""

    def __init__(self, night: Night | None, version: str, settings: Settings, lists: HotLists, tables: Tables) -> None:
        self._version, self._lists, self._tables, self._live_names = version, lists, tables, settings.stream.lists
        self._refresher = Refresher(night.builder, settings) if night and night.builder else None
        self._coming = deque(night.later_items if night else ())
        names = self._refresher.builder.models if self._refresher else ()
        self.salts = {name: salt_of(refreshed_list(name, version)) for name in names}
        self.copies = ring_of(self._refresher.families) if self._refresher else NO_COPIES
        self._written: dict[str, dict[int, bytes]] = {}

    @property
    def written(self) -> list[Write]:
        """All that `step` has returned, as it stands."""
        return [Write(table, np.array(list(own)), list(own.values())) for table, own in self._written.items()]

    def step(self, counters: Sequence[Write], now: float, seconds: float) -> list[Write]:
        """Returns the rebuilt lists, as the stream announces them."""
        if not (refresher := self._refresher):
            return []
        items = []
        while self._coming and self._coming[0]["published_at"] <= now:
            items.append(self._coming.popleft())
        if items:
            families = refresher.families
            refresher.add(items, now)
            self.copies = self.copies if refresher.families is families else ring_of(refresher.families)
        if refresher.follows_counts:
            refresher.count(counters, now)
        writes = refresher.cycle(self._lookup, now, seconds)
        writes = [each._replace(table=LISTS + refreshed_list(each.table, self._version)) for each in writes]
        for table, anchors, values in writes:
            self._written.setdefault(table, {}).update(zip(anchors.tolist(), values, strict=True))
        return writes

    def _lookup(self, name: str, anchors: Keys) -> tuple[Records, Keys]:
        if name in self._live_names:
            return joined(self._tables.get(LISTS + name, anchors), SCORED_ITEM)
        spans = find_each(self._lists.span_of, anchors ^ salt_of(name)).tolist()
        return joined([within(self._lists.entries, span).tobytes() for span in spans], SCORED_ITEM)
