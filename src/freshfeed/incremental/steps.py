"""One batch in two steps: by user, from events to changes of the sums; then by item, from those to the sums."""

import struct
from collections.abc import Iterable, Mapping, Sequence
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import orjson
from xxhash import xxh3_64_digest

from freshfeed.config import Feedback
from freshfeed.config.streaming import Stream
from freshfeed.events import EVENTS, id_hash
from freshfeed.incremental import likes
from freshfeed.incremental.counters import (
    CLICKS,
    CONVERSIONS,
    COUNT,
    IMPRESSIONS,
    NO_SLICE,
    OVERALL,
    add_counts,
    slice_of,
)
from freshfeed.incremental.descent import CategoriesOf, add_latest, latest_of, learn
from freshfeed.incremental.factors import add_moves
from freshfeed.incremental.likes import LIKE
from freshfeed.incremental.pairs import add_pairs
from freshfeed.incremental.refresh import put_on_agenda
from freshfeed.incremental.tables import NAMES, Records, Tables, Write, joined, split
from freshfeed.incremental.trail import Marks, Stamp, entries_before, record_of
from freshfeed.live import user
from freshfeed.live.entries import Event, Facts, weighed

SKEW_SECONDS = 60  # how far a client's clock may run ahead
_CONTENT = itemgetter(*[field.name for field in EVENTS.fields if field.name not in ("time", "context")])
_UNSET = dict.fromkeys(EVENTS.forms)
_COUNTED = np.dtype([("item", "<i8"), ("time", "<f8"), ("slices", "<i4", (4,)), ("kind", "<i2")])
_pack_counted, _pack_like = struct.Struct("<qd4ih").pack, struct.Struct("<qddfii").pack
_VERDICTS = {user.APPROVAL: 1, user.REJECTION: -1}


class Changes(NamedTuple):
    """What the users' step hands to the items' step."""

    counts: Records  # COUNT
    pairs: dict[str, Records]  # PAIR, by list
    names: dict[int, str]  # of the items in `counts`
    clock: float  # the latest event time
    moves: dict[str, Records]  # of the items' factors, by list of the method `mf`
    latest: Records  # POSITIVE, for those lists


class Activity(NamedTuple):
    """What one user did in a batch, each with the time at which it arrived."""

    events: list[tuple[Event, float]]
    pages: list[tuple[Mapping[str, Any], float]]


