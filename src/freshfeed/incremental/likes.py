"""A user's latest positives in order of time, and the fans and pairs that they stand for.

These are a function of the set of events. A batch takes back what the old positives gave from the first one that
changed, and adds what the new ones give; so the sums do not depend on the order of the events or on the batches.
"""

import math
from typing import NamedTuple

import numpy as np

from freshfeed.config.streaming import LiveList
from freshfeed.incremental.counters import COUNT, FANS, NO_SLICE, OVERALL
from freshfeed.incremental.pairs import OWN, PAIR, rate_of
from freshfeed.incremental.tables import Keys, Records
from freshfeed.live.compiled import kernel
from freshfeed.similarity.rows import Floats

# `time` is that of the first positive. `verdict` is the time of the latest approval, or negated of a rejection.
LIKE = np.dtype(
    [("item", "<i8"), ("time", "<f8"), ("verdict", "<f8"), ("weight", "<f4"), ("scene", "<i4"), ("group", "<i4")]
)
# A like that is new, or has grown by `weight`. It is `likes[place]`, and its user's start at `first`.
GAIN = np.dtype(
    [("item", "<i8"), ("time", "<f8"), ("weight", "<f4"), ("is_new", "?"), ("first", "<i8"), ("place", "<i8")]
)


class Runs(NamedTuple):
    """User u has `likes[starts[u] : starts[u + 1]]`, of which a batch left the first `kept[u]` as they were."""

    likes: Records
    starts: Keys
    kept: Keys

    @property
    def changed(self) -> int:
        return int(self.starts[-1] - self.kept.sum())


class Partners(NamedTuple):
    """The earlier likes with which gain g pairs are at `starts[g] : starts[g + 1]`, with shares of their weight."""

    items: Keys
    shares: Floats
    starts: Keys


def merged(old: Records, old_starts: Keys, said: Records, said_starts: Keys, history: int) -> tuple[Runs, Runs]:
    """The users' likes before and after what they said, which is best given in order of time."""
    after = Runs(np.empty(len(old) + len(said), LIKE), np.zeros_like(old_starts), np.zeros(len(old_starts) - 1, int))
    _merge(old, old_starts, said, said_starts, history, after, np.empty(1, LIKE))
    return Runs(old.copy(), old_starts, after.kept), after


def fan_counts(before: Runs, after: Runs) -> Records:
    counts = np.empty(3 * (before.changed + after.changed), COUNT)
    return counts[: _fans(before, -1, counts, _fans(after, 1, counts, 0))]


def pair_changes(before: Runs, after: Runs, config: LiveList) -> Records:
    is_directed = config.method == "next"
    span = 1 if is_directed else config.span
    rules = is_directed, _link_seconds(config), rate_of(config)
    room = sum(
        int((np.minimum(np.diff(runs.starts), span) * 2 + 1) @ (np.diff(runs.starts) - runs.kept))
        for runs in (before, after)
    )
    pairs = np.empty(room, PAIR)
    places = np.empty(span, np.int64)
    return pairs[: _pairs(before, -1, rules, places, pairs, _pairs(after, 1, rules, places, pairs, 0))]


def gains_of(before: Runs, after: Runs) -> Records:
    """In order of time. Steps of SGD cannot be taken back, so a like that was lost gives nothing."""
    gains = np.empty(after.changed, GAIN)
    gains = gains[: _gains(before, after, gains)]
    return gains[np.lexsort((gains["item"], gains["time"]))]


def partners_of(after: Runs, gains: Records, config: LiveList) -> Partners:
    room = int(np.minimum(gains["place"] - gains["first"], config.span).sum())
    found = Partners(np.empty(room, np.int64), np.empty(room, np.float32), np.zeros(len(gains) + 1, np.int64))
    _partners(after.likes, gains, _link_seconds(config), np.empty(config.span, np.int64), found)
    return Partners(found.items[: found.starts[-1]], found.shares[: found.starts[-1]], found.starts)


def pairs_formed(gains: Records, partners: Partners, config: LiveList) -> Records:
    """Both ways, each worth 1 at the time of the later like."""
    later, pairs = np.repeat(gains, np.diff(partners.starts)), np.empty((2, len(partners.items)), PAIR)
    pairs["anchor"], pairs["other"] = (later["item"], partners.items), (partners.items, later["item"])
    pairs["level"], pairs["sign"] = later["time"] * rate_of(config), 1
    return pairs.ravel()


def _link_seconds(config: LiveList) -> float:
    return 3600.0 * (config.link_hours or math.inf)


@kernel
def _merge(
    old: Records, old_starts: Keys, said: Records, said_starts: Keys, history: int, after: Runs, spare: Records
) -> None:
    likes = after.likes
    for user in range(len(after.kept)):
        start = end = after.starts[user]
        for at in range(old_starts[user], old_starts[user + 1]):
            likes[end] = old[at]
            end += 1
        changed = end
        for at in range(said_starts[user], said_starts[user + 1]):
            place = end - 1
            while place >= max(start, end - history) and likes[place]["item"] != said[at]["item"]:
                place -= 1
            if place < max(start, end - history):
                likes[end], place, end = said[at], end, end + 1
            elif not _absorb(likes[place], said[at]):
                continue
            changed = min(changed, place, _settle(likes[start:end], place - start, spare) + start)
        after.starts[user + 1], after.kept[user] = end, changed - start


