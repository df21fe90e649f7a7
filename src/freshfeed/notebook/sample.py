"""A generated site for the notebooks: five days on which most videos fade within hours, and an experiment."""

from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from freshfeed.synthetic import planted_catalogue

EXPERIMENT, CLICK_LIFT = "simulated", 0.3
_START, _DAYS, _EXPERIMENT_DAY = datetime(2024, 3, 1, tzinfo=UTC).timestamp(), 5, 1
_USERS, _ITEMS, _TOPICS, _VISITS, _PAGE = 2000, 600, 12, 6000, 5
_DAY, _HOUR = 86_400, 3600


def sample_tables(seed: int = 0) -> dict[str, pa.Table]:
    """`events`, `items` and `assignments`. In the arm `new`, an item is `CLICK_LIFT` more likely to be clicked."""
    random = np.random.default_rng(seed)
    catalogue = planted_catalogue(items=_ITEMS, topics=_TOPICS, reuploads=0, seed=seed)
    published = _START + random.uniform(-2, _DAYS, _ITEMS) * _DAY
    taste, is_new = random.integers(_TOPICS, size=_USERS), np.arange(_USERS) % 2 == 1
    activity, keenness = random.lognormal(0, 1, _USERS), random.beta(1.2, 2, _USERS)
    user = random.choice(_USERS, _VISITS, p=activity / activity.sum())
    visited = _START + random.integers(_DAYS, size=_VISITS) * _DAY + random.normal(17, 5, _VISITS) % 24 * _HOUR

    hours_old = (visited[:, None] - published) / _HOUR
    lasting = np.where(random.random(_ITEMS) < 0.3, 0.07, 0.002)
    buzz = random.lognormal(0, 1.2, _ITEMS) * (lasting + np.exp(-np.maximum(hours_old, 0) / 5))
    is_on_taste = taste[user, None] == catalogue.topics
    draws = np.where(hours_old > 0, buzz * (1 + 25 * is_on_taste), 0) / random.exponential(size=buzz.shape)
    item, visit = np.argsort(-draws)[:, :_PAGE].ravel(), np.repeat(np.arange(_VISITS), _PAGE)
    who, position = user[visit], np.tile(np.arange(1, _PAGE + 1), _VISITS)
    shown = visited[visit] + 20 * position

    starts = _START + _EXPERIMENT_DAY * _DAY
    chance = keenness[who] * np.where(is_on_taste[visit, item], 0.85, 0.3) / position**0.4
    clicked = random.random(len(item)) < chance * (1 + CLICK_LIFT * (is_new[who] & (shown >= starts)))
    bought = clicked & (random.random(len(item)) < 0.04)
    durations = np.array([each["duration_seconds"] for each in catalogue.records])
    watched = np.round(durations[item] * random.beta(1, 2, len(item)))
    ids = {"user_id": _ids("u", who), "item_id": _ids("v", item), "position": position}
    events = [
        pa.table(ids | {"type": [kind] * len(item), "time": _times(shown + delay)} | more).filter(happened)
        for kind, happened, delay, more in (
            ("impression", np.ones(len(item), bool), 0, {}),
            ("click", clicked, 3, {}),
            ("watch", clicked & (watched >= 60), 10, {"watch_seconds": watched}),
            ("purchase", bought, 15, {}),
        )
    ]
    assigned = {"user_id": _ids("u", np.arange(_USERS)), "arm": np.where(is_new, "new", "control")}
    return {
        "events": pa.concat_tables(events, promote_options="default"),
        "items": pa.Table.from_pylist(catalogue.records).append_column("published_at", _times(published)),
        "assignments": pa.table(assigned | {"experiment": [EXPERIMENT] * _USERS, "time": _times([starts] * _USERS)}),
    }


def _ids(prefix: str, numbers: NDArray[np.integer]) -> NDArray[np.str_]:
    return np.char.add(prefix, numbers.astype(str))


def _times(seconds: ArrayLike) -> pa.Array:
    return pa.array(np.asarray(seconds, np.int64) * 10**6, pa.timestamp("us", "UTC"))
