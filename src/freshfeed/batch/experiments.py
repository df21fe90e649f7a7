"""Experiment reports from the lake. Any number of experiments take one pass over the log."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

from pyspark.sql import Column, DataFrame, Row
from pyspark.sql import functions as F

from freshfeed.batch.exclusions import read_exclusions, read_log
from freshfeed.batch.forgotten import without_pending
from freshfeed.batch.sample_slice import between
from freshfeed.batch.turns import reporting_turn
from freshfeed.config import Settings
from freshfeed.config.reports import Reading
from freshfeed.experiments.entries import EPOCH, Scope, entries, exposures, scope_frame
from freshfeed.experiments.moments import VIEW_GAP, moments, outcomes
from freshfeed.experiments.report import METRICS, Report
from freshfeed.experiments.statistics import Moments
from freshfeed.experiments.summary import Measured, summarised
from freshfeed.lake import ASSIGNMENTS, REPORTS, SERVED, USERS, Lake
from freshfeed.profiles.people import alias_owners, merge_aliases

KEPT = 200  # reports, the latest
_TICK = timedelta.resolution


def experiment_reports(
    lake: Lake, settings: Settings, names: Sequence[str], given: Reading | None = None, until: datetime | None = None
) -> dict[str, Report]:
    """`given` is laid over each one's `reports.experiments`. The lake is complete `until` then, by default now."""
    now = datetime.now(UTC)
    readings = {name: _reading(settings, name, given) for name in names}
    with _measuring(lake, settings, readings, until or now) as (users, measured):
        for row in moments(users).collect():
            if row.left_out:
                measured[row.experiment].left_out[row.left_out] += row.users
            else:
                measured[row.experiment].arms[row.arm] = {metric: Moments(*row[metric]) for metric in METRICS}
                measured[row.experiment].crossed += row.crossed
    return {name: summarised(name, measured[name], readings[name], settings, now.timestamp()) for name in names}


def experiment_users(lake: Lake, settings: Settings, name: str, given: Reading | None = None) -> DataFrame:
    """What a report is made from: a row for each user who counts."""
    with _measuring(lake, settings, {name: _reading(settings, name, given)}, datetime.now(UTC)) as (users, _):
        return users.where(F.col("left_out").isNull()).drop("experiment", "left_out")


def known_experiments(lake: Lake, settings: Settings) -> list[str]:
    """Those that are configured, then those that are imported."""
    imported = sorted(name for (name,) in lake.read(ASSIGNMENTS).select("experiment").distinct().collect())
    return list(dict.fromkeys([*settings.experiments, *settings.reports.experiments, *imported]))


def store_reports(lake: Lake, settings: Settings, reports: Sequence[Report]) -> None:
    """For the console, beside the other experiments' reports."""
    with reporting_turn(settings):
        everything = [*lake.stamp(REPORTS).values(), *(report.model_dump() for report in reports)]
        latest = {each["experiment"]: each for each in sorted(everything, key=lambda each: each["time"])}
        kept = sorted(latest.values(), key=lambda each: -each["time"])[:KEPT]
        row = lake.spark.range(1, numPartitions=1).select(F.current_timestamp().alias("time"))
        lake.replace(REPORTS, row, {each["experiment"]: each for each in kept})


def _reading(settings: Settings, name: str, given: Reading | None) -> Reading:
    scenes = settings.experiments[name].scenes if name in settings.experiments else None
    return Reading(scenes=scenes).under(settings.reports.experiments.get(name)).under(given)


