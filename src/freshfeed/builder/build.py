"""The one function that builds an anchor's list: gather candidates, filter them, rank them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from freshfeed.builder.facts import compared_names, places_within
from freshfeed.builder.features import Pairs
from freshfeed.builder.judge import Judge
from freshfeed.builder.library import Library
from freshfeed.config.lists import ITEM_FEATURES, PAIR_FEATURES, WORDS, ItemList
from freshfeed.live.hashing import NO_KEYS, Keys, Records
from freshfeed.similarity.rows import Floats, Rows
from freshfeed.vectors.text import CHANCE

# Reads another list for some anchors' hashes: all their entries as SCORED_ITEM, and where each anchor's start.
Lookup = Callable[[str, Keys], tuple[Records, Keys]]

BATCH = 1000  # anchors
_TIES, _LEAST = 1e-3, 1e-6
_UNRELATED = 0.05  # a cosine that rounding can give


class Models(NamedTuple):
    """One list's. Without a relevance model, the mean cosine stands in."""

    relevance: Judge | None = None
    threshold: float = -np.inf
    attractiveness: Judge | None = None


class Candidates(NamedTuple):
    owners: Keys  # the place of each pair's anchor among those that were asked for; they ascend
    pairs: Pairs
    scores: Floats  # what its sources say

    def take(self, places: Records) -> "Candidates":
        return Candidates(self.owners[places], self.pairs.take(places), self.scores[places])


@dataclass
class Builder:
    library: Library
    copy_limits: dict[str, float] | None  # None if copies are not looked for
    models: dict[str, Models] = field(default_factory=dict)

    def build(self, name: str, anchors: Keys, lookup: Lookup, now: float) -> Rows:
        """A list per anchor, best first. Anchors and entries are rows of the library."""
        config, models = self.library.lists[name], self.models[name]
        found = self.candidates(name, anchors, lookup, now)
        found = found.take(~(self.relevance(name, found.pairs) < models.threshold))
        scores = self.rank_scores(name, found)
        best = self.best(name, found, scores)
        lengths = np.bincount(found.owners[best], minlength=len(anchors))
        return Rows.of(lengths, found.pairs.others[best], sharpened(scores[best], found.owners[best], config))

    def candidates(self, name: str, anchors: Keys, lookup: Lookup, now: float) -> Candidates:
        """From all of the list's sources, once each, less those that its rules bar."""
        library, config = self.library, self.library.lists[name]
        parts = [self._from(source, name, anchors, lookup, now) for source in self.sources(name)]
        owners, others, scores = map(np.concatenate, zip((NO_KEYS, NO_KEYS, np.zeros(0)), *parts, strict=True))
        keys, places = np.unique(owners * len(library) + others, return_inverse=True)
        owners, others = np.divmod(keys, len(library))
        totals = (np.bincount(places, scores, len(keys)) / max(len(parts), 1)).astype(np.float32)
        mine, family = anchors[owners], library.arrays["family"]
        is_allowed = library.is_among(name, others, now) & (family[mine] != family[others])
        for at, compared in enumerate(compared_names(library.lists)):
            values = library.arrays["keys"][:, at]
            is_shared = (values[mine] == values[others]) & (values[mine] != 0)
            is_allowed &= is_shared if compared in config.same else ~is_shared if compared in config.other else True
        return Candidates(owners, Pairs(library, mine, others, now), totals).take(is_allowed)

    def relevance(self, name: str, pairs: Pairs) -> Floats:
        """NaN where nothing is known to compare, which passes the filter."""
        cosines = pairs.mean_cosine([each for each in self.features(name) if each in self.library.vector_names])
        if judge := self.models[name].relevance:
            return judge.chances(pairs) + _TIES * np.nan_to_num(cosines)
        return cosines

    def rank_scores(self, name: str, found: Candidates) -> Floats:
        """Until attractiveness is learnt, a list from content goes by relevance, and any other by its sources."""
        ranker, judge = self.library.lists[name].ranker, self.models[name].attractiveness
        if ranker == "attractiveness" and judge:
            return judge.chances(found.pairs) * (1 + _TIES * found.scores)
        is_from_content = set(self.sources(name)) <= set(self.library.encoder.names)
        if ranker == "relevance" or (ranker == "attractiveness" and is_from_content):
            return np.nan_to_num(self.relevance(name, found.pairs))
        return found.scores

    def best(self, name: str, found: Candidates, scores: Floats) -> Keys:
        """The places of each anchor's top k, with one copy of each family. Ties go to the higher priority."""
        order = np.argsort(found.owners << 32 | ~scores.clip(0).view(np.uint32), kind="stable")
        families = found.owners[order] * len(self.library) + self.library.arrays["family"][found.pairs.others[order]]
        order = order[np.sort(np.unique(families, return_index=True)[1])]
        return np.asarray(order[places_within(found.owners[order]) < self.library.lists[name].k])

    def sources(self, name: str) -> list[str]:
        return self.library.lists[name].candidates or self.library.encoder.names

    def features(self, name: str) -> list[str]:
        """Unless the config names them: all, but for the learnt vectors that are not among its sources."""
        library = self.library
        vectors = [each for each in library.vector_names if each in (*library.encoder.names, *self.sources(name))]
        return library.lists[name].features or [*vectors, *PAIR_FEATURES, *ITEM_FEATURES]

    def _from(self, source: str, name: str, anchors: Keys, lookup: Lookup, now: float) -> tuple[Keys, Keys, Records]:
        """Owners, candidates and scores: a cosine, or a list's score over that of its first."""
        library, depth = self.library, self.library.lists[name].depth
        if source in library.vector_names:
            asked = np.flatnonzero(library.has(source, anchors))
            cosines, rows = library.index(source, name, now).search(library.vectors(source, anchors[asked]), depth + 1)
            owners, ranks = np.nonzero((rows >= 0) & (cosines > (CHANCE if source == WORDS else _UNRELATED)))
            return asked[owners], rows[owners, ranks], cosines[owners, ranks]
        entries, starts = lookup(source, library.facts["hash"][anchors])
        owners, rows = np.repeat(np.arange(len(anchors)), np.diff(starts)), library.rows_of(entries["item"])
        kept = (rows >= 0) & (places_within(owners) < depth) & (entries["score"] > 0)
        return owners[kept], rows[kept], entries["score"][kept] / entries["score"][starts[owners[kept]]]


def sharpened(scores: Floats, owners: Keys, config: ItemList) -> Floats:
    """With the list's `power`, and as shares if it is normalised. None is 0."""
    raised = scores.astype(np.float64).clip(_LEAST) ** config.power
    shares = raised / np.bincount(owners, raised)[owners] if config.normalize else raised
    return np.asarray(shares.clip(1e-30), np.float32)
