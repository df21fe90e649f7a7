"""The candidates of one request, and the three ways to gather them: from lists, from chains, and from everything.

The gate is asked inside each scan, so an item that may not be shown uses up no quota.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from freshfeed.feed.gate import Gate, has_label, is_allowed, is_excluded
from freshfeed.feed.profile import Seeds, Weights
from freshfeed.live.catalogue import Catalogue, Items
from freshfeed.live.compiled import kernel, prefetch
from freshfeed.live.hashing import AHEAD, Keys, Records, bounds, expect, find, find_each, new_table, put
from freshfeed.live.hot_lists import NEWER, Lists
from freshfeed.live.labels import Label
from freshfeed.models.forest import Floats
from freshfeed.store import MAX_FAMILY

# `because` is an anchor's hash or a token, as its source says. `found_by` has a bit for each source that found it.
CANDIDATE = np.dtype(
    [("row", "<i4"), ("source", "<i4"), ("because", "<i8"), ("found_by", "<i8")]
    + [(feature, "<f4") for feature in ("recall", "trending", "rising", "next")]
)
_BLENDED = np.dtype([("item", "<i8"), ("anchor", "<i8"), ("total", "<f8"), ("most", "<f8")])
# A source gives up after passing over this many entries, so that no user's history makes a page slow.
SKIP_LIMIT = 2000
# A chain's item of this rank scores half as much as its first.
HALVING_RANK = 10
_BLOCK = 32  # records that are fetched together
_ALL, _WORD = int(Label.ALL), int(Label.WORD)


class Found(NamedTuple):
    place_of: Records  # row -> place in `candidates`, from 1
    candidates: Records
    scores: Floats  # [place, source]
    end: Keys  # one number
    scratch: Keys


class Blend(NamedTuple):
    """The sum of several lists, each scaled so that its best item scores its anchor's weight."""

    place_of: Records  # item hash -> place in `items`, from 1
    items: Records


def blend(
    lists: Lists, weights: Mapping[str, float], seeds: Seeds, first: int = 0, own: Mapping[str, float] | None = None
) -> Blend:
    """`seeds` are the wanted anchors of each named list, from the one at `first` on.

    The `own` lists are the user's, and weigh as all the seeds do.
    """
    end = first + len(seeds.keys)
    parts = [(lists.spans[name][first:end], seeds.keys, seeds.weights * weight) for name, weight in weights.items()]
    for name, weight in own.items() if own else ():
        parts.append((lists.spans[name], np.zeros(1, np.int64), np.array([weight * seeds.weights.sum()])))
    room = sum(_total_length(spans) for spans, _, _ in parts) + 1
    sums, end = Blend(new_table(room), np.zeros(room, _BLENDED)), 1
    for part in parts if room > 1 else ():
        end = _add_lists((lists.hot, lists.cold, lists.newer), *part, sums, end)
    return Blend(sums.place_of, sums.items[:end])


