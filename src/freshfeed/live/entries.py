"""What an event adds to its user's journal. The weights are those of the nightly `feedback`."""

import math
from collections.abc import Mapping
from typing import Any, Protocol

from freshfeed.config import Feedback
from freshfeed.events import POSITIVE_SHARE_OF_SCALE, RATING_SCALES, id_hash
from freshfeed.live import user
from freshfeed.live.labels import Label, text_key, words_of
from freshfeed.live.user import pack_entry

SEARCH_WORDS = 4
NEED_FACTS = ("watch", "follow", "block")
Event = Mapping[str, Any]  # valid, with `time` as a datetime


class Facts(Protocol):
    """What weighing an event needs of its item. Each is 0 if it is not known."""

    def duration(self, item_id: str) -> float: ...

    def author_key(self, item_id: str) -> int: ...


def entries_of(event: Event, items: Facts, config: Feedback, now: float) -> bytes:
    sort, item_id = event["type"], event.get("item_id")
    if sort == "impression" and not config.weights[sort]:
        # Dated by its arrival, so that an old log that is played today is not forgotten at once.
        return pack_entry(id_hash(event["item_id"]), int(now), user.IMPRESSION, 0)
    time, entries = int(event["time"].timestamp()), []
    if item_id:
        kind, weight = weighed(event, items, config)
        entries.append(pack_entry(id_hash(item_id), time, kind, _units(weight)))
    if sort == "click":
        entries.append(pack_entry(id_hash(event["item_id"]), time, user.CLICK, 0))
    elif sort == "search":
        words = words_of(event.get("query", ""))[:SEARCH_WORDS]
        entries += [pack_entry(text_key(word, Label.WORD), time, user.SEARCH, _units(1)) for word in words]
    elif sort in ("follow", "block") and (author := author_key(event, items)):
        kind = user.FOLLOW if sort == "follow" else user.BLOCK
        entries.append(pack_entry(author, time, kind, _units(config.weights[sort])))
    return b"".join(entries)


def author_key(event: Event, items: Facts) -> int:
    """Whom a follow or a block speaks of: its `author_id`, else its item's author; 0 if there is neither."""
    return text_key(event["author_id"], Label.AUTHOR) if "author_id" in event else items.author_key(event["item_id"])


def served_entries(hashes: list[int], now: float, lapse_seconds: int | None) -> bytes:
    lapse = -1 if lapse_seconds is None else lapse_seconds
    return b"".join([pack_entry(item, int(now), user.SERVED, lapse) for item in hashes])


def weighed(event: Event, items: Facts, config: Feedback) -> tuple[int, float]:
    """The kind of its entry, and its weight."""
    sort = event["type"]
    weight = config.weights[sort]
    if sort == "watch":
        seconds = event.get("watch_seconds")
        duration = items.duration(event["item_id"]) or config.default_duration_seconds
        if seconds is not None and seconds / duration < config.skip_share and seconds < config.long_seconds:
            return user.SKIP, 0
        counted = min(max((seconds or 0) / duration, config.skip_share), 1)
        return user.ACTION, max(weight + config.watch_slope * math.log10(counted), 0)
    if sort == "rating" and event["value"] < _min_rating(event["value"], config):
        return user.REJECTION, 0
    if weight < 0:
        return user.REJECTION, weight
    return (user.APPROVAL if sort in ("like", "rating") else user.ACTION), weight


def _min_rating(value: float, config: Feedback) -> float:
    """Until a night has seen ratings, the scale is the smallest from 5 up that holds this one."""
    if config.min_rating is not None:
        return config.min_rating
    return POSITIVE_SHARE_OF_SCALE * next((top for top in RATING_SCALES[1:] if value <= top), value)


def _units(weight: float) -> int:
    """Rounded away from 0, so that no small weight turns into none."""
    return int(math.copysign(math.ceil(abs(weight) * user.WEIGHT_UNIT), weight))
