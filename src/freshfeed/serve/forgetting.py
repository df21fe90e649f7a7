"""Asking for a person to be forgotten, and seeing how far that has got. The command and the routes share this."""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal

import orjson
import pyarrow.compute as pc
import redis
from pydantic import BaseModel, Field

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import TIMEOUT_SECONDS, Log, Topic
from freshfeed.lake_format import ARCHIVED, ERASURES
from freshfeed.serve.changes import Mark
from freshfeed.serve.lake_reader import LakeReader, Snapshot
from freshfeed.services.kafka_records import Record, read_changes, write
from freshfeed.state import erasures
from freshfeed.state.tombstones import DIGEST_LENGTH, Tombstone, digest_of, hand_over
from freshfeed.store import Store

KEY = ERASURES.encode()  # of a tombstone's message in the topic `changes`
SHOWN = 1000
_DIGEST = re.compile(f"[0-9a-f]{{{DIGEST_LENGTH}}}")


class Forgotten(BaseModel):
    digest: str = Field(description="Stands for the id from now on: the first 32 hex digits of its SHA-256.")
    ids: int = Field(description="How many ids were forgotten: this one, its owner and the owner's devices.")


class Erasure(BaseModel):
    digest: str
    state: Literal["asked", "deleted", "done"]
    asked: datetime
    deleted: datetime | None = Field(description="When the rows left the tables.")
    due: datetime | None = Field(description="The first run of `erase` after this removes old files and records.")
    done: datetime | None


class Erasures(BaseModel):
    pending: int
    done: int
    erasures: list[Erasure] = Field(description=f"Up to {SHOWN:,}: the pending, oldest first, then the latest others.")


def forget(settings: Settings, log: Log, store: Store, user_id: str) -> tuple[Forgotten, int]:
    """Make the request durable, then clear Redis. Also returns the offset of its last record in `changes`."""
    failure: redis.RedisError | None = None
    try:
        user_ids = erasures.ids_of_person(store, user_id)
    except redis.RedisError as error:
        user_ids, failure = [user_id], error
    log.ensure_topics(TIMEOUT_SECONDS)
    values = {
        each.digest: orjson.dumps({"digest": each.digest, "key": each.key, "asked": each.asked})
        for each in map(Tombstone.of, user_ids)
    }
    offset = write(log, [Record(Topic.CHANGES, KEY, value) for value in values.values()], TIMEOUT_SECONDS)
    try:
        if failure:  # clearing would cut the links by which a second try finds the other ids
            raise failure
        erasures.clear(store, settings, user_ids)
        hand_over(store, values)
    except redis.RedisError as error:
        raise FreshfeedError(f"The request is stored, but Redis was not cleared: {error} Ask again.") from None
    return Forgotten(digest=digest_of(user_id), ids=len(user_ids)), offset


def told(changes: Iterable[tuple[bytes, bytes | None]]) -> Iterator[Tombstone]:
    """The tombstones among keys and values of the topic `changes`."""
    for key, value in changes:
        if key == KEY:
            with suppress(KeyError, TypeError, ValueError):
                given = orjson.loads(value or b"")
                if _DIGEST.fullmatch(given["digest"]):
                    yield Tombstone(given["digest"], str(given["key"]), float(given["asked"]))


def stored(table: Snapshot | None, only_pending: bool = False) -> list[Tombstone]:
    if not table:
        return []
    wanted = pc.field("done").is_null() if only_pending else None
    rows = table.table.to_pyarrow_dataset().to_table(list(Tombstone._fields), wanted)
    return list(map(Tombstone, *(column.to_pylist() for column in rows.columns)))


def unarchived(log: Log, archived: Mark) -> list[Tombstone]:
    if Topic.CHANGES not in log.present(TIMEOUT_SECONDS):
        return []
    start, end = (ask(TIMEOUT_SECONDS, [Topic.CHANGES])[Topic.CHANGES] for ask in (log.starts, log.ends))
    first = max(start.offsets[0], archived.offset if archived.topic_id == start.topic_id else 0)
    records = read_changes(log, first, end.offsets[0], TIMEOUT_SECONDS)
    return list(told((record.key, record.value) for _, record in records))


def progress(lake: LakeReader, log: Log | None, user_id: str | None = None) -> Erasures:
    """Of all erasures, or of this id's."""
    archived = lake.open(ARCHIVED)  # first, so that no request falls between the topic and the table
    topic_id, [offset] = (archived.stamp if archived else {}).get(Topic.CHANGES, ("", [0]))
    waiting = unarchived(log, Mark(topic_id, offset)) if log else []
    found = {each.digest: each for each in [*reversed(waiting), *stored(lake.open(ERASURES))]}
    wanted = [each for digest, each in found.items() if user_id is None or digest == digest_of(user_id)]
    wanted.sort(key=lambda each: (1, -each.done) if each.done else (0, each.asked))
    done = sum(each.done is not None for each in wanted)
    return Erasures(pending=len(wanted) - done, done=done, erasures=list(map(_shown, wanted[:SHOWN])))


def _shown(tombstone: Tombstone) -> Erasure:
    times = zip(Tombstone._fields[2:], tombstone[2:], strict=True)
    fields: dict[str, Any] = {name: time and datetime.fromtimestamp(round(time), UTC) for name, time in times}
    return Erasure(
        digest=tombstone.digest,
        state="done" if tombstone.done else "deleted" if tombstone.deleted else "asked",
        **fields,
    )
