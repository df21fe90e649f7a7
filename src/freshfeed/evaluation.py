"""Top-N metrics, from arrays, and the settings under which one list is scored."""

import numpy as np
from numpy.typing import NDArray

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError

METRICS = ("recall", "ndcg", "hit_rate", "mrr")


def user_metrics(hits: NDArray[np.bool_], relevant: NDArray[np.int64]) -> dict[str, NDArray[np.float64]]:
    """Each metric per user. `hits[u, r]` says that u's item at rank r + 1 is one of their `relevant[u]` items."""
    k = hits.shape[1]
    gains = 1 / np.log2(np.arange(k) + 2)
    found = hits.any(axis=1)
    return {
        "recall": hits.sum(axis=1) / relevant,
        "ndcg": hits @ gains / np.cumsum(gains)[np.minimum(relevant, k) - 1],
        "hit_rate": found.astype(np.float64),
        "mrr": found / (hits.argmax(axis=1) + 1),
    }


def with_only(settings: Settings, name: str) -> Settings:
    """For recommending from one list alone."""
    if name not in settings.lists:
        raise FreshfeedError(f"The config has no list {name!r}. It has: {', '.join(settings.lists)}.")
    lists = {each: config.model_copy(update={"weight": float(each == name)}) for each, config in settings.lists.items()}
    return settings.model_copy(
        update={"lists": lists, "recommend": settings.recommend.model_copy(update={"popular": 0})}
    )
