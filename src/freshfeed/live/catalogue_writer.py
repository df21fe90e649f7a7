"""The one writer of a catalogue. A nightly pool and a single new item go in by the same steps."""

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from freshfeed.config.feed import Index
from freshfeed.events import id_hash
from freshfeed.live.catalogue import DTYPES, vector_key
from freshfeed.live.compiled import kernel
from freshfeed.live.hashing import Keys, Records, bounds, find_each, put, put_each, slots_for, span_of, spans_of
from freshfeed.live.item_batch import ItemBatch, Labelling, Vectors
from freshfeed.live.labels import Label

# Makes a zeroed array from a name, a type and a length: in memory, or in a file that others map.
Allocate = Callable[[str, np.dtype, int], Records]
# Room to grow, beyond half of the first batches. Heaps cost nothing until they are written; hash tables do.
_SPARE = {"items": 30_000, "tokens": 100_000, "labels": 4_000_000, "attributes": 1_000_000, "text": 64_000_000}
_SPARE_PER_VECTOR_NAME = 16_000_000
MAX_VECTOR_SIZE = 4096
_STUB = -1.0  # as the time of its last write


def in_memory(name: str, dtype: np.dtype, length: int) -> Records:
    return np.zeros(length, dtype)


class CatalogueWriter:
    def __init__(
        self,
        batches: list[ItemBatch],
        index: Index,
        now: float,
        allocate: Allocate = in_memory,
        stubs: Sequence[str] = (),
        vector_names: Collection[str] = (),
    ) -> None:
        self._index, self._vector_keys = index, np.array(list(map(vector_key, vector_names)), np.int64)
        spares = _SPARE | {"vectors": 2 + _SPARE_PER_VECTOR_NAME * len(vector_names)}  # `has_room` wants 2 for nothing
        room = {name: sum(batch.needs[name] for batch in batches) * 3 // 2 + spare for name, spare in spares.items()}
        room["items"] += 2 * len(stubs)
        room["text"] += 8 * sum(len(each) + 2 for each in stubs)
        lengths = room | {
            "row_of": slots_for(room["items"]),
            "token_of": slots_for(room["tokens"]),
            "names": room["items"],
            "vector_span_of": slots_for(room["items"] * len(vector_names)),
            "chain_of": room["tokens"] * len(index.orders),
            # A chain doubles as it grows, so with the places that it has left it takes under four times its length.
            "chains": 4 * room["labels"] * len(index.orders),
            "counts": 2,
        }
        self.arrays = {name: allocate(name, dtype, lengths[name]) for name, dtype in DTYPES.items()}
        self._room, self._used = room, dict.fromkeys([*room, "chains"], 1)
        self._scores = np.zeros((len(index.orders), room["items"]))
        self._top_popularity = np.log1p(max(batch.popularity.max(initial=1) for batch in batches))
        self._promised_labels = 0
        for batch in batches:
            self.put(batch, now)
        self.put_stubs(stubs)

    def has_room(self, batch: ItemBatch) -> bool:
        used = self._used | {"labels": self._promised_labels}
        return all(used[name] + need < self._room[name] for name, need in batch.needs.items())

    def withdraw(self, hashes: Keys) -> None:
        """Stop serving these items until they are put. It needs no room."""
        self.arrays["items"]["until"][find_each(self.arrays["row_of"], hashes)] = 0

    def put_stubs(self, item_ids: Sequence[str]) -> bool:
        """Make items servable that only events have named, if there is room. They have no labels, so no chains."""
        ids = pa.array(item_ids, pa.large_string())
        if any(
            self._used[part] + need >= self._room[part] for part, need in (("items", len(ids)), ("text", ids.nbytes))
        ):
            return False
        rows, hashes = self._take("items", len(ids)), np.array(list(map(id_hash, item_ids)), np.int64)
        names, records = self.arrays["names"], self.arrays["items"]
        names["id"][rows], names["written"][rows] = self._append_text(ids), _STUB
        records["hash"][rows], records["since"][rows], records["until"][rows] = hashes, -np.inf, np.inf
        put_each(self.arrays["row_of"], hashes, rows)
        self.arrays["counts"][:] = self._used["items"], self.arrays["counts"][1] + len(rows)
        return True

    def put(self, batch: ItemBatch, now: float) -> None:
        """Add or replace items. A reader sees each as it was, not at all, or as it will be."""
        self._promised_labels += batch.needs["labels"]
        rows = find_each(self.arrays["row_of"], batch.hashes)
        known, records = rows > 0, self.arrays["items"]
        # A sync that writes every field again does not make an item new; only `published_at` changes its age.
        was_written = known & (self.arrays["names"]["written"][rows] != _STUB)
        born = np.where(was_written & np.isinf(batch.since), records["born"][rows], batch.born)
        # Chains are sorted by their rows' scores, so an item whose score changes leaves its row behind.
        is_new = ~was_written | (born != records["born"][rows])
        old_rows = rows.copy()
        rows[is_new] = self._take("items", int(is_new.sum()))
        tokens = {each.kind: self._tokens(each)[each.codes] for each in batch.labellings}
        owners = {each.kind: each.owners for each in batch.labellings}
        labels, counts = _by_owner(tokens, owners, [Label.AUTHOR, Label.CATEGORY, Label.TAG], len(rows))
        fields = {
            "hash": batch.hashes,
            "since": batch.since,
            "born": born,
            "author": _first(tokens[Label.AUTHOR], owners[Label.AUTHOR], len(rows)),
            "category": _first(tokens[Label.CATEGORY], owners[Label.CATEGORY], len(rows)),
            "popularity": np.log1p(batch.popularity) / self._top_popularity,
            "duration": np.minimum(batch.duration, np.finfo(np.float32).max),
            "labels": self._append("labels", labels, counts),
            "attributes": self._append("attributes", batch.attributes, batch.attribute_counts),
        }
        names = self.arrays["names"]
        names["id"][rows], names["title"][rows] = self._append_text(batch.ids), self._append_text(batch.titles)
        names["written"][rows] = batch.written
        if len(self._vector_keys):
            heap = self.arrays["vector_span_of"], self.arrays["vectors"], self._used["vectors"]
            self._used["vectors"] = _put_vectors(*heap, batch.vectors, rows, self._vector_keys)
        records["until"][old_rows] = 0
        for name, values in [*fields.items(), ("until", batch.until)]:
            records[name][rows] = values
        put_each(self.arrays["row_of"], batch.hashes, rows)
        self.arrays["counts"][:] = self._used["items"], self.arrays["counts"][1] + (~known).sum()
        self._link(batch, rows, is_new, *_by_owner(tokens, owners, list(Label), len(rows)), now)

    def _link(
        self, batch: ItemBatch, rows: Keys, is_new: NDArray[np.bool_], tokens: Keys, counts: Keys, now: float
    ) -> None:
        """Put the items that can still be served into the chains of their labels, in every order."""
        np.add.at(self.arrays["tokens"]["items"], tokens[np.repeat(is_new, counts)], np.int32(1))
        spans, servable = spans_of(0, counts), np.flatnonzero(batch.until > now)
        orders, born = len(self._index.orders), self.arrays["items"]["born"][rows]
        for place, order in enumerate(self._index.orders.values()):
            # The logarithm of a score that halves with age, less the present time: it never needs an update.
            # Without a half-life, age only breaks ties.
            scores = order.popularity * np.log2(1 + batch.popularity) + born / 3600 / (order.half_life_hours or 1e12)
            self._scores[place, rows] = scores
            best_first = servable[np.argsort(-scores[servable], kind="stable")]
            self._used["chains"] = _insert_each(
                (self.arrays["chain_of"][place:], orders, self.arrays["chains"], self._index.chain_length),
                self._used["chains"],
                self._scores[place],
                (rows[best_first], is_new[best_first], spans[best_first]),
                tokens,
            )

    def _tokens(self, labelling: Labelling) -> Keys:
        """The token of each distinct label, new if need be."""
        tokens = find_each(self.arrays["token_of"], labelling.keys)
        new = np.flatnonzero(tokens == 0)
        tokens[new] = self._take("tokens", len(new))
        records = self.arrays["tokens"]
        records["key"][tokens[new]], records["kind"][tokens[new]] = labelling.keys[new], labelling.kind
        records["text"][tokens[new]] = self._append_text(labelling.texts.take(new))
        put_each(self.arrays["token_of"], labelling.keys[new], tokens[new])
        return tokens

    def _take(self, part: str, count: int) -> Keys:
        self._used[part] += count
        return np.arange(self._used[part] - count, self._used[part])

    def _append(self, heap: str, values: Records, lengths: NDArray[np.integer]) -> Keys:
        start = self._used[heap]
        self.arrays[heap][start : start + len(values)] = values
        self._used[heap] += len(values)
        return spans_of(start, lengths)

    def _append_text(self, texts: pa.Array) -> Keys:
        _, ends, data = texts.buffers()
        offsets = np.frombuffer(ends, np.int64)[texts.offset : texts.offset + len(texts) + 1]
        return self._append("text", np.frombuffer(data or b"", np.uint8)[offsets[0] : offsets[-1]], np.diff(offsets))


def _by_owner(
    tokens: dict[Label, Keys], owners: dict[Label, Keys], kinds: list[Label], items: int
) -> tuple[Keys, Keys]:
    """Each item's tokens of these kinds, item after item, and how many each has."""
    whose = np.concatenate([owners[kind] for kind in kinds])
    together = np.concatenate([tokens[kind] for kind in kinds])
    return together[np.argsort(whose, kind="stable")], np.bincount(whose, minlength=items)


def _first(tokens: Keys, owners: Keys, items: int) -> Keys:
    first = np.zeros(items, np.int64)
    starts = np.flatnonzero(np.diff(owners, prepend=-1))
    first[owners[starts]] = tokens[starts]
    return first


@kernel
def _put_vectors(
    table: Records, heap: NDArray[np.float32], used: int, vectors: Vectors, rows: Keys, named: Keys
) -> int:
    """Append the named ones, scaled to length 1; one that cannot be is empty. Returns the end of the heap."""
    for entry in range(len(vectors.keys)):
        if vectors.keys[entry] not in named:
            continue
        values, squares = vectors.values[vectors.starts[entry] : vectors.starts[entry + 1]], 0.0
        for value in values:
            squares += float(np.float64(value) ** 2)
        size = len(values) if 0 < squares < math.inf and len(values) <= MAX_VECTOR_SIZE else 0
        for at in range(size):
            heap[used + at] = values[at] / math.sqrt(squares)
        put(table, vectors.keys[entry] ^ rows[vectors.owners[entry]], span_of(used, size))
        used += size
    return used


@kernel
def _insert_each(
    index: tuple[Keys, int, NDArray[np.int32], int],
    used: int,
    scores: NDArray[np.float64],
    items: tuple[Keys, NDArray[np.bool_], Keys],
    tokens: Keys,
) -> int:
    """Insertion sort, one step per entry when the items come best first. Returns the end of the heap of chains."""
    chain_of, orders, chains, longest = index
    rows, is_new, spans = items
    for item in range(len(rows)):
        row = rows[item]
        for entry in range(*bounds(spans[item])):
            start, end = bounds(chain_of[tokens[entry] * orders])
            length, hole = end - start, end if is_new[item] else start
            while hole < end and chains[hole] != row:
                hole += 1
            if hole < end or (length == longest and scores[chains[end - 1]] >= scores[row]):
                continue
            if length == longest:
                hole -= 1
            else:
                if length & (length - 1) == 0:  # full: move to a place twice the size
                    for at in range(length):
                        chains[used + at] = chains[start + at]
                    start, used = used, used + max(2 * length, 1)
                hole, end = start + length, start + length + 1
            while hole > start and scores[chains[hole - 1]] < scores[row]:
                chains[hole] = chains[hole - 1]
                hole -= 1
            chains[hole] = row
            chain_of[tokens[entry] * orders] = span_of(start, end - start)
    return used
