"""Who is in which arm of an experiment that a team runs with its own tools."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.errors import FreshfeedError
from freshfeed.lake import ASSIGNMENTS, Lake

MAX_ARMS = 1000  # of all imported experiments together


def store_assignments(lake: Lake, rows: DataFrame) -> int:
    """Add the rows that are not stored yet. None replaces another: a user in two arms is for the report to tell."""
    rows = ASSIGNMENTS.conform(rows).withColumns({name: F.trim(name) for name in ("experiment", "arm")})
    stored = lake.read(ASSIGNMENTS)
    if rows.unionByName(stored).select("experiment", "arm").distinct().count() > MAX_ARMS:
        raise FreshfeedError(
            f"The imported experiments would have over {MAX_ARMS:,} arms in all. "
            "Check with --dry-run that `experiment` and `arm` come from the right columns."
        )
    return lake.append(ASSIGNMENTS, rows.subtract(stored))
