"""What the builder knows of an item beside its vectors, as one record of fixed size."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshfeed.config.lists import Among, ItemList
from freshfeed.events import id_hash
from freshfeed.live.cells import fold
from freshfeed.live.hashing import Keys, Records
from freshfeed.live.item_batch import RECORD
from freshfeed.live.labels import attribute_key, values_of
from freshfeed.vectors.tokens import Terms, Tokens, keys_of, label_terms

MAX_TEXT = 1000  # characters of a title or a text that are read
# What the builder is told of items. Times are Unix seconds; `fans` and `impressions` decay as the longest counters do.
CONTENT = pa.schema(
    [
        *map(RECORD.field, ("item_id", "title", "categories", "tags", "author_id", "attributes", "vectors")),
        ("text", pa.large_string()),
        *[(name, pa.float64()) for name in ("born", "until", "duration_seconds", "fans", "impressions")],
    ]
)
# Sets of terms descend, and are padded with 0. `numbers` is a digest of the numbers in the title.
FACTS = np.dtype(
    [(name, "<i8") for name in ("hash", "author", "numbers")]
    + [(name, "<f8") for name in ("born", "until")]
    + [(name, "<f4") for name in ("duration", "fans", "impressions")]
    + [(name, "<i4") for name in ("title_bytes", "text_bytes")]
    + [(name, "<u4", (size,)) for name, size in (("categories", 4), ("tags", 12), ("title", 32), ("keywords", 48))]
)
_NUMBER = r"\pN+|[ivx]{1,4}|s?\pN+e\pN+|[a-z]{1,4}\pN+|\pN+(?:st|nd|rd|th)|[一二三四五六七八九十上中下]"


class Described:
    """A table of `CONTENT`, read once for the facts and the vectors."""

    def __init__(self, table: pa.Table) -> None:
        self.count = len(table)
        self.column = {name: table[name].combine_chunks() for name in CONTENT.names}
        for name in ("title", "text"):
            self.column[name] = pc.utf8_slice_codeunits(self.column[name].fill_null(""), 0, MAX_TEXT)
        self._title = Tokens(self.column["title"])
        self._labels = {name: label_terms(self.column[name]) for name in ("categories", "tags")}

    @cached_property
    def fields(self) -> list[Terms]:
        """The title, the text and the labels. A category alone says too little to tell neighbours apart."""
        title, text = self._title.terms, Tokens(self.column["text"]).terms
        categories, tags = self._labels.values()
        is_kept = np.isin(categories.owners, np.concatenate([title.owners, text.owners, tags.owners]))
        return [
            title,
            text,
            Terms(*[np.append(one[is_kept], more) for one, more in zip(categories, tags, strict=True)]),
        ]

    @cached_property
    def sentences(self) -> list[str]:
        """Empty for an item with no title and no text."""
        title, text, tags = (self.column[name].to_pylist() for name in ("title", "text", "tags"))
        return [
            ". ".join(filter(None, [one, ", ".join(own or ()), more])) if one or more else ""
            for one, more, own in zip(title, text, tags, strict=True)
        ]

    def facts(self, keywords: Terms) -> Records:
        facts, column, title = np.zeros(self.count, FACTS), self.column, self._title
        facts["hash"] = list(map(id_hash, column["item_id"].to_pylist()))
        facts["author"] = keys_of(column["author_id"])
        facts["born"], facts["until"] = column["born"].fill_null(np.nan), column["until"].fill_null(np.inf)
        seconds = column["duration_seconds"].fill_null(0).to_numpy()
        facts["duration"] = np.where(seconds > 0, np.minimum(seconds, 1e30), np.nan)
        for name in ("fans", "impressions"):
            facts[name] = column[name].fill_null(0)
        for name in ("title", "text"):
            facts[f"{name}_bytes"] = pc.binary_length(column[name])
        for name, terms in {**self._labels, "title": Terms(title.owners, title.keys), "keywords": keywords}.items():
            _fill_sets(facts[name], terms)
        # Each by its place among them, so that season 1, episode 2 is not season 2, episode 1.
        numbers = np.flatnonzero(title.matching(_NUMBER))
        owners = title.owners[numbers]
        np.add.at(facts["numbers"], owners, title.keys[numbers] * (2 * places_within(owners) + 1))
        return facts

    def keys(self, names: Sequence[str]) -> Keys:
        """[item, name]: its author, its first category, or the first value of an attribute; 0 if it has none."""
        own = {"author": self.column["author_id"], "category": pc.list_slice(self.column["categories"], 0, 1)}
        keys = np.zeros((self.count, len(names)), np.int64)
        for at, name in enumerate(names):
            values = own[name].to_pylist() if name in own else [each[:1] for each in self._values(name)]
            keys[:, at] = [attribute_key("".join(each)) if each else 0 for each in values]
        return keys

    def is_among(self, among: Among) -> NDArray[np.bool_]:
        """But for its age, which changes. An item that lacks what is asked for is not."""
        seconds, flags = self.column["duration_seconds"].fill_null(np.nan).to_numpy(), np.ones(self.count, np.bool_)
        flags &= seconds >= among.min_seconds if among.min_seconds else True
        flags &= seconds <= among.max_seconds if among.max_seconds else True
        tests = [(self._values(name), wanted) for name, wanted in among.attributes.items()]
        tests += [(self.column["categories"].to_pylist(), among.categories)] if among.categories else []
        for values, wanted in tests:
            keys = set(map(attribute_key, wanted))
            flags &= np.array([not keys.isdisjoint(map(attribute_key, each or ())) for each in values], np.bool_)
        return flags

    def _values(self, name: str) -> list[list[str]]:
        return [
            values_of(next((value for key, value in each or () if fold(key) == fold(name)), None) or "")
            for each in self.column["attributes"].to_pylist()
        ]


def compared_names(lists: Mapping[str, ItemList]) -> list[str]:
    """What some list's `same` or `other` names."""
    return sorted({name for each in lists.values() for name in (*each.same, *each.other)})


def _fill_sets(sets: Records, terms: Terms) -> None:
    """With each owner's first distinct terms."""
    short = terms.keys.astype(np.uint32) | 1
    firsts = np.sort(np.unique(terms.owners << 32 | short, return_index=True)[1])
    places = places_within(terms.owners[firsts])
    kept = firsts[places < sets.shape[1]]
    sets[terms.owners[kept], places[places < sets.shape[1]]] = short[kept]
    sets[:] = np.sort(sets, axis=1)[:, ::-1]


def places_within(owners: Keys) -> Keys:
    """Of each entry among its owner's. The owners ascend."""
    return np.arange(len(owners)) - np.searchsorted(owners, owners)
