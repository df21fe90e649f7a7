"""The nightly jobs, and their order. Each takes a `Night`, may be run again, and returns a line for the log."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import date, timedelta

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive import catch_up, trim
from freshfeed.batch.archived import archived
from freshfeed.batch.bridge import drain_inputs
from freshfeed.batch.compaction import compact
from freshfeed.batch.exclusions import read_log
from freshfeed.batch.importing import Importer
from freshfeed.batch.list_job import build_lists
from freshfeed.batch.night import Night, events_per_day, last_real_day
from freshfeed.batch.profile_sums import update_profile_sums
from freshfeed.batch.publish import publish
from freshfeed.batch.sample_upkeep import tidy_samples
from freshfeed.batch.session import is_local
from freshfeed.batch.turns import turn
from freshfeed.batch.versions import HeldError, Stamp, unheld
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say, TooFewSamplesError
from freshfeed.lake import FEEDBACK, ITEM_STATS, POPULAR, PUBLISHED, Lake
from freshfeed.lists import item_stats, popular_lists
from freshfeed.profiles import groups, implicit_feedback, merge_aliases
from freshfeed.profiles.feedback import weighed
from freshfeed.services.kafka_server import has_log

Step = Callable[[str], AbstractContextManager[object]]


def import_inputs(spark: SparkSession, settings: Settings, day: date | None = None, say: Say = print) -> None:
    """Catch the archive up, then read each input from shortly before where the log ended, to leave no gap."""
    importer = Importer(spark, settings)
    counts = events_per_day(read_log(importer.lake)) if settings.record_inputs else {}
    # The API's events carry the log's end on through a missed night, but not the published day.
    published = date.fromisoformat(importer.lake.stamp(PUBLISHED).get("day", str(date.max))) if counts else date.max
    drain_inputs(spark, settings, say)
    catch_up(spark, settings, say)
    for name, config in settings.record_inputs.items():
        lookback = timedelta(days=config.lookback_days)
        first = min(last_real_day(counts), published, day or date.max) - lookback if counts else None
        with turn(settings):
            summary = importer.input(name, first, day, say)
        say(f"{name}: {summary.rows:,} rows read, {summary.stored:,} stored, {summary.rejected:,} in quarantine")
    compact(importer.lake, say, lambda: turn(settings))
    tidy_samples(importer.lake, settings, say)


def build_feedback(night: Night) -> str:
    config = night.feedback_config
    events = merge_aliases(night.window, night.owners)
    if weighed(night.window, night.items, config).where((F.col("weight") > 0) & F.col("item_id").isNotNull()).isEmpty():
        raise FreshfeedError(
            f"No event up to {night.day} is a positive, so nothing was changed. "
            "See feedback.weights, feedback.min_rating and feedback.window_days."
        )
    night.write(FEEDBACK, implicit_feedback(events, night.items, config, night.day))
    scale_was_found = night.settings.feedback.min_rating is None and (config.min_rating or 0) > 1
    return "one strength per user and item" + (
        f"; ratings from {config.min_rating:g} up are positive" if scale_was_found else ""
    )


def build_popular(night: Night) -> str:
    config, feedback = night.settings.popular, night.read(FEEDBACK, "feedback")
    night.write(ITEM_STATS, item_stats(feedback, config, night.day))
    stats, members = night.lake.read(ITEM_STATS), groups(night.users, config)
    night.write(POPULAR, popular_lists(stats, feedback, night.items, members, config, night.day))
    return "item statistics and popular lists"


JOBS: dict[str, Callable[[Night], str]] = {
    "feedback": build_feedback,
    "lists": build_lists,
    "profiles": update_profile_sums,
    "popular": build_popular,
    "publish": publish,
}
STEPS = ("inputs", *JOBS, "train")


def run_nightly(
    spark: SparkSession,
    settings: Settings,
    day: date | None = None,
    steps: Sequence[str] = STEPS,
    force: bool = False,
    say: Say = print,
    step: Step = nullcontext,
) -> dict[str, str]:
    """Run some or all `STEPS`, and return the `day` and each job's line. `step` is entered around each.

    While a rollback holds publishing, only the inputs run, and the result is the `held` version.
    """
    if "inputs" in steps:
        with step("inputs"):
            import_inputs(spark, settings, day, say)
    if not (jobs := [name for name in JOBS if name in steps]):
        return {}
    try:
        return _run_jobs(spark, settings, day, jobs, "train" in steps and settings.training.nightly, force, say, step)
    except HeldError as held:
        say(str(held))
        return {"held": held.version}


def _run_jobs(
    spark: SparkSession,
    settings: Settings,
    day: date | None,
    jobs: list[str],
    trains: bool,
    force: bool,
    say: Say,
    step: Step,
) -> dict[str, str]:
    with step("reading the log"):
        lake = Lake(spark, settings)
        live = unheld(lake)
        # Asked first, so that the publish holds all of it.
        covered = archived(lake) if "publish" in jobs and has_log(settings) else {}
        night = Night(spark, settings, day)
    later = f" ({night.later_events:,} later events are left out)" if night.later_events else ""
    say(f"Day {night.day}: {sum(night.counts.values()):,} events{later}")
    report = {"day": night.day.isoformat()}
    if force or _is_due(night, live, day is not None, say):
        for name in jobs:
            with step(name):
                report[name] = JOBS[name](night)
                say(f"{name}: {report[name]}")
        try:
            trim(settings, covered)
        except FreshfeedError as error:  # the night's work is done, and the next one trims
            say(f"Old records were not deleted from the topics. {error}")
        if trains:  # last, so that a failure of MLflow keeps no list from being published
            with step("train"):
                report["train"] = _train(night, say)
                say(f"train: {report['train']}")
    return report


def _train(night: Night, say: Say) -> str:
    settings, lake = night.settings, night.lake
    if sum(night.counts.values()) < settings.training.min_positives:  # not worth the seconds that the import takes
        return f"skipped, since the log has under {settings.training.min_positives:,} events"
    if not settings.mlflow.url and not is_local(lake.spark):  # the next night's driver may have another disk
        return "skipped, since on a cluster it needs mlflow.url"
    from freshfeed.batch.train import PromotionHeldError, told, train

    version = lake.stamp(PUBLISHED)["version"]
    try:
        return told(train(lake.spark, settings, "first", last=night.day, night=version, say=say))
    except (TooFewSamplesError, PromotionHeldError) as reason:
        return f"skipped. {reason}"


def _is_due(night: Night, live: Stamp, is_day_given: bool, say: Say) -> bool:
    """A backfill has nothing to do, since every table is a snapshot. An empty night is a fault upstream."""
    if not live:
        return True
    if night.day.isoformat() < live["day"]:
        if not is_day_given and night.exclusion_ids != live.get("exclusions", []):
            return True  # the live day's traffic was excluded
        say(f"{live['day']} is already published, so nothing was changed. Give --force to go back to {night.day}.")
        return False
    if (
        night.day.isoformat() > live["day"] >= max(night.counts).isoformat()
        and sum(night.counts.values()) == live["events"]
    ):
        raise FreshfeedError(
            f"No events came after {live['day']}, so version {live['version']} stays live. "
            f"Check the import, or give --force to publish {night.day} all the same."
        )
    return True
