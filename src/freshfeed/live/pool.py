"""The servable pool as its writer keeps it: the published records, and the writes that came after them."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from freshfeed.config.feed import Index
from freshfeed.events import id_hash
from freshfeed.live.catalogue_writer import Allocate, CatalogueWriter, in_memory
from freshfeed.live.cells import Cells, cells_of, fold, merged, record_of
from freshfeed.live.hashing import NO_KEYS, Keys, find_each
from freshfeed.live.item_batch import RECORD, ItemBatch

Record = dict[str, Any]
# The pool's table with times as Unix seconds. A row with only a hash is an item that the pool left out.
POOL_SCHEMA = pa.schema(
    [
        *[field for field in RECORD if not field.name.endswith("_written")],
        ("hash", pa.int64()),
        ("priority", pa.float64()),
        ("field_times", pa.map_(pa.string(), pa.float64())),
    ]
)
_NEVER = -1e300  # finite, so that JSON holds it


class Pool:
    def __init__(self, published: pa.Table | None = None, vector_names: Iterable[str] = ()) -> None:
        self._vector_names = set(map(fold, vector_names))
        table = POOL_SCHEMA.empty_table() if published is None else published
        is_inside = table["item_id"].is_valid()
        self._outside: Keys = np.sort(table["hash"].filter(pc.invert(is_inside)).to_numpy())
        self._table = table.filter(is_inside).sort_by([("priority", "descending"), ("hash", "ascending")])
        hashes = self._table["hash"].to_numpy()
        self._places = np.argsort(hashes)
        self._hashes = hashes[self._places]
        self._edited: dict[str, bytes] = {}  # cells as JSON, which takes a fraction of their room
        self._stubs: dict[str, None] = {}

    @property
    def is_whole(self) -> bool:
        return not len(self._outside)

    @property
    def hidden(self) -> Keys:
        """Of the published items."""
        return self._table["hash"].filter(self._table["hidden"]).to_numpy() if len(self._table) else NO_KEYS

    def merge(self, writes: Iterable[Mapping[str, Any]]) -> list[Record]:
        """The records that these writes touch, as they are afterwards. Times are Unix seconds.

        An item outside the pool stays there, since its other fields, such as `hidden`, are not known here.
        """
        touched: dict[str, Cells] = {}
        for write in writes:
            item_id = write["item_id"]
            cells = touched.get(item_id) or self._cells(item_id)
            if cells is not None:
                fields = {name: value for name, value in write.items() if name in RECORD.names}
                if vectors := dict(fields.get("vectors") or ()):  # those that nothing reads would only take room
                    fields["vectors"] = {name: vectors[name] for name in vectors if fold(name) in self._vector_names}
                touched[item_id] = merged(cells, cells_of(fields, {}, write["updated_at"]))
        self._edited |= {item_id: orjson.dumps(cells) for item_id, cells in touched.items()}
        return list(map(_record, touched.values()))

    def unknown(self, hashes: Keys, writer: CatalogueWriter) -> Keys:
        """Those that are neither in its catalogue nor left out of the pool."""
        hashes = hashes[find_each(writer.arrays["row_of"], hashes) == 0]
        return np.array([key for key in dict.fromkeys(hashes.tolist()) if _place(self._outside, key) is None], np.int64)

    def add_stubs(self, item_ids: list[str]) -> None:
        self._stubs |= dict.fromkeys(item_ids)

    def edited(self) -> Iterable[Record]:
        return (_record(orjson.loads(cells)) for cells in self._edited.values())

    def write(self, index: Index, now: float, allocate: Allocate = in_memory) -> CatalogueWriter:
        """A new catalogue of all that it holds."""
        times = self._table["field_times"].combine_chunks()
        records = self._table.append_column("first_written", _extreme(times, np.minimum))
        records = records.append_column("last_written", _extreme(times, np.maximum))
        stubs = [item_id for item_id in self._stubs if item_id not in self._edited]
        batches = [ItemBatch.of(records), batch_of(list(self.edited()))]
        return CatalogueWriter(batches, index, now, allocate, stubs, self._vector_names)

    def _cells(self, item_id: str) -> Cells | None:
        if item_id in self._edited:
            return dict(orjson.loads(self._edited[item_id]))
        key = id_hash(item_id)
        if (place := _place(self._hashes, key)) is not None:
            [record] = self._table.slice(self._places[place], 1).to_pylist()
            return cells_of(record | {"field_times": None}, dict(record["field_times"] or ()), _NEVER)
        return {} if _place(self._outside, key) is None else None


def batch_of(records: list[Record]) -> ItemBatch:
    return ItemBatch.of(pa.Table.from_pylist(records, RECORD))


def _record(cells: Cells) -> Record:
    times = [time for time, _ in cells.values()]
    # An item with no `published_at` is as old as its oldest field. A field that came undated makes that unknown.
    first, last = (time if time > _NEVER else None for time in (min(times), max(times)))
    return record_of(cells) | {"first_written": first, "last_written": last}


def _extreme(times: pa.MapArray, pick: np.ufunc) -> pa.Array:
    """The earliest or the latest of each item's field times."""
    entries = times.cast(pa.list_(pa.struct({"key": pa.string(), "value": pa.float64()})))
    lengths = entries.value_lengths().fill_null(0).to_numpy()
    values = np.full(len(times), math.nan)
    if len(dated := np.flatnonzero(lengths)):
        values[dated] = pick.reduceat(entries.flatten().field(1).to_numpy(), (np.cumsum(lengths) - lengths)[dated])
    return pa.array(values, from_pandas=True)


def _place(ascending: Keys, key: int) -> int | None:
    place = int(np.searchsorted(ascending, key))
    return place if place < len(ascending) and ascending[place] == key else None
