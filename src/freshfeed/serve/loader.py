"""A host's loader, the only writer of the shared arrays. It follows the lake's versions and the topic of changes."""

import logging
import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import redis

from freshfeed import lake_format
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Log
from freshfeed.live.pool import Pool
from freshfeed.models.packing import unpacked
from freshfeed.serve import shared
from freshfeed.serve.changes import FILE_NAME, Change, ChangeCopy, Mark, Tail
from freshfeed.serve.copy_keeper import CopyKeeper
from freshfeed.serve.forgotten import ForgottenKeeper
from freshfeed.serve.item_mirror import ItemMirror
from freshfeed.serve.keepers import BlockKeeper, ItemKeeper, RuleKeeper, draft_lists, item_writes
from freshfeed.serve.lake_reader import LakeReader, Snapshot
from freshfeed.serve.model_keeper import ModelKeeper
from freshfeed.serve.pool_table import pool_table
from freshfeed.serve.signal_keeper import SignalKeeper
from freshfeed.store import Store

LAKE_SECONDS, RETRY_SECONDS, MIRROR_SECONDS = 0.5, 10, 0.1
logger = logging.getLogger(__name__)


class Loader:
    """A new version is built beside the old one, which keeps taking changes; `_lock` is held only for the switch."""

    def __init__(self, settings: Settings, folder: Path, log: Log, store: Store) -> None:
        self._settings, self._log = settings, log
        self._lake, self._mirror = LakeReader(settings), ItemMirror(store)
        self._copy = ChangeCopy(folder.parent / FILE_NAME)
        sharer = shared.Sharer(folder)
        self._board, self._new_draft = sharer.board, sharer.draft
        self._lock = threading.Lock()
        self._rules = RuleKeeper(self._new_draft)
        self._signals = SignalKeeper(settings, store, self._new_draft, lambda items: self._items.items.born_of(items))
        self._models = ModelKeeper(settings, self._lake, store, self._new_draft)
        self._copies = CopyKeeper(store, self._new_draft)
        self._forgotten = ForgottenKeeper(self._lake, self._copy, self._new_draft)
        self._items: ItemKeeper
        self._blocks: BlockKeeper
        self._names: dict[str, str] = {}  # of the snapshots in use
        self._marks = {lake_format.POOL: Mark(), lake_format.PUBLISHED: Mark()}
        self._version: str | None = None
        self.stopping = threading.Event()

    def run(self, on_ready: Callable[[], None], on_failure: Callable[[], None]) -> None:
        """Until `stopping` is set. A server whose loader has failed must stop, since it would miss takedowns."""

        def guarded(loop: Callable[[], None]) -> None:
            try:
                loop()
            except Exception as error:
                logger.error("The loader failed: %s", error, exc_info=not isinstance(error, FreshfeedError))
                on_failure()

        def start() -> None:
            self._forgotten.start()
            self._refresh()
            self._models.refresh()
            self._refresh_copies()
            tail = Tail(self._log, self._copy, self._covered)
            refreshes = self._refresh, self._models.refresh, self._refresh_copies, self._forgotten.refresh
            watches = [partial(self._watch_lake, each) for each in refreshes]
            for loop in (*watches, self._follow_signals, partial(self._feed_mirror, tail)):
                threading.Thread(target=guarded, args=[loop], daemon=True).start()
            self._follow(tail, on_ready)

        guarded(start)

    @property
    def _covered(self) -> Mark:
        """How much of the topic is in both the pool and the night's version."""
        pool, night = self._marks.values()
        return min(pool, night) if pool.topic_id == night.topic_id else Mark()

    def _follow(self, tail: Tail, on_ready: Callable[[], None]) -> None:
        warned = False
        while not self.stopping.is_set():
            if changes := tail.poll():
                self._apply(changes, tail.position)
            self._board[shared.APPLIED] = tail.position.offset
            if self._board[shared.READY]:
                continue
            if self._has_caught_up(tail):
                self._board[shared.READY] = 1
                on_ready()
            if tail.end_at_connect is None and not warned:
                waiting = "" if self._board[shared.READY] else " Serving waits for it, since it may hold takedowns."
                logger.warning("%s Intake is refused until it answers.%s", tail.problem, waiting)
                warned = True
        tail.close()

    def _has_caught_up(self, tail: Tail) -> bool:
        if tail.end_at_connect is not None:
            return tail.position.offset >= tail.end_at_connect
        if (furthest := self._mirror.furthest()) is None:
            return bool(self._copy.format)
        return not furthest.offset or (furthest.topic_id == tail.position.topic_id and furthest <= tail.position)

    def _apply(self, changes: list[Change], end: Mark) -> None:
        self._forgotten.apply(changes)
        with self._lock:
            # The pool may hold the first of them already, and an import's later word on the same items.
            pool = self._marks[lake_format.POOL]
            new = end.offset - pool.offset if pool.topic_id == end.topic_id else len(changes)
            self._mirror.add(self._items.apply(changes[max(len(changes) - new, 0) :]))
            self._blocks.apply(changes, self._items.items)
            self._rules.apply(changes)

    def _feed_mirror(self, tail: Tail) -> None:
        while not self.stopping.wait(MIRROR_SECONDS):
            if self._board[shared.READY] and tail.end_at_connect is not None:
                self._mirror.flush(self._version, tail.position)

    def _follow_signals(self) -> None:
        """An item's first fan makes it servable, in each new catalogue again."""
        signals, problem = self._signals, ""
        known, liked = (self._items, signals.writer), 0
        while not self.stopping.is_set():
            try:
                signals.follow(self._version)
                keeper = self._items
                items, following = signals.writer.liked(liked if known == (keeper, signals.writer) else 0)
                if len(items := keeper.pool.unknown(items, keeper.writer)):
                    item_ids = signals.names(items)
                    with self._lock:
                        keeper.add_stubs(item_ids)
                known, liked = (keeper, signals.writer), following
            except (FreshfeedError, redis.RedisError) as error:
                if isinstance(error, FreshfeedError) and problem != (problem := str(error)):
                    logger.warning("The live signals stay as they are. %s", error)
                self.stopping.wait(1)

    def _watch_lake(self, refresh: Callable[[], None]) -> None:
        pause = LAKE_SECONDS
        while not self.stopping.wait(pause):
            try:
                refresh()
                pause = LAKE_SECONDS
            except Exception as error:  # the version in memory keeps serving
                logger.warning("Cannot load the lake's new version, and will try again: %s", error)
                pause = RETRY_SECONDS

    def _refresh_copies(self) -> None:
        self._copies.refresh(self._version)

    def _refresh(self) -> None:
        for name, load in ((lake_format.POOL, self._load_pool), (lake_format.PUBLISHED, self._load_night)):
            snapshot = self._lake.open(name)
            if name not in self._names or (snapshot and snapshot.name != self._names[name]):
                load(snapshot, snapshot.stamp if snapshot else {})
                self._names[name] = snapshot.name if snapshot else ""
                self._copy.trim(self._covered)
                pa.default_memory_pool().release_unused()

    def _load_pool(self, snapshot: Snapshot | None, stamp: dict[str, Any]) -> None:
        pool = Pool(pool_table(snapshot) if snapshot else None, self._settings.vector_names)
        mark, after = Mark(*stamp.get("changes", ())), 0
        for after, changes in self._copy.since(mark):  # noqa: B007
            pool.merge(item_writes(changes))
        if self._names:  # an imported takedown must not wait for the build
            with self._lock:
                self._items.writer.withdraw(pool.hidden)
        keeper = ItemKeeper(pool, str(snapshot.table.version()) if snapshot else "", self._settings, self._new_draft)
        with self._lock:
            for _, changes in self._copy.since(mark, after):
                keeper.apply(changes)
            keeper.share()
            self._items, self._marks[lake_format.POOL] = keeper, mark
            self._mirror.add(pool.edited())

    def _load_night(self, snapshot: Snapshot | None, stamp: dict[str, Any]) -> None:
        mark = Mark(*stamp.get("changes", ()))
        hot, blocked = (self._pinned(name, stamp) for name in (lake_format.HOT_LISTS, lake_format.BLOCKS))
        lists, blocks = draft_lists(hot, self._new_draft), BlockKeeper(blocked, self._new_draft)
        sequences = [name for name in stamp.get("files", ()) if name.startswith(lake_format.SEQUENCE)]
        for name in sequences:
            (lists.folder / name).mkdir()
            for part, array in unpacked(self._lake.file(stamp, name))[1].items():
                np.save(lists.folder / name / f"{part}.npy", array, allow_pickle=False)
        edits = self._lake.open(lake_format.EDITS)
        with self._lock:
            self._rules.load(edits)
            for _, changes in self._copy.since(mark):
                blocks.apply(changes, self._items.items)
                self._rules.apply(changes)
            self._rules.share()
            blocks.share()
            lists.share(
                versions={"lists": stamp["version"], "day": stamp["day"]} if stamp else {},
                weights=stamp.get("lists", []),
                personal=stamp.get("personal", []),
                sequences=[name.removeprefix(lake_format.SEQUENCE) for name in sequences],
                whole=hot.stamp["whole"] if hot else [],
                min_rating=stamp.get("min_rating"),
                held=bool(stamp.get("held")),
            )
            self._blocks, self._marks[lake_format.PUBLISHED], self._version = blocks, mark, stamp.get("version")
            self._mirror.add(self._items.pool.edited())

    def _pinned(self, name: str, stamp: dict[str, Any]) -> Snapshot | None:
        if (version := stamp.get("tables", {}).get(name)) is None:
            return None
        if snapshot := self._lake.open(name, version):
            return snapshot
        raise FreshfeedError(f"The table {name} of the published version is gone. Run `freshfeed nightly`.")
