"""A generated log with planted tastes, for the tests and the benchmarks."""

from typing import Any, NamedTuple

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


class Catalogue(NamedTuple):
    """Item i is `v{i}`. The re-uploads come last."""

    records: list[dict[str, Any]]
    topics: NDArray[np.int64]
    originals: NDArray[np.int64]  # its own number, unless it is a re-upload
    appeal: NDArray[np.float64]  # from 0 to 1; short videos have more

    def click_chances(self, anchors: NDArray[np.int64], items: NDArray[np.int64]) -> NDArray[np.float64]:
        """Of an item that is shown beside an anchor. Nobody wants the same video again."""
        interest = np.where(self.topics[anchors] == self.topics[items], 0.5, 0.05)
        return np.where(self.originals[anchors] == self.originals[items], 0, interest * self.appeal[items])


def planted_catalogue(*, items: int, topics: int, reuploads: int, clarity: float = 0.3, seed: int = 0) -> Catalogue:
    """Videos of whose words a share, `clarity`, is their topic's own. Four topics share a category, and more words."""
    random = np.random.default_rng(seed)
    topic, seconds = np.arange(items) % topics, random.integers(30, 900, items)
    letters = random.choice(list("abcdefghklmnoprstuwyz"), (2000 + 50 * topics, 7))
    vocabulary = np.array(["".join(word) for word in letters])

    def words(count: int) -> list[list[str]]:
        kind = random.choice(3, (items, count), p=[clarity, *[(1 - clarity) / 2] * 2])
        place = random.integers(25, size=(items, count))
        common = (2000 * random.random((items, count)) ** 3).astype(np.int64)
        picks = [2000 + 50 * topic[:, None] + place, 2025 + 200 * (topic[:, None] // 4) + place, common]
        return list(vocabulary[np.choose(kind, picks)].tolist())

    records: list[dict[str, Any]] = [
        {"title": " ".join(title), "text": " ".join(text), "tags": sorted({*tags}), "categories": [f"c{own // 4}"]}
        | {"author_id": f"a{random.integers(items // 5)}", "duration_seconds": int(length)}
        for title, text, tags, own, length in zip(words(7), words(20), words(2), topic, seconds, strict=True)
    ]
    originals = np.append(np.arange(items), random.integers(items, size=reuploads))
    for original in originals[items:]:
        suffix = random.choice(["", " (HD)", " - reupload", " [full video]"])
        changes = {"title": records[original]["title"] + suffix, "author_id": f"pirate{len(records)}"}
        records.append(records[original] | changes | {"duration_seconds": int(seconds[original] + random.integers(2))})
    appeal = random.beta(2, 2, items) * (1 - seconds / 1200)
    records = [{"item_id": f"v{at}"} | record for at, record in enumerate(records)]
    return Catalogue(records, topic[originals], originals, appeal[originals])
