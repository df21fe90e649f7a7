"""The nightly jobs, and their order. Each takes a `Night`, may be run again, and returns a line for the log."""

import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from datetime import UTC, date, datetime, timedelta
from functools import partial
from importlib import resources

import redis
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive import catch_up, trim
from freshfeed.batch.bridge import drain_inputs
from freshfeed.batch.data_check import check_day
from freshfeed.batch.erase import erase
from freshfeed.batch.exclusions import read_log
from freshfeed.batch.importing import Importer
from freshfeed.batch.list_job import build_lists, build_vectors
from freshfeed.batch.night import Night, OvertakenError, RefusedError, events_per_day, last_real_day
from freshfeed.batch.profile_sums import update_profile_sums
from freshfeed.batch.publish import publish
from freshfeed.batch.quality_gate import gate_lists
from freshfeed.batch.session import is_local
from freshfeed.batch.turns import nightly_turn, turn
from freshfeed.batch.upkeep import tidy
from freshfeed.batch.versions import HeldError, Stamp, pins, unheld
from freshfeed.batch.view import under_way
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say, TooFewSamplesError
from freshfeed.eventlog import Position, Topic
from freshfeed.lake import FEEDBACK, ITEM_STATS, LISTS, NIGHT, POPULAR, PUBLISHED, Lake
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
    tidy(importer.lake, settings, say)


def build_feedback(night: Night) -> str:
    config = night.feedback_config
    events = merge_aliases(night.window, night.owners)
    if weighed(night.window, night.items, config).where((F.col("weight") > 0) & F.col("item_id").isNotNull()).isEmpty():
        raise FreshfeedError(
            f"No event up to {night.day} is a positive, so nothing was changed. "
            "See feedback.weights, feedback.min_rating and feedback.window_days."
        )
    night.write(FEEDBACK, implicit_feedback(events, night.items, config, night.day), view=night.view._asdict())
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


# The one declaration of their order. It is JSON, since the DAGs read it where Freshfeed is not installed.
STEPS: tuple[str, ...] = tuple(json.loads(resources.files(__package__).joinpath("steps.json").read_text()))
JOBS: dict[str, Callable[[Night], str]] = {
    "check": check_day,
    "feedback": build_feedback,
    "profiles": update_profile_sums,
    "vectors": build_vectors,
    "lists": build_lists,
    "popular": build_popular,
    "gate": gate_lists,
    "publish": publish,
}


def run_nightly(
    spark: SparkSession,
    settings: Settings,
    day: date | None = None,
    steps: Sequence[str] = STEPS,
    force: bool = False,
    say: Say = print,
    step: Step = nullcontext,
    scheduled: bool = False,
) -> dict[str, str]:
    """Run some or all `STEPS`, and return the `day` and each job's line. `step` is entered around each.

    While a rollback holds publishing, only the inputs run, and the result is the `held` version. If a later day is
    published or under way, the result says so under `skipped`. A `scheduled` run takes only a day that is over, and
    does not go back to it even by `force`. A run of all the steps ends with the erasures that are due.
    """
    if unknown := [name for name in steps if name not in STEPS]:
        raise FreshfeedError(f"There is no step {unknown[0]!r}. There are: {', '.join(STEPS)}.")
    today = datetime.now(UTC).date()
    if day and (day >= today if scheduled else day > today and not force):
        raise FreshfeedError(f"{day} is not over in UTC. Once published, it would keep out every day before it.")
    run = partial(_run_steps, spark, settings, day, steps, force, say, step, scheduled)
    if {*steps} != {*STEPS}:
        return run()
    try:
        report = run()
    except FreshfeedError:  # an erasure has a deadline, which a night that fails must not move
        with suppress(FreshfeedError, redis.RedisError):
            erase(spark, settings, say)
        raise
    with step("erase"):
        erase(spark, settings, say)
    return report


