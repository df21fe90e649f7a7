"""The live state of the users who are asked for, as the API would hold it."""

from collections import defaultdict

import numpy as np

from freshfeed.live.user import DAY, ENTRY, IMPRESSION, UserState

# A positive this soon after an impression of its item belongs to that page.
PAGE_SECONDS = 1800


class Readers:
    def __init__(self, seen_days: float) -> None:
        self._seconds = int(seen_days * DAY)
        self._states: dict[str, UserState] = defaultdict(UserState)
        self._latest: dict[str, bytearray] = defaultdict(bytearray)

    def add(self, user_id: str, entries: bytes) -> None:
        self._latest[user_id] += entries

    def state(self, user_id: str, now: float, item: int = 0) -> UserState:
        """Without the impressions from the page that showed `item` on, or no feed could offer it any more."""
        latest = np.frombuffer(bytes(self._latest[user_id]), ENTRY)
        is_old = latest["time"] < now - PAGE_SECONDS
        state, latest = self._states[user_id].with_entries(latest[is_old].tobytes()), latest[~is_old]
        self._states[user_id] = state = state.folded_up(now, self._seconds) if state.is_long else state
        self._latest[user_id] = bytearray(latest.tobytes())
        is_impression = latest["kind"] == IMPRESSION
        if len(shown := latest["time"][is_impression & (latest["key"] == item)]):
            latest = latest[~is_impression | (latest["time"] < shown.min())]
        return state.with_entries(latest.tobytes())
