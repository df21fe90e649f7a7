"""From a table of item records to the columns that the catalogue stores, for a million rows or for one."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from freshfeed.events import id_hash
from freshfeed.live.catalogue import ATTRIBUTE, vector_key
from freshfeed.live.hashing import Keys, Records
from freshfeed.live.labels import Label, attribute_key, number_of, parts_of, text_key, values_of, words_of

_TEXT = pa.large_string()
# Times are Unix seconds.
RECORD = pa.schema(
    {
        "item_id": _TEXT,
        "title": _TEXT,
        "categories": pa.list_(_TEXT),
        "tags": pa.list_(_TEXT),
        "author_id": _TEXT,
        "published_at": pa.float64(),
        "expires_at": pa.float64(),
        "duration_seconds": pa.float64(),
        "hidden": pa.bool_(),
        "attributes": pa.map_(_TEXT, _TEXT),
        "vectors": pa.map_(_TEXT, pa.large_list(pa.float32())),
        "first_written": pa.float64(),
        "last_written": pa.float64(),
        "popularity": pa.float64(),
    }
)


class Labelling(NamedTuple):
    """The labels of one kind. Entry e says that item `owners[e]` has `texts[codes[e]]`; owners ascend."""

    kind: Label
    texts: pa.Array
    keys: Keys
    owners: Keys
    codes: Keys


class Vectors(NamedTuple):
    """Entry e says that item `owners[e]` has `values[starts[e] : starts[e + 1]]` under `keys[e]`. Not yet scaled."""

    keys: Keys
    owners: Keys
    starts: Keys
    values: NDArray[np.float32]


@dataclass(frozen=True)
class ItemBatch:
    ids: pa.Array
    titles: pa.Array
    hashes: Keys
    since: NDArray[np.float64]
    until: NDArray[np.float64]
    born: NDArray[np.float64]
    written: NDArray[np.float64]
    duration: NDArray[np.float64]
    popularity: NDArray[np.float64]
    labellings: list[Labelling]
    attributes: Records
    attribute_counts: Keys
    vectors: Vectors

    @classmethod
    def of(cls, records: pa.Table) -> "ItemBatch":
        """`records` has the columns of `RECORD`, and each id once."""
        column = {field.name: records[field.name].cast(field.type).combine_chunks() for field in RECORD}
        hidden = column["hidden"].fill_null(False).to_numpy(zero_copy_only=False)
        born = pc.coalesce(column["published_at"], column["first_written"])
        attributes, attribute_counts = _attributes(column["attributes"])
        return cls(
            ids=column["item_id"],
            titles=column["title"].fill_null(""),
            hashes=_keys(map(id_hash, column["item_id"].to_pylist())),
            since=column["published_at"].fill_null(-np.inf).to_numpy(),
            until=np.where(hidden, 0, column["expires_at"].fill_null(np.inf).to_numpy()),
            born=born.fill_null(0).to_numpy(),
            written=column["last_written"].fill_null(0).to_numpy(),
            duration=column["duration_seconds"].fill_null(0).to_numpy(),
            popularity=column["popularity"].fill_null(0).to_numpy(),
            labellings=_labellings(column),
            attributes=attributes,
            attribute_counts=attribute_counts,
            vectors=_vectors(column["vectors"]),
        )

    @property
    def needs(self) -> dict[str, int]:
        """The most that storing it adds to each part of the catalogue."""
        texts = [self.ids, self.titles, *(each.texts for each in self.labellings)]
        return {
            "items": len(self.hashes),
            "tokens": sum(len(each.keys) for each in self.labellings),
            "labels": sum(len(each.codes) for each in self.labellings),
            "attributes": len(self.attributes),
            "vectors": len(self.vectors.values),
            "text": sum(each.nbytes for each in texts),
        }


def _labellings(column: dict[str, pa.Array]) -> list[Labelling]:
    authors = column["author_id"]
    found = {
        Label.ALL: (pa.repeat("", len(authors)), np.arange(len(authors))),
        Label.AUTHOR: (authors.drop_null(), np.flatnonzero(authors.is_valid())),
        Label.CATEGORY: exploded(column["categories"]),
        Label.TAG: exploded(column["tags"]),
    }
    nothing, space = pa.scalar("", _TEXT), pa.scalar(" ", _TEXT)
    parts = [pc.binary_join(column["categories"], space), column["title"], pc.binary_join(column["tags"], space)]
    searchable = pc.binary_join_element_wise(*[part.fill_null(nothing) for part in parts], space)
    words = [
        pa.array(
            [list(dict.fromkeys(words_of(text))) for text in searchable[at : at + 50_000].to_pylist()], pa.list_(_TEXT)
        )
        for at in range(0, len(searchable) or 1, 50_000)  # in pieces, since Python's strings are large
    ]
    found[Label.WORD] = exploded(pa.concat_arrays(words))
    labellings = []
    for kind, (texts, owners) in found.items():
        distinct, codes = _encoded(texts)
        keys = _keys(text_key(text, kind) for text in distinct.to_pylist())
        labellings.append(Labelling(kind, distinct.cast(_TEXT), keys, owners, codes))
    return labellings


def _attributes(maps: pa.Array) -> tuple[Records, Keys]:
    """An entry per item, attribute and value; and each item's count of them."""
    pairs, owners = map_entries(maps)
    (names, name_codes), (texts, text_codes) = _encoded(pairs.field(0)), _encoded(pairs.field(1).fill_null(""))
    parsed = [_entries(text) for text in texts.to_pylist()]
    distinct = np.array([entry for entries in parsed for entry in entries], ATTRIBUTE)
    sizes = _keys(map(len, parsed))
    counts = sizes[text_codes]
    shifts = (np.cumsum(sizes) - sizes)[text_codes] - (np.cumsum(counts) - counts)
    attributes = distinct[np.repeat(shifts, counts) + np.arange(counts.sum())]
    attributes["name"] = np.repeat(_keys(map(attribute_key, names.to_pylist()))[name_codes], counts)
    return attributes, np.bincount(np.repeat(owners, counts), minlength=len(maps))


def _entries(text: str) -> list[tuple[int, int, float, bool]]:
    values = values_of(text)
    parts = [(0, attribute_key(part), np.nan, True) for value in values for part in parts_of(value)]
    return [(0, attribute_key(value), number_of(value), False) for value in values] + parts


def _vectors(maps: pa.Array) -> Vectors:
    pairs, owners = map_entries(maps)
    (names, codes), vectors = _encoded(pairs.field(0)), pairs.field(1)
    starts = np.append(0, np.cumsum(vectors.value_lengths().fill_null(0).to_numpy()))
    values = vectors.flatten().fill_null(np.nan).to_numpy()
    return Vectors(_keys(map(vector_key, names.to_pylist()))[codes], owners, starts, values)


def map_entries(maps: pa.Array) -> tuple[pa.Array, Keys]:
    return exploded(maps.cast(pa.list_(pa.struct({"key": _TEXT, "value": maps.type.item_type}))))


def exploded(lists: pa.Array) -> tuple[pa.Array, Keys]:
    """The values of all lists, and the row that each came from."""
    return lists.flatten(), np.repeat(np.arange(len(lists)), lists.value_lengths().fill_null(0).to_numpy())


def _encoded(texts: pa.Array) -> tuple[pa.Array, Keys]:
    encoded = texts.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)


def _keys(values: Iterable[int]) -> Keys:
    return np.fromiter(values, np.int64)
