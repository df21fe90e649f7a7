"""A host's copy of the topic `changes` since the last publish, so that a takedown outlives a restart without Kafka."""

import logging
import sqlite3
import threading
import time
from collections.abc import Container, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import orjson
from confluent_kafka import Consumer, Producer, TopicPartition

from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Log, Topic

FORMAT, FILE_NAME = 1, "changes.sqlite"
BATCH = 5000
_KAFKA_SECONDS, _RECHECK_SECONDS = 3, 15
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA secure_delete = ON;
CREATE TABLE IF NOT EXISTS changes (
    topic_id TEXT, offset INT, key BLOB, value BLOB, number INTEGER PRIMARY KEY AUTOINCREMENT, UNIQUE (topic_id, offset)
);
"""


class Mark(NamedTuple):
    """The offset below which something holds the topic of this id."""

    topic_id: str = ""
    offset: int = 0


class Change(NamedTuple):
    key: bytes
    value: bytes


def is_about(value: bytes | None, user_ids: Container[object]) -> bool:
    """Of a block or a follow."""
    with suppress(AttributeError, ValueError):
        event = orjson.loads(value or b"")
        return event.get("user_id") in user_ids or event.get("person") in user_ids
    return False


class ChangeCopy:
    def __init__(self, path: Path) -> None:
        self._lock = threading.Lock()
        self._database = sqlite3.connect(path, timeout=60, check_same_thread=False)
        self._database.executescript(_SCHEMA)
        # 0 also says that this copy has never met Kafka.
        [self.format] = self._database.execute("PRAGMA user_version").fetchone()
        if self.format > FORMAT:
            raise FreshfeedError(f"{path} has format {self.format}, not {FORMAT}. Upgrade Freshfeed, or delete it.")

    def add(self, start: Mark, offsets: list[int], changes: list[Change]) -> None:
        rows = [(start.topic_id, offset, *change) for offset, change in zip(offsets, changes, strict=True)]
        with self._lock, self._database as database:
            database.executemany("INSERT OR IGNORE INTO changes VALUES (?, ?, ?, ?, NULL)", rows)
            database.execute(f"PRAGMA user_version = {FORMAT}")

    def end(self, topic_id: str | None = None) -> Mark:
        """After the last change, of any topic or of this one."""
        query = "SELECT topic_id, offset + 1 FROM changes WHERE topic_id = coalesce(?, topic_id) ORDER BY rowid DESC"
        with self._lock:
            return Mark(*self._database.execute(f"{query} LIMIT 1", [topic_id]).fetchone() or (topic_id or "", 0))

    def since(self, mark: Mark, after: int = 0) -> Iterator[tuple[int, list[Change]]]:
        """The changes that `mark` does not cover, in batches, each with a number to go on `after`."""
        query = "SELECT rowid, key, value FROM changes WHERE rowid > ? AND NOT (topic_id = ? AND offset < ?)"
        while True:
            with self._lock:
                rows = self._database.execute(f"{query} ORDER BY rowid LIMIT {BATCH}", [after, *mark]).fetchall()
            if not rows:
                return
            after = rows[-1][0]
            yield after, [Change(*row[1:]) for row in rows]

    def trim(self, mark: Mark) -> None:
        """Forget what the lake holds."""
        self._delete("topic_id = ? AND offset < ?", *mark)

    def erase(self, user_ids: Container[object], after: int = 0) -> int:
        """Delete these users' changes, and leave none in the files. Returns a number to go on `after`."""
        query = f"SELECT rowid, key, value FROM changes WHERE rowid > ? ORDER BY rowid LIMIT {BATCH}"
        theirs, is_whole = [], not after
        while True:
            with self._lock:
                if not (rows := self._database.execute(query, [after]).fetchall()):
                    break
            theirs += [(number,) for number, key, value in rows if key == b"events" and is_about(value, user_ids)]
            after = rows[-1][0]
        with self._lock:
            if theirs:
                with self._database as database:
                    database.executemany("DELETE FROM changes WHERE rowid = ?", theirs)
                database.execute("VACUUM")  # a page that was split may keep a row's old bytes
            if theirs or is_whole:  # the log also has rows that were trimmed
                self._database.execute("PRAGMA wal_checkpoint(TRUNCATE)")
        return after

    def close(self) -> None:
        self._database.close()

    def strays(self, topic_id: str, covered: Mark) -> list[Change]:
        """The changes of another topic, one that was deleted, that the lake may lack."""
        query = (
            "SELECT key, value FROM changes WHERE topic_id != ? AND NOT (topic_id = ? AND offset < ?) ORDER BY rowid"
        )
        with self._lock:
            return [Change(*row) for row in self._database.execute(query, [topic_id, *covered])]

    def keep_only(self, topic_id: str) -> None:
        self._delete("topic_id != ?", topic_id)

    def _delete(self, condition: str, *values: object) -> None:
        with self._lock, self._database as database:
            database.execute(f"DELETE FROM changes WHERE {condition}", values)


