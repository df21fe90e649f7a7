"""The stamp of `published`: the live version, what it was made from, and the versions before it.

A version's entry has its `version`, `day`, `at` (when it was published), `previous` (what was live then), `events`,
`exclusions`, the Delta versions of its `tables`, and what a reader needs: `lists`, `personal`, `popular`, `anchors`,
`files` and `min_rating`.
"""

from datetime import date
from typing import Any

from pyspark.sql import functions as F

from freshfeed.errors import FreshfeedError
from freshfeed.lake import PUBLISHED, Lake, Table
from freshfeed.lake_format import versions_of

Stamp = dict[str, Any]

HISTORY = 30  # versions


class HeldError(FreshfeedError):
    def __init__(self, stamp: Stamp) -> None:
        super().__init__(
            f"Publishing is held at version {stamp['version']} by a rollback. `freshfeed rollback --release` ends that."
        )
        self.version: str = stamp["version"]


def unheld(lake: Lake) -> Stamp:
    """The stamp, for a job that must not run while a rollback holds publishing."""
    if (stamp := lake.stamp(PUBLISHED)).get("held"):
        raise HeldError(stamp)
    return stamp


def succeeding(before: Stamp, entry: Stamp, **notes: Any) -> Stamp:
    """The stamp that makes `entry` live, and moves the version that was into the history."""
    others = [each for each in versions_of(before) if each["version"] != entry["version"]]
    return {**entry, "swept": before.get("swept"), "history": others[:HISTORY], **notes}


def record(lake: Lake, stamp: Stamp) -> None:
    """The API's servers watch this table, and switch to the version when it commits."""
    columns = {
        "version": F.lit(stamp["version"]),
        "day": F.lit(date.fromisoformat(stamp["day"])),
        "tables": F.create_map(*[F.lit(part) for pair in stamp["tables"].items() for part in pair]),
    }
    lake.replace(PUBLISHED, lake.spark.range(1).withColumns(columns), stamp)


def pins(lake: Lake, tables: list[Table]) -> dict[str, int]:
    return {table.name: lake.version(table) for table in tables}
