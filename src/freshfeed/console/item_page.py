"""One item: its record, its counters and priority, and each of its lists."""

import math
from contextlib import suppress

import numpy as np

from freshfeed.console.cards import card, label, row_of, unavailable
from freshfeed.console.filters import copies_of
from freshfeed.feed.funnel import Json
from freshfeed.feed.query import World
from freshfeed.incremental import tables
from freshfeed.incremental.counters import LONG_TERM, OVERALL, TODAY
from freshfeed.incremental.refresh import WAITING
from freshfeed.live.hashing import within
from freshfeed.live.hot_lists import NEWER, Lists
from freshfeed.state.link import RedisDownError, RedisLink
from freshfeed.state.shards import RedisTables

NEIGHBOURS = 10


def wanted_lists(world: World, item: int) -> tuple[Lists, Lists]:
    nightly, live = world.nightly_lists(), Lists(world.live_lists)
    for lists, names in ((nightly, world.list_weights), (live, world.live_names)):
        for name in names:
            lists.want(name, np.array([item]))
    return nightly, live


async def refresh_of(link: RedisLink, live: RedisTables, item: int) -> Json | None:
    """When its live lists were last rebuilt, and whether it waits for the next time. None while Redis is down."""
    places = live.address(tables.REFRESHED, item), live.address(tables.AGENDAS, tables.shard_of(item, live.shards))
    with suppress(RedisDownError):
        last, agenda = await link.fetch([(key, b"h" + field) for key, field in places])
        is_waiting = item in np.frombuffer(agenda or b"", WAITING)["item"]
        return {"time": np.frombuffer(last, "<f8").item() if last else None, "is_waiting": bool(is_waiting)}
    return None


def item_page(world: World, item: int, nightly: Lists, live: Lists, now: float) -> Json:
    items = world.items
    row = row_of(items, item)
    record = items.arrays.items[row]
    counters = world.signals.counters(np.array([item]), OVERALL) if world.signals.clock else {}
    lists = [_list(world, nightly, name, now) | {"weight": weight} for name, weight in world.list_weights.items()]
    return card(items, row) | {
        "unavailable": unavailable(items, row, now),
        "labels": [label(items, token) for token in within(items.arrays.labels, int(record["labels"])).tolist()],
        "published": float(record["since"]) if row and math.isfinite(record["since"]) else None,
        "expires": float(record["until"]) if 0 < record["until"] < math.inf else None,
        "duration": float(record["duration"]),
        "half_lives": world.settings.stream.counters.half_lives_hours,
        "counters": {kind: sums[0].tolist() for kind, sums in counters.items()},
        "priority": _priority(world, counters, now - float(record["born"])) if counters else None,
        "copies": [card(items, each) for each in copies_of(world, row)[:NEIGHBOURS]] if row else [],
        "lists": lists + [_list(world, live, name, now) | {"made": "live"} for name in world.live_names],
    }


def _priority(world: World, counters: Json, age: float) -> Json:
    """What each of its three terms adds to the priority that the refresh goes by."""
    priority = world.settings.pool.priority
    nothing = priority(math.inf, 0, 0)
    return {
        "fans": priority(math.inf, 0, float(counters["fans"][0, LONG_TERM])) - nothing,
        "impressions": priority(math.inf, float(counters["impressions"][0, TODAY]), 0) - nothing,
        "freshness": priority(max(age, 0) / 3600, 0, 0) - nothing,
    }


def _list(world: World, lists: Lists, name: str, now: float) -> Json:
    span, items = lists.spans[name].item(0), world.items
    entries = within(lists.newer, span & ~NEWER) if span >= NEWER else lists.entries(name)
    return {
        "name": name,
        "made": "near-line" if span >= NEWER else "nightly",
        "is_missing": lists.lacks(name),
        "length": len(entries),
        "items": [
            card(items, row := row_of(items, item)) | {"score": score, "unavailable": unavailable(items, row, now)}
            for item, score in entries[:NEIGHBOURS].tolist()
        ],
    }
