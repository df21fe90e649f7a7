"""The lake's copy of the registry, from which servers load: the models' files, and which of them is the champion."""

import time
from collections.abc import Callable, Collection

import pyarrow as pa
from pyspark.sql import functions as F

from freshfeed.errors import FreshfeedError
from freshfeed.lake import CHAMPION, MODELS, ONLINE, PUBLISHED, Lake
from freshfeed.lake_format import versions_of
from freshfeed.models.files import read_learner
from freshfeed.models.online import Learner
from freshfeed.models.standing import Promotion, Standing

KEPT = 48  # the latest versions; beside the champion, those that an arm pins, and those that a rollback may want


def standing_of(lake: Lake) -> Standing:
    return Standing(**lake.stamp(CHAMPION))


def record_standing(lake: Lake, standing: Standing) -> None:
    """Servers watch this table."""
    lake.replace(CHAMPION, lake.spark.range(1).select(F.lit(standing.version).alias("version")), standing.model_dump())


def load_model(lake: Lake, version: int) -> Learner:
    if not (rows := lake.read(MODELS).where(F.col("version") == version).select("model").collect()):
        raise FreshfeedError(f"The table {MODELS.name} has no version {version}.")
    return read_learner(bytes(rows[0].model))


def store_model(lake: Lake, version: int, file: bytes) -> None:
    lake.append(MODELS, lake.spark.createDataFrame(pa.table({"version": [version], "model": [file]})))


def store_online(lake: Lake, file: bytes, stamp: dict[str, object]) -> None:
    lake.replace(ONLINE, lake.spark.createDataFrame(pa.table({"model": [file]})), stamp)


def pruned(lake: Lake, standing: Standing, pinned: Collection[object], forget: Callable[[int], None]) -> Standing:
    """Deletes the versions that nothing needs any more."""
    if len(standing.versions) <= KEPT:
        return standing
    nights = {standing.of_night(each["version"], each.get("at", 0)) for each in versions_of(lake.stamp(PUBLISHED))}
    needed = {*standing.versions[-KEPT:], standing.version, standing.previous, *pinned, *nights}
    if gone := [version for version in standing.versions if version not in needed]:
        for version in gone:
            forget(version)
        lake.delete(MODELS, F.col("version").isin(gone))
        lake.vacuum(MODELS)
    return standing.changed(versions=[version for version in standing.versions if version in needed])


def crowned(standing: Standing, version: int | None) -> Standing:
    """By hand or by a rollback. Online learning goes on from the model's own weights, with later samples."""
    if version not in (None, *standing.versions):
        raise FreshfeedError(
            f"There is no model {version}. There are: {', '.join(map(str, standing.versions)) or 'none'}."
        )
    return standing.promoting(Promotion(version=version, at=time.time()), labelled=time.time())
