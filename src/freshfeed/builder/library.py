"""The items that lists are built from, with their facts and vectors. New items join it as they arrive."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from freshfeed.builder.content import Encoder
from freshfeed.builder.facts import Described, compared_names
from freshfeed.config.lists import ItemList
from freshfeed.live.hashing import Keys, Records, find_each, new_table, put_each
from freshfeed.live.labels import text_key
from freshfeed.similarity.rows import Floats
from freshfeed.vectors.index import Index, Layout, fit_layout, near_layout
from freshfeed.vectors.text import keywords

NEAR = ""  # in place of a list's name: the index of all items, in which copies are looked for


@dataclass
class Library:
    """`arrays` have a row per item: `facts`, `family`, `keys`, `among`, `digest`, and per vector `codes.` and `scales.`

    A vector is kept as bytes, which its scale brings to length 1. A family is the row of its original.
    """

    lists: dict[str, ItemList]  # the built ones
    encoder: Encoder
    ids: list[str]
    arrays: dict[str, Records]
    layouts: dict[str, Layout] = field(default_factory=dict)  # by vector

    @classmethod
    def of(
        cls, items: Described, lists: dict[str, ItemList], encoder: Encoder, vectors: Mapping[str, Floats]
    ) -> "Library":
        arrays = {
            "facts": items.facts(keywords(items.fields[:2], encoder.text)),
            "family": np.arange(items.count),
            "keys": items.keys(compared_names(lists)),
            "among": np.array([items.is_among(each.among) for each in lists.values()]).reshape(-1, items.count).T,
            "digest": digests_of(items) if encoder.sentences else np.zeros(items.count, np.int64),
        }
        library = cls(lists, encoder, items.column["item_id"].to_pylist(), arrays)
        for name, values in vectors.items():
            library.put_vectors(name, values)
        return library

    def __len__(self) -> int:
        return len(self.ids)

    def __getstate__(self) -> dict[str, Any]:
        """An index is quicker to make again than to send."""
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    @property
    def facts(self) -> Records:
        return self.arrays["facts"]

    @property
    def vector_names(self) -> list[str]:
        return [name.removeprefix("codes.") for name in self.arrays if name.startswith("codes.")]

    def rows_of(self, hashes: Keys) -> Keys:
        """-1 for an item that it lacks."""
        return find_each(self._row_of, np.ascontiguousarray(hashes)) - 1

    def has(self, name: str, rows: Keys) -> NDArray[np.bool_]:
        return np.asarray(self.arrays[f"scales.{name}"][rows] > 0)

    def vectors(self, name: str, rows: Keys) -> Floats:
        return np.asarray(self.arrays[f"codes.{name}"][rows] * self.arrays[f"scales.{name}"][rows, None])

    def put_vectors(self, name: str, values: Floats) -> None:
        largest = np.abs(values).max(axis=1, keepdims=True)
        is_usable = np.isfinite(largest) & (largest > 1e-20)
        codes = np.rint(np.where(is_usable, values, 0) / np.where(is_usable, largest, 1) * 127)
        lengths = np.sqrt(np.einsum("ij,ij->i", codes, codes, dtype=np.float32))
        self.arrays |= {f"codes.{name}": codes.astype(np.int8), f"scales.{name}": (lengths > 0) / lengths.clip(1)}

    def fit_layouts(self, recall: float) -> None:
        rows = np.arange(len(self))
        self.layouts = {
            name: fit_layout(self.vectors(name, rows[self.has(name, rows)]), recall) for name in self.vector_names
        }

    def add(self, items: Described) -> Keys:
        """Returns their rows. An item that it holds already leaves its old row behind, which is no candidate."""
        encoded, vectors, first = self.encoder.encode(items), {}, len(self)
        for name in self.vector_names:
            shape = items.count, self.arrays[f"codes.{name}"].shape[1]
            # It has no learnt vector, and no sentence vector can join a night that had none.
            vectors[name] = encoded[name] if np.shape(encoded.get(name, 0)) == shape else np.zeros(shape, np.float32)
        new = Library.of(items, self.lists, self.encoder, vectors)
        old = self.rows_of(new.facts["hash"])
        self.facts["until"][old[old >= 0]] = -np.inf
        new.arrays["family"] += first
        self.arrays = {name: np.concatenate([array, new.arrays[name]]) for name, array in self.arrays.items()}
        self.ids += new.ids
        del self._row_of
        rows = np.arange(first, len(self))
        for (name, among), index in self._indexes.items():
            own = rows[self.is_among(among, rows, -np.inf) & self.has(name, rows)]
            index.add(self.vectors(name, own), own)
        return rows

    def is_among(self, list_name: str, rows: Keys, now: float) -> NDArray[np.bool_]:
        """Whether each may be a candidate of that list."""
        if list_name == NEAR:
            return np.ones(len(rows), np.bool_)
        flags = self.arrays["among"][rows, list(self.lists).index(list_name)] & (self.facts["until"][rows] > now)
        if hours := self.lists[list_name].among.max_age_hours:
            flags &= self.facts["born"][rows] >= now - 3600 * hours
        return np.asarray(flags)

    def index(self, name: str, list_name: str, now: float) -> Index:
        """Of one vector, over what may be a candidate of one list."""
        if (name, list_name) not in self._indexes:
            rows, layout = np.arange(len(self)), self.layouts[name]
            rows = rows[self.has(name, rows)]
            own = rows[self.is_among(list_name, rows, now)]
            # The probes were chosen for all items, and would find too few of a small part.
            layout = near_layout(layout) if list_name == NEAR else layout
            index = Index(layout if len(own) >= 0.9 * len(rows) else layout._replace(probes=0))
            index.add(self.vectors(name, own), own)
            self._indexes[name, list_name] = index
        return self._indexes[name, list_name]

    @cached_property
    def _indexes(self) -> dict[tuple[str, str], Index]:
        return {}

    @cached_property
    def _row_of(self) -> Records:
        table = new_table(len(self))
        put_each(table, self.facts["hash"].copy(), np.arange(1, len(self) + 1))
        return table


def digests_of(items: Described) -> Keys:
    """Of what a sentence model reads, so that the next night encodes only what has changed."""
    return np.array(list(map(text_key, items.sentences)), np.int64)


def reusable(earlier: Library, items: Described, encoder: Encoder) -> dict[str, dict[int, Floats]]:
    """Per sentence vector whose model is the same: those of the items whose words are too."""
    row_of = dict(zip(earlier.arrays["digest"].tolist(), range(len(earlier)), strict=True))
    rows = np.array([row_of.get(digest, -1) for digest in digests_of(items).tolist()])
    known = {}
    for name in [name for name, model in encoder.sentences.items() if earlier.encoder.sentences.get(name) == model]:
        kept = np.flatnonzero((rows >= 0) & earlier.has(name, rows))
        known[name] = dict(zip(kept.tolist(), earlier.vectors(name, rows[kept]), strict=True))
    return known
