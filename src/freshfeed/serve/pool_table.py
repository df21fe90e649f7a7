"""The lake's table `pool`, with the types that a `Pool` takes."""

import pyarrow as pa
import pyarrow.compute as pc

from freshfeed.live.pool import POOL_SCHEMA
from freshfeed.serve.lake_reader import Snapshot


def pool_table(pool: Snapshot) -> pa.Table:
    """A column that the table lacks is null."""
    stored = [field.name for field in pool.table.schema().fields if field.name in POOL_SCHEMA.names]

    def converted(batch: pa.RecordBatch, field: pa.Field) -> pa.Array:
        if field.name not in stored:
            return pa.nulls(len(batch), field.type)
        return _in_seconds(batch[field.name]).cast(field.type)

    batches = [
        pa.record_batch([converted(batch, field) for field in POOL_SCHEMA], POOL_SCHEMA)
        for batch in pool.batches(*stored)
    ]
    return pa.Table.from_batches(batches, POOL_SCHEMA)


def _in_seconds(column: pa.Array) -> pa.Array:
    if pa.types.is_timestamp(column.type):
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), 1e6)
    if pa.types.is_map(column.type) and pa.types.is_timestamp(column.type.item_type):
        return pa.MapArray.from_arrays(column.offsets, column.keys, _in_seconds(column.items))
    return column
