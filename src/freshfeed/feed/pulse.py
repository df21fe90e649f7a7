"""The features that the stream keeps current: what is trending, and what follows the user's last positive."""

import math

import numpy as np

from freshfeed.feed.profile import Profile
from freshfeed.feed.query import World
from freshfeed.incremental.signals import Signals, shares_of
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Records, find, new_table, put
from freshfeed.live.hot_lists import Lists

# A share of the audience well below this says little about what one user will choose.
NOTABLE_SHARE = 0.003
NEXT_HALF_LIFE_SECONDS = 3600


def want_last_lists(world: World, profile: Profile, lists: Lists) -> None:
    for name in filter(None, _first_lists(world, profile)):
        lists.want(name, profile.recent.keys)


def last_lists(world: World, profile: Profile, lists: Lists) -> list[Records]:
    """What comes next after the user's last positive, and what is liked with it."""
    return [lists.entries(name) if name else lists.hot[:0] for name in _first_lists(world, profile)]


def add_pulse(world: World, profile: Profile, lists: Lists, candidates: Records) -> None:
    """Fill the candidates' live features, which stay 0 without a stream."""
    if not (clock := world.signals.clock):
        return
    following, _ = last_lists(world, profile, lists)
    hold = 0.5 ** (max(clock - profile.last_time, 0) / NEXT_HALF_LIFE_SECONDS)
    _fill(world.items.arrays.items, world.signals, following, hold, new_table(len(following)), candidates)


def _first_lists(world: World, profile: Profile) -> tuple[str | None, str | None]:
    names = list(world.live_names) if len(profile.recent.keys) else []
    by_method = {world.settings.stream.lists[name].method: name for name in reversed(names)}
    return by_method.get("next"), by_method.get("min")


@kernel
def _fill(
    items: Records, signals: Signals, following: Records, hold: float, place_of: Records, candidates: Records
) -> None:
    for at in range(len(following)):
        put(place_of, following[at]["item"], at + 1)
    for at in range(len(candidates)):
        candidate = candidates[at]
        item = items[candidate["row"]]["hash"]
        now, usual = shares_of(signals, item)
        place = find(place_of, item)
        follows = hold * np.float64(following[place - 1]["score"]) if place else 0.0
        candidate["trending"] = math.log1p(now / NOTABLE_SHARE)
        candidate["rising"] = candidate["trending"] - math.log1p(usual / NOTABLE_SHARE)
        candidate["next"] = math.log1p(follows / (now + NOTABLE_SHARE))
