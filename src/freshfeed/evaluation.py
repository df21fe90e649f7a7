"""Top-N metrics: arrays in, arrays out."""

import numpy as np
from numpy.typing import NDArray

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
