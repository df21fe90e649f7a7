"""What the monitoring check reads: the recent window, and the same hours of earlier days. Day 0 is the recent one."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from functools import reduce
from operator import or_
from typing import NamedTuple

from pyspark.sql import Column as SparkColumn
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.exclusions import read_log
from freshfeed.batch.labelling import read_samples
from freshfeed.batch.sample_slice import between
from freshfeed.config import Settings
from freshfeed.lake import DAY_SECONDS, SERVED, Lake
from freshfeed.models.columns import Column
from freshfeed.models.samples import Samples
from freshfeed.monitoring.measures import PAGES
from freshfeed.monitoring.report import Clicks
from freshfeed.training.arrays import fact_columns, samples_of

READ_PER_DRAWN = 10
PAGE_AGE = timedelta(hours=3)  # how long before the window a click's page is looked for
_TICK, _DAY_MINUTES = timedelta(microseconds=1), 1440


class Drawn(NamedTuple):
    by_day: list[Samples]  # of the shortest window length, so that no item is there twice
    recent: Samples  # of all lengths


class Windows:
    def __init__(self, lake: Lake, settings: Settings, end: datetime) -> None:
        self._lake, self._config, self._objectives, self._end = (
            lake,
            settings.monitoring,
            settings.trained_objectives,
            end,
        )
        self._days = range(self._config.days + 1)
        self._length = timedelta(minutes=self._config.window_minutes)
        self._events = read_log(lake)
        self._pages = lake.read(SERVED)

    def counts(self) -> list[Counter[str]]:
        """Per day, of each event type and of the pages."""
        events = self._events.where(self._in("time", self._days)).select("time", "type")
        pages = self._pages.where(self._in("time", self._days)).select("time", F.lit(PAGES).alias("type"))
        counts: list[Counter[str]] = [Counter() for _ in self._days]
        for day, name, count in events.unionByName(pages).groupBy(self._day("time"), "type").count().collect():
            counts[day][name] = count
        return counts

    def clicks(self, count: int) -> Clicks:
        """Of the recent window, which has `count`. Those of one page are drawn together."""
        if not count:
            return Clicks()
        clicks = self._events.where(
            self._in("time", [0]) & (F.col("type") == "click") & F.col("request_id").isNotNull()
        )
        is_drawn = _is_drawn(self._config.max_samples / count, "request_id")
        # A device's clock may be behind, so its page may seem to come later.
        pages = self._pages.where(between("time", self._end - self._length - PAGE_AGE) & is_drawn)
        known = pages.select("request_id", F.lit(True).alias("is_known")).distinct()
        marked = clicks.where(is_drawn).select("request_id").join(known, "request_id", "left")
        [(named, found)] = marked.agg(F.count("*"), F.count("is_known")).collect()
        return Clicks(named=named, orphans=named - found)

    def samples(self, columns: Sequence[Column]) -> Drawn:
        """About `max_samples` at most, per day and window length."""
        objectives, day = list(self._objectives), self._day("closed")
        shortest = min((each.window_minutes for each in self._objectives.values()), default=0)
        is_wanted = self._in("closed", self._days) & ((F.col("window_minutes") == shortest) | (day == 0))
        rows = read_samples(self._lake).where(is_wanted)
        drawn = rows.where(self._draw(rows)).withColumn("visitor", F.coalesce("user_id", "request_id"))
        facts = fact_columns(objectives, "visitor")
        table = drawn.select(day, "window_minutes", "layout", "features", *facts).toArrow()
        samples, days = samples_of(table, columns, objectives), table["days_ago"].to_numpy()
        is_shortest = table["window_minutes"].to_numpy() == shortest
        return Drawn([samples.take(is_shortest & (days == each)) for each in self._days], samples.take(days == 0))

    def _draw(self, rows: DataFrame) -> SparkColumn:
        """Parquet skips rows by time but not by hash, so of a full window only the last minutes are read."""
        most, ago = self._config.max_samples, F.floor(self._before_end("closed") / 60e6)
        counts: Counter[tuple[int, float]] = Counter()
        oldest = {}
        for minutes_ago, length, count in sorted(rows.groupBy(ago, "window_minutes").count().collect()):
            if counts[window := (minutes_ago // _DAY_MINUTES, length)] < READ_PER_DRAWN * most:
                counts[window] += count
                oldest[window] = minutes_ago
        chosen = [
            between(
                "closed", self._end - timedelta(minutes=oldest[day, length] + 1) + _TICK, self._end - timedelta(day)
            )
            & (F.col("window_minutes") == length)
            & _is_drawn(most / count, "request_id", "item_id")
            for (day, length), count in counts.items()
        ]
        return reduce(or_, chosen, F.lit(False))

    def _in(self, column: str, days: Sequence[int]) -> SparkColumn:
        ends = [self._end - timedelta(days=day) for day in days]
        return reduce(or_, [between(column, end - self._length + _TICK, end) for end in ends])

    def _before_end(self, column: str) -> SparkColumn:
        """In microseconds."""
        return F.unix_micros(F.lit(self._end)) - F.unix_micros(column)

    def _day(self, column: str) -> SparkColumn:
        return F.floor(self._before_end(column) / (DAY_SECONDS * 10**6)).alias("days_ago")


def _is_drawn(share: float, *key: str) -> SparkColumn:
    """By a hash, so that consecutive checks agree. It is salted, since negatives were kept by the same key."""
    return F.pmod(F.xxhash64(F.lit("monitoring"), *key), F.lit(2**32)) < share * 2**32
