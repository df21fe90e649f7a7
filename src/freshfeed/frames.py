"""Column expressions and Arrow conversions that several transforms share."""

from collections.abc import Iterable
from datetime import date
from functools import reduce
from operator import add

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

DAY_MICROS = 86_400_000_000
_LIMB = float(2**30)
_ENTRIES_PER_CORE = 100_000
_MOST_CORES = 4


def utc_day(time: Column) -> Column:
    """The UTC day of a timestamp, whatever the session's time zone."""
    return F.date_from_unix_date(F.floor(F.unix_micros(time) / DAY_MICROS).cast("int"))


def decay(time: Column, day: date, half_life_days: float) -> Column:
    """What is left at the end of `day` of something that happened at `time`."""
    end = end_of(day) * 1e6 / DAY_MICROS
    return F.pow(0.5, (end - F.unix_micros(time) / DAY_MICROS) / half_life_days)


def exact_sum(value: Column) -> Column:
    """Sum non-negative numbers as 60-bit fixed point: unlike a sum of doubles, it ignores the order of the rows."""
    value = value.cast("double")
    whole = F.floor(value)
    high = F.floor((value - whole) * _LIMB)
    low = F.floor(((value - whole) * _LIMB - high) * _LIMB)
    return reduce(add, [F.sum(limb) / _LIMB**place for place, limb in enumerate([whole, high, low])])


def first_per(rows: DataFrame, keys: Iterable[str], order: Iterable[Column], n: int = 1) -> DataFrame:
    """The first n rows of each key, with their `rank` from 1."""
    rank = F.row_number().over(Window.partitionBy(*keys).orderBy(*order))
    return rows.withColumn("rank", rank).where(F.col("rank") <= n)


def union_all(frames: Iterable[DataFrame]) -> DataFrame:
    """All rows, matched by column name; null where a frame lacks a column."""
    return reduce(lambda rows, more: rows.unionByName(more, allowMissingColumns=True), frames)


def useful_cores(rows: DataFrame, entries: int) -> int:
    """How many cores to spread this many history entries over. Each block costs a copy of most of them."""
    context = getattr(rows.sparkSession, "sparkContext", None)  # Spark Connect has none
    return max(1, min(context.defaultParallelism if context else 1, entries // _ENTRIES_PER_CORE, _MOST_CORES))


def gathered(batches: Iterable[pa.RecordBatch]) -> pa.Table | None:
    """A whole partition, or None for an empty one."""
    held = list(batches)
    return pa.Table.from_batches(held) if held else None


def flat(lists: pa.Array | pa.ChunkedArray) -> tuple[np.ndarray, pa.Array]:
    """The length of each list, and the values of all of them."""
    joined = lists.combine_chunks() if isinstance(lists, pa.ChunkedArray) else lists
    return joined.value_lengths().fill_null(0).to_numpy(), joined.flatten()


def end_of(day: date) -> float:
    """As Unix time."""
    return ((day - date(1970, 1, 1)).days + 1) * DAY_MICROS / 1e6
