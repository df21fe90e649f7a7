"""Search by inner product with FAISS: exact, or by inverted files where those are quicker and find enough."""

import math
from typing import NamedTuple

import faiss
import numpy as np

from freshfeed.live.hashing import Keys
from freshfeed.similarity.rows import Floats

EXACT_UP_TO = 5000
_TOP, _TRIALS, _POINTS_PER_CELL = 100, 300, 40
# An exact search is one matrix product, which beats scanning a larger share of the cells query by query.
_LARGEST_SHARE = 0.125
_NEAR_PROBES = 6


class Layout(NamedTuple):
    """The centres of the cells, and how many a query visits. With 0, it is exact."""

    centres: Floats
    probes: int

    @classmethod
    def exact(cls, size: int) -> "Layout":
        return cls(np.zeros((0, size), np.float32), 0)


class Index:
    def __init__(self, layout: Layout) -> None:
        size = layout.centres.shape[1]
        self._probes, self._ids = layout.probes, np.array([-1])  # FAISS pads with place -1, which is the last
        self._index: faiss.Index = faiss.IndexFlatIP(size)
        if layout.probes:
            self._centres = self._index
            self._centres.add(layout.centres)
            self._index = faiss.IndexIVFFlat(self._centres, size, len(layout.centres), faiss.METRIC_INNER_PRODUCT)

    def add(self, vectors: Floats, ids: Keys) -> None:
        self._index.add(vectors)
        self._ids = np.concatenate([self._ids[:-1], ids, [-1]])

    def search(self, queries: Floats, k: int, probes: int | None = None) -> tuple[Floats, Keys]:
        """[query, rank]: the scores and the ids, best first. Where there are too few, the id is -1."""
        if isinstance(self._index, faiss.IndexIVFFlat):
            self._index.nprobe = probes or self._probes
        scores, places = self._index.search(queries, max(min(k, len(self._ids) - 1), 1))
        return scores, self._ids[places]


def fit_layout(vectors: Floats, recall: float) -> Layout:
    """With the fewest probes that find this share of the exact top 100, for a sample of the vectors themselves."""
    if len(vectors) <= EXACT_UP_TO:
        return Layout.exact(vectors.shape[1])
    cells = int(min(2 * math.sqrt(len(vectors)), len(vectors) / _POINTS_PER_CELL))
    means = faiss.Kmeans(vectors.shape[1], cells, niter=6, spherical=True, max_points_per_centroid=_POINTS_PER_CELL)
    means.train(vectors)
    layout, probes = Layout(np.asarray(means.centroids), 1), 1
    index = index_of(vectors, layout)
    queries = vectors[np.random.default_rng(0).choice(len(vectors), _TRIALS, replace=False)]
    # By score and not by id, since of many equal neighbours any will do.
    least = faiss.knn(queries, vectors, _TOP, faiss.METRIC_INNER_PRODUCT)[0][:, -1:] - 1e-5
    while probes <= _LARGEST_SHARE * cells:
        if (index.search(queries, _TOP, probes)[0] >= least).mean() >= recall:
            return layout._replace(probes=probes)
        probes = math.ceil(1.4 * probes)
    return layout._replace(probes=0)


def near_layout(layout: Layout) -> Layout:
    """For neighbours that are nearly equal, which lie in the nearest few cells."""
    return layout._replace(probes=min(_NEAR_PROBES, len(layout.centres)))


def index_of(vectors: Floats, layout: Layout) -> Index:
    """The ids are the rows."""
    index = Index(layout)
    index.add(vectors, np.arange(len(vectors)))
    return index
