"""Tangdou's ready lists, for teams that read Redis directly: a user's next items, written when they act."""

import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np
import orjson

from freshfeed.config import Settings
from freshfeed.feed.gate import gate_for, unseen
from freshfeed.feed.plans import HOME
from freshfeed.feed.profile import profile_of
from freshfeed.feed.query import Query, World
from freshfeed.feed.recall import blend
from freshfeed.feed.rules import Rulebook
from freshfeed.incremental.signals import NO_LISTS
from freshfeed.incremental.tables import LISTS, Keys
from freshfeed.live import user
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.entries import served_entries
from freshfeed.live.hashing import NO_KEYS
from freshfeed.live.hot_lists import Lists
from freshfeed.live.labels import Label, text_key
from freshfeed.live.person import Past, Person
from freshfeed.live.pool import Pool
from freshfeed.state.erasures import ready_key
from freshfeed.state.journals import FORGOTTEN, Journals, UserKeys
from freshfeed.state.shelved import known_records
from freshfeed.store import Shelf, is_servable
from freshfeed.stream.job import Job

_CANDIDATES_PER_PLACE = 3  # some turn out to be hidden


async def write_ready_lists(job: Job, journals: Journals, user_ids: Sequence[str]) -> None:
    store, n, now = job.store, job.settings.stream.ready_list, time.time()
    keys = [UserKeys.of(store.prefix, user_id) for user_id in user_ids]
    pasts = map(Past.of, *[store.get(job.version, shelf, user_ids) for shelf in (Shelf.HISTORIES, Shelf.OVERFLOWS)])
    people = list(map(Person, [(user_id,) for user_id in user_ids], await journals.read(keys), pasts))
    candidates = _neighbours(job, people, now)

    hashes = list({item for each in candidates for item in each})
    records = dict(zip(hashes, known_records(store, job.version, hashes, lambda: job.tables), strict=True))
    commands, served = [], {}
    nightly = store.get(job.version, Shelf.PEOPLE, user_ids)
    for person, own_keys, items, record in zip(people, keys, candidates, nightly, strict=True):
        barred = _barred_authors(person, record)
        chosen = [item for item in items if _is_allowed(records[item], barred, now)][:n]
        text = orjson.dumps([records[item]["item_id"] for item in chosen])
        commands.append(("SET", ready_key(store.prefix, person.ids[0]), text, "EX", user.DAY))
        served[own_keys] = served_entries(chosen, now, None)
    store.pipelined(commands)
    # Asked afterwards: whoever is forgotten later than this has their list deleted then.
    marks = store.pipelined(("GETRANGE", each.journal, 0, len(FORGOTTEN)) for each in keys)
    store.pipelined(("DEL", command[1]) for command, mark in zip(commands, marks, strict=True) if mark == FORGOTTEN)
    await journals.add(served, now)


def _neighbours(job: Job, people: list[Person], now: float) -> list[list[int]]:
    """Per person, the best neighbours of their latest positives that they neither saw nor were served."""
    settings, plan = job.settings, job.plans.plan(HOME, None)
    world = World(settings, _no_items(), NO_LISTS, {}, BlockWriter(0).table, Rulebook())
    queries = [Query(person, plan, now) for person in people]
    recent = [profile_of(query, world, query.person.state.entries).recent for query in queries]
    live = job.store.live()
    nightly = {name: weight for name, weight in (live.lists if live else ()) if weight}
    sources = {} if job.is_held else plan.feed.sources
    fresh = {LISTS + (each.name or name): each.weight for name, each in sources.items() if each.kind == "live"}

    lists = _lists(job, nightly, fresh, np.concatenate([NO_KEYS, *[seeds.keys for seeds in recent]]))
    found, first = [], 0
    for query, seeds in zip(queries, recent, strict=True):
        sums = blend(lists, nightly | fresh, seeds, first).items[1:]
        items = sums["item"][np.argsort(-sums["total"], kind="stable")]
        items = items[unseen(gate_for(query, world, query.person.state.entries), items)]
        found.append(items[: _CANDIDATES_PER_PLACE * settings.stream.ready_list].tolist())
        first += len(seeds.keys)
    return found


def _lists(job: Job, nightly: dict[str, float], fresh: dict[str, float], anchors: Keys) -> Lists:
    """The nightly lists and the live tables of these anchors, which may repeat."""
    lists, (once, places) = Lists(NO_LISTS), np.unique(anchors, return_inverse=True)
    for name in nightly:
        lists.want(name, once)
    values = job.store.get(job.version, Shelf.LISTS, lists.missing)
    for table in fresh:
        lists.want(table, once)
        values += job.tables.get(table, once)
    lists.supply(values)
    lists.spans = {name: spans[places] for name, spans in lists.spans.items()}
    return lists


def _barred_authors(person: Person, record: bytes | None) -> set[int]:
    """Themselves, and those whom they block: by the night's word, unless the journal has a later one."""
    entries, blocked = person.state.entries, orjson.loads(record or b"{}").get("blocks", ())
    last_words = {text_key(author, Label.AUTHOR): user.BLOCK for author in blocked}
    last_words |= dict(entries[entries["kind"] >= user.FOLLOW][["key", "kind"]].tolist())
    last_words[text_key(person.ids[0], Label.AUTHOR)] = user.BLOCK
    return {author for author, kind in last_words.items() if kind == user.BLOCK}


def _is_allowed(record: dict[str, Any], barred: set[int], now: float) -> bool:
    is_barred = "author_id" in record and text_key(record["author_id"], Label.AUTHOR) in barred
    return is_servable(record, now) and not is_barred


@cache
def _no_items() -> Items:
    index = Settings.model_construct().index
    return Items(Pool().write(index, 0).arrays, list(index.orders), is_whole=False)
