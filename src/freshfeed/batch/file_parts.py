"""Files as the rows of a table, in parts."""

from collections.abc import Mapping

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

_PART_BYTES = 4 * 2**20


def parts_of(spark: SparkSession, files: Mapping[str, bytes]) -> DataFrame:
    parts = [
        {"name": name, "part": at // _PART_BYTES, "bytes": file[at : at + _PART_BYTES]}
        for name, file in files.items()
        for at in range(0, len(file), _PART_BYTES)
    ]
    return spark.createDataFrame(pa.Table.from_pylist(parts))


def files_in(rows: DataFrame) -> dict[str, bytes]:
    parts: dict[str, list[bytes]] = {}
    for part in rows.toArrow().sort_by([("name", "ascending"), ("part", "ascending")]).to_pylist():
        parts.setdefault(part["name"], []).append(part["bytes"])
    return {name: b"".join(each) for name, each in parts.items()}
