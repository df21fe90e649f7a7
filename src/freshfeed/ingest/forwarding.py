"""An input's validated rows as the messages that the API would write for them."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from functools import cache

import orjson
import pyarrow as pa
import redis

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.events import KINDS
from freshfeed.live.records import Checker, Record, encoded
from freshfeed.state.tombstones import registered_among
from freshfeed.store import Store

Message = tuple[str, str | None, bytes]  # the topic without its prefix, the key and the value
_SCHEMA = pa.schema({"topic": pa.string(), "key": pa.string(), "value": pa.binary()})
_REDIS_SECONDS = 0.25
_store = cache(Store)


class Forwarder:
    """For `mapInArrow`. It makes the API's check too, which is stricter in places. The live query relies on it."""

    schema = "topic string, key string, value binary"

    def __init__(self, settings: Settings, name: str, redis_url: str | None = None) -> None:
        """With `redis_url`, it passes over the records of forgotten users."""
        self._redis_url, self._prefix = redis_url, settings.redis.prefix
        self._name, self._kind, self._feedback = name, settings.inputs[name].kind, settings.feedback

    def __call__(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        # Made in the worker: a pickled kind is no longer `EVENTS` itself, and its rules would not be applied.
        checker = Checker(KINDS[self._kind], self._feedback.weights, self._feedback.top_rating)
        for batch in batches:
            now = datetime.now(UTC)
            by_user: list[tuple[str | None, list[Message]]] = []
            for row, (fields, reason) in enumerate(
                zip(batch["fields"].to_pylist(), batch["reason"].to_pylist(), strict=True)
            ):
                given = {}
                try:
                    given = orjson.loads(fields or "{}")
                    if reason:
                        raise FreshfeedError(reason)
                    own = self._messages(checker.check(given, now))
                except (FreshfeedError, orjson.JSONDecodeError) as error:
                    reject = {"kind": self._kind, "source": self._name, "reason": reason or str(error)}
                    reject["record"] = batch["_line"][row].as_py()
                    own = [(Topic.REJECTS, None, orjson.dumps(reject))]
                by_user.append((given.get("user_id"), own))
            forgotten = self._forgotten([user_id for user_id in {user_id for user_id, _ in by_user} if user_id])
            if messages := [message for user_id, own in by_user if user_id not in forgotten for message in own]:
                yield pa.record_batch(list(map(list, zip(*messages, strict=True))), schema=_SCHEMA)

    def _forgotten(self, user_ids: list[str]) -> set[str]:
        """While Redis is down all pass, and the archive and the live query drop theirs."""
        if self._redis_url and user_ids:
            with suppress(redis.RedisError):
                return registered_among(_store(self._redis_url, self._prefix, _REDIS_SECONDS), user_ids)
        return set()

    def _messages(self, record: Record) -> list[Message]:
        value = encoded(record)
        if self._kind == "items":
            return [(Topic.CHANGES, "items", value)]
        if record.get("type") in ("follow", "block"):  # every loader must learn of these
            return [(Topic.EVENTS, record["user_id"], value), (Topic.CHANGES, "events", value)]
        return [(self._kind, record["user_id"], value)]
