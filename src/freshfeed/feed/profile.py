"""A user's profile in three windows, derived on each read: long term, today, and the latest actions."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from freshfeed.config.feed import Anchors
from freshfeed.feed.query import Query, World
from freshfeed.live import user
from freshfeed.live.catalogue import Catalogue
from freshfeed.live.compiled import kernel, prefetch
from freshfeed.live.hashing import NO_KEYS, Keys, Records, bounds, expect, find, find_each, new_table, put
from freshfeed.live.labels import Label

LIVE_INTERESTS = 400  # labels that actions may add to the long-term ones
SKIP_STRENGTH = -0.5  # of a skip or a low rating, which the nightly feedback counts as 0
_RECENCY = 0.5 ** (np.arange(user.RECENT_ACTIONS) / 8)  # by the number of later actions
WINDOWS = ("long_term", "today", "recent")
# One per item, word or author. `age` counts the actions since; `verdict` is the latest approval or rejection.
ACTION = np.dtype(
    {
        "names": ["key", "time", "kind", "age", "verdict", "best", "worst", "strength"],
        "formats": ["<i8", "<f8", "<i4", "<i4", "<i4", "<f4", "<f4", "<f4"],
    }
)
Weights = NDArray[np.float64]


class Interests(NamedTuple):
    place_of: Records  # token -> place; place 0 is all zeros
    tokens: Keys
    windows: Weights  # [place, window]: the share of the window's attention that has the label, less its dislikes


class Seeds(NamedTuple):
    """Anchors or tokens, each with its weight."""

    keys: Keys
    weights: Weights


NO_SEEDS = Seeds(NO_KEYS, np.zeros(0))


@dataclass(frozen=True, slots=True)
class Profile:
    anchors: Seeds
    recent: Seeds  # those of the anchors that are live actions, the latest first
    last_time: float  # of the first of those
    disliked: Seeds
    interests: Interests
    liked: dict[int, Seeds]  # tokens by kind of label, the strongest first
    followed: Keys  # tokens
    digest: int  # changes with each new action
    entries: Records
    actions: Records  # ACTION, the latest first


def profile_of(query: Query, world: World, entries: Records) -> Profile:
    person, feed, catalogue = query.person, query.plan.feed, world.items.arrays
    action_of, actions = new_table(len(entries)), np.zeros(len(entries) + 1, ACTION)
    actions = actions[1 : _read_actions(entries, action_of, actions)]
    anchors, recent, disliked = _anchors(actions, action_of, person.past.history, feed.anchors)
    last_time = actions["time"].item(find(action_of, recent.keys.item(0)) - 1) if len(recent.keys) else 0.0

    keys, shares = person.long_term(world.settings.profiles)
    room = 1 + len(keys) + LIVE_INTERESTS
    interests = Interests(new_table(room), np.zeros(room, np.int64), np.zeros((room, len(WINDOWS))))
    count = _read_interests(catalogue, actions, keys, shares, query.now, interests)
    formula = world.formula_of(query.plan)
    weights = interests.windows[:count] @ np.array([getattr(formula, window) for window in WINDOWS])

    follows = np.concatenate([entries["key"][entries["kind"] == user.FOLLOW][::-1], person.past.follows])
    followed = find_each(catalogue.token_of, follows) if len(follows) else NO_KEYS
    liked = _by_kind(catalogue, interests.tokens[:count], weights)
    digest = xxh3_64_intdigest(actions.tobytes())
    return Profile(anchors, recent, last_time, disliked, interests, liked, followed, digest, entries, actions)


def _anchors(actions: Records, action_of: Records, history: Records, limits: Anchors) -> list[Seeds]:
    room = limits.recent + limits.long_term + limits.negative
    keys, weights = np.empty(room, np.int64), np.empty(room)
    recent = _latest(actions, 1, limits.decay, keys[: limits.recent], weights)
    end = recent + limits.long_term
    liked = recent + _strongest(history, action_of, limits.long_term_weight, keys[recent:end], weights[recent:])
    end = liked + _latest(actions, -1, limits.decay, keys[liked : liked + limits.negative], weights[liked:])
    return [Seeds(keys[start:stop], weights[start:stop]) for start, stop in ((0, liked), (0, recent), (liked, end))]


def _by_kind(catalogue: Catalogue, tokens: Keys, weights: Weights) -> dict[int, Seeds]:
    sorted_tokens, sorted_weights, ends = np.empty_like(tokens), np.empty_like(weights), np.zeros(len(Label) + 1, int)
    _split(catalogue.tokens, tokens, weights, (-weights).argsort(kind="stable"), sorted_tokens, sorted_weights, ends)
    edges = ends.tolist()
    return {
        kind: Seeds(sorted_tokens[edges[kind - 1] : end], sorted_weights[edges[kind - 1] : end])
        for kind, end in enumerate(edges)
        if kind and end > edges[kind - 1]
    }


@kernel
def _split(
    records: Records, tokens: Keys, weights: Weights, order: Keys, to_tokens: Keys, to_weights: Weights, ends: Keys
) -> None:
    """A counting sort by kind, of the tokens that are liked."""
    for at in range(len(tokens)):
        ends[records[tokens[at]]["kind"]] += weights[at] > 0
    start = 0
    for kind in range(len(ends)):
        ends[kind], start = start, start + ends[kind]
    for at in order:
        if weights[at] > 0:
            kind = records[tokens[at]]["kind"]
            to_tokens[ends[kind]], to_weights[ends[kind]] = tokens[at], weights[at]
            ends[kind] += 1


@kernel
def _read_actions(entries: Records, action_of: Records, actions: Records) -> int:
    """Fill `actions` from place 1, the latest first, and return the end. A rejection stands until an approval."""
    end, age = 1, -1
    for at in range(len(entries) - 1, -1, -1):
        entry = entries[at]
        if not user.ACTION <= entry["kind"] <= user.BLOCK:
            continue
        place = find(action_of, entry["key"])
        if not place:
            previous = actions[end - 1]
            age += not (entry["kind"] == previous["kind"] == user.SEARCH and entry["time"] == previous["time"])
            place, end = end, end + 1
            put(action_of, entry["key"], place)
            action = actions[place]
            action["key"], action["time"], action["kind"], action["age"] = (
                entry["key"],
                entry["time"],
                entry["kind"],
                age,
            )
        action, weight = actions[place], entry["value"] / user.WEIGHT_UNIT
        is_against = entry["kind"] == user.REJECTION or entry["kind"] == user.BLOCK
        if not action["verdict"] and (is_against or entry["kind"] == user.APPROVAL or entry["kind"] == user.FOLLOW):
            action["verdict"] = -1 if is_against else 1
        action["best"] = max(action["best"], weight)
        if is_against or entry["kind"] == user.SKIP:
            action["worst"] = min(action["worst"], weight, SKIP_STRENGTH)
        action["strength"] = action["best"] if action["best"] > 0 and action["verdict"] >= 0 else action["worst"]
    return end


@kernel
def _latest(actions: Records, sign: int, decay: float, keys: Keys, weights: Weights) -> int:
    """The latest items with a strength of this sign."""
    count = 0
    for at in range(min(len(actions), user.RECENT_ACTIONS)):
        action = actions[at]
        if count < len(keys) and action["kind"] <= user.SKIP and action["strength"] * sign > 0:
            keys[count], weights[count] = action["key"], action["strength"] * sign * decay ** action["age"]
            count += 1
    return count


@kernel
def _strongest(history: Records, action_of: Records, total: float, keys: Keys, weights: Weights) -> int:
    """The strongest items of the nightly history on which the live state has no later word."""
    count, strength = 0, 0.0
    for at in range(len(history)):
        if count < len(keys) and history[at]["score"] > 0 and not find(action_of, history[at]["item"]):
            keys[count], weights[count] = history[at]["item"], history[at]["score"]
            count, strength = count + 1, strength + history[at]["score"]
    for at in range(count):
        weights[at] *= total / strength
    return count


@kernel
def _read_interests(
    catalogue: Catalogue, actions: Records, keys: Keys, shares: Weights, now: float, interests: Interests
) -> int:
    """Fill `interests` from place 1, and return the end. When it is full, older actions add no new label."""
    end = 1
    _expect_labels(catalogue, actions[: user.TODAY_ACTIONS], keys)
    for at in range(len(keys)):
        end = _add(interests, end, find(catalogue.token_of, keys[at]), (shares[at], 0.0, 0.0))
    # The 1 keeps a lone skip from weighing as much as a lone dislike.
    all_today, all_recent = 1.0, 1.0
    for at in range(min(len(actions), user.TODAY_ACTIONS)):
        today, recent = _in_windows(actions[at], at, now)
        all_today, all_recent = all_today + abs(today), all_recent + abs(recent)
    for at in range(min(len(actions), user.TODAY_ACTIONS)):
        action = actions[at]
        today, recent = _in_windows(action, at, now)
        parts = (0.0, today / all_today, recent / all_recent)
        if action["kind"] == user.SEARCH:  # words match no label, so they keep their own scale: 1 for the latest
            end = _add(interests, end, find(catalogue.token_of, action["key"]), (0.0, 0.0, recent))
        elif action["kind"] > user.SEARCH:
            end = _add(interests, end, find(catalogue.token_of, action["key"]), parts)
        elif today or recent:
            for label in range(*bounds(catalogue.items[find(catalogue.row_of, action["key"])]["labels"])):
                end = _add(interests, end, catalogue.labels[label], parts)
    return end


@kernel
def _expect_labels(catalogue: Catalogue, actions: Records, keys: Keys) -> None:
    for key in keys:
        expect(catalogue.token_of, key)
    for at in range(len(actions)):
        expect(catalogue.row_of, actions[at]["key"])
    for at in range(len(actions)):
        prefetch(catalogue.items, find(catalogue.row_of, actions[at]["key"]))
    for at in range(len(actions)):
        prefetch(catalogue.labels, bounds(catalogue.items[find(catalogue.row_of, actions[at]["key"])]["labels"])[0])


@kernel
def _in_windows(action: np.void, place: int, now: float) -> tuple[float, float]:
    today = action["strength"] if action["time"] > now - user.DAY else 0.0
    return today, action["strength"] * _RECENCY[action["age"]] if place < user.RECENT_ACTIONS else 0.0


@kernel
def _add(interests: Interests, end: int, token: int, parts: tuple[float, float, float]) -> int:
    place = find(interests.place_of, token)
    if token and not place and end < len(interests.tokens):
        place, end = end, end + 1
        put(interests.place_of, token, place)
        interests.tokens[place] = token
    if place:
        for window in range(len(parts)):
            interests.windows[place, window] += parts[window]
    return end
