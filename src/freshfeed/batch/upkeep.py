"""Compaction and retention. `inputs` tidies each night; the job `upkeep` also frees the space of replaced files."""

from functools import partial

from pyspark.sql import SparkSession

from freshfeed.batch.compaction import compact
from freshfeed.batch.sample_upkeep import tidy_samples
from freshfeed.batch.turns import turn
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.lake import APPENDED, SERVED_FEATURES, Lake


def tidy(lake: Lake, settings: Settings, say: Say) -> None:
    compact(lake, say, partial(turn, settings))
    tidy_samples(lake, settings, say)


def upkeep(spark: SparkSession, settings: Settings, say: Say = print) -> None:
    """The tables that a version pins are left to the publish that replaces it."""
    lake = Lake(spark, settings)
    tidy(lake, settings, say)
    for table in APPENDED:
        if table is not SERVED_FEATURES and lake.exists(table):  # tidying has done that one
            with turn(settings):  # a vacuum commits, too
                lake.vacuum(table)
            say(f"Vacuumed {table.name}")
