"""The kinds of recall source. A new kind is a function here and a name in `SourceKind`; the rest is config."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Literal, NamedTuple

import numpy as np

from freshfeed.config.feed import Source, SourceKind
from freshfeed.config.streaming import TRENDING
from freshfeed.events import id_hash
from freshfeed.feed.gate import Gate
from freshfeed.feed.profile import NO_SEEDS, Profile, Seeds
from freshfeed.feed.query import Query, World
from freshfeed.feed.recall import Recall, blend
from freshfeed.feed.sequence import expected
from freshfeed.incremental.counters import OVERALL, slice_of
from freshfeed.live import user
from freshfeed.live.catalogue import ALL_TOKEN
from freshfeed.live.hashing import NO_KEYS, Records, find, within
from freshfeed.live.hot_lists import Lists, salt_of
from freshfeed.live.labels import Label
from freshfeed.similarity.blend import BY_GROUP
from freshfeed.store import candidates_list, queries_list

_SEARCHED_WORDS = 8
_EVERYTHING = Seeds(np.array([ALL_TOKEN]), np.ones(1))


@dataclass(slots=True)
class Scope:
    """What a source may read."""

    query: Query
    world: World
    gate: Gate
    profile: Profile
    lists: Lists
    live_lists: Lists
    group: str


class Turn(NamedTuple):
    """One source's turn in one request."""

    name: str
    config: Source
    number: int
    quota: int


class Kind(NamedTuple):
    recall: Callable[[Scope, Recall, Turn], int]
    because: Literal["item", "label", "group"] | None
    is_personal: bool = True
    is_live: bool = False  # it reads `Scope.live_lists`
    # Says which lists it will read, before any is fetched, and returns their names.
    want: Callable[[Scope, str, Source], list[str]] = lambda scope, name, config: []


def list_weights(published: Mapping[str, float], config: Source) -> dict[str, float]:
    if config.name:
        return {config.name: 1} if config.name in published else {}
    return {name: weight for name, weight in published.items() if weight}


def _want_item_lists(scope: Scope, name: str, config: Source) -> list[str]:
    profile, world = scope.profile, scope.world
    if names := list(list_weights(world.list_weights, config)):
        anchors = np.concatenate([profile.anchors.keys, profile.disliked.keys])
        for each in names:
            scope.lists.want(each, anchors)
    for each in list_weights(world.personal_weights, config) if len(profile.anchors.keys) else ():
        scope.lists.want(each, np.array([id_hash(scope.query.person.ids[-1])]))
        names.append(each)
    return names


def _item_lists(scope: Scope, recall: Recall, turn: Turn) -> int:
    by_item, own = (
        list_weights(each, turn.config) for each in (scope.world.list_weights, scope.world.personal_weights)
    )
    if not len(scope.profile.anchors.keys) or not (by_item or own):
        return 0
    sums = blend(scope.lists, by_item, scope.profile.anchors, own=own)
    return recall.from_blend(sums, turn.number, turn.quota, turn.config.weight)


def _searched(profile: Profile) -> Seeds:
    """The words of the latest searches, as their lists' anchors. A search fades with each later action."""
    words = profile.actions[profile.actions["kind"] == user.SEARCH][:_SEARCHED_WORDS]
    return Seeds(np.array([id_hash(str(key)) for key in words["key"].tolist()], np.int64), 0.5 ** (words["age"] / 8))


def _want_query_lists(scope: Scope, name: str, config: Source) -> list[str]:
    scope.lists.want(queries_list(config.name or name), _searched(scope.profile).keys)
    return [queries_list(config.name or name)]


def _query_lists(scope: Scope, recall: Recall, turn: Turn) -> int:
    seeds = _searched(scope.profile)
    sums = blend(scope.lists, {queries_list(turn.config.name or turn.name): 1}, seeds)
    return recall.from_blend(sums, turn.number, turn.quota, turn.config.weight * seeds.weights.max(initial=0))


def _sequence(scope: Scope, recall: Recall, turn: Turn) -> int:
    if not (model := scope.world.sequences.get(turn.config.name or turn.name)):
        return 0
    hashes, odds = expected(model, scope.profile, 4 * turn.quota)  # some were seen
    return recall.from_items(hashes, odds, turn.number, turn.quota, turn.config.weight)


def _want_live_list(scope: Scope, name: str, config: Source) -> list[str]:
    if scope.world.live_names and len(scope.profile.recent.keys):
        scope.live_lists.want(config.name or name, scope.profile.recent.keys)
    return [config.name or name]


def _live_list(scope: Scope, recall: Recall, turn: Turn) -> int:
    if (name := turn.config.name or turn.name) not in scope.live_lists.spans:
        return 0
    sums = blend(scope.live_lists, {name: 1}, scope.profile.recent)
    return recall.from_blend(sums, turn.number, turn.quota, turn.config.weight)


