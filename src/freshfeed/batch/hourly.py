"""Whether a training between the nights has anything new to learn from."""

from datetime import UTC, datetime, timedelta

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.champion import standing_of
from freshfeed.batch.labelling import label_closed, read_samples
from freshfeed.config import Settings
from freshfeed.lake import SAMPLES, Lake
from freshfeed.services.kafka_server import has_log


def has_new_samples(spark: SparkSession, settings: Settings) -> bool:
    lake = Lake(spark, settings)
    if has_log(settings):
        label_closed(spark, settings)
    if not lake.exists(SAMPLES):
        return False
    first = datetime.now(UTC).date() - timedelta(settings.training.days)
    trained = F.lit(standing_of(lake).last_run.get("time", 0))
    return not read_samples(lake).where((F.col("day") >= first) & (F.unix_seconds("labelled") > trained)).isEmpty()
