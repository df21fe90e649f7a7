"""What a Spark session needs to use a lake on S3."""

import secrets
from collections.abc import Iterator
from contextlib import contextmanager

from pyspark.sql import SparkSession

from freshfeed.config import Settings
from freshfeed.s3.options import is_on_s3, s3a_properties

_LOG_STORE_KEYS = ("spark.delta.logStore.s3a.impl", "spark.delta.logStore.class")
_FOR_MANY_WRITERS = "io.delta.storage.S3DynamoDBLogStore"


def admit(spark: SparkSession, settings: Settings) -> None:
    """Give the session `lake.storage`. As `spark.hadoop.*`, the keys would be among the arguments of the JVM."""
    for name, value in s3a_properties(settings).items():
        spark.conf.set(name, value)


@contextmanager
def only_writer(spark: SparkSession, settings: Settings, table: str) -> Iterator[None]:
    """On S3, Delta commits by looking for a file and then writing it, so two drivers may both take one version."""
    if not is_on_s3(settings) or _has_log_store(spark):
        yield
        return
    from freshfeed.s3.lock import bucket_lock

    context, tag = spark.sparkContext, f"freshfeed-write-{secrets.token_hex(8)}"
    context.addJobTag(tag)
    try:
        with bucket_lock(settings, f"tables/{table}", on_loss=lambda: context.cancelJobsWithTag(tag)):
            yield
    finally:
        context.removeJobTag(tag)


def _has_log_store(spark: SparkSession) -> bool:
    """Delta takes it from the driver's own settings, and never from a session's."""
    conf = spark.sparkContext.getConf()
    return any(conf.get(key) == _FOR_MANY_WRITERS for key in _LOG_STORE_KEYS)
