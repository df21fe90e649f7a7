"""From rows of samples in Spark to `Samples`."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column as SparkColumn
from pyspark.sql import functions as F

from freshfeed.models.columns import Column, columns_of
from freshfeed.models.forest import Floats
from freshfeed.models.samples import FACT, Samples


def fact_columns(objectives: Sequence[str], group: str) -> list[SparkColumn]:
    """What `samples_of` reads. Samples with one value of `group` competed. The stored `rate` is of negatives only."""
    facts = {"closed": F.unix_micros("closed") / 1e6, "group": F.xxhash64(group)}
    facts |= {name: F.col(name).cast("float") for name in ("position", "amount", "watched")}
    for name in objectives:
        own = F.try_element_at("objectives", F.lit(name))
        facts |= {
            f"label_{name}": F.coalesce(own["label"], F.lit(False)),
            f"rate_{name}": F.when(own["label"], 1).otherwise(F.coalesce(own["rate"], F.lit(0))),
        }
    return [value.alias(name) for name, value in facts.items()]


def samples_of(table: pa.Table, columns: Sequence[Column], objectives: Sequence[str]) -> Samples:
    """The features are from `layout` and `features`, if it has them. One that was not logged as it is now is NaN."""
    facts = np.zeros(len(table), FACT)
    for name in FACT.names or ():
        facts[name] = table[name].to_numpy()
    labels, rates = (
        np.column_stack([table[f"{part}_{name}"].to_numpy() for name in objectives]) for part in ("label", "rate")
    )
    features = np.full((len(table), len(columns)), np.nan, np.float32)
    if "features" in table.column_names:
        _fill(features, table, columns)
    return Samples(columns, objectives, features, facts, labels, rates.astype(np.float32))


def _fill(features: Floats, table: pa.Table, columns: Sequence[Column]) -> None:
    for layout in table["layout"].unique().to_pylist():
        rows = np.flatnonzero(pc.equal(table["layout"], layout).to_numpy())
        place_of = {column: at for at, column in enumerate(columns_of(layout))}
        blobs = table["features"].take(rows).cast(pa.binary(4 * len(place_of))).combine_chunks()
        logged = np.frombuffer(blobs.buffers()[1], "<f4", len(rows) * len(place_of)).reshape(len(rows), -1)
        for at, column in enumerate(columns):
            if column in place_of:
                features[rows, at] = logged[:, place_of[column]]