def trending_chart(world: World, slice_: int) -> Records:
    chart: Records = within(world.live_lists.entries, find(world.live_lists.span_of, slice_ ^ salt_of(TRENDING)))
    return chart


def _trending(scope: Scope, recall: Recall, turn: Turn) -> int:
    """Of a scene or a group, or overall. The overall one fills up from the index, so it works without a stream too."""
    by, taken = turn.config.name, 0
    if scope.world.signals.clock:
        slice_ = slice_of(by, scope.query.scene if by == "scene" else scope.group) if by else OVERALL
        if len(chart := trending_chart(scope.world, slice_)):
            taken = recall.from_items(chart["item"], chart["score"], turn.number, turn.quota, turn.config.weight)
    if by or taken == turn.quota:
        return taken
    return taken + _all(scope, recall, turn._replace(quota=turn.quota - taken))


def _keyed(scope: Scope, name: str, config: Source) -> tuple[str, str]:
    """The list and the key of a group's popular items, or of a user's own candidates."""
    if config.kind == "group":
        return BY_GROUP, scope.group
    return candidates_list(config.name or name), "".join(scope.query.person.ids[-1:])


def _want_keyed_list(scope: Scope, name: str, config: Source) -> list[str]:
    list_name, key = _keyed(scope, name, config)
    if key:
        scope.lists.want(list_name, np.array([id_hash(key)]), key)
    return [list_name]


def _keyed_list(scope: Scope, recall: Recall, turn: Turn) -> int:
    list_name, key = _keyed(scope, turn.name, turn.config)
    if not key:
        return 0
    return recall.from_blend(
        blend(scope.lists, {list_name: 1}, _EVERYTHING), turn.number, turn.quota, turn.config.weight
    )


def _chains(recall: Recall, turn: Turn, seeds: Seeds, strength: float = 1) -> int:
    if not len(seeds.keys):
        return 0
    return recall.from_chains(seeds, turn.config.order, turn.number, turn.quota, turn.config.weight * strength)


def _interests(kind: Label, scope: Scope, recall: Recall, turn: Turn) -> int:
    return _chains(recall, turn, scope.profile.liked.get(kind, NO_SEEDS))


def _searches(scope: Scope, recall: Recall, turn: Turn) -> int:
    """A rare word counts for more than a common one, and a search fades with each later action."""
    if Label.WORD not in scope.profile.liked:
        return 0
    tokens, recency = scope.profile.liked[Label.WORD]
    items = scope.world.items
    weights = recency * np.log1p(len(items) / np.maximum(items.arrays.tokens["items"][tokens], 1))
    order = np.argsort(-weights, kind="stable")
    return _chains(recall, turn, Seeds(tokens[order], weights[order]), min(recency[0], 1))


def _followed(scope: Scope, recall: Recall, turn: Turn) -> int:
    """The authors with the best item first, so that a new video is not behind a hundred dormant channels."""
    if not len(scope.profile.followed):
        return 0
    tokens = np.unique(scope.profile.followed)
    tokens = tokens[np.argsort(-scope.world.items.head_times(tokens, turn.config.order), kind="stable")]
    return _chains(recall, turn, Seeds(tokens, np.ones(len(tokens))))


def _pool(scope: Scope, recall: Recall, turn: Turn) -> int:
    pools = scope.world.rules.in_force(scope.query.scene, scope.query.now).pools
    hashes = pools.get(turn.config.name or turn.name, NO_KEYS)
    return recall.from_items(hashes, 1, turn.number, turn.quota, turn.config.weight) if len(hashes) else 0


def _all(scope: Scope, recall: Recall, turn: Turn) -> int:
    """The head of the whole catalogue in one order, or of the categories that the request names."""
    categories = scope.gate.categories
    return _chains(recall, turn, Seeds(categories, np.ones(len(categories))) if len(categories) else _EVERYTHING)


KINDS: dict[SourceKind, Kind] = {
    "lists": Kind(_item_lists, "item", want=_want_item_lists),
    "live": Kind(_live_list, "item", is_live=True, want=_want_live_list),
    "trending": Kind(_trending, "label", is_personal=False),
    "tags": Kind(partial(_interests, Label.TAG), "label"),
    "categories": Kind(partial(_interests, Label.CATEGORY), "label"),
    "authors": Kind(partial(_interests, Label.AUTHOR), "label"),
    "searches": Kind(_searches, "label"),
    "followed": Kind(_followed, "label"),
    "candidates": Kind(_keyed_list, None, want=_want_keyed_list),
    "queries": Kind(_query_lists, None, want=_want_query_lists),
    "sequence": Kind(_sequence, None),
    "group": Kind(_keyed_list, "group", is_personal=False, want=_want_keyed_list),
    "pool": Kind(_pool, None, is_personal=False),
    "all": Kind(_all, "label", is_personal=False),
}
