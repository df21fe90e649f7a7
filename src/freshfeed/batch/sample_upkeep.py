"""Deleting logged features and samples once they are old, and merging the samples' small files."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from datetime import UTC, datetime, timedelta
from functools import partial

from pyspark.sql import functions as F

from freshfeed.batch.archive import trim
from freshfeed.batch.archived import archived
from freshfeed.batch.compaction import compact
from freshfeed.batch.turns import labelling_turn, turn
from freshfeed.config import Settings
from freshfeed.errors import Say
from freshfeed.eventlog import Topic
from freshfeed.lake import SAMPLES, SERVED_FEATURES, Lake, Table
from freshfeed.services.kafka_server import has_log


def tidy_samples(lake: Lake, settings: Settings, say: Say) -> None:
    config, own_turn = settings.samples, partial(labelling_turn, settings)
    _expire(lake, SERVED_FEATURES, config.keep_features_days, partial(turn, settings), say)
    _expire(lake, SAMPLES, config.keep_days, own_turn, say)
    compact(lake, say, own_turn, [SAMPLES])
    if has_log(settings) and (position := archived(lake).get(Topic.FEATURES)) and any(position.offsets):
        trim(settings, {Topic.FEATURES: position}, config.keep_features_days)


def _expire(lake: Lake, table: Table, days: int, turn: Callable[[], AbstractContextManager[object]], say: Say) -> None:
    """By whole days, so that no file is written again."""
    first_kept = datetime.now(UTC).date() - timedelta(days)
    if any(day < first_kept.isoformat() for day in lake.files_per_partition(table)):
        with turn():
            lake.delete(table, F.col("day") < first_kept)
        say(f"Deleted the rows of {table.name} from before {first_kept}")
    lake.vacuum(table)
