"""What is kept of a forgotten id: digests of it, how far its erasure has got, and their register in Redis."""

import base64
import hashlib
import time
from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from freshfeed.store import Store

DIGEST_LENGTH = 32
_NONE = np.array([b"~"], f"S{DIGEST_LENGTH}")  # it sorts last, so that every search ends inside the array


def digest_of(user_id: str) -> str:
    """SHA-256, since Spark has it too."""
    return hashlib.sha256(user_id.encode()).hexdigest()[:DIGEST_LENGTH]


def key_of(user_id: str) -> str:
    """Stands for the id in the names of its keys in Redis, which it keeps short."""
    return base64.urlsafe_b64encode(hashlib.blake2b(user_id.encode(), digest_size=12).digest()).decode()


class Digests:
    """Says whether an id is forgotten, from a sorted array that processes can share."""

    def __init__(self, array: NDArray[np.bytes_] = _NONE) -> None:
        self.array, self._count = array, len(array) - 1

    def __len__(self) -> int:
        return self._count

    def __contains__(self, user_id: object) -> bool:
        """Takes a field of unchecked JSON too, where an id may be a number."""
        if not self._count or not isinstance(user_id, str | int):
            return False
        digest = digest_of(str(user_id)).encode()
        return bool(self.array[self.array.searchsorted(digest)] == digest)

    def plus(self, digests: Sequence[str]) -> "Digests":
        new = np.unique(np.array(digests, _NONE.dtype))
        new = new[self.array[self.array.searchsorted(new)] != new]
        return Digests(np.insert(self.array, self.array.searchsorted(new), new))


class Tombstone(NamedTuple):
    """A row of the table `erasures`. Times are in Unix seconds."""

    digest: str
    key: str  # names the id's keys in Redis
    asked: float
    deleted: float | None = None  # from the tables as they are now
    due: float | None = None  # from when old files and Kafka's records may go
    done: float | None = None

    @classmethod
    def of(cls, user_id: str) -> "Tombstone":
        return cls(digest_of(user_id), key_of(user_id), time.time())

    def is_due(self, now: float) -> bool:
        return self.due is not None and self.due <= now

    def has_work(self, now: float) -> bool:
        """Whether the job `erase` had something to do for it at that time."""
        return self.done is None and (self.is_due(now) or (self.deleted is None and self.asked <= now))


def unregistered(store: Store, tombstones: Sequence[Tombstone]) -> list[Tombstone]:
    scores = store.pipelined(("ZSCORE", _register_key(store), each.digest) for each in tombstones)
    return [each for each, score in zip(tombstones, scores, strict=True) if score is None]


def register(store: Store, tombstones: Sequence[Tombstone]) -> None:
    store.pipelined(("ZADD", _register_key(store), "NX", each.asked, each.digest) for each in tombstones)


def registered(store: Store) -> int:
    return store.client.zcard(_register_key(store))


def registered_since(store: Store, unix_time: float) -> set[str]:
    return {
        each.decode() for each in cast(list[bytes], store.client.zrangebyscore(_register_key(store), unix_time, "inf"))
    }


def registered_among(store: Store, user_ids: Sequence[str]) -> set[str]:
    scores = store.client.zmscore(_register_key(store), list(map(digest_of, user_ids)))
    return {user_id for user_id, score in zip(user_ids, scores, strict=True) if score is not None}


def hand_over(store: Store, messages: Mapping[str, bytes]) -> None:
    """Leave requests, by digest, for the job `erase`. Kafka may lose them, or be the private broker of another home."""
    store.pipelined(("HSET", _requests_key(store), *each) for each in messages.items())


def handed_over(store: Store) -> list[bytes]:
    return cast(list[bytes], store.client.hvals(_requests_key(store)))


def acknowledge(store: Store, tombstones: Sequence[Tombstone]) -> None:
    """The lake has these."""
    store.pipelined(("HDEL", _requests_key(store), each.digest) for each in tombstones)


def _requests_key(store: Store) -> str:
    return f"{_register_key(store)}:requests"


def _register_key(store: Store) -> str:
    return f"{store.prefix}forgotten"
