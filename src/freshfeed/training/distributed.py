"""Growing the trees on a cluster, through `xgboost.spark`, from more samples than the driver holds."""

import logging
from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import xgboost
from pyspark.sql import DataFrame
from pyspark.sql import functions as F
from xgboost.spark import SparkXGBClassifier

from freshfeed.models.samples import Samples
from freshfeed.training.arrays import samples_of
from freshfeed.training.fit import Task, matrix_of

logging.getLogger("XGBoost-PySpark").setLevel(logging.WARNING)


def boost_on_spark(rows: DataFrame, workers: int, held: Samples, task: Task) -> xgboost.Booster:
    """`rows` have the `fact_columns`, `layout` and `features`. Those after the last of `held` are the gate's."""
    columns, objectives = held.columns, held.objectives

    def decode(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            matrix = matrix_of(samples_of(pa.table(batch), columns, objectives), task)
            data, labels, weights = matrix.values()
            vectors = pa.ListArray.from_arrays(np.arange(len(data) + 1, dtype=np.int32) * data.shape[1], data.ravel())
            yield pa.record_batch({"features": vectors, "label": labels.astype(np.int32), "weight": weights})

    earlier = rows.where(F.col("closed") <= float(held.facts["closed"].max()))
    parameters = {name: value for name, value in task.parameters.items() if name != "objective"}  # which it sets
    parameters |= {"n_estimators": task.trees, "num_workers": workers, "weight_col": "weight", "verbose": False}
    decoded = earlier.mapInArrow(decode, "features array<float>, label int, weight float")
    booster: xgboost.Booster = SparkXGBClassifier(**parameters).fit(decoded).get_booster()
    return booster
