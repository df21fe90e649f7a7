"""A cursor carries its request and the items shown so far, so any server can go on from it without a repeat."""

import base64
from typing import Any, NamedTuple

import numpy as np
import orjson

from freshfeed.errors import FreshfeedError
from freshfeed.feed.display import WINDOW
from freshfeed.live.hashing import NO_KEYS, Keys
from freshfeed.serve.bodies import FeedBody

MAX_SHOWN = 3000  # where a cursor ends; the request's `exclude` counts too
_CARRIED = {"user_id", "scene", "arm", "categories", "filter", "context", "n", "dry_run"}
_EMPTY: tuple[Any, ...] = (None, [], {})


class Cursor(NamedTuple):
    name: str = ""  # of the ranking that its page was picked from
    offset: int = 0
    tail: Keys = NO_KEYS  # the hashes of the last few items
    shown: Keys = NO_KEYS  # of which only the upper halves are kept

    def without(self, hashes: list[int]) -> "Cursor":
        """A client may send its `exclude` with every page."""
        return self._replace(shown=np.union1d(self.shown, np.array(hashes, np.int64) >> 32 << 32))

    def after(self, name: str, hashes: list[int]) -> "Cursor":
        page = np.array(hashes, np.int64)
        return Cursor(name, self.offset + len(page), np.append(self.tail, page)[-WINDOW:], np.append(self.shown, page))


def encode(cursor: Cursor, body: FeedBody) -> str:
    head = orjson.dumps([cursor.name, cursor.offset, body.model_dump(include=_CARRIED, exclude_unset=True)])
    parts = head, cursor.tail.astype("<i8").tobytes(), (cursor.shown >> 32).astype("<i4").tobytes()
    return b".".join(map(base64.urlsafe_b64encode, parts)).decode()


def decode(body: FeedBody) -> tuple[Cursor, FeedBody]:
    """The request's cursor, and the request with the cursor's fields in place of those that it leaves out or empty."""
    if not body.cursor:
        return Cursor(), body
    try:
        head, tail, shown = map(base64.urlsafe_b64decode, body.cursor.split("."))
        name, offset, fields = orjson.loads(head)
        first = FeedBody(**fields)
        marks = np.frombuffer(shown, "<i4")[-MAX_SHOWN:].astype(np.int64) << 32
        cursor = Cursor(str(name), int(offset), np.frombuffer(tail, "<i8")[-WINDOW:].copy(), marks)
    except (TypeError, ValueError):
        raise FreshfeedError("The cursor is not one that this API returned.") from None
    if body.user_id not in (None, first.user_id):
        raise FreshfeedError("The cursor belongs to another user_id.")
    given = {name: value for name in body.model_fields_set if (value := getattr(body, name)) not in _EMPTY}
    return cursor, first.model_copy(update=given | {"filter": first.filter | body.filter} if first.filter else given)