class Recall:
    """Each call adds up to `quota` items under a source's number. An item that is found again only gains score."""

    def __init__(self, items: Items, gate: Gate, room: int, sources: int = 1) -> None:
        self._catalogue, self._gate, self._orders = items.arrays, gate, items.orders
        candidates, scores = np.zeros(room + 1, CANDIDATE), np.zeros((room + 1, sources), np.float32)
        self._found = Found(new_table(room), candidates, scores, np.array([1]), np.empty(_BLOCK, np.int64))
        self._blends: list[tuple[Blend, int, float]] = []  # each with its source and the factor on its totals
        self._disliked: list[Blend] = []

    def __len__(self) -> int:
        return int(self._found.end[0]) - 1

    @property
    def candidates(self) -> Records:
        return self._found.candidates[1 : len(self) + 1]

    def from_blend(self, sums: Blend, source: int, quota: int, weight: float) -> int:
        if len(sums.items) == 1:
            return 0
        order = (-sums.items["total"]).argsort()
        taken, scale = _take_blended(self._catalogue, self._gate, self._found, sums.items, order, source, quota, weight)
        self._blends.append((sums, source, scale))
        return taken

    def from_items(self, hashes: Keys, scores: ArrayLike, source: int, quota: int, weight: float) -> int:
        """They come best first."""
        listed = np.zeros(len(hashes), _BLENDED)
        listed["item"], listed["total"] = hashes, scores
        order = np.arange(len(hashes))
        return _take_blended(self._catalogue, self._gate, self._found, listed, order, source, quota, weight)[0]

    def from_chains(self, seeds: Seeds, order: str, source: int, quota: int, weight: float) -> int:
        """`seeds` are tokens, the strongest first. They share the quota by weight."""
        chains = self._orders.index(order), len(self._orders)
        return _scan_chains(self._catalogue, self._gate, self._found, *seeds, *chains, source, quota, weight)

    def from_everything(self, source: int, quota: int) -> int:
        """New items, in the pool's order of priority. It looks at every item if it must."""
        return _scan_rows(self._catalogue, self._gate, self._found, source, quota)

    def demote(self, sums: Blend) -> None:
        if len(sums.items) > 1:
            _demote(self._catalogue.items, self.candidates, sums)
            self._disliked.append(sums)

    def given(self, rows: Keys) -> Records:
        """The caller's own candidates, with what the sources said of those that they found."""
        places = find_each(self._found.place_of, rows)
        candidates = self._found.candidates[places]
        unfound = candidates[places == 0]
        unfound["row"], unfound["source"] = rows[places == 0], self._found.scores.shape[1] - 1
        for sums in self._disliked:
            _demote(self._catalogue.items, unfound, sums)
        candidates[places == 0] = unfound
        return candidates

    def fill_scores(
        self,
        candidates: Records,
        hashes: Keys,
        columns: Keys,
        weights: Weights,
        total: int,
        disliked: int,
        features: Floats,
    ) -> None:
        """Each source's unweighted score, into its column. A list also scores what other sources found."""
        _copy_scores(self._found, candidates, columns, weights, features)
        for sums, source, scale in self._blends:
            if weight := weights.item(source):
                _complete(sums, scale / weight, hashes, weight, features[:, columns.item(source)], features[:, total])
        features[:, disliked] = 0
        for sums in self._disliked:
            features[:, disliked] += np.minimum(sums.items["total"][find_each(sums.place_of, hashes)], 1)


@kernel
def _offer(catalogue: Catalogue, gate: Gate, found: Found, row: int, source: int, because: int, score: float) -> bool:
    """For an item that is known not to be excluded."""
    place = find(found.place_of, row)
    if not place:
        if found.end[0] == len(found.candidates) or not is_allowed(catalogue, gate, row):
            return False
        if _has_copy(catalogue, gate, found, catalogue.items[row]["hash"]):
            return False
        place = found.end[0]
        found.end[0] += 1
        put(found.place_of, row, place)
        candidate = found.candidates[place]
        candidate["row"], candidate["source"], candidate["because"] = row, source, because
        prefetch(catalogue.labels, bounds(catalogue.items[row]["labels"])[0])  # for the fine rank
    found.candidates[place]["recall"] += score
    found.scores[place, source] += score
    found.candidates[place]["found_by"] |= 1 << source
    return True


@kernel
def _has_copy(catalogue: Catalogue, gate: Gate, found: Found, item: int) -> bool:
    """Among the candidates, so that a page holds one of each family."""
    copy = item
    for _ in range(MAX_FAMILY):
        copy = find(gate.copies, copy)
        if copy in (0, item):
            break
        if find(found.place_of, find(catalogue.row_of, copy)):
            return True
    return False


@kernel
def _total_length(spans: Keys) -> int:
    total = 0
    for span in spans:
        start, end = bounds(abs(span) & ~NEWER)
        total += end - start
    return total


@kernel
def _add_lists(
    heaps: tuple[Records, Records, Records], spans: Keys, anchors: Keys, weights: Weights, sums: Blend, end: int
) -> int:
    hot, cold, newer = heaps
    for span in spans:
        prefetch(hot, bounds(span if 0 < span < NEWER else 0)[0])
    for seed in range(len(spans)):
        entries = newer if spans[seed] >= NEWER else hot if spans[seed] > 0 else cold
        start, stop = bounds(abs(spans[seed]) & ~NEWER)
        if start == stop or not entries[start]["score"] > 0:
            continue
        scale = weights[seed] / entries[start]["score"]
        for at in range(start, stop):
            place = find(sums.place_of, entries[at]["item"])
            if not place:
                place, end = end, end + 1
                put(sums.place_of, entries[at]["item"], place)
            item, part = sums.items[place], scale * entries[at]["score"]
            item["item"] = entries[at]["item"]
            item["total"] += part
            if part > item["most"]:
                item["most"], item["anchor"] = part, anchors[seed]
    return end


