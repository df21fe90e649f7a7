"""From the kernels' lists to rows of the table `lists`."""

import numpy as np
import pyarrow as pa

from freshfeed.similarity.rows import Rows


def list_batch(name: str, anchors: pa.Array, lists: Rows, ids: pa.Array) -> pa.RecordBatch:
    """Rows of the table `lists`, for the anchors that have an entry. The columns of `lists` are places in `ids`."""
    filled, span = np.flatnonzero(lists.lengths), slice(lists.offsets[0], lists.offsets[-1])
    offsets = pa.array(np.append(lists.offsets[filled], span.stop) - span.start, pa.int32())
    return pa.record_batch(
        {
            "list": pa.repeat(name, len(filled)),
            "item_id": anchors.take(filled),
            "items": pa.ListArray.from_arrays(offsets, ids.take(lists.columns[span])),
            "scores": pa.ListArray.from_arrays(offsets, lists.values[span]),
        }
    )
