"""Keeping the published version in Redis, since the live query reads items' facts and users' groups from it."""

from typing import Any

from pyspark.sql import SparkSession

from freshfeed import lake_format
from freshfeed.batch.restore import needs_restore, restore
from freshfeed.batch.shelves import refresh_items
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.events import UNPUBLISHED
from freshfeed.lake import Lake
from freshfeed.serve.forgetting import stored
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.state.erasures import mend
from freshfeed.state.tombstones import registered
from freshfeed.store import Shelf, Store
from freshfeed.stream.lease import Lease

_SHELVED = "pool"  # no item's field, since those are numbers


class PublishedKeeper:
    def __init__(self, spark: SparkSession, settings: Settings, store: Store, rebuilding: Lease, say: Say) -> None:
        self._spark, self._settings, self._store, self._rebuilding, self._say = spark, settings, store, rebuilding, say
        self._reader = LakeReader(settings)
        self._mended = "", 0  # the table of erasures, and the size of Redis's register, when they last agreed

    def keep(self) -> dict[str, Any]:
        """Refill what Redis lacks, and return the published stamp. It is cheap while nothing is lacking."""
        self._keep_out_the_forgotten()
        store, published = self._store, self._reader.open(lake_format.PUBLISHED)
        stamp = published.stamp if published else {}
        if needs_restore(store, stamp):
            with self._rebuilding.held(0) as is_ours:
                if is_ours:
                    restore(self._spark, self._settings, self._say)
        [shelved] = store.get(UNPUBLISHED, Shelf.ITEMS, [_SHELVED])
        if stamp and shelved:
            store.discard(UNPUBLISHED, finished=True)
        elif not stamp and shelved != (name := self._pool_name()):  # there is no version yet, but there may be items
            refresh_items(Lake(self._spark, self._settings), store, UNPUBLISHED)
            store.put(UNPUBLISHED, Shelf.ITEMS, [(_SHELVED.encode(), name)])
        return stamp

    def _keep_out_the_forgotten(self) -> None:
        """A Redis that has gone back has them again, and lacks the marks that stop the stream's writes."""
        if not (table := self._reader.open(lake_format.ERASURES)):
            return
        (name, before), count = self._mended, registered(self._store)
        if table.name != name or count < before:
            mend(self._store, self._settings, stored(table, only_pending=0 < before <= count))
        self._mended = table.name, registered(self._store)

    def _pool_name(self) -> bytes:
        """Changes with each import of items."""
        pool = self._reader.open(lake_format.POOL)
        return (pool.name if pool else "none").encode()
