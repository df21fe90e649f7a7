"""What is published in Redis: each key and each encoding, declared once for the writer and the readers."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import redis
from redis.backoff import ExponentialBackoff
from redis.retry import Retry

from freshfeed.errors import FreshfeedError
from freshfeed.redis_client import connect
from freshfeed.redis_url import RedisUrl

FORMAT = 1
# A shelf is spread over a fixed set of hashes, so a version is deleted without a SCAN.
BUCKETS = 128
MAX_FOLLOWS = 200  # authors per person, the latest
SCORED_ITEM = np.dtype([("item", "<i8"), ("score", "<f4")])
# A cluster can lose the data of one node alone. So there a version has this many marks, scattered over the slots.
MARKS = 256
# Near-duplicates. The table `lists` has each original's copies; Redis has all families in one entry of that shelf.
FAMILIES = "catalogue.copies"
MAX_FAMILY = 200  # copies that are looked at for one item
COPIES, REFRESHED_MARK = f"{FAMILIES}:", "@"
_GO_LIVE = """
if not redis.call('ZSCORE', KEYS[1], ARGV[1]) then return 0 end
redis.call('ZADD', KEYS[1], redis.call('ZRANGE', KEYS[1], -1, -1, 'WITHSCORES')[2] + 1, ARGV[1])
redis.call('SET', KEYS[2], ARGV[2])
return 1"""
# A script, because a Redis that is out of memory refuses even deletions inside MULTI.
# Without the version's keys, which a cluster has in many slots, it notes that they are yet to be deleted.
_DISCARD = """
if ARGV[2] == '1' or tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or 0) == 0 then
    redis.call('ZREM', KEYS[1], ARGV[1])
    if #KEYS > 2 then redis.call('UNLINK', unpack(KEYS, 3)) else redis.call('SADD', KEYS[2], ARGV[1]) end
end"""


class Shelf(StrEnum):
    LISTS = "lists"  # "<list>:<anchor>" -> SCORED_ITEM array, best first
    HISTORIES = "histories"  # user id -> SCORED_ITEM array of the strongest items, strongest first
    PEOPLE = "people"  # user id -> JSON: the profile, follows, attributes, and popular lists to fall back on
    ALIASES = "aliases"  # device id -> user id
    DEVICES = "devices"  # user id -> JSON: the device ids
    ITEMS = "items"  # item hash in decimal -> JSON
    OVERFLOWS = "overflows"  # user id -> a Bloom filter of the items that a long history has no room for
    REFRESHED = "refreshed"  # the fields of LISTS that the near-line refresh has written


def candidates_list(name: str) -> str:
    """The list that holds an input of candidates, by user id. No configured list can have a dot."""
    return f"candidates.{name}"


def queries_list(name: str) -> str:
    """The list that holds a word2vec vector's items for each word of a search."""
    return f"queries.{name}"


def refreshed_list(name: str, version: str) -> str:
    """The name under which a server holds what the near-line refresh has rebuilt of a version's list."""
    return f"{name}{REFRESHED_MARK}{version}"


def is_servable(record: dict[str, Any], now: float) -> bool:
    """Of an entry of the items' shelf."""
    return bool(record) and record.get("from", float("-inf")) <= now < record.get("until", float("inf"))


@dataclass(frozen=True)
class Manifest:
    """All that a reader needs to know of a version, so that it answers the same whatever its own config says."""

    version: str
    day: str
    lists: list[tuple[str, float]]
    anchors: int
    format: int = FORMAT
    personal: list[tuple[str, float]] = field(default_factory=list)  # the lists that are per user
    popular: float = 0


