"""The champion's online weights in Redis: the latest snapshot, a note on it, and a summary of each earlier one."""

from typing import Any, cast

import orjson

from freshfeed.store import Store

_KEY, _HISTORY_KEY = "online", "online:history"
HISTORY, HISTORY_FORMAT = 720, 1


def put_snapshot(store: Store, note: dict[str, Any], file: bytes | None) -> None:
    """Without a `file`, the stored one stays."""
    store.client.hset(store.prefix + _KEY, mapping={"note": orjson.dumps(note), **({"file": file} if file else {})})


def snapshot_note(store: Store) -> dict[str, Any]:
    """Its `pair` and `name`; how far the samples are `labelled`; and how many snapshots `passed` or are `held_back`."""
    return dict(orjson.loads(cast(bytes | None, store.client.hget(store.prefix + _KEY, "note")) or b"{}"))


def snapshot_of(store: Store) -> bytes | None:
    return cast(bytes | None, store.client.hget(store.prefix + _KEY, "file"))


def add_summary(store: Store, summary: dict[str, Any]) -> None:
    key, entry = store.prefix + _HISTORY_KEY, orjson.dumps(summary | {"format": HISTORY_FORMAT})
    store.pipelined([("RPUSH", key, entry), ("LTRIM", key, -HISTORY, -1)])


def summaries(store: Store) -> list[dict[str, Any]]:
    """Oldest first. Each has the `time`, the model's `version` and the `tilts`."""
    entries = map(orjson.loads, cast(list[bytes], store.client.lrange(store.prefix + _HISTORY_KEY, 0, -1)))
    return [each for each in entries if each["format"] == HISTORY_FORMAT]
