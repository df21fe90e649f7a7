"""Learning the configured vectors from people's trails, and what the feed reads of them."""

import numpy as np
import pyarrow as pa

from freshfeed.builder.facts import places_within
from freshfeed.builder.library import Library
from freshfeed.config.lists import Vector
from freshfeed.lists.batches import list_batch
from freshfeed.lists.library import People
from freshfeed.live.hashing import Records
from freshfeed.models.extra import require
from freshfeed.similarity.rows import Rows
from freshfeed.store import queries_list
from freshfeed.training.torch_process import call_in_child
from freshfeed.vectors.gru import states_of, windows_of
from freshfeed.vectors.index import Layout, index_of
from freshfeed.vectors.learnt import Learnt, Trails, als, word2vec

_QUERY_ITEMS = 50


def learn(people: People, items: int, config: Vector) -> Learnt:
    if not len(people.trails.positives.users):
        return Learnt(np.zeros((items, config.size), np.float32), np.zeros((len(people.ids), config.size), np.float32))
    fit = {"als": als, "word2vec": word2vec, "gru": _gru}[config.method]
    return fit(people.trails, len(people.ids), items, config)


def query_lists(name: str, learnt: Learnt, people: People, library: Library) -> pa.RecordBatch:
    """The items nearest to each word that was searched for. A word's anchor is its key, in decimal."""
    (numbers, vectors), rows = learnt.words, np.arange(len(library))
    vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-20)
    index = index_of(library.vectors(name, rows), Layout.exact(vectors.shape[1]))
    cosines, found = index.search(vectors, _QUERY_ITEMS)
    lists = Rows.of((cosines > 0).sum(axis=1), found[cosines > 0], cosines[cosines > 0])
    return list_batch(queries_list(name), pa.array(people.words[numbers].astype(str)), lists, pa.array(library.ids))


def sequence_arrays(learnt: Learnt, library: Library, config: Vector) -> dict[str, Records]:
    """What the API needs to run a GRU: its weights, on the items that it has met."""
    known = np.flatnonzero(learnt.items.any(axis=1))
    known = known[np.argsort(library.facts["hash"][known])]
    own = {"items": learnt.items[known], "hashes": library.facts["hash"][known], "window": np.array([config.window])}
    return {**learnt.weights, **own}


def _gru(trails: Trails, users: int, items: int, config: Vector) -> Learnt:
    require(("torch",), "A `gru` vector")
    who, tokens, *_ = trails.positives
    # Pieces of a window and one more, which overlap by one, so that each step is predicted once.
    starts = np.flatnonzero(places_within(who) % config.window == 0)
    places = (starts[:, None] + np.arange(config.window + 1)).clip(max=len(who))
    sequences = np.where(np.append(who, -1)[places] == who[starts, None], np.append(tokens, -1)[places], -1)
    tastes = np.zeros((users, config.size + 1), np.float32)
    if not len(sequences := sequences[sequences[:, 1] >= 0]):
        return Learnt(np.zeros((items, config.size + 1), np.float32), tastes)
    options = {"size": config.size, "items": items, "epochs": config.epochs}
    weights = call_in_child("freshfeed.vectors.gru_training", "train", options, {"sequences": sequences})
    ends = np.flatnonzero(np.diff(who, append=-1)) + 1
    tastes[who[ends - 1]] = states_of(windows_of(who, tokens, ends, config.window), weights)
    return Learnt(weights.pop("items"), tastes, weights=weights)
