"""What is published in Redis: each key and each encoding, declared once for the writer and the readers."""

import json
import zlib
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import cast

import numpy as np
import redis
from redis.backoff import ExponentialBackoff
from redis.retry import Retry

from freshfeed.errors import FreshfeedError

FORMAT = 1
# A shelf is spread over a fixed set of hashes, so a version is deleted without a SCAN.
BUCKETS = 128
MAX_FOLLOWS = 200  # authors per person, the latest
SCORED_ITEM = np.dtype([("item", "<i8"), ("score", "<f4")])
# A script, because a Redis that is out of memory refuses even deletions inside MULTI.
_DISCARD = """
if ARGV[2] == '1' or tonumber(redis.call('ZSCORE', KEYS[1], ARGV[1]) or 0) == 0 then
    redis.call('ZREM', KEYS[1], ARGV[1])
    redis.call('UNLINK', unpack(KEYS, 2))
end"""


class Shelf(StrEnum):
    LISTS = "lists"  # "<list>:<anchor>" -> SCORED_ITEM array, best first
    HISTORIES = "histories"  # user id -> SCORED_ITEM array of the strongest items, strongest first
    PEOPLE = "people"  # user id -> JSON: the profile, follows, attributes, and popular lists to fall back on
    ALIASES = "aliases"  # device id -> user id
    ITEMS = "items"  # item hash in decimal -> JSON
    OVERFLOWS = "overflows"  # user id -> a Bloom filter of the items that a long history has no room for


def candidates_list(name: str) -> str:
    """The list that holds an input of candidates, by user id. No configured list can have a dot."""
    return f"candidates.{name}"


@dataclass(frozen=True)
class Manifest:
    """All that a reader needs to know of a version, so that it answers the same whatever its own config says."""

    version: str
    day: str
    lists: list[tuple[str, float]]
    anchors: int
    format: int = FORMAT


def connect(url: str) -> redis.Redis:
    # Every write here may be repeated, so retries are safe.
    retry = Retry(ExponentialBackoff(cap=0.2, base=0.02), retries=2)
    try:
        return redis.Redis.from_url(url, retry=retry, socket_connect_timeout=2, socket_timeout=60)
    except ValueError:
        raise FreshfeedError("redis.url must look like redis://:password@host:6379/0.") from None


class Store:
    def __init__(self, url: str, prefix: str) -> None:
        self.url, self.prefix = url, prefix
        self.client = connect(url)
        self._live = f"{prefix}live"
        self.versions_key = f"{prefix}versions"

    def live(self) -> Manifest | None:
        if not (text := self.client.get(self._live)):
            return None
        fields = json.loads(cast(bytes, text))
        if fields["format"] != FORMAT:
            raise FreshfeedError(
                f"Redis holds format {fields['format']}, and this release reads format {FORMAT}. Upgrade Freshfeed."
            )
        return Manifest(**fields)

    def holds(self, version: str) -> bool:
        return self.client.zscore(self.versions_key, version) is not None

    def address(self, version: str, shelf: Shelf, field: str) -> tuple[str, bytes]:
        """The hash and the field that hold an entry."""
        name = field.encode(errors="surrogateescape")
        return self._key(version, shelf, zlib.crc32(name) % BUCKETS), name

    def get(self, version: str, shelf: Shelf, fields: Sequence[str]) -> list[bytes | None]:
        pipeline = self.client.pipeline(transaction=False)
        for field in fields:
            pipeline.execute_command("HGET", *self.address(version, shelf, field))
        return pipeline.execute()

    def put(self, version: str, shelf: Shelf, entries: Iterable[tuple[bytes, bytes]]) -> None:
        buckets: dict[int, list[bytes]] = defaultdict(list)
        for entry in entries:
            buckets[zlib.crc32(entry[0]) % BUCKETS] += entry
        pipeline = self.client.pipeline(transaction=False)
        for bucket, pairs in buckets.items():
            pipeline.execute_command("HSET", self._key(version, shelf, bucket), *pairs)
        pipeline.execute()

    def begin(self, version: str) -> None:
        """Register a version before its first write, and clear away those of runs that died.

        A run that is still writing loses its registration too, and then cannot go live.
        """
        for other, finished in self._registered().items():
            if not finished:
                self.discard(other)
        # Redis frees their memory in the background, which takes a moment.
        patient = Retry(ExponentialBackoff(cap=1, base=0.02), retries=8, supported_errors=(redis.OutOfMemoryError,))
        patient.call_with_retry(lambda: self.client.zadd(self.versions_key, {version: 0}), lambda _: None)

    def go_live(self, manifest: Manifest, keep: int) -> None:
        """Move the pointer, then drop all but the newest `keep` versions."""

        def move(pipeline: redis.client.Pipeline) -> None:
            registered = self._registered()
            if manifest.version not in registered:
                raise FreshfeedError("Another publish began, or Redis was emptied, during this one. Run it again.")
            pipeline.multi()
            pipeline.zadd(self.versions_key, {manifest.version: max(registered.values()) + 1})
            pipeline.set(self._live, json.dumps(asdict(manifest)))

        self.client.transaction(move, self.versions_key)
        for old in [version for version, finished in self._registered().items() if finished][:-keep]:
            self.discard(old, finished=True)

    def discard(self, version: str, *, finished: bool = False) -> None:
        """Delete a version in one step. One that has gone live meanwhile stays, unless `finished` is set."""
        keys = [self._key(version, shelf, bucket) for shelf in Shelf for bucket in range(BUCKETS)]
        self.client.eval(_DISCARD, 1 + len(keys), self.versions_key, *keys, version, int(finished))

    def _registered(self) -> dict[str, float]:
        """Each version with its place in the order of going live; 0 while it is being written."""
        versions = cast(list[tuple[bytes, float]], self.client.zrange(self.versions_key, 0, -1, withscores=True))
        return {version.decode(): place for version, place in versions}

    def _key(self, version: str, shelf: Shelf, bucket: int) -> str:
        return f"{self.prefix}{version}:{shelf}:{bucket}"
