"""What the spark-submit launchers in jobs/ and streaming/ share."""

import argparse
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import date

import redis
from pyspark.sql import SparkSession

from freshfeed.batch.nightly import run_nightly
from freshfeed.batch.session import submitted_session
from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError


def launch(*steps: str) -> None:
    parser = parser_of(f"Freshfeed's nightly {', '.join(steps)}.")
    parser.add_argument("--date", type=date.fromisoformat, help="the day to build; default: the last of real traffic")
    parser.add_argument("--force", action="store_true", help="run even for an old or empty day")
    given = parser.parse_args()
    with session(" ".join(steps), given) as (spark, settings):
        run_nightly(spark, settings, given.date, steps, given.force)


def launch_training() -> None:
    parser = parser_of("Train Freshfeed's ranker, and promote it if it passes the gate.")
    parser.add_argument("--force", action="store_true", help="promote it whatever the gate says")
    parser.add_argument("--no-replay", action="store_true", help="train on served pages only")
    given = parser.parse_args()
    with session("train", given) as (spark, settings):
        from freshfeed.batch.train import told, train  # no other job needs XGBoost

        print(told(train(spark, settings, "never" if given.no_replay else "always", force=given.force)))


def parser_of(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--config", help="a YAML file of settings")
    parser.add_argument("--home", help="the folder for all that is not configured to be elsewhere")
    return parser


@contextmanager
def session(
    name: str, given: argparse.Namespace, conf: dict[str, str] | None = None
) -> Iterator[tuple[SparkSession, Settings]]:
    try:
        settings = load_settings(given.config, given.home)
        yield submitted_session(settings, name, conf or {}), settings
    except (FreshfeedError, redis.RedisError) as error:
        sys.exit(f"Error: {error}")