@kernel
def _take_blended(
    catalogue: Catalogue, gate: Gate, found: Found, items: Records, order: Keys, source: int, quota: int, weight: float
) -> tuple[int, float]:
    """And the factor on their totals."""
    taken, scale, scratch = 0, 0.0, found.scratch
    for start in range(0, len(order), len(scratch)):
        block = order[start : start + len(scratch)]
        # What the user saw is known by its hash, so it costs no look-up.
        for at in range(len(block)):
            scratch[at] = not is_excluded(gate, items[block[at]]["item"])
            if scratch[at]:
                expect(catalogue.row_of, items[block[at]]["item"])
        for at in range(len(block)):
            if scratch[at]:
                scratch[at] = find(catalogue.row_of, items[block[at]]["item"])
                prefetch(catalogue.items, scratch[at])
        for at in range(len(block)):
            item = items[block[at]]
            if taken == quota or not item["total"] > 0:
                return taken, scale
            if not taken:  # the best item that may be shown scores the source's weight
                scale = weight / item["total"]
            if scratch[at]:
                taken += _offer(catalogue, gate, found, scratch[at], source, item["anchor"], scale * item["total"])
    return taken, scale


@kernel
def _scan_chains(
    catalogue: Catalogue,
    gate: Gate,
    found: Found,
    tokens: Keys,
    weights: Weights,
    order: int,
    orders: int,
    source: int,
    quota: int,
    weight: float,
) -> int:
    taken, steps, weight_left = 0, SKIP_LIMIT + quota, 0.0
    for each in weights:
        weight_left += each
    for seed in range(len(tokens)):
        if seed % _BLOCK == 0:
            _expect_heads(catalogue, tokens[seed : seed + min(_BLOCK, quota - taken)], order, orders)
        token = tokens[seed]
        share = math.ceil((quota - taken) * weights[seed] / max(weight_left, weights[seed]))
        weight_left -= weights[seed]
        kind = catalogue.tokens[token]["kind"]
        start, end = bounds(catalogue.chain_of[token * orders + order])
        rank = 0
        for at in range(start, min(start + min(share, AHEAD), end)):
            prefetch(catalogue.items, catalogue.chains[at])
        for at in range(start, end):
            if rank == share or not steps:
                break
            steps -= 1
            if at + AHEAD < end and (share - rank > AHEAD or at - start > rank):
                prefetch(catalogue.items, catalogue.chains[at + AHEAD])
            row = catalogue.chains[at]
            if is_excluded(gate, catalogue.items[row]["hash"]):
                continue
            # An edit leaves an item in the chains of its old labels.
            if kind in (_ALL, _WORD) or has_label(catalogue, row, token):
                score = weight * weights[seed] / weights[0] * HALVING_RANK / (HALVING_RANK + rank)
                rank += _offer(catalogue, gate, found, row, source, token, score)
        taken += rank
        if taken == quota or not steps:
            break
    return taken


@kernel
def _expect_heads(catalogue: Catalogue, tokens: Keys, order: int, orders: int) -> None:
    """The way to each chain's first item is four misses long. All chains take each step together."""
    for token in tokens:
        prefetch(catalogue.chain_of, token * orders + order)
        prefetch(catalogue.tokens, token)
    for step in range(3):
        for token in tokens:
            start = bounds(catalogue.chain_of[token * orders + order])[0]
            if step == 0:
                prefetch(catalogue.chains, start)
            elif step == 1:
                prefetch(catalogue.items, catalogue.chains[start])
            else:
                prefetch(catalogue.labels, bounds(catalogue.items[catalogue.chains[start]]["labels"])[0])


@kernel
def _scan_rows(catalogue: Catalogue, gate: Gate, found: Found, source: int, quota: int) -> int:
    first = found.end[0]
    for row in range(1, 0 if gate.is_shut else catalogue.counts[0]):
        if found.end[0] - first == quota:
            break
        if not is_excluded(gate, catalogue.items[row]["hash"]):
            _offer(catalogue, gate, found, row, source, 0, 0.0)
    return int(found.end[0] - first)


@kernel
def _demote(items: Records, candidates: Records, sums: Blend) -> None:
    for at in range(len(candidates)):
        place = find(sums.place_of, items[candidates[at]["row"]]["hash"])
        candidates[at]["recall"] -= min(sums.items[place]["total"], 1.0)


@kernel
def _copy_scores(found: Found, candidates: Records, columns: Keys, weights: Weights, features: Floats) -> None:
    for at in range(len(candidates)):
        scores = found.scores[find(found.place_of, candidates[at]["row"])]
        for source in range(len(columns)):
            features[at, columns[source]] = scores[source] / weights[source] if scores[source] else 0


@kernel
def _complete(sums: Blend, scale: float, hashes: Keys, weight: float, scores: Floats, totals: Floats) -> None:
    for at in range(len(hashes)):
        if not scores[at]:
            scores[at] = scale * sums.items[find(sums.place_of, hashes[at])]["total"]
            totals[at] += weight * scores[at]
