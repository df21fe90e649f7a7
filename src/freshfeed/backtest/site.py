"""The shared state of a simulated site: what the stream keeps in Redis, and what a loader makes of it."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from freshfeed.backtest.history import Night
from freshfeed.backtest.near_line import NearLine
from freshfeed.config import Feedback, Settings
from freshfeed.feed.query import World
from freshfeed.feed.rules import Rulebook
from freshfeed.incremental.refresh import Cycle, run_cycle
from freshfeed.incremental.signal_writer import SignalWriter
from freshfeed.incremental.signals import viewed
from freshfeed.incremental.steps import Activity, UserStep, item_step
from freshfeed.incremental.tables import NAMES, MemoryTables, Write
from freshfeed.incremental.trail import Stamp
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.catalogue_writer import in_memory
from freshfeed.live.entries import Event, author_key
from freshfeed.live.hashing import read_only
from freshfeed.live.hot_lists import HotLists, write_hot_lists
from freshfeed.live.labels import text_key
from freshfeed.live.pool import POOL_SCHEMA, Pool, batch_of
from freshfeed.similarity.blend import BY_GROUP

# Items join the catalogue this long before their time, in fewer and larger writes. The gate holds them back until then.
_AHEAD_SECONDS = 600
_FIELDS = [name for name in POOL_SCHEMA.names if name not in ("popularity", "priority")]


class Site:
    def __init__(self, settings: Settings, catalogue: pa.Table, groups: Mapping[str, str], feedback: Feedback) -> None:
        """`feedback` holds until the first night."""
        self._settings, self._groups, self.feedback = settings, groups, feedback
        times = catalogue["published_at"].fill_null(-np.inf).to_numpy()
        order = np.lexsort((catalogue["hash"].to_numpy(), times))
        self._catalogue, self._times = catalogue.take(order), times[order]
        self._listed = set(catalogue["hash"].to_pylist())
        self._tables, self._signals = MemoryTables(), SignalWriter(self._settings)
        self._likes: dict[str, bytes] = {}
        self._blocks, self._rules = BlockWriter(0), Rulebook()
        self._batch, self._clock, self._cycled, self._liked, self._published = 0, 0.0, 0.0, 0, 0
        self.world: World

    def wake(self, night: Night | None, now: float) -> None:
        """Switch to a night's version, or to the bare catalogue."""
        self._published = int(np.searchsorted(self._times, now + _AHEAD_SECONDS))
        stats = night.stats if night else POOL_SCHEMA.empty_table()
        self._pool = Pool(_pool_of(self._catalogue, self._published, stats), self._settings.vector_names)
        self._liked = 0
        batches = night.lists.to_batches() if night else []
        entries = sum(len(batch["scores"].flatten()) for batch in batches)
        lists = read_only(write_hot_lists(batches, sum(map(len, batches)), entries))
        self._lists = HotLists(**lists, whole={*self._settings.lists, BY_GROUP})
        self._near_line = NearLine(night, str(now), self._settings, self._lists, self._tables)
        self._sequences = night.sequences if night else {}
        self.feedback = night.feedback if night else self.feedback
        self._build(now)
        self._add_stubs(now)

    def publish_items(self, now: float) -> None:
        if self._published == len(self._times) or self._times[self._published] > now:
            return
        end = int(np.searchsorted(self._times, now + _AHEAD_SECONDS))
        writes = self._catalogue.slice(self._published, end - self._published).select(_FIELDS).to_pylist()
        batch = batch_of(self._pool.merge(each | {"updated_at": each["published_at"]} for each in writes))
        self._published = end
        if self._writer.has_room(batch):
            self._writer.put(batch, now)
        else:
            self._build(now)

    def block(self, event: Event) -> None:
        """Takes a block or a follow."""
        if author := author_key(event, self.world.items):
            if not self._blocks.has_room(1):
                self._blocks = self._blocks.grown(1, in_memory)
                self._show()
            word = [
                text_key(event["user_id"]),
                author,
                round(event["time"].timestamp() * 1e6),
                event["type"] == "block",
            ]
            self._blocks.put(*np.array(word, np.int64)[:, None])

    def step(self, events: Sequence[Event], now: float) -> None:
        """One batch of the live query, and its cycle of the refresh."""
        settings, items = self._settings, self.world.items
        counted, copies = self._apply(events, now) if events else [], self._near_line.copies
        cycle = Cycle([0], now, self._clock, max(now - self._cycled, 0.01))
        writes, _ = run_cycle(self._tables, cycle, settings, items.born_of)
        self._tables.commit(writes)
        self._signals.put([*writes, *self._near_line.step(counted, now, cycle.seconds)])
        self._cycled = now
        if copies is not self._near_line.copies:
            self._show()
        if self._signals.is_outgrown:
            self._reload(now)
        self._add_stubs(now)

    def _apply(self, events: Sequence[Event], now: float) -> list[Write]:
        config, self._batch = self._settings.stream, self._batch + 1
        activity: dict[str, Activity] = defaultdict(lambda: Activity([], []))
        for event in events:
            activity[event["device"]].events.append((event, now))
        step = UserStep(config, self.feedback, self.world.items, Stamp(1, self._batch), self._settings.counted_types)
        for user_id, own in activity.items():
            step.add(user_id, own, None, self._groups.get(user_id, ""))  # the lake holds no event twice
        changes, likes = step.finish(
            list(map(self._likes.get, step.judges)), self._tables, self.world.items.categories_of
        )
        self._likes |= likes
        changes = changes._replace(clock=max(changes.clock, self._clock))
        writes, self._clock = item_step(self._tables, changes, config), changes.clock
        self._tables.commit(writes)
        self._signals.put(writes)
        return writes

    def _reload(self, now: float) -> None:
        """With room for every list, since there is no Redis to fall back on."""
        while not (
            signals := SignalWriter.load(self._tables, self._settings, now, self.world.items.born_of)
        ).has_all_lists:
            pool = self._settings.pool
            pool = pool.model_copy(update={"live_lists_mb": 2 * pool.live_lists_mb + 1, "counters": 2 * pool.counters})
            self._settings = self._settings.model_copy(update={"pool": pool})
        signals.put(self._near_line.written)
        self._signals, self._liked = signals, 0
        self._show()

    def _add_stubs(self, now: float) -> None:
        liked, self._liked = self._signals.liked(self._liked)
        liked = liked[[item not in self._listed for item in liked.tolist()]]  # those come when they are published
        if len(liked) and len(unknown := self._pool.unknown(liked, self._writer)):
            item_ids = [name.decode() for name in self._tables.get(NAMES, unknown) if name]
            self._pool.add_stubs(item_ids)
            if not self._writer.put_stubs(item_ids):
                self._build(now)

    def _build(self, now: float) -> None:
        self._writer = self._pool.write(self._settings.index, now)
        self._show()

    def _show(self) -> None:
        settings = self._settings
        items = Items(self._writer.arrays, list(settings.index.orders), is_whole=True)
        weights = {name: each.weight for name, each in settings.lists.items() if not each.is_personal}
        [blocks] = read_only({"": self._blocks.table}).values()
        live = viewed(self._signals.arrays, self._signals.whole)
        self.world = replace(
            World(settings, items, self._lists, weights, blocks, self._rules, *live),
            personal_weights={name: each.weight for name, each in settings.lists.items() if each.is_personal},
            refreshed=self._near_line.salts,
            copies=self._near_line.copies,
            sequences=self._sequences,
        )


def _pool_of(catalogue: pa.Table, published: int, stats: pa.Table) -> pa.Table:
    """The items that are published, with their statistics; and those that only the log has named."""
    items = catalogue.slice(0, published)
    places = pc.index_in(items["hash"], stats["hash"].combine_chunks())
    for name in ("popularity", "priority"):
        items = items.set_column(POOL_SCHEMA.get_field_index(name), name, stats[name].take(places).fill_null(0))
    unlisted = stats.filter(pc.invert(pc.is_in(stats["hash"], catalogue["hash"].combine_chunks())))
    return pa.concat_tables([items, unlisted])
