"""From items to their content vectors, the same for a night's catalogue and for one new item."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from freshfeed.builder.facts import Described
from freshfeed.config.lists import ITEM_FEATURES, PAIR_FEATURES, TOPICS, WORDS, Vector
from freshfeed.live.catalogue_writer import MAX_VECTOR_SIZE
from freshfeed.live.cells import fold
from freshfeed.live.hashing import Records
from freshfeed.live.item_batch import map_entries
from freshfeed.similarity.rows import Floats
from freshfeed.vectors.sentence import sentence_vectors
from freshfeed.vectors.text import fit_text, text_vectors

MAX_FOUND = 4  # vectors that items bring and no config names


@dataclass
class Encoder:
    text: dict[str, Records]
    given: dict[str, int]  # the size of each vector that items bring
    sentences: dict[str, str] = field(default_factory=dict)  # the model of each sentence vector

    @classmethod
    def fit(cls, items: Described, vectors: Mapping[str, Vector]) -> "Encoder":
        """Of the sizes that a given vector comes in, the commonest counts."""
        names, _, values = _given(items)
        sizes: dict[str, int] = {}
        for (name, size), _ in Counter(zip(names, values.value_lengths().to_pylist(), strict=True)).most_common():
            if size and size <= MAX_VECTOR_SIZE:
                sizes.setdefault(name, size)
        named = [name for name, each in vectors.items() if each.method == "given"]
        found = [name for name in sizes if name not in (*vectors, WORDS, TOPICS, *PAIR_FEATURES, *ITEM_FEATURES)]
        return cls(
            fit_text(items.fields, items.count),
            {name: sizes.get(name, 1) for name in [*named, *found[:MAX_FOUND]]},
            {name: each.model for name, each in vectors.items() if each.method == "sentence"},
        )

    @property
    def names(self) -> list[str]:
        return [WORDS, TOPICS, *self.given, *self.sentences]

    def encode(self, items: Described, known: Mapping[str, Mapping[int, Floats]] | None = None) -> dict[str, Floats]:
        """Zeros where an item has none. `known` has, per sentence vector, those of some items' rows."""
        vectors = text_vectors(items.fields, items.count, self.text)
        names, owners, values = _given(items)
        for name, size in self.given.items():
            fitting = np.flatnonzero((names == name) & (values.value_lengths().fill_null(0).to_numpy() == size))
            vectors[name] = np.zeros((items.count, size), np.float32)
            vectors[name][owners[fitting]] = (
                values.take(fitting).flatten().fill_null(np.nan).to_numpy().reshape(-1, size)
            )
        for name, model in self.sentences.items():
            found = dict((known or {}).get(name, {}))
            if new := {row: text for row, text in enumerate(items.sentences) if text and row not in found}:
                found |= zip(new, sentence_vectors(list(new.values()), model), strict=True)
            vectors[name] = np.zeros((items.count, max(map(len, found.values()), default=1)), np.float32)
            vectors[name][list(found)] = list(found.values()) or 0
        return vectors


def _given(items: Described) -> tuple[Records, Records, pa.Array]:
    """Per vector that an item brings: its name, its item and its numbers."""
    pairs, owners = map_entries(items.column["vectors"])
    return np.array(list(map(fold, pairs.field(0).to_pylist())), object), owners, pairs.field(1)