@contextmanager
def _measuring(
    lake: Lake, settings: Settings, readings: Mapping[str, Reading], until: datetime
) -> Iterator[tuple[DataFrame, dict[str, Measured]]]:
    """The users with their outcomes, and what is known of each experiment before those are summed."""
    widest = [Scope(name, each.start or EPOCH, min(each.end or until, until)) for name, each in readings.items()]
    pages, exclusions = lake.read(SERVED).where(_spanning(widest)), read_exclusions(lake)
    with ExitStack() as cached:
        exposed = exposures(pages, lake.read(ASSIGNMENTS), scope_frame(lake.spark, widest))
        exposed = without_pending(lake, exposed)
        cached.callback(exposed.persist().unpersist)
        found = _arms_found(exposed)
        first = min((row.first or 0 for rows in found.values() for row in rows), default=0)
        log = read_log(lake, exclusions=exclusions)
        log_end = _log_end(log, EPOCH + first * _TICK, until)
        settled = [_settled(each, readings[each.experiment], found, log_end, settings) for each in widest]
        scopes = [scope for scope, _ in settled]
        busy = [scope for scope in scopes if scope.experiment in found]
        events = _with_page_scenes(log.where(_spanning(busy, VIEW_GAP)), pages, busy)
        if (owners := _owners(lake)) is not None:
            cached.callback(owners.persist().unpersist)
            exposed, events = merge_aliases(exposed, owners), merge_aliases(events, owners)
        frame = scope_frame(lake.spark, scopes)
        gaps = [(each.start, each.end) for each in exclusions if each.condition is None]
        conversions = settings.stream.counters.conversions
        users = outcomes(entries(exposed, frame), events, frame, conversions, settings.reports, gaps)
        yield users, {scope.experiment: measured for scope, measured in settled}


def _spanning(scopes: Sequence[Scope], lead: timedelta = timedelta()) -> Column:
    if not scopes:
        return F.lit(False)
    return between("time", min(each.start for each in scopes) - lead, max(each.end for each in scopes))


def _arms_found(exposed: DataFrame) -> dict[str, list[Row]]:
    """Per experiment. Times are in microseconds, since `collect` gives a timestamp in this process's zone."""
    arms = exposed.groupBy("experiment", "arm", "imported", "forced").agg(
        F.unix_micros(F.min("time")).alias("first"),
        F.unix_micros(F.max("last")).alias("last"),
        F.count_if(F.col("time").isNull()).alias("undated"),
    )
    found: dict[str, list[Row]] = {}
    for row in arms.collect():
        found.setdefault(row.experiment, []).append(row)
    return found


def _log_end(log: DataFrame, since: datetime, until: datetime) -> datetime:
    """An export ends at its last event, however long ago that was."""
    [(last,)] = log.where(between("time", since, until)).agg(F.unix_micros(F.max("time"))).collect()
    return since if last is None else EPOCH + (last + 1) * _TICK


def _settled(
    widest: Scope, reading: Reading, found: Mapping[str, list[Row]], log_end: datetime, settings: Settings
) -> tuple[Scope, Measured]:
    """An experiment's period, and which of its arms take their users from imports."""
    name = widest.experiment
    if not (rows := found.get(name)):
        return widest, Measured()
    imported = {row.arm for row in rows if row.imported}
    counted = [row for row in rows if row.imported or not (row.forced or row.arm in imported)]
    start = reading.start or min((EPOCH + row.first * _TICK for row in counted if row.first is not None), default=None)
    end, last = min(widest.end, log_end), EPOCH + max(row.last or 0 for row in counted or rows) * _TICK
    # What users do once it is out of the config says nothing of its arms.
    is_running = name in settings.experiments and settings.experiments[name].shares
    has_ended = not (is_running or imported or reading.end)
    if has_ended:
        end = min(end, last + VIEW_GAP)
    end = max(end, start or EPOCH)
    has_served_arms = not imported or any(not row.imported for row in counted)
    measured = Measured(
        imported=imported,
        undated=sum(row.undated for row in rows),
        has_ended=has_ended,
        outlasts_log=last > log_end + timedelta(days=1),
        start=start.timestamp() if start else None,
        end=end.timestamp(),
    )
    return Scope(name, start or EPOCH, end, reading.scenes, sorted(imported), has_served_arms), measured


def _with_page_scenes(events: DataFrame, pages: DataFrame, scopes: Sequence[Scope]) -> DataFrame:
    if not any(each.scenes and not each.imported_arms for each in scopes):
        return events.withColumn("page_scene", F.lit(None).cast("string"))
    scenes = pages.where(_spanning(scopes, VIEW_GAP)).groupBy("request_id").agg(F.min("scene").alias("page_scene"))
    return events.join(scenes, "request_id", "left")


def _owners(lake: Lake) -> DataFrame | None:
    claims = lake.read(USERS).where(F.size("aliases") > 0)
    return None if claims.isEmpty() else alias_owners(claims)
