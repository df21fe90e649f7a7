"""Near-duplicates. The test is strict, since the episodes of a series must not hide each other."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from freshfeed.builder.features import Pairs
from freshfeed.builder.library import NEAR, Library
from freshfeed.config.lists import WORDS
from freshfeed.live.hashing import Keys, Records
from freshfeed.store import SCORED_ITEM

_NEIGHBOURS, _BATCH = 12, 20_000
_ALIKE, _EQUAL = 0.8, 0.98  # cosines of `words`
_LEAST_BYTES, _TEXT_BYTES, _ADDED_WORDS = 24, 40, 3
_SECONDS, _SHARE = 2, 0.02  # by which two copies' durations may differ


def join_families(library: Library, rows: Keys, limits: Mapping[str, float]) -> None:
    """Find the copies of these items. `limits` has, per given vector, the cosine that alone makes two items copies."""
    family, everyone = library.arrays["family"], np.arange(len(library))
    edges = [(everyone, family)]
    for name, limit in {WORDS: _ALIKE, **limits}.items():
        own = rows[library.has(name, rows)]
        for some in np.split(own, range(_BATCH, len(own), _BATCH)):
            cosines, others = library.index(name, NEAR, 0).search(library.vectors(name, some), _NEIGHBOURS)
            owners, ranks = np.nonzero((cosines >= limit - 1e-4) & (others >= 0))
            pairs = Pairs(library, some[owners], others[owners, ranks], 0)
            is_copy = _reads_the_same(pairs) if name == WORDS else ~_lasts_otherwise(pairs)
            is_copy &= library.facts["until"][pairs.others] > -np.inf
            edges.append((pairs.anchors[is_copy], pairs.others[is_copy]))
    ends = tuple(map(np.concatenate, zip(*edges, strict=True)))
    _, groups = connected_components(sparse.coo_array((np.ones(len(ends[0])), ends), (len(library),) * 2))
    oldest_first = np.lexsort((np.nan_to_num(library.facts["born"]), groups))
    family[:] = oldest_first[np.searchsorted(groups[oldest_first], groups)]


def families(library: Library) -> list[Keys]:
    """The rows of each original that has copies, and then of those."""
    family = library.arrays["family"]
    rows = np.flatnonzero(library.facts["until"] > -np.inf)
    rows = rows[np.bincount(family[rows], minlength=len(family))[family[rows]] > 1]
    rows = rows[np.lexsort((family[rows] != rows, family[rows]))]
    return np.split(rows, np.flatnonzero(np.diff(family[rows])) + 1) if len(rows) else []


def family_entries(library: Library) -> Records:
    """As the entry `COPIES` has them: each original with a score of 1, then its copies with 0."""
    found = families(library)
    entries = np.zeros(sum(map(len, found)), SCORED_ITEM)
    if found:
        entries["item"] = library.facts["hash"][np.concatenate(found)]
        entries["score"][np.cumsum([0, *map(len, found[:-1])])] = 1
    return entries


def _lasts_otherwise(pairs: Pairs) -> NDArray[np.bool_]:
    mine, theirs = pairs.both("duration")
    return np.asarray(np.abs(mine - theirs) > np.maximum(_SECONDS, _SHARE * mine))


def _reads_the_same(pairs: Pairs) -> NDArray[np.bool_]:
    """One title is the other with at most a few words added, and no number among them."""
    shared, *lengths = pairs.shared("title")
    added, texts = np.maximum(*lengths) - shared, np.minimum(*pairs.both("text_bytes"))
    is_alike = (shared == np.minimum(*lengths)) & (added <= _ADDED_WORDS) & np.equal(*pairs.both("numbers"))
    is_alike &= (np.minimum(*pairs.both("title_bytes")) + texts >= _LEAST_BYTES) & ~_lasts_otherwise(pairs)
    has_text = texts >= _TEXT_BYTES
    # An author who repeats a title runs a series, unless the text is the same too. Added words need a second witness.
    by_author = (added == 0) & has_text & (pairs[WORDS] >= _EQUAL)
    by_others = (added == 0) | has_text | np.isfinite(pairs["duration_ratio"])
    return np.asarray(is_alike & np.where(pairs["author"] == 1, by_author, by_others))
