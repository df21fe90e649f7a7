"""One slice of samples: the windows of one length that closed between two times, from as little input as will do."""

from collections.abc import Mapping
from contextlib import ExitStack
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


class Slice:
    """The windows of this length that closed from `since` to `until`, both included. What it caches joins `cached`."""

    def __init__(
        self, lake: Lake, settings: Settings, minutes: float, since: datetime, until: datetime, cached: ExitStack
    ) -> None:
        self._lake, self._settings, self._cached = lake, settings, cached
        self._objectives = {
            name: each for name, each in settings.trained_objectives.items() if each.window_minutes == minutes
        }
        length, late = timedelta(minutes=minutes), timedelta(minutes=settings.samples.late_minutes)
        first_page = since - length - late
        self._closes = F.col("closed").between(since, until)
        self._starts = F.col("time").between(since - length, until - length)
        self._pages = lake.read(SERVED).where(between("time", first_page, until))
        self._logged = lake.read(SERVED_FEATURES).where(between("time", first_page, until - length))
        self._events = read_log(lake).where(between("time", first_page - late, until) & F.col("item_id").isNotNull())
        # A late event, or an exclusion, may have moved a window since it was labelled.
        self._stored = lake.read(SAMPLES).where(between("closed", since - late))
        self._all_named = _unnamed(self._events).isEmpty()

    def new_samples(self, reporting: Mapping[str, float]) -> DataFrame | None:
        """Those that the table lacks, with their features. None if no logged page can have any."""
        # A window starts at its page or at one of its events, and few of the pages in range have either in the slice.
        may_start = self._starts | self._may_own(self._events.where(self._starts))
        pages = self._kept(self._pages.where(may_start & _in(self._logged, "request_id")))
        if not (sizes := dict(map(tuple, pages.groupBy(scene_key(F.col("scene"))).count().collect()))):
            return None
        ids = pages.select("request_id", "user_id")
        ids = F.broadcast(ids) if sum(sizes.values()) <= MOST_BROADCAST else ids
        if unknown := [scene for scene in sizes if scene not in reporting]:
            pages = self._with_shown_pages(pages, unknown)
        pages, events = self._with_events(pages, pages if unknown else ids)
        samples = labelled(
            _per_item(pages),
            events,
            self._lake.read(ITEMS),
            self._settings,
            self._objectives,
            reporting,
            all_named=self._all_named,
            all_reporting=not unknown,
        )
        is_learnt_from = F.col("slot").isNull() & (F.col("position") <= self._settings.samples.max_position)
        is_chosen = _in(ids, "request_id")
        new = samples.where(self._closes & is_learnt_from).join(self._stored.where(is_chosen), KEY, "left_anti")
        return _with_features(new, self._logged.where(is_chosen)).withColumn("day", utc_day(F.col("closed")))

    def _with_shown_pages(self, pages: DataFrame, scenes: list[str]) -> DataFrame:
        """Any page may hold a scene's first impression."""
        is_shown = self._may_own(self._events.where(F.col("type") == "impression"))
        shown = self._pages.where(scene_key(F.col("scene")).isin(scenes) & is_shown)
        pages = self._kept(pages.unionByName(shown.join(pages, "request_id", "left_anti")))
        pages.count()  # Spark then knows whether they are few
        return pages

    def _with_events(self, pages: DataFrame, ids: DataFrame) -> tuple[DataFrame, DataFrame]:
        """An event that names no request may belong to any page of its user, so those pages are added."""
        is_chosen = _in(ids, "request_id")
        if self._all_named:
            return pages, self._kept(self._events.where(is_chosen))
        events = self._kept(self._events.where(is_chosen | (F.col("request_id").isNull() & _in(ids, "user_id"))))
        events.count()
        return self._kept(self._pages.where(is_chosen | _in(_unnamed(events), "user_id"))), events

    def _may_own(self, events: DataFrame) -> Column:
        """Whether any of these events may belong to a page."""
        is_named = _in(events, "request_id")
        return is_named if self._all_named else is_named | _in(_unnamed(events), "user_id")

    def _kept(self, rows: DataFrame) -> DataFrame:
        self._cached.callback(rows.persist().unpersist)
        return rows


def _unnamed(events: DataFrame) -> DataFrame:
    return events.where(F.col("request_id").isNull())


def _in(rows: DataFrame, column: str) -> Column:
    return F.col(column).isin(rows.select(column))


def _per_item(pages: DataFrame) -> DataFrame:
    return pages.select("*", F.col("time").alias("page_time"), F.inline("items")).drop("items")


def _with_features(samples: DataFrame, logged: DataFrame) -> DataFrame:
    matrices = logged.select("request_id", F.col("time").alias("page_time"), "layout", "item_ids", "values")
    row = F.array_position("item_ids", F.col("item_id")).cast("int")
    width = (F.length("values") / F.size("item_ids")).cast("int")
    found = samples.join(matrices, ["request_id", "page_time"]).where(row > 0)
    return found.withColumn("features", F.substring("values", (row - 1) * width + 1, width))
