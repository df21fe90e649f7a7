"""The features that come from a user's latest actions and impressions."""

import math

import numpy as np

from freshfeed.feed.feature_set import OF_USER
from freshfeed.feed.profile import Profile
from freshfeed.incremental.signals import Signals, growth_of, shares_of
from freshfeed.live import user
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys, Records, find, new_table, put
from freshfeed.models.forest import Floats

VISIT_SECONDS = 1800  # a longer pause ends a visit
_FADE = 0.7  # per later impression, for the recent click rate
(
    ACTIONS,
    ACTIONS_TODAY,
    ACTION_GAP,
    VISIT_ACTIONS,
    VISIT_GAP,
    STRENGTH,
    LAST_STRENGTH,
    SKIP_RATE,
    SHOWN,
    IMPRESSION_GAP,
    CLICK_RATE,
    RECENT_CLICK_RATE,
    LAST_SHARE,
    LAST_GROWTH,
    GROWTH,
    HISTORY,
    HOUR,
) = range(len(OF_USER))


def fill_habits(profile: Profile, history: int, signals: Signals, now: float, shown: Records, values: Floats) -> None:
    """`values` start as NaN, and those that nothing is known for stay so. The table `shown` gets the latest items."""
    _of_actions(profile.actions, now, values)
    _of_impressions(profile.entries, now, shown, values)
    _of_positives(signals, profile.recent.keys, values)
    values[HISTORY], values[HOUR] = history, now / 3600 % 24


def fill_own_strengths(profile: Profile, shown: Records, hashes: Keys, values: Floats) -> None:
    """What the user did with each item; 0 if they only saw it. A page has no such item, but `/v1/rank` may."""
    actions = profile.actions[: user.RECENT_ACTIONS]
    _of_own(actions, new_table(len(actions)), shown, hashes, values)


@kernel
def _of_own(actions: Records, place_of: Records, shown: Records, hashes: Keys, values: Floats) -> None:
    for at in range(len(actions)):
        put(place_of, actions[at]["key"], at + 1)
    for at in range(len(hashes)):
        place = find(place_of, hashes[at])
        if place:
            values[at] = actions[place - 1]["strength"]
        elif find(shown, hashes[at]):
            values[at] = 0


@kernel
def _of_actions(actions: Records, now: float, values: Floats) -> None:
    """They come latest first."""
    count, today, visit, later, strength, skips = 0, 0, 0, now, 0.0, 0
    for at in range(min(len(actions), user.RECENT_ACTIONS)):
        action = actions[at]
        if action["kind"] > user.SKIP:
            continue
        if not count:
            values[ACTION_GAP], values[LAST_STRENGTH] = max(now - action["time"], 0), action["strength"]
        if visit == count and later - action["time"] < VISIT_SECONDS:
            visit += 1
        elif visit == count:
            values[VISIT_GAP] = now - action["time"]
        if count < user.KEPT_IMPRESSIONS:
            strength, skips = strength + action["strength"], skips + (action["strength"] <= 0)
        count, today, later = count + 1, today + (action["time"] > now - user.DAY), action["time"]
    values[ACTIONS], values[ACTIONS_TODAY], values[VISIT_ACTIONS] = count, today, visit
    if count:
        counted = min(count, user.KEPT_IMPRESSIONS)
        values[STRENGTH], values[SKIP_RATE] = _smoothed(strength, counted), _smoothed(skips, counted)


@kernel
def _of_impressions(entries: Records, now: float, kinds_of: Records, values: Floats) -> None:
    """Of as many as a snapshot keeps, so that folding a journal changes nothing."""
    clicks = 0
    for at in range(len(entries) - 1, -1, -1):
        if (
            entries[at]["kind"] == user.CLICK
            and clicks < user.KEPT_IMPRESSIONS
            and not find(kinds_of, entries[at]["key"])
        ):
            put(kinds_of, entries[at]["key"], user.CLICK)
            clicks += 1
    shown, clicked, recent, recent_clicked = 0, 0, 0.0, 0.0
    for at in range(len(entries) - 1, -1, -1):
        entry = entries[at]
        if entry["kind"] != user.IMPRESSION or shown == user.KEPT_IMPRESSIONS:
            continue
        kind = find(kinds_of, entry["key"])
        if kind != user.IMPRESSION:
            put(kinds_of, entry["key"], user.IMPRESSION)
            if not shown:
                values[IMPRESSION_GAP] = max(now - entry["time"], 0)
            recent, recent_clicked = recent + _FADE**shown, recent_clicked + _FADE**shown * (kind == user.CLICK)
            shown, clicked = shown + 1, clicked + (kind == user.CLICK)
    values[SHOWN] = shown
    if shown:
        values[CLICK_RATE], values[RECENT_CLICK_RATE] = _smoothed(clicked, shown), _smoothed(recent_clicked, recent)


@kernel
def _of_positives(signals: Signals, items: Keys, values: Floats) -> None:
    """Whether the user follows the crowd, and what is rising or what is old."""
    total, count = 0.0, 0
    for at in range(len(items)):
        growth = growth_of(signals, items[at])
        if not at and signals.moment[0]["clock"]:
            values[LAST_SHARE], values[LAST_GROWTH] = shares_of(signals, items[at])[0], growth
        if not math.isnan(growth):
            total, count = total + growth, count + 1
    values[GROWTH] = total / count if count else np.nan


@kernel
def _smoothed(part: float, whole: float) -> float:
    return (part + 0.5) / (whole + 2)
