"""The sparse matrix that the kernels take and return."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

Floats = NDArray[np.float32]
Indices = NDArray[np.uint32]
Offsets = NDArray[np.int64]
Scalar = TypeVar("Scalar", bound=np.generic)


class Rows(NamedTuple):
    """Compressed sparse rows: row r holds `columns[offsets[r]:offsets[r + 1]]` and the same span of `values`."""

    offsets: Offsets
    columns: Indices
    values: Floats

    @classmethod
    def of(cls, lengths: ArrayLike, columns: ArrayLike, values: ArrayLike) -> "Rows":
        offsets = np.concatenate([[0], np.cumsum(lengths, dtype=np.int64)])
        return cls(offsets, np.require(columns, np.uint32, ["C", "W"]), np.require(values, np.float32, ["C", "W"]))

    @property
    def lengths(self) -> Offsets:
        return np.diff(self.offsets)

    def per_entry(self, per_row: NDArray[Scalar]) -> NDArray[Scalar]:
        """Repeat one value per row for each entry of that row."""
        return np.repeat(per_row, self.lengths)
