"""The loader's keeper of the live signals: it loads them from Redis, then follows the stream's feed of changes."""

import time

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.incremental.refresh import BornOf
from freshfeed.incremental.signal_writer import SignalWriter
from freshfeed.incremental.tables import NAMES, Keys, Write
from freshfeed.serve.keepers import NewDraft
from freshfeed.serve.shared import Part
from freshfeed.state.built_lists import refreshed
from freshfeed.state.change_feed import FeedReader
from freshfeed.state.progress import Progress, read_progress
from freshfeed.state.shards import RedisTables
from freshfeed.store import Store

WAIT_SECONDS = 0.25
RECHOOSE_SECONDS = 600  # how often the lists in memory are chosen anew, if they do not all fit


class SignalKeeper:
    """While Redis is down or has no live state, the signals in memory stay as they are."""

    def __init__(self, settings: Settings, store: Store, new_draft: NewDraft, born_of: BornOf) -> None:
        self._settings, self._store, self._new_draft, self._born_of = settings, store, new_draft, born_of
        self._tables: _Tables | None = None
        self._loaded = 0.0
        self._version: str | None = None
        draft = new_draft(Part.SIGNALS)
        self.writer = SignalWriter(settings, 0, draft.allocate)
        draft.share(whole=self.writer.whole)

    def follow(self, version: str | None) -> None:
        """Takes what is new, and waits a moment for it. `version` is the published one that is being served."""
        if (progress := read_progress(self._store)) is None:
            time.sleep(WAIT_SECONDS)
            return
        if progress.half_lives != list(self._settings.stream.counters.half_lives_hours):
            raise FreshfeedError("The stream runs with other stream.counters.half_lives_hours than this server.")
        tables, writer = self._tables, self.writer
        is_due = not writer.has_all_lists and time.monotonic() > self._loaded + RECHOOSE_SECONDS
        is_due |= version != self._version and writer.has_refreshed  # the last version's lists only take up room
        self._version = version
        if not tables or tables.epoch != progress.epoch or tables.feed.has_missed or writer.is_outgrown or is_due:
            tables = self._load(progress)
        self.writer.put(tables.feed.read(WAIT_SECONDS))

    def names(self, items: Keys) -> list[str]:
        return [name.decode() for name in self._tables.get(NAMES, items) if name] if self._tables else []

    def _load(self, progress: Progress) -> "_Tables":
        draft, tables = self._new_draft(Part.SIGNALS), _Tables(self._store, progress)
        writer = SignalWriter.load(tables, self._settings, time.time(), self._born_of, draft.allocate)
        writer.put(list(refreshed(self._store, self._version)) if self._version else [])
        writer.put(tables.stop_saving())
        draft.share(whole=writer.whole, layout=[progress.epoch, progress.shards])
        self.writer, self._tables, self._loaded = writer, tables, time.monotonic()
        return tables


class _Tables(RedisTables):
    """Saves up the feed between the steps of a load, which may take longer than Redis keeps it."""

    def __init__(self, store: Store, progress: Progress) -> None:
        super().__init__(store, progress.epoch, progress.shards)
        self.feed = FeedReader(store, progress.epoch)
        self._saved: list[Write] | None = []

    def get(self, table: str, keys: Keys) -> list[bytes]:
        self._save()
        return super().get(table, keys)

    def scan(self, table: str, shard: int, cursor: int, count: int) -> tuple[int, list[bytes]]:
        self._save()
        return super().scan(table, shard, cursor, count)

    def stop_saving(self) -> list[Write]:
        saved, self._saved = self._saved, None
        return saved or []

    def _save(self) -> None:
        if self._saved is not None:
            self._saved += self.feed.read()
