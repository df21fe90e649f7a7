"""One night's run: its day, and one view of the log that all its jobs share."""

import secrets
import time
from collections.abc import Collection
from datetime import date, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.exclusions import read_exclusions, read_log
from freshfeed.batch.forgotten import last_sweep, without_pending
from freshfeed.batch.versions import Stamp, pins
from freshfeed.batch.view import View, continued, newest_version
from freshfeed.config import Feedback, Settings
from freshfeed.errors import FreshfeedError
from freshfeed.lake import ARCHIVED, EVENTS, FEEDBACK, ITEMS, LABELS, PUBLISHED, QUARANTINE, SERVED, USERS, Lake, Table
from freshfeed.profiles import alias_owners, with_min_rating

if TYPE_CHECKING:
    from freshfeed.lists.every import Vectors

PINNED = [EVENTS, ITEMS, USERS, SERVED, LABELS, QUARANTINE]
# Trailing days are stragglers while each is this small beside a typical day, and all of them beside the log.
STRAGGLER_DAY, STRAGGLER_TAIL = 0.02, 0.01


class RefusedError(FreshfeedError):
    """From the data check or the quality gate. No retry mends it."""

    def __init__(self, cause: str, live: Stamp) -> None:
        outcome = f"Version {live['version']} stays live" if live else "Nothing was published"
        super().__init__(f"{cause} {outcome}; give --force to go on all the same.")
        self.cause = cause


class OvertakenError(FreshfeedError):
    """The run of a later day has begun, which leaves this one nothing to do."""


class Present:
    """The catalogue, the users and the exclusions, as one job sees them throughout."""

    def __init__(self, spark: SparkSession, settings: Settings) -> None:
        self.settings = settings
        self.lake = Lake(spark, settings)
        self._exclusions = read_exclusions(self.lake)
        self.exclusion_ids = [each.id for each in self._exclusions]
        self._versions = self._look()
        self.items_version = self._versions[ITEMS.name]
        self.items, self.users = self.seen(ITEMS), without_pending(self.lake, self.seen(USERS), USERS)

    def _look(self) -> dict[str, int]:
        return pins(self.lake, [ITEMS, USERS])

    def seen(self, table: Table) -> DataFrame:
        return self.lake.read(table, self._versions[table.name])

    def log(self, version: int | None = None) -> DataFrame:
        return read_log(self.lake, version, self._exclusions)

    @cached_property
    def owners(self) -> DataFrame:
        return owners_of(self.users)


class Night(Present):
    """`day` defaults to the log's last day of real traffic. `jobs` are those that this session runs.

    Where they go on from the jobs of an earlier session, the night has that session's day and view of the lake.
    """

    view: View
    is_continued: bool

    def __init__(
        self, spark: SparkSession, settings: Settings, day: date | None = None, jobs: Collection[str] = ()
    ) -> None:
        self.jobs, self.is_day_given, self._given_day = jobs, day is not None, day
        self.vectors: Vectors | None = None  # from the job `vectors` to the job `lists`
        super().__init__(spark, settings)
        self.events_version = self._versions[EVENTS.name]
        log = self.log(self.events_version)
        counts = events_per_day(log)
        if not counts and self.exclusion_ids:
            raise FreshfeedError("The log has no events that are not excluded. See `freshfeed exclude --list`.")
        if not counts:
            raise FreshfeedError("The log has no events. Import some with `freshfeed import events FILE`.")
        self.day = date.fromisoformat(self.view.day) if self.is_continued else day or last_real_day(counts)
        self.view = self.view._replace(day=self.day.isoformat())
        self.counts = {each: count for each, count in counts.items() if each <= self.day}
        if not self.counts:
            raise FreshfeedError(
                f"The log has no events up to {self.day}; it runs from {min(counts)} to {max(counts)}."
            )
        self.later_events = sum(counts.values()) - sum(self.counts.values())
        self.events = log.where(F.col("day") <= self.day)

    def _look(self) -> dict[str, int]:
        lake, published = self.lake, self.lake.stamp(PUBLISHED)
        self._feedback_at_start = lake.stamp(FEEDBACK)
        earlier = continued(lake, published, self.exclusion_ids, self.jobs, self._given_day) if self.jobs else None
        self.is_continued = earlier is not None
        self.view = earlier or View(
            secrets.token_hex(8),
            day="",  # known once the log is counted
            at=time.time(),
            after=newest_version(published),
            exclusions=self.exclusion_ids,
            archived=lake.stamp(ARCHIVED),  # asked first, so that the tables hold all of it
            swept=last_sweep(lake),
            tables=pins(lake, PINNED),
        )
        return self.view.tables

    @cached_property
    def window(self) -> DataFrame:
        """The events that feedback is made of."""
        days = self.settings.feedback.window_days
        return self.events.where(F.col("day") > self.day - timedelta(days=days)) if days else self.events

    @cached_property
    def feedback_config(self) -> Feedback:
        return with_min_rating(self.window, self.settings.feedback)

    def write(self, table: Table, rows: DataFrame, **notes: Any) -> None:
        # Sessions take turns, but machines that share neither a home nor Kafka have no lock.
        if (built := self.lake.stamp(FEEDBACK)) != self._feedback_at_start and built["day"] > self.day.isoformat():
            raise OvertakenError(f"The night of {built['day']} has begun, so that of {self.day} stops here.")
        self.lake.replace(table, rows, {"day": self.day.isoformat(), **notes})

    def read(self, table: Table, made_by: str) -> DataFrame:
        """A table that an earlier job of this night wrote."""
        if self.lake.stamp(table).get("day") != self.day.isoformat():
            raise FreshfeedError(f"The table {table.name} is not built for {self.day}. Run the {made_by} job first.")
        return self.lake.read(table)


def owners_of(users: DataFrame) -> DataFrame:
    """Most lakes have no aliases. Saying so in the plan lets Spark drop every join with them."""
    owners = alias_owners(users)
    return owners.where(F.lit(False)) if users.where(F.size("aliases") > 0).isEmpty() else owners


def events_per_day(events: DataFrame) -> dict[date, int]:
    """Reads file footers only, unless there are exclusions."""
    return {row.day: row["count"] for row in events.groupBy("day").count().collect()}


def last_real_day(counts: dict[date, int]) -> date:
    sizes = np.sort(list(counts.values()))
    typical = sizes[np.searchsorted(np.cumsum(sizes), sizes.sum() / 2)]  # the day of the median event
    tail = 0
    for day in sorted(counts, reverse=True):
        tail += counts[day]
        if counts[day] >= STRAGGLER_DAY * typical or tail >= STRAGGLER_TAIL * sizes.sum():
            break
    return day
