"""The loader's keeper of near-duplicates. The night and the near-line refresh both write them to one entry in Redis."""

from contextlib import suppress

import numpy as np
import redis

from freshfeed.live.copies import ring_of
from freshfeed.serve.keepers import NewDraft
from freshfeed.serve.shared import Part
from freshfeed.store import COPIES, SCORED_ITEM, Shelf, Store


class CopyKeeper:
    """While Redis is down, those in memory stay."""

    def __init__(self, store: Store, new_draft: NewDraft) -> None:
        self._store, self._new_draft = store, new_draft
        self._seen: tuple[str | None, object] = None, 0
        self._share(b"")

    def refresh(self, version: str | None) -> None:
        """Within a version the entry grows, so its length tells a change."""
        with suppress(redis.RedisError):
            if version and self._store.holds(version):
                key, field = self._store.address(version, Shelf.LISTS, COPIES)
                size = self._store.client.hstrlen(key, field.decode())
                if (version, size) != self._seen and (size or self._seen[1]):
                    self._share(self._store.get(version, Shelf.LISTS, [COPIES])[0] or b"")
                self._seen = version, size

    def _share(self, packed: bytes) -> None:
        draft = self._new_draft(Part.COPIES)
        ring_of(np.frombuffer(packed, SCORED_ITEM), draft.allocate)
        draft.share()
