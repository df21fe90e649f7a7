"""The funnel's inputs, built in memory by the same functions that a server uses."""

from datetime import UTC, datetime

import pyarrow as pa

from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.feed import funnel
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query, World
from freshfeed.feed.rules import Rule, Rulebook
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.entries import entries_of
from freshfeed.live.hot_lists import HotLists, write_hot_lists
from freshfeed.live.person import Person
from freshfeed.live.pool import POOL_SCHEMA, Pool, batch_of
from freshfeed.live.user import UserState

NOW = 1_700_000_000.0
DAY = 86_400


class Site:
    """`lists` maps an anchor to its neighbours, best first. The items' popularity falls with their place."""

    def __init__(self, items, lists=None, rules=(), whole=True, **config):
        self.settings = Settings(**config)
        records = [
            {"hash": id_hash(item["item_id"]), "popularity": len(items) - at} | item for at, item in enumerate(items)
        ]
        self.pool = Pool(
            pa.Table.from_pylist([each | {"priority": each["popularity"]} for each in records], POOL_SCHEMA),
            self.settings.vector_names,
        )
        self.writer = self.pool.write(self.settings.index, NOW)
        self.items = Items(self.writer.arrays, list(self.settings.index.orders), is_whole=True)
        rows = [
            {
                "list": "list",
                "anchor": id_hash(anchor),
                "items": list(map(id_hash, others)),
                "scores": [1 / (5 + at) for at in range(len(others))],
            }
            for anchor, others in (lists or {}).items()
        ]
        batches = [pa.RecordBatch.from_pylist(rows)] if rows else []
        arrays, blocks = (
            write_hot_lists(batches, len(rows), sum(len(row["items"]) for row in rows)),
            BlockWriter(0).table,
        )
        for array in (*arrays.values(), blocks):
            array.flags.writeable = False
        hot = HotLists(**arrays, whole={"list"} if whole else ())
        self.world = World(
            self.settings, self.items, hot, {"list": 1}, blocks, Rulebook([Rule(**rule) for rule in rules])
        )
        self.plans = Plans(self.settings)

    def write(self, *writes):
        self.writer.put(batch_of(self.pool.merge({"updated_at": NOW} | each for each in writes)), NOW)

    def person(self, *events, **more):
        """An event is a type and an item, then perhaps other fields. They are a second apart, and end now."""
        entries = []
        for at, (kind, item_id, *fields) in enumerate(events):
            event = {"type": kind, "item_id": item_id, "time": datetime.fromtimestamp(NOW - len(events) + at, UTC)}
            entries.append(entries_of(event | (fields[0] if fields else {}), self.items, self.settings.feedback, NOW))
        return Person(("reader",), UserState().with_entries(b"".join(entries)), **more)

    def page(self, person=None, now=NOW, arm=None, trace=None, **more):
        query = Query(person or Person(), self.plans.plan(more.get("scene", HOME), None, arm), now, **more)
        scope, needs = funnel.prepare(query, self.world)
        return funnel.page(scope, funnel.rank(scope, needs, trace or funnel.Trace()), explain=True).items

    def ids(self, *arguments, **more):
        return [item["item_id"] for item in self.page(*arguments, **more)]
