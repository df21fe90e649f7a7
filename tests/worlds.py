"""The funnel's inputs, built in memory by the same functions that a server uses."""

import math
from collections import defaultdict
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.feed import funnel
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query, World
from freshfeed.feed.rules import Rule, Rulebook
from freshfeed.incremental.refresh import Cycle, run_cycle
from freshfeed.incremental.signal_writer import SignalWriter
from freshfeed.incremental.signals import viewed
from freshfeed.incremental.steps import Activity, UserStep, item_step
from freshfeed.incremental.tables import MemoryTables
from freshfeed.incremental.trail import Stamp
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.entries import entries_of
from freshfeed.live.hot_lists import HotLists, write_hot_lists
from freshfeed.live.person import Person
from freshfeed.live.pool import POOL_SCHEMA, Pool, batch_of
from freshfeed.live.user import UserState
from freshfeed.models.ranker import chances
from freshfeed.models.samples import FACT, Samples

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

    def stream(self, events, groups=None):
        """Sets the live signals to those of one batch of events."""
        settings, tables, signals = self.settings, MemoryTables(), SignalWriter(self.settings)
        activity = defaultdict(lambda: Activity([], []))
        for event in events:
            activity[event["user_id"]].events.append((event, NOW))
        step = UserStep(settings.stream, settings.feedback, self.items, Stamp(1, 1), settings.counted_types)
        for user_id, own in activity.items():
            step.add(user_id, own, None, (groups or {}).get(user_id, ""))
        changes, _ = step.finish([None] * len(step.judges), tables, self.items.categories_of)
        tables.commit(sums := item_step(tables, changes, settings.stream))
        lists, _ = run_cycle(tables, Cycle([0], NOW, changes.clock, 1), settings, self.items.born_of)
        signals.put(sums)
        signals.put(lists)
        counters, live_lists = viewed(signals.arrays, signals.whole)
        self.world = replace(self.world, signals=counters, live_lists=live_lists)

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


def comparable(page):
    """With None for a missing feature, since NaN equals nothing."""
    return [
        item | {"features": {name: None if math.isnan(value) else value for name, value in item["features"].items()}}
        for item in page
    ]


def planted(margins, columns, varying, count, seed=0, start=0):
    """Samples in pages of ten, a second apart. The `varying` features are uniform from 0 to 1, and the others 0.

    `margins` has per objective a function of the features and facts by name, which gives the true log odds.
    """
    random, names = np.random.default_rng(seed), [column.name for column in columns]
    features, facts = np.zeros((count, len(names)), np.float32), np.zeros(count, FACT)
    features[:, [names.index(name) for name in varying]] = random.random((count, len(varying)))
    facts["group"], facts["position"] = start + np.arange(count) // 10, 1 + np.arange(count) % 10
    facts["closed"] = facts["group"]
    named = dict(zip(names, features.T, strict=True)) | {name: facts[name] for name in FACT.names}
    labels = np.column_stack([random.random(count) < chances(each(named)) for each in margins.values()])
    return Samples(columns, list(margins), features, facts, labels, np.ones(labels.shape, np.float32))