def _run_steps(
    spark: SparkSession,
    settings: Settings,
    day: date | None,
    steps: Sequence[str],
    force: bool,
    say: Say,
    step: Step,
    scheduled: bool,
) -> dict[str, str]:
    if "inputs" in steps:
        with step("inputs"):
            import_inputs(spark, settings, day, say)
    jobs = [name for name in STEPS if name in steps and name in JOBS]
    trains = "train" in steps and settings.training.nightly
    if not (jobs or trains):
        return {}
    report: dict[str, str] = {}
    try:
        with nightly_turn(settings, say):
            with step("reading the log"):
                live = unheld(Lake(spark, settings))
                night = Night(spark, settings, day, jobs)
            later = f" ({night.later_events:,} later events are left out)" if night.later_events else ""
            say(f"Day {night.day}: {sum(night.counts.values()):,} events{later}")
            report["day"] = night.day.isoformat()
            if scheduled or not force:
                _require_newest(night, live)
            if live and not force:
                _require_new_events(night, live)
            for name in jobs:
                with step(name):
                    if guard := _missed_guard(night, name):
                        _run_job(night, guard, force, say)
                    report[name] = _run_job(night, name, force, say)
    except HeldError as held:
        say(str(held))
        return {"held": held.version}
    except OvertakenError as reason:
        say(str(reason))
        return report | {"skipped": str(reason)}
    if "publish" in jobs and has_log(settings):
        try:
            trim(settings, {Topic(topic): Position(*position) for topic, position in night.view.archived.items()})
        except FreshfeedError as error:  # the night's work is done, and the next one trims
            say(f"Old records were not deleted from the topics. {error}")
    if trains:  # last, so that a failure of MLflow keeps no list from being published
        with step("train"):
            report["train"] = _train(night, say)
            say(f"train: {report['train']}")
    return report


def _run_job(night: Night, name: str, force: bool, say: Say) -> str:
    try:
        line = JOBS[name](night)
    except RefusedError as refusal:
        if not force:
            raise
        line = f"overridden by --force. {refusal.cause}"
    say(f"{name}: {line}")
    # A verdict is kept for the job that waits for it in another session.
    if name == "check" and "feedback" not in night.jobs:
        night.write(NIGHT, NIGHT.empty(night.lake.spark), view=night.view._asdict())
    if name == "gate" and "publish" not in night.jobs:
        night.write(NIGHT, NIGHT.empty(night.lake.spark), passed=pins(night.lake, [LISTS, POPULAR]))
    return line


def _missed_guard(night: Night, name: str) -> str | None:
    """A schedule that lacks the check or the gate gets them all the same, before the job that each one guards."""
    if name == "feedback" and "check" not in night.jobs and not night.is_continued:
        return "check"
    if name == "publish" and "gate" not in night.jobs:
        return None if night.lake.stamp(NIGHT).get("passed") == pins(night.lake, [LISTS, POPULAR]) else "gate"
    return None


def _train(night: Night, say: Say) -> str:
    settings, lake = night.settings, night.lake
    if (live := lake.stamp(PUBLISHED)).get("day") != night.day.isoformat():
        return f"skipped, since {night.day} is not the live day"
    if sum(night.counts.values()) < settings.training.min_positives:  # not worth the seconds that the import takes
        return f"skipped, since the log has under {settings.training.min_positives:,} events"
    if not settings.mlflow.url and not is_local(lake.spark):  # the next night's driver may have another disk
        return "skipped, since on a cluster it needs mlflow.url"
    from freshfeed.batch.train import PromotionHeldError, told, train

    try:
        return told(train(lake.spark, settings, "first", last=night.day, night=live["version"], say=say))
    except (TooFewSamplesError, PromotionHeldError) as reason:
        return f"skipped. {reason}"


def _require_newest(night: Night, live: Stamp) -> None:
    """A backfill has nothing to do, since every table is a snapshot."""
    advice = f"so nothing was changed. `freshfeed nightly --force` goes back to {night.day}."
    is_earlier = bool(live) and night.day.isoformat() < live["day"]
    # The default day goes back when the live day's traffic is excluded.
    if is_earlier and (night.is_day_given or night.exclusion_ids == live.get("exclusions", [])):
        raise OvertakenError(f"{live['day']} is already published, {advice}")
    if (begun := under_way(night.lake, live, night.exclusion_ids)) and night.day.isoformat() < begun.day:
        raise OvertakenError(f"The tables are those of {begun.day}, which is yet to be published, {advice}")


def _require_new_events(night: Night, live: Stamp) -> None:
    """An empty night is a fault upstream."""
    if (
        night.day.isoformat() > live["day"] >= max(night.counts).isoformat()
        and sum(night.counts.values()) == live["events"]
    ):
        raise FreshfeedError(
            f"No events came after {live['day']}, so version {live['version']} stays live. "
            f"Check the import, or give --force to publish {night.day} all the same."
        )
