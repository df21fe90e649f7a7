"""A generated log with planted tastes, for the demo, the tests and the benchmarks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ON_TASTE = 0.85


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
