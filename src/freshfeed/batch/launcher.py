"""What the spark-submit launchers in jobs/ share."""

import argparse
import sys
from datetime import date

import redis
from pyspark.sql import SparkSession

from freshfeed.batch.nightly import run_nightly
from freshfeed.batch.session import DELTA
from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError

# The JVM interprets a longer generated method, such as validation's, at a fifth of the speed.
_CONF = {"spark.sql.codegen.hugeMethodLimit": "8000"}


def launch(*steps: str) -> None:
    parser = argparse.ArgumentParser(description=f"Freshfeed's nightly {', '.join(steps)}.")
    parser.add_argument("--date", type=date.fromisoformat, help="the day to build; default: the last of real traffic")
    parser.add_argument("--config", help="a YAML file of settings")
    parser.add_argument("--home", help="the folder for all that is not configured to be elsewhere")
    parser.add_argument("--force", action="store_true", help="run even for an old or empty day")
    given = parser.parse_args()
    try:
        settings = load_settings(given.config, given.home)
        spark = (
            SparkSession.builder.appName(f"freshfeed {' '.join(steps)}")
            .config(map={**DELTA, **_CONF, **settings.spark.conf})
            .getOrCreate()
        )
        run_nightly(spark, settings, given.date, steps, given.force)
    except (FreshfeedError, redis.RedisError) as error:
        sys.exit(f"Error: {error}")
