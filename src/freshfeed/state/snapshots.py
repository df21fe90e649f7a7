"""The latest snapshot of the champion's online weights in Redis, and a note on it that is cheap to read."""

from typing import Any, cast

import orjson

from freshfeed.store import Store

_KEY = "online"


def put_snapshot(store: Store, note: dict[str, Any], file: bytes | None) -> None:
    """Without a `file`, the stored one stays."""
    store.client.hset(store.prefix + _KEY, mapping={"note": orjson.dumps(note), **({"file": file} if file else {})})


def snapshot_note(store: Store) -> dict[str, Any]:
    """Its `pair` and `name`; how far the samples are `labelled`; and how many snapshots `passed` or are `held_back`."""
    return dict(orjson.loads(cast(bytes | None, store.client.hget(store.prefix + _KEY, "note")) or b"{}"))


def snapshot_of(store: Store) -> bytes | None:
    return cast(bytes | None, store.client.hget(store.prefix + _KEY, "file"))
