"""The two content vectors that need no download: hashed TF-IDF, and its main directions (LSA)."""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy import sparse

from freshfeed.config.lists import TOPICS, WORDS
from freshfeed.live.hashing import Records
from freshfeed.similarity.rows import Floats
from freshfeed.vectors.tokens import Terms

WORDS_SIZE, TOPICS_SIZE = 256, 64
# Two unrelated items' `words` seldom have a higher cosine than this, which hashing alone can give.
CHANCE = 2.5 / WORDS_SIZE**0.5
_SLOT_BITS = 20
_TOPIC_TERMS, _TOPIC_ITEMS = 30_000, 20_000


def fit_text(fields: Sequence[Terms], items: int) -> dict[str, Records]:
    """From the terms of each field. The first items count for the topics."""
    present = _present(fields, items)
    counts = np.bincount(sum(present[1:], present[0]).indices, minlength=2**_SLOT_BITS)
    slots = np.flatnonzero(counts).astype(np.int32)
    model = {"slots": slots, "counts": counts[slots].astype(np.int32), "items": np.array(items)}
    common = np.sort(slots[np.argsort(-counts[slots], kind="stable")[:_TOPIC_TERMS]])
    common = common[counts[common] > 1]
    sample = _weighed([each[:_TOPIC_ITEMS] for each in present], model)[:, common]
    return model | {"common": common, "directions": _directions(sample)}


def text_vectors(fields: Sequence[Terms], items: int, model: Mapping[str, Records]) -> dict[str, Floats]:
    """Zeros for an item with no term."""
    weighed = _weighed(_present(fields, items), model)
    slots, columns = np.unique(weighed.indices, return_inverse=True)
    used = sparse.csr_array((weighed.data, columns, weighed.indptr), (items, len(slots)))
    return {WORDS: (used @ _projection(slots)).toarray(), TOPICS: weighed[:, model["common"]] @ model["directions"]}


def keywords(fields: Sequence[Terms], model: Mapping[str, Records]) -> Terms:
    """Each item's terms that some other item has too, the rarest first. Comparing these is free of hashing's noise."""
    owners, keys = map(np.concatenate, zip(*fields, strict=True))
    counts = _counts(model)[_slots(keys)].astype(np.int64)
    order = np.argsort(owners << 32 | counts, kind="stable")
    order = order[counts[order] > 1]
    return Terms(owners[order], keys[order])


def _slots(keys: Records) -> Records:
    return np.asarray(keys >> 16 & 2**_SLOT_BITS - 1)


def _counts(model: Mapping[str, Records]) -> Floats:
    """Per slot, the items that have a term in it."""
    counts = np.zeros(2**_SLOT_BITS, np.float32)
    counts[model["slots"]] = model["counts"]
    return counts


def _present(fields: Sequence[Terms], items: int) -> list[sparse.csr_array]:
    """A repeated term counts once."""
    shape = items, 2**_SLOT_BITS
    return [sparse.csr_array((np.ones(len(keys), np.bool_), (owners, _slots(keys))), shape) for owners, keys in fields]


def _weighed(present: Sequence[sparse.csr_array], model: Mapping[str, Records]) -> sparse.csr_array:
    """Each field has length 1, so that a long text does not drown the title."""
    counts, fields = _counts(model), []
    for each in present:
        rarity = np.log1p(np.float32(model["items"]) / (counts[each.indices] + 1))
        rows = np.repeat(np.arange(each.shape[0]), np.diff(each.indptr))
        lengths = np.sqrt(np.bincount(rows, rarity**2)).astype(np.float32)
        fields.append(sparse.csr_array((rarity / lengths[rows], each.indices, each.indptr), each.shape))
    return sum(fields[1:], fields[0])


def _projection(slots: Records) -> sparse.csr_array:
    """Each term goes, with a sign, to one place in each eighth of the vector (Kane and Nelson 2014)."""
    mixed = (slots.astype(np.uint64) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ mixed >> np.uint64(31)) * np.uint64(multiplier)
    draws, part = mixed.view(np.uint8).reshape(-1, 8), WORDS_SIZE // 8
    places, signs = (draws >> 1) % part + np.arange(8) * part, (draws & 1).astype(np.float32) * 2 - 1
    return sparse.csr_array((signs.ravel(), places.ravel(), np.arange(len(slots) + 1) * 8), (len(slots), WORDS_SIZE))


def _directions(sample: sparse.csr_array) -> Floats:
    """[term, topic]."""
    directions = np.zeros((sample.shape[1], TOPICS_SIZE), np.float32)
    if sample.nnz:
        from sklearn.utils.extmath import randomized_svd  # slow to import, and only the night fits

        _, strengths, found = randomized_svd(sample, min(TOPICS_SIZE, *sample.shape), n_iter=3, random_state=0)
        directions[:, : len(found)] = found.T * (strengths > 1e-3 * strengths[0])
    return directions
