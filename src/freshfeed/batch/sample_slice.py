"""One slice of samples: the windows of one length that closed between two times, from as little input as will do."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import datetime, timedelta

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.exclusions import read_log
from freshfeed.config import Settings
from freshfeed.frames import utc_day
from freshfeed.lake import ITEMS, SAMPLES, SERVED, SERVED_FEATURES, Lake
from freshfeed.training.join import KEY, labelled, scene_key

MOST_BROADCAST = 1_000_000  # pages


def between(column: str, first: datetime, last: datetime | None = None) -> Column:
    """Both ends included, in a table whose `day` is that column's. The times are in UTC."""
    since = (F.col("day") >= first.date()) & (F.col(column) >= first)
    return since & (F.col("day") <= last.date()) & (F.col(column) <= last) if last else since


@dataclass(frozen=True)
class Slice:
    """The windows of this length that closed from `since` to `until`, both included."""

    minutes: float
    since: datetime
    until: datetime

    @property
    def starts(self) -> tuple[datetime, datetime]:
        length = timedelta(minutes=self.minutes)
        return self.since - length, self.until - length


@contextmanager
def new_samples(
    lake: Lake, settings: Settings, wanted: Slice, reporting: Mapping[str, float]
) -> Iterator[DataFrame | None]:
    """The slice's samples that the table lacks, with their features. None if no logged page can have any."""
    late = timedelta(minutes=settings.samples.late_minutes)
    first_page, last_page = wanted.starts[0] - late, wanted.starts[1]
    pages = lake.read(SERVED).where(between("time", first_page, wanted.until))
    events = read_log(lake).where(between("time", first_page - late, wanted.until))
    logged = lake.read(SERVED_FEATURES).where(between("time", first_page, last_page))

    # A window starts at its page or at one of its events, and few of the pages in range have either in the slice.
    starting = F.col("time").between(*wanted.starts)
    opening = pages.where((starting | _may_own(events.where(starting))) & _in(logged, "request_id"))
    with ExitStack() as cached:

        def kept(rows: DataFrame) -> DataFrame:
            cached.callback(rows.persist().unpersist)
            return rows

        chosen = kept(opening.select("request_id", "user_id", scene_key(F.col("scene")).alias("scene")))
        sizes = dict(tuple(row) for row in chosen.groupBy("scene").count().collect())
        if not sizes:
            yield None
            return
        chosen = F.broadcast(chosen) if sum(sizes.values()) <= MOST_BROADCAST else chosen
        joined = chosen
        if unknown := [scene for scene in sizes if scene not in reporting]:  # any page may hold its first impression
            shown = pages.where(scene_key(F.col("scene")).isin(unknown))
            shown = shown.where(_may_own(events.where(F.col("type") == "impression")))
            joined = kept(chosen.unionByName(shown.select(chosen.columns)))
            joined.count()  # Spark then knows whether it is small

        is_unnamed = F.col("request_id").isNull()
        events = kept(events.where(_in(joined, "request_id") | (is_unnamed & _in(joined, "user_id"))))
        events.count()
        # An event that names no request may belong to any page of its user, even one that gives no sample.
        pages = pages.where(_in(joined, "request_id") | _in(events.where(is_unnamed), "user_id"))
        objectives = {
            name: each for name, each in settings.trained_objectives.items() if each.window_minutes == wanted.minutes
        }
        samples = labelled(_per_item(pages), events, lake.read(ITEMS), settings, objectives, reporting)
        is_learnt_from = F.col("slot").isNull() & (F.col("position") <= settings.samples.max_position)
        samples = samples.where(is_learnt_from & F.col("closed").between(wanted.since, wanted.until))
        # A late event, or an exclusion, may have moved a window since it was labelled.
        stored = lake.read(SAMPLES).where(between("closed", wanted.since - late) & _in(chosen, "request_id"))
        new = _with_features(samples.join(stored, KEY, "left_anti"), logged.where(_in(chosen, "request_id")))
        yield new.withColumn("day", utc_day(F.col("closed")))


def _in(rows: DataFrame, column: str) -> Column:
    return F.col(column).isin(rows.select(column))


def _may_own(events: DataFrame) -> Column:
    """Whether any of these events may belong to a page."""
    return _in(events, "request_id") | _in(events.where(F.col("request_id").isNull()), "user_id")


def _per_item(pages: DataFrame) -> DataFrame:
    return pages.select("*", F.col("time").alias("page_time"), F.inline("items")).drop("items")


def _with_features(samples: DataFrame, logged: DataFrame) -> DataFrame:
    matrices = logged.select("request_id", F.col("time").alias("page_time"), "layout", "item_ids", "values")
    row = F.array_position("item_ids", F.col("item_id")).cast("int")
    width = (F.length("values") / F.size("item_ids")).cast("int")
    found = samples.join(matrices, ["request_id", "page_time"]).where(row > 0)
    return found.withColumn("features", F.substring("values", (row - 1) * width + 1, width))