class Store:
    """Redis is first contacted when it is used. `timeout` is the seconds for which a reply is awaited."""

    def __init__(self, url: str, prefix: str, timeout: float = 60) -> None:
        self.url, self.prefix, self._timeout = url, prefix, timeout
        self.is_cluster = RedisUrl.of(url).kind == "cluster"
        stem = f"{prefix}{{published}}:" if self.is_cluster else prefix  # one slot, since they change together
        self._live, self.versions_key, self._discarded = f"{stem}live", f"{stem}versions", f"{stem}discarded"

    @cached_property
    def client(self) -> redis.Redis:
        return connect(self.url, self._timeout)

    def close(self) -> None:
        if "client" in vars(self):
            self.client.close()

    def live(self) -> Manifest | None:
        if not (text := self.client.get(self._live)):
            return None
        fields = json.loads(cast(bytes, text))
        if fields["format"] != FORMAT:
            raise FreshfeedError(
                f"Redis holds format {fields['format']}, and this release reads format {FORMAT}. Upgrade Freshfeed."
            )
        return Manifest(**fields)

    def versions(self) -> list[str]:
        """Also those that are being written."""
        return list(self._registered())

    def holds(self, version: str) -> bool:
        return self.client.zscore(self.versions_key, version) is not None and self._is_whole(version)

    def address(self, version: str, shelf: Shelf, field: str) -> tuple[str, bytes]:
        """The hash and the field that hold an entry."""
        name = field.encode(errors="surrogateescape")
        return self._key(version, shelf, zlib.crc32(name) % BUCKETS), name

    def get(self, version: str, shelf: Shelf, fields: Sequence[str]) -> list[bytes | None]:
        names = [field.encode(errors="surrogateescape") for field in fields]
        buckets: dict[int, list[bytes]] = defaultdict(list)
        for name in names:
            buckets[zlib.crc32(name) % BUCKETS].append(name)
        replies = self.pipelined(("HMGET", self._key(version, shelf, bucket), *own) for bucket, own in buckets.items())
        found = dict(zip(chain.from_iterable(buckets.values()), chain.from_iterable(replies), strict=True))
        return [found[name] for name in names]

    def fields(self, version: str, shelf: Shelf) -> Iterator[list[str]]:
        """All of a shelf's, some at a time."""
        replies = self.pipelined(("HKEYS", self._key(version, shelf, bucket)) for bucket in range(BUCKETS))
        return ([name.decode() for name in names] for names in replies if names)

    def put(self, version: str, shelf: Shelf, entries: Iterable[tuple[bytes, bytes]]) -> None:
        buckets: dict[int, list[bytes]] = defaultdict(list)
        for entry in entries:
            buckets[zlib.crc32(entry[0]) % BUCKETS] += entry
        self.pipelined(("HSET", self._key(version, shelf, bucket), *pairs) for bucket, pairs in buckets.items())

    def begin(self, version: str) -> None:
        """Register a version before its first write, and clear away those of runs that died.

        A run that is still writing loses its registration too, and then cannot go live.
        """
        for other, finished in self._registered().items():
            if not finished:
                self.discard(other)
        self._sweep()
        # Redis frees their memory in the background, which takes a moment.
        patient = Retry(ExponentialBackoff(cap=1, base=0.02), retries=8, supported_errors=(redis.OutOfMemoryError,))
        patient.call_with_retry(lambda: self.client.zadd(self.versions_key, {version: 0}), lambda _: None)
        patient.call_with_retry(lambda: self.pipelined(("SET", key, 1) for key in self._marks(version)), lambda _: None)

    def go_live(self, manifest: Manifest, keep: int) -> None:
        """Move the pointer, then drop all but the newest `keep` versions."""
        arguments = self.versions_key, self._live, manifest.version, json.dumps(asdict(manifest))
        if not (self._is_whole(manifest.version) and self.client.eval(_GO_LIVE, 2, *arguments)):
            raise FreshfeedError("Another publish began, or Redis was emptied, during this one. Run it again.")
        for old in [version for version, finished in self._registered().items() if finished][:-keep]:
            self.discard(old, finished=True)

    def discard(self, version: str, *, finished: bool = False) -> None:
        """Delete a version, in one step for its readers. One that is live by now stays, unless `finished` is set."""
        keys = [self.versions_key, self._discarded, *([] if self.is_cluster else self._keys(version))]
        self.client.eval(_DISCARD, len(keys), *keys, version, int(finished))
        self._sweep()

    def _sweep(self) -> None:
        """Delete the keys of a cluster's discarded versions, also of those whose discarding was cut short."""
        for name in cast(set[bytes], self.client.smembers(self._discarded)):
            self.pipelined(("UNLINK", key) for key in [*self._marks(name.decode()), *self._keys(name.decode())])
            self.client.srem(self._discarded, name)

    def _is_whole(self, version: str) -> bool:
        return all(self.pipelined(("GET", key) for key in self._marks(version)))

    def pipelined(self, commands: Iterable[tuple[Any, ...]]) -> list[Any]:
        pipeline = self.client.pipeline(transaction=False)
        for command in commands:
            pipeline.execute_command(*command)
        return pipeline.execute()

    def _registered(self) -> dict[str, float]:
        """Each version with its place in the order of going live; 0 while it is being written."""
        versions = cast(list[tuple[bytes, float]], self.client.zrange(self.versions_key, 0, -1, withscores=True))
        return {version.decode(): place for version, place in versions}

    def _marks(self, version: str) -> list[str]:
        return [f"{self.prefix}{version}:mark:{at}" for at in range(MARKS if self.is_cluster else 0)]

    def _keys(self, version: str) -> list[str]:
        return [self._key(version, shelf, bucket) for shelf in Shelf for bucket in range(BUCKETS)]

    def _key(self, version: str, shelf: Shelf, bucket: int) -> str:
        return f"{self.prefix}{version}:{shelf}:{bucket}"
