"""Keeping the built lists current: it takes in new items and counts, and rebuilds the lists that they touch."""

import threading
import time
from contextlib import closing
from datetime import UTC, datetime
from functools import partial, reduce
from operator import or_
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow.compute as pc
from confluent_kafka import OFFSET_BEGINNING, Consumer, TopicPartition

from freshfeed import lake_format
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.eventlog import TIMEOUT_SECONDS, Topic
from freshfeed.events import ITEMS, id_hash
from freshfeed.incremental.refresh import MAX_CYCLE_SECONDS
from freshfeed.live.records import in_seconds
from freshfeed.live.user import DAY
from freshfeed.serve.changes import Change
from freshfeed.serve.keepers import item_writes
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.state.built_lists import put_refreshed, read_lists
from freshfeed.state.change_feed import FeedReader
from freshfeed.state.progress import read_progress
from freshfeed.state.shards import RedisTables
from freshfeed.store import COPIES, Shelf
from freshfeed.stream.lease import Lease

if TYPE_CHECKING:
    from freshfeed.builder.refresh import Refresher

WRITER = "stream:built"
CYCLE_SECONDS, LAKE_SECONDS, RETRY_SECONDS = 0.25, 2, 8
_BATCH = 5000  # items


class NearLine:
    """It keeps nothing: after any trouble, it starts again from the published builder, the lake and the topic."""

    def __init__(self, settings: Settings, say: Say = print) -> None:
        self._settings, self._say, self._last_word = settings, say, ""
        self._store, self._log, self._lake = open_store(settings), open_log(settings), LakeReader(settings)
        self._writer = Lease(self._store, WRITER)

    def follow(self, stopping: threading.Event) -> None:
        while not stopping.is_set():
            try:
                if (stamp := self._published()) and self._store.holds(stamp["version"]):
                    with self._writer.held(0) as is_writer:
                        if is_writer:
                            self._run(stamp, stopping)
            except Exception as error:  # the night's lists keep serving, and the other queries must go on
                if self._last_word != (words := f"The refresh of the built lists starts again. {error}"):
                    self._say(words)
                self._last_word = words
                stopping.wait(RETRY_SECONDS)
            stopping.wait(LAKE_SECONDS)

    def _published(self) -> dict[str, Any] | None:
        """Its stamp, if it has built lists and no rollback holds it."""
        stamp = published.stamp if (published := self._lake.open(lake_format.PUBLISHED)) else {}
        return stamp if lake_format.BUILDER in stamp.get("files", ()) and not stamp.get("held") else None

    def _run(self, stamp: dict[str, Any], stopping: threading.Event) -> None:
        """Until the version is replaced or refilled."""
        from freshfeed.builder.files import read_builder  # FAISS takes memory, and many logs have no content
        from freshfeed.builder.refresh import Refresher

        store, version, name = self._store, stamp["version"], self._name_of(lake_format.PUBLISHED)
        refresher = Refresher(read_builder(self._lake.file(stamp, lake_format.BUILDER)), self._settings)
        feeds: dict[str, FeedReader] = {}
        pool, copies, looked, cycled = None, refresher.families, 0.0, time.time()
        with closing(self._consumer()) as consumer:
            while not stopping.is_set():
                if (now := time.time()) > looked + LAKE_SECONDS:
                    if self._name_of(lake_format.PUBLISHED) != name or self._writer.is_anothers:
                        return
                    if pool != (pool := self._name_of(lake_format.POOL)):  # which an import of items writes
                        self._add_stored(refresher, now)
                    looked = time.time()
                messages = [each for each in consumer.consume(_BATCH, CYCLE_SECONDS) if not each.error()]
                refresher.add(item_writes(Change(each.key() or b"", each.value() or b"") for each in messages), now)
                progress, now = read_progress(store), time.time()
                tables = RedisTables(store, progress.epoch, progress.shards) if progress else None
                if tables and refresher.follows_counts:
                    feeds = {tables.epoch: feeds.get(tables.epoch) or FeedReader(store, tables.epoch)}
                    refresher.count(feeds[tables.epoch].read(), now)
                lookup = partial(read_lists, store, version, tables, list(self._settings.stream.lists))
                writes, cycled = refresher.cycle(lookup, now, min(now - cycled, MAX_CYCLE_SECONDS)), now
                if not store.holds(version):
                    return
                if copies is not refresher.families:
                    store.put(version, Shelf.LISTS, [(COPIES.encode(), (copies := refresher.families).tobytes())])
                put_refreshed(store, version, tables.epoch if tables else None, writes)

    def _name_of(self, table: str) -> str:
        return snapshot.name if (snapshot := self._lake.open(table)) else ""

    def _consumer(self) -> Consumer:
        """From where the archive has got to. It is asked before the lake is read, so nothing falls between the two."""
        log, archived = self._log, self._lake.open(lake_format.ARCHIVED)
        topic_id, offsets = (archived.stamp if archived else {}).get(Topic.CHANGES.value, ("", [0]))
        log.ensure_topics(TIMEOUT_SECONDS)
        offset = offsets[0] if topic_id == log.topic_id(Topic.CHANGES, TIMEOUT_SECONDS) else OFFSET_BEGINNING
        consumer = log.consumer("lists")
        consumer.assign([TopicPartition(log.name(Topic.CHANGES), 0, offset)])
        return consumer

    def _add_stored(self, refresher: "Refresher", now: float) -> None:
        """The lake's items that the night did not have. If it had no room for all, only the last day's."""
        from freshfeed.builder.refresh import CONTENT_FIELDS

        if not (items := self._lake.open(lake_format.ITEMS)):
            return
        stored, wanted = items.table.to_pyarrow_dataset(), []
        may_be_new = reduce(or_, [pc.field(name).is_valid() for name in CONTENT_FIELDS])
        if refresher.is_cut:
            may_be_new &= pc.field("published_at") >= datetime.fromtimestamp(now - DAY, UTC)
        for batch in stored.to_batches(columns=["item_id"], filter=may_be_new):
            hashes = np.array(list(map(id_hash, batch["item_id"].to_pylist())), np.int64)
            wanted += batch["item_id"].filter(refresher.is_new(hashes)).to_pylist()
        if wanted := wanted[: refresher.room]:
            rows = stored.to_table(list(ITEMS.forms), pc.field("item_id").isin(wanted)).combine_chunks()
            for batch in rows.to_batches(_BATCH):
                records = map(in_seconds, batch.to_pylist())
                refresher.add((each | {"updated_at": each["updated_at"] or 0} for each in records), now)
