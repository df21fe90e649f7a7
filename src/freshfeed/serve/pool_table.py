"""The lake's table `pool`, with the types that a `Pool` takes."""

import pyarrow as pa
import pyarrow.compute as pc

from freshfeed.live.pool import POOL_SCHEMA
from freshfeed.serve.lake_reader import Snapshot

_BATCH_ROWS = 2**16


def pool_table(pool: Snapshot) -> pa.Table:
    """A column that the table lacks is null."""
    stored = [field.name for field in pool.table.schema().fields if field.name in POOL_SCHEMA.names]

    def converted(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
        if field.name not in stored:
            return pa.nulls(len(batch), field.type)
        return _in_seconds(batch[field.name]).cast(field.type)

    nulls = {field.name: pa.nulls(_BATCH_ROWS, field.type) for field in POOL_SCHEMA}
    batches = []
    for batch in pool.batches(*stored):
        is_inside = batch["item_id"].is_valid()
        outside = batch["hash"].filter(pc.invert(is_inside))
        inside = batch.filter(is_inside) if len(outside) else batch
        batches.append(pa.record_batch([converted(inside, field) for field in POOL_SCHEMA], POOL_SCHEMA))
        # Those left out may be a billion, and each one's own nulls would take ten times the room of its hash.
        for hashes in (outside.slice(at, _BATCH_ROWS) for at in range(0, len(outside), _BATCH_ROWS)):
            columns = [hashes if name == "hash" else each[: len(hashes)] for name, each in nulls.items()]
            batches.append(pa.record_batch(columns, POOL_SCHEMA))
    return pa.Table.from_batches(batches, POOL_SCHEMA)


def _in_seconds(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    if pa.types.is_map(column.type) and pa.types.is_timestamp(column.type.item_type):
        return pa.MapArray.from_arrays(column.offsets, column.keys, _in_seconds(column.items))
    return column