class UserStep:
    """Call `add` once per user, then `finish`."""

    def __init__(
        self, config: Stream, feedback: Feedback, facts: Facts, stamp: Stamp, counted_types: Iterable[str]
    ) -> None:
        self._config, self._feedback, self._facts, self._stamp = config, feedback, facts, stamp
        self._kinds = {"impression": IMPRESSIONS, "click": CLICKS} | dict.fromkeys(
            config.counters.conversions, CONVERSIONS
        )
        self._type_slices = {sort: slice_of("type", sort) for sort in counted_types}
        self._counted: list[bytes] = []
        self._hashes: dict[str, int] = {}
        self._said: dict[str, bytes] = {}
        self._clock = 0.0

    def add(self, user_id: str, activity: Activity, marks_record: bytes | None, group: str) -> bytes:
        """Returns the user's new record of marks, or nothing if all had come before."""
        if not (activity.events or activity.pages):
            return b""
        first_arrival = (activity.events or activity.pages)[0][1]
        marks = Marks(marks_record, self._stamp, first_arrival - 3600 * self._config.duplicate_hours)
        for page, arrival in activity.pages:
            for item in page["items"]:
                marks.add(_served_key(page["request_id"], item["item_id"]), arrival, slice_of("source", item["source"]))
        said = self._count(activity.events, marks, slice_of("group", group))
        if said:
            self._said[user_id] = b"".join([like for _, like in sorted(said)])
        return marks.record

    @property
    def judges(self) -> list[str]:
        """The users who liked or rejected something."""
        return list(self._said)

    def finish(
        self, likes_records: Sequence[bytes | None], tables: Tables, categories_of: CategoriesOf
    ) -> tuple[Changes, dict[str, bytes]]:
        """Takes the `judges`' records of likes, and returns those that changed. Only `mf` reads the other two."""
        config, room = self._config, self._config.history * LIKE.itemsize
        old = [entries_before(record, self._stamp)[-room:] for record in likes_records]
        before, after = likes.merged(*joined(old, LIKE), *joined(list(self._said.values()), LIKE), config.history)
        changed = zip(
            self._said, old, split(after.likes, after.starts), (after.kept * LIKE.itemsize).tolist(), strict=True
        )
        records = {
            user_id: record_of(was, now, kept, room, self._stamp) for user_id, was, now, kept in changed if was != now
        }
        counts = np.concatenate(
            [_by_slice(np.frombuffer(b"".join(self._counted), _COUNTED)), likes.fan_counts(before, after)]
        )
        gains = likes.gains_of(before, after) if config.factor_lists else np.empty(0, likes.GAIN)
        pairs, moves = {}, {}
        for name, each in config.lists.items():
            if each.method == "mf":
                partners = likes.partners_of(after, gains, each)
                pairs[name] = likes.pairs_formed(gains, partners, each)
                moves[name] = learn(tables, name, each, gains, partners, categories_of)
            else:
                pairs[name] = likes.pair_changes(before, after, each)
        names = {item: name for name, item in self._hashes.items()}
        return Changes(counts, pairs, names, self._clock, moves, latest_of(gains)), records

    def _count(self, events: list[tuple[Event, float]], marks: Marks, group: int) -> list[tuple[float, bytes]]:
        """Count those that are new, and return the likes among them, each behind its time."""
        said, hashes, clock, is_neutral = [], self._hashes, self._clock, not self._feedback.weights["impression"]
        for event, arrival in events:
            item_id, sort, time = event.get("item_id"), event["type"], event["time"].timestamp()
            if item_id is None or not marks.add(_event_key(event, time), arrival):
                continue
            item = hashes.get(item_id) or hashes.setdefault(item_id, id_hash(item_id))
            if time > arrival + SKEW_SECONDS:  # it would outweigh all other events, and move the log's clock
                time = arrival + SKEW_SECONDS
            clock, scene = time if time > clock else clock, slice_of("scene", event.get("scene"))
            if (kind := self._kinds.get(sort)) is not None:
                source = marks.source(_served_key(event["request_id"], item_id)) if "request_id" in event else NO_SLICE
                self._counted.append(_pack_counted(item, time, OVERALL, scene, source, group, kind))
            if sort in self._type_slices:
                self._counted.append(_pack_counted(item, time, self._type_slices[sort], *[NO_SLICE] * 3, CLICKS))
            if not (is_neutral and sort == "impression"):
                action, weight = weighed(event, self._facts, self._feedback)
                if (verdict := _VERDICTS.get(action, 0) * time) or weight > 0:
                    said.append((time, _pack_like(item, time, verdict, max(weight, 0), scene, group)))
        self._clock = clock
        return said


def item_step(tables: Tables, changes: Changes, config: Stream) -> list[Write]:
    """`changes` are all that the batch has for some shards, with the clock of the whole log."""
    counters, new = add_counts(tables, changes.counts, config.counters)
    writes = [counters, Write(NAMES, new, [changes.names.get(item, "").encode() for item in new.tolist()])]
    writes += [add_moves(tables, name, config.lists[name], each) for name, each in changes.moves.items() if len(each)]
    if len(changes.latest):
        writes.append(add_latest(tables, changes.latest))
    anchors = []
    for name, pairs in changes.pairs.items():
        if len(pairs):
            writes += (rows := add_pairs(tables, name, config.lists[name], pairs, changes.clock))
            anchors.append(rows[0].keys)
    return [*writes, put_on_agenda(tables, np.concatenate(anchors))] if anchors else writes


def together(parts: Iterable[Changes], clock: float) -> Changes:
    counts, pairs, names, clocks, moves, latest = zip(*parts, strict=True)
    return Changes(
        np.concatenate(counts),
        _by_list(pairs),
        {item: name for each in names for item, name in each.items()},
        max(clock, *clocks),
        _by_list(moves),
        np.concatenate(latest),
    )


def _by_list(parts: Sequence[Mapping[str, Records]]) -> dict[str, Records]:
    return {name: np.concatenate([each[name] for each in parts]) for name in parts[0]}


def _by_slice(counted: Records) -> Records:
    events, places = np.nonzero(counted["slices"] != NO_SLICE)
    counts = np.empty(len(events), COUNT)
    counts["item"], counts["time"], counts["kind"] = (counted[name][events] for name in ("item", "time", "kind"))
    counts["slice"], counts["amount"] = counted["slices"][events, places], 1
    return counts


def _event_key(event: Event, time: float) -> bytes:
    """Equal for the events that the lake stores once."""
    if "event_id" in event:
        return xxh3_64_digest(f"{event['type']} {event['event_id']}".encode())
    return xxh3_64_digest(orjson.dumps((time, _CONTENT({**_UNSET, **event}))))


def _served_key(request_id: str, item_id: str) -> bytes:
    return xxh3_64_digest(f"{request_id}\0{item_id}".encode())
