"""What the spark-submit launchers in jobs/ and streaming/ share."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import date

import redis
from pyspark.sql import SparkSession

from freshfeed.batch.night import RefusedError
from freshfeed.batch.nightly import run_nightly
from freshfeed.batch.session import check_is_shared, submitted_session
from freshfeed.batch.upkeep import upkeep
from freshfeed.batch.versions import HeldError
from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError, TooFewSamplesError

# A scheduler may act on a line that starts with one of these: the DAGs skip what follows, or fail without a retry.
IDLE, REFUSED = "Nothing to do:", "Refused:"


def launch(*steps: str) -> None:
    parser = _night_parser(f"Freshfeed's nightly {', '.join(steps)}.", "run even for an old, empty or refused day")
    _run_night(steps, parser.parse_args())


def launch_training() -> None:
    about = "Train Freshfeed's ranker, and promote it if it passes the gate. With --date, as that night's last step."
    parser = _night_parser(about, "without --date: promote it whatever the gate says")
    parser.add_argument("--no-replay", action="store_true", help="without --date: train on served pages only")
    if (given := parser.parse_args()).date:
        return _run_night(["train"], given)
    with session("train", given) as (spark, settings):
        check_is_shared(spark, settings, "mlflow.url")
        from freshfeed.batch.hourly import has_new_samples
        from freshfeed.batch.train import PromotionHeldError, told, train  # no other job needs XGBoost

        try:
            if given.scheduled and not has_new_samples(spark, settings):
                raise TooFewSamplesError("No sample was labelled since the last training.")
            print(told(train(spark, settings, "never" if given.no_replay else "always", force=given.force)))
        except (TooFewSamplesError, PromotionHeldError, HeldError) as reason:
            if not given.scheduled:
                raise
            print(IDLE, reason)


def launch_upkeep() -> None:
    with session("upkeep", parser_of("Compact Freshfeed's tables, and delete what is too old.").parse_args()) as opened:
        upkeep(*opened)


def _night_parser(description: str, force_help: str) -> argparse.ArgumentParser:
    parser = parser_of(description)
    parser.add_argument("--date", type=date.fromisoformat, help="the day to build; default: the last of real traffic")
    parser.add_argument("--force", action=argparse.BooleanOptionalAction, default=False, help=force_help)
    parser.add_argument(
        "--scheduled", action="store_true", help="take only a day that is over, never go back, and train only if due"
    )
    return parser


def _run_night(steps: Sequence[str], given: argparse.Namespace) -> None:
    with session(" ".join(steps), given) as (spark, settings):
        report = run_nightly(spark, settings, given.date, steps, given.force, scheduled=given.scheduled)
    if "held" in report or "skipped" in report:
        print(IDLE, "publishing is held." if "held" in report else "a later day is published or under way.")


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
    except RefusedError as refusal:
        sys.exit(f"{REFUSED} {refusal}")
    except (FreshfeedError, redis.RedisError) as error:
        sys.exit(f"Error: {error}")