@kernel
def _absorb(like: np.void, said: np.void) -> bool:
    """Whether it changed. As in the nightly feedback, the largest weight counts, and a rejection wins a tie."""
    is_first = said["weight"] > 0 and (like["weight"] == 0 or said["time"] < like["time"])
    is_later = (abs(said["verdict"]), -said["verdict"]) > (abs(like["verdict"]), -like["verdict"])
    is_stronger = said["weight"] > like["weight"]
    if is_first:
        like["time"], like["scene"], like["group"] = said["time"], said["scene"], said["group"]
    if is_later:
        like["verdict"] = said["verdict"]
    like["weight"] = max(like["weight"], said["weight"])
    return bool(is_first or is_later or is_stronger)


@kernel
def _settle(likes: Records, place: int, spare: Records) -> int:
    """Move one like to its place in the order of time, and return that."""
    spare[0] = likes[place]
    order = spare[0]["time"], spare[0]["item"]
    while place and (likes[place - 1]["time"], likes[place - 1]["item"]) > order:
        likes[place], place = likes[place - 1], place - 1
    while place + 1 < len(likes) and (likes[place + 1]["time"], likes[place + 1]["item"]) < order:
        likes[place], place = likes[place + 1], place + 1
    likes[place] = spare[0]
    return place


@kernel
def _stands(like: np.void) -> bool:
    return bool(like["weight"] > 0 and like["verdict"] >= 0)


@kernel
def _fans(runs: Runs, sign: int, counts: Records, end: int) -> int:
    for user in range(len(runs.kept)):
        for at in range(runs.starts[user] + runs.kept[user], runs.starts[user + 1]):
            like = runs.likes[at]
            for each in (np.int32(OVERALL), like["scene"], like["group"]):
                if each != NO_SLICE and _stands(like):
                    count, end = counts[end], end + 1
                    count["item"], count["time"], count["slice"] = like["item"], like["time"], each
                    count["kind"], count["amount"] = FANS, sign
    return end


@kernel
def _pairs(runs: Runs, sign: int, rules: tuple[bool, float, float], places: Keys, pairs: Records, end: int) -> int:
    """TencentRec's co-rating (Huang et al. 2015) is the smaller of two strengths; here each decays from its time."""
    is_directed, link, rate = rules
    for user in range(len(runs.kept)):
        for at in range(runs.starts[user] + runs.kept[user], runs.starts[user + 1]):
            like = runs.likes[at]
            if not _stands(like):
                continue
            level = _level(like, rate)
            if not is_directed:
                end = _emit(pairs, end, like["item"], OWN, level, sign)
            for before in range(_earlier(runs.likes, runs.starts[user], at, link, places)):
                other = runs.likes[places[before]]
                if not is_directed:
                    end = _emit(pairs, end, like["item"], other["item"], min(level, _level(other, rate)), sign)
                    end = _emit(pairs, end, other["item"], like["item"], min(level, _level(other, rate)), sign)
                elif like["time"] > other["time"]:  # a log without real times has no order
                    end = _emit(pairs, end, other["item"], OWN, like["time"] * rate, sign)
                    end = _emit(pairs, end, other["item"], like["item"], like["time"] * rate, sign)
    return end


@kernel
def _earlier(likes: Records, first: int, place: int, link: float, places: Keys) -> int:
    """Fill `places` with those of the likes from `first` on with which one pairs, latest first, and count them."""
    found = 0
    for at in range(place - 1, first - 1, -1):
        if found == len(places) or likes[place]["time"] - likes[at]["time"] > link:
            break
        if _stands(likes[at]) and likes[at]["item"] != likes[place]["item"]:
            places[found], found = at, found + 1
    return found


@kernel
def _gains(before: Runs, after: Runs, gains: Records) -> int:
    end = 0
    for user in range(len(after.kept)):
        for place in range(after.starts[user] + after.kept[user], after.starts[user + 1]):
            like, had = after.likes[place], 0.0
            for at in range(before.starts[user] + before.kept[user], before.starts[user + 1]):
                if before.likes[at]["item"] == like["item"] and _stands(before.likes[at]):
                    had = before.likes[at]["weight"]
            if _stands(like) and like["weight"] > had:
                gain, end = gains[end], end + 1
                gain["item"], gain["time"], gain["weight"] = like["item"], like["time"], like["weight"] - had
                gain["is_new"], gain["first"], gain["place"] = had == 0, after.starts[user], place
    return end


@kernel
def _partners(likes: Records, gains: Records, link: float, places: Keys, found: Partners) -> None:
    for step in range(len(gains)):
        start, total = found.starts[step], 0.0
        count = _earlier(likes, gains[step]["first"], gains[step]["place"], link, places)
        for at in range(count):
            total += likes[places[at]]["weight"]
        for at in range(count):
            like = likes[places[at]]
            found.items[start + at], found.shares[start + at] = like["item"], like["weight"] / total
        found.starts[step + 1] = start + count


@kernel
def _level(like: np.void, rate: float) -> float:
    return float(math.log2(np.float64(like["weight"])) + like["time"] * rate)


@kernel
def _emit(pairs: Records, end: int, anchor: int, other: int, level: float, sign: int) -> int:
    pair = pairs[end]
    pair["anchor"], pair["other"], pair["level"], pair["sign"] = anchor, other, level, sign
    return end + 1