class Tail:
    """Follows the topic from a mark on. It finds Kafka whenever that comes up, and notices a topic made anew."""

    def __init__(self, log: Log, copy: ChangeCopy, start: Mark) -> None:
        self._log, self._copy, self._start = log, copy, start
        self._consumer: Consumer | None = None
        self._checked = -float("inf")
        self.position = max(start, copy.end(start.topic_id or None), key=lambda mark: mark.offset)
        self.end_at_connect: int | None = None
        self.problem = ""

    def poll(self) -> list[Change]:
        """What is new, after it has been copied. Waits a moment for it."""
        if time.monotonic() > self._checked + (_RECHECK_SECONDS if self._consumer else 1):
            try:
                self._connect()
            except FreshfeedError as error:
                self.problem = str(error)
            self._checked = time.monotonic()
        if self._consumer is None:
            time.sleep(0.1)
            return []
        first = self._consumer.poll(0.1)
        messages = [] if first is None else [first, *self._consumer.consume(BATCH, 0)]
        if not (messages := [message for message in messages if not message.error()]):
            return []
        offsets = [message.offset() or 0 for message in messages]
        if offsets[0] < self.position.offset:
            self.position, self._checked = Mark(), -float("inf")
            return []
        changes = [Change(message.key() or b"", message.value() or b"") for message in messages]
        self._copy.add(self.position, offsets, changes)
        self.position = Mark(self.position.topic_id, offsets[-1] + 1)
        return changes

    def close(self) -> None:
        if self._consumer:
            self._consumer.close()
            self._consumer = None

    def _connect(self) -> None:
        log = self._log
        log.ensure_topics(_KAFKA_SECONDS)
        topic_id = log.topic_id(Topic.CHANGES, _KAFKA_SECONDS)
        if self._consumer and topic_id == self.position.topic_id:
            return
        [first] = log.starts(_KAFKA_SECONDS)[Topic.CHANGES].offsets
        covered = self._start.offset if self._start.topic_id == topic_id else 0
        self.close()
        self.position = Mark(topic_id, max(first, covered, self._copy.end(topic_id).offset))
        if self.position.offset > log.ends(_KAFKA_SECONDS)[Topic.CHANGES].offsets[0]:  # new changes would go unseen
            raise RuntimeError(
                f"Kafka has lost the newest records of {log.name(Topic.CHANGES)}. Run `freshfeed nightly`, delete that "
                "topic, and send the takedowns and edits since the last night again."
            )
        self._copy.add(self.position, [], [])
        self._rescue(topic_id)
        self._consumer = log.consumer("serve")
        self._consumer.assign([TopicPartition(log.name(Topic.CHANGES), 0, self.position.offset)])
        self.end_at_connect = log.ends(_KAFKA_SECONDS)[Topic.CHANGES].offsets[0]

    def _rescue(self, topic_id: str) -> None:
        """Write to a topic that was made anew what only this copy still has, so that no takedown lapses."""
        if strays := self._copy.strays(topic_id, self._start):
            failures: list[object] = []
            reports = {"delivery.report.only.error": True, "on_delivery": lambda error, _: failures.append(error)}
            producer = Producer({**self._log.client, "enable.idempotence": True, **reports})
            for some in range(0, len(strays), BATCH):
                for key, value in strays[some : some + BATCH]:
                    producer.produce(self._log.name(Topic.CHANGES), value, key)
                if producer.flush(60) or failures:
                    raise FreshfeedError("Kafka's topics are new, and it did not take the changes of the old ones.")
            logging.getLogger(__name__).warning(
                "Kafka's topics are new, so events that were not archived are lost. This host had %s changes to "
                "items, blocks and rules, and has written them again.",
                len(strays),
            )
        self._copy.keep_only(topic_id)
