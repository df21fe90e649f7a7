"""Vectors from what people did: ALS and word2vec, each by its library."""

from collections.abc import Mapping
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from scipy import sparse

from freshfeed.config.lists import Vector
from freshfeed.live.hashing import NO_KEYS, Keys, Records
from freshfeed.similarity.rows import Floats

_LEAST_SESSIONS = 3  # of a word or an item; a rarer one would show one person's session to the next


class Trails(NamedTuple):
    """Positives and the words of searches, by user and then by time. An item is its row, and word w is -1 - w."""

    users: Keys  # from 0
    tokens: Keys
    times: Keys  # Unix seconds
    strengths: Floats

    @property
    def positives(self) -> "Trails":
        return Trails._make(each[self.tokens >= 0] for each in self)


class Learnt(NamedTuple):
    """Rows of zeros stand for what has no vector."""

    items: Floats
    users: Floats | None = None  # whose inner product with `items` is their taste
    words: tuple[Keys, Floats] = (NO_KEYS, np.zeros((0, 0), np.float32))
    weights: Mapping[str, Records] = {}  # of a network


def als(trails: Trails, users: int, items: int, config: Vector) -> Learnt:
    """Hu, Koren and Volinsky 2008."""
    from implicit.cpu.als import AlternatingLeastSquares
    from threadpoolctl import threadpool_limits

    liked = trails.positives
    confidence = 1 + (config.confidence - 1) * liked.strengths / liked.strengths.mean()
    matrix = sparse.csr_matrix((confidence, (liked.users, liked.tokens)), (users, items), np.float32)
    with threadpool_limits(1, "blas"):  # it has threads of its own
        model = AlternatingLeastSquares(config.size, config.regularization, iterations=config.epochs, random_state=0)
        model.fit(matrix, show_progress=False)
    return Learnt(model.item_factors, model.user_factors)


def word2vec(trails: Trails, users: int, items: int, config: Vector) -> Learnt:
    """Skip-gram over sessions, in which a search's words stand among the items (Grbovic et al. 2016)."""
    from gensim.models import Word2Vec

    breaks = np.flatnonzero((np.diff(trails.users) != 0) | (np.diff(trails.times) > 60 * config.session_minutes)) + 1
    tokens, edges = trails.tokens.tolist(), [0, *breaks.tolist(), len(trails.tokens)]
    sessions = [tokens[start:end] for start, end in pairwise(edges) if end - start > 1]
    # One worker, so that a night repeats.
    model = Word2Vec(vector_size=config.size, window=config.window, min_count=_LEAST_SESSIONS, sg=1, workers=1)
    model.build_vocab(sessions)
    known, vectors = np.array(model.wv.index_to_key, np.int64), np.zeros((items, config.size), np.float32)
    if not len(known):
        return Learnt(vectors)
    model.train(sessions, total_examples=len(sessions), epochs=config.epochs)
    found = model.wv.vectors - model.wv.vectors.mean(axis=0)  # all share one direction, which says nothing
    vectors[known[known >= 0]] = found[known >= 0]
    return Learnt(vectors, words=(-1 - known[known < 0], found[known < 0]))
