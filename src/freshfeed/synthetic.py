"""A generated log with planted tastes, for the demo, the tests and the benchmarks."""

from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.csv
from numpy.typing import NDArray

ON_TASTE = 0.85
TOPICS = ("Astronomy", "Baking", "Chess", "Cycling", "Football", "Gardening", "History", "Jazz", "Robots", "Travel")


class Log(NamedTuple):
    """One entry per event. Item i is about topic `i % topics`, and a lower i is more popular."""

    users: NDArray[np.int64]
    items: NDArray[np.int64]
    tastes: NDArray[np.int64]  # two topics per user


def planted_log(*, events: int, users: int, items: int, topics: int, seed: int = 0) -> Log:
    """Users of log-normal activity pick items of Zipf-like popularity, mostly within their two topics."""
    random = np.random.default_rng(seed)
    activity = random.lognormal(sigma=1.0, size=users)
    who = np.repeat(np.arange(users), random.multinomial(events, activity / activity.sum()))
    tastes = random.integers(topics, size=(users, 2))
    own_topic = tastes[who, random.integers(2, size=events)]
    topic = np.where(random.random(events) < ON_TASTE, own_topic, random.integers(topics, size=events))
    appeal = 1 / np.arange(3, items // topics + 3) ** 0.9
    rank = random.choice(len(appeal), size=events, p=appeal / appeal.sum())
    return Log(who, rank * topics + topic, tastes)


def write_demo_files(folder: Path, now: datetime, events: int = 60_000) -> tuple[Path, Path]:
    """Two weeks of events that end at `now`, and their catalogue, as CSV. A title starts with the item's topic."""
    items, topics = 1000, len(TOPICS)
    log = planted_log(events=events, users=events // 20, items=items, topics=topics)
    random = np.random.default_rng(1)
    types = random.choice(["click", "watch", "like"], size=events, p=[0.6, 0.3, 0.1])
    tables = {
        "events.csv": {
            "user_id": np.char.add("u", log.users.astype(str)),
            "item_id": np.char.add("v", log.items.astype(str)),
            "type": types,
            "time": int(now.timestamp()) - random.integers(14 * 86_400, size=events),
            "watch_seconds": pa.array(random.integers(1, 120, size=events), mask=types != "watch"),
        },
        "items.csv": {
            "item_id": [f"v{item}" for item in range(items)],
            "title": [f"{TOPICS[item % topics]}, part {item // topics + 1}" for item in range(items)],
            "categories": [TOPICS[item % topics] for item in range(items)],
            "author_id": [f"channel{item % (5 * topics)}" for item in range(items)],
            "duration_seconds": random.integers(60, 240, size=items),
        },
    }
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pa.table(columns), folder / name)
    return folder / "events.csv", folder / "items.csv"
