"""The servable items and their inverted index, as flat arrays that one process writes and all workers map.

An item has a row and a label has a token; both count from 1, and 0 is a blank that matches nothing. What varies in
length lies in append-only heaps behind a span, so a change never moves what a reader is looking at.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from freshfeed.events import id_hash
from freshfeed.live.cells import fold
from freshfeed.live.compiled import view_kernel
from freshfeed.live.hashing import SLOT, Keys, Records, bounds, find, find_each, read_only, starts_of, within
from freshfeed.live.labels import Label, text_key

# One cache line, which is all that the filter and the coarse rank read of most items.
ITEM = np.dtype(
    [
        ("hash", "<i8"),
        ("since", "<f8"),
        ("until", "<f8"),  # a hidden item's time is over
        ("born", "<f8"),
        ("author", "<i4"),
        ("category", "<i4"),  # the first
        ("popularity", "<f4"),  # logarithmic, from 0 to 1
        ("duration", "<f4"),
        ("labels", "<i8"),
        ("attributes", "<i8"),
    ]
)
NAME = np.dtype([("id", "<i8"), ("title", "<i8"), ("written", "<f8")])
TOKEN = np.dtype([("key", "<i8"), ("text", "<i8"), ("kind", "<i4"), ("items", "<i4")])
ATTRIBUTE = np.dtype([("name", "<i8"), ("value", "<i8"), ("number", "<f8"), ("is_part", "?")])
ALL_TOKEN = 1  # the first label of the first item


class Catalogue(NamedTuple):
    """What the kernels read."""

    row_of: Records  # item hash -> row
    items: Records
    token_of: Records  # label key -> token
    tokens: Records
    labels: NDArray[np.int32]  # each item's author, categories and tags
    attributes: Records
    vector_span_of: Records  # vector key ^ row -> span of `vectors`
    vectors: NDArray[np.float32]  # each of length 1
    chain_of: NDArray[np.int64]  # [token * orders + order] -> span of `chains`
    chains: NDArray[np.int32]  # rows, best first
    counts: NDArray[np.int64]  # the rows in use, and the items


DTYPES = {
    "row_of": SLOT,
    "items": ITEM,
    "token_of": SLOT,
    "tokens": TOKEN,
    "labels": np.dtype("<i4"),
    "attributes": ATTRIBUTE,
    "vector_span_of": SLOT,
    "vectors": np.dtype("<f4"),
    "chain_of": np.dtype("<i8"),
    "chains": np.dtype("<i4"),
    "counts": np.dtype("<i8"),
    "names": NAME,
    "text": np.dtype("u1"),
}


def vector_key(name: str) -> int:
    return text_key(fold(name))


@view_kernel
def vector_of(catalogue: Catalogue, row: int, key: int) -> NDArray[np.float32]:
    """A view, empty if the item has none. Two items' vectors of one name may differ in size."""
    start, end = bounds(find(catalogue.vector_span_of, key ^ row))
    return catalogue.vectors[start:end]


class Items:
    """A reader's view of the catalogue, by id and by text. `is_whole` says that the pool left no item out."""

    def __init__(self, arrays: dict[str, Records], orders: list[str], is_whole: bool) -> None:
        views = read_only(arrays)
        self.arrays = Catalogue(*[views[name] for name in Catalogue._fields])
        self.orders, self.is_whole = orders, is_whole
        self.hashes = self.arrays.items["hash"]
        self._names, self._text = views["names"], views["text"].data
        self._token_texts, self._untils = self.arrays.tokens["text"], self.arrays.items["until"]

    def __len__(self) -> int:
        return int(self.arrays.counts[1])

    def row(self, item_id: str) -> int:
        return find(self.arrays.row_of, id_hash(item_id))

    def token(self, text: str, kind: Label) -> int:
        return find(self.arrays.token_of, text_key(text, kind))

    def name(self, row: int) -> tuple[str | None, str | None]:
        """The id and the title."""
        item_id, title, _ = self._names.item(row)
        return self._string(item_id), self._string(title)

    def as_anchor(self, row: int, now: float) -> tuple[str | None, str | None]:
        """The id, and the title unless the item was taken down: clients show it, as in "because you watched"."""
        item_id, title = self.name(row)
        return item_id, title if now < self._untils.item(row) else None

    def label(self, token: int) -> str | None:
        return self._string(self._token_texts.item(token))

    def author_key(self, item_id: str) -> int:
        return int(self.arrays.tokens["key"][self.arrays.items["author"][self.row(item_id)]])

    def last_written(self, item_id: str) -> float:
        """The latest `updated_at` of its fields; 0 if it has none."""
        return max(float(self._names["written"][self.row(item_id)]), 0)

    def duration(self, item_id: str) -> float:
        """0 if it is not known."""
        return float(self.arrays.items["duration"][self.row(item_id)])

    def born_of(self, hashes: Keys) -> NDArray[np.float64]:
        return self.arrays.items["born"][find_each(self.arrays.row_of, hashes)]

    def categories_of(self, hashes: Keys) -> Keys:
        """The key of each item's first category; 0 if it has none."""
        tokens: NDArray[np.int32] = self.arrays.items["category"][find_each(self.arrays.row_of, hashes)]
        return self.arrays.tokens["key"][tokens]

    def head_times(self, tokens: Keys, order: str) -> NDArray[np.float64]:
        """When the first item of each chain was born; 0 for an empty chain."""
        spans = self.arrays.chain_of[tokens * len(self.orders) + self.orders.index(order)]
        return self.arrays.items["born"][self.arrays.chains[starts_of(spans)]]

    def _string(self, span: int) -> str | None:
        return str(within(self._text, span), "utf-8") or None
