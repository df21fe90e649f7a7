"""Importing: validate rows, set the bad ones aside, and store the rest, so that a second import changes nothing."""

from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.forgotten import Barrier
from freshfeed.batch.serving_tables import refresh_pool
from freshfeed.batch.shelves import refresh_items
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.events import ASSIGNMENTS, EVENTS, ITEMS, KINDS, LABELS, USERS, Kind
from freshfeed.frames import union_all
from freshfeed.ingest.assignments import store_assignments
from freshfeed.ingest.files import Staged
from freshfeed.ingest.labels import store_labels
from freshfeed.ingest.messages import composed
from freshfeed.ingest.records import expand_flags, keyed, merge_fields, new_events, sample_users
from freshfeed.ingest.tables import FIRST_DAY, read_input
from freshfeed.ingest.validation import validate
from freshfeed.lake import PUBLISHED, QUARANTINE, RECORDS, Lake
from freshfeed.services.redis_server import open_store, save

REASONS_SHOWN = 20
EXAMPLE_LENGTH = 300


@dataclass
class Summary:
    """What an import found. `stored` counts new events, or the items or users that were written."""

    mapping: dict[str, str]
    rows: int = 0
    rejected: int = 0
    stored: int = 0
    reasons: Counter[str] = field(default_factory=Counter)
    examples: dict[str, str] = field(default_factory=dict)
    first_time: datetime | None = None
    last_time: datetime | None = None

    def add(self, other: "Summary") -> None:
        self.rows += other.rows
        self.rejected += other.rejected
        self.stored += other.stored
        self.reasons += other.reasons
        self.examples = other.examples | self.examples
        times = [time for time in (self.first_time, self.last_time, other.first_time, other.last_time) if time]
        self.first_time, self.last_time = min(times, default=None), max(times, default=None)

    def require_a_good_row(self) -> None:
        if not self.rows:
            raise FreshfeedError("There are no rows to read.")
        if self.rejected == self.rows:
            [(reason, count)] = self.reasons.most_common(1)
            mapping = ", ".join(f"{name}={column}" for name, column in self.mapping.items())
            raise FreshfeedError(
                f"No row is valid. In {count:,} of {self.rows:,}: {reason}, as in {self.examples[reason]}. "
                f"The mapping was {mapping}."
            )


def read_staged(spark: SparkSession, staged: Staged) -> DataFrame:
    return union_all(spark.read.parquet(f"file:{file}") for file in staged.files)


def accepted(rows: DataFrame) -> DataFrame:
    return rows.where(F.col("reason").isNull()).drop("given", "reason", "record")


def rejected(rows: DataFrame, kind: Kind) -> DataFrame:
    """The bad rows, as the quarantine holds them."""
    bad = rows.where(F.col("reason").isNotNull())
    return QUARANTINE.conform(bad.withColumns({"kind": F.lit(kind.name), "source": F.col("_source")}))


class Importer:
    """Imports into the lake; with `dry_run`, only reports. `sample` keeps that share of the users."""

    def __init__(
        self, spark: SparkSession, settings: Settings, sample: float | None = None, dry_run: bool = False
    ) -> None:
        self.spark, self.settings, self.sample, self.dry_run = spark, settings, sample, dry_run
        self.lake = Lake(spark, settings)

    def files(self, staged: Staged, kind: Kind) -> Summary:
        rows, summary = self.check(read_staged(self.spark, staged), kind, staged.mapping)
        summary.require_a_good_row()
        self._keep(rows, kind, summary)
        return summary

    def input(self, name: str, first: date | None = None, last: date | None = None, say: Say = print) -> Summary:
        """Import a configured input. Events come a day at a time; rows with no readable day are in every run."""
        config = self.settings.inputs[name]
        kind = KINDS[config.kind]
        raw, mapping = read_input(self.spark, name, config, kind, self.settings.feedback.weights)
        parts = {name: raw}
        if kind is EVENTS:
            wanted = F.col("_day").between(first or FIRST_DAY, last or date.max) | F.col("_day").isNull()
            days = [day for (day,) in raw.where(wanted).select("_day").distinct().sort("_day").collect()]
            parts = {f"{name}, {day or 'no day'}": raw.where(F.col("_day").eqNullSafe(day)) for day in days}
        total = Summary(mapping)
        for label, part in parts.items():
            say(f"Reading {label}")
            rows, summary = self.check(composed(part, kind), kind, mapping)
            self._keep(rows, kind, summary)
            total.add(summary)
        return total

    def valid_rows(self, raw: DataFrame, kind: Kind, mapping: dict[str, str], say: Say) -> DataFrame:
        """The rows that an import would accept, without storing them."""
        rows, summary = self.check(raw, kind, mapping)
        summary.require_a_good_row()
        for reason, count in summary.reasons.items():
            say(f"Left out {count:,} rows: {reason}, as in {summary.examples[reason]}")
        return expand_flags(accepted(rows))

    def check(self, raw: DataFrame, kind: Kind, mapping: dict[str, str]) -> tuple[DataFrame, Summary]:
        """The validated rows, good and bad, and their summary."""
        rows = validate(raw, kind, self.settings.feedback.weights, datetime.now(UTC))
        if self.sample is not None and kind.key == "user_id":
            rows = sample_users(rows, self.sample)
        time = F.unix_seconds("time") if "time" in kind.forms else F.lit(None).cast("long")
        seconds = F.when(F.col("reason").isNull(), time)
        count, bad, *span = rows.agg(F.count("*"), F.count("reason"), F.min(seconds), F.max(seconds)).collect()[0]
        summary = Summary(mapping, count, bad)
        if span[0] is not None:
            summary.first_time, summary.last_time = (datetime.fromtimestamp(each, UTC) for each in span)
        if bad:
            example = F.min(F.substring("record", 1, EXAMPLE_LENGTH))
            reasons = rows.where(F.col("reason").isNotNull()).groupBy("reason").agg(F.count("*").alias("rows"), example)
            for reason, count, record in reasons.sort(F.desc("rows"), "reason").limit(REASONS_SHOWN).collect():
                summary.reasons[reason], summary.examples[reason] = count, record
        return rows, summary

    def store(self, good: DataFrame, kind: Kind, summary: Summary) -> int:
        """Store accepted rows in one commit, but none of a forgotten user. Returns what `Summary.stored` counts."""
        if kind.key == "user_id":
            barrier = Barrier(self.lake)
            good = barrier.users(good) if kind is USERS else barrier.rows(good)
        if kind is ASSIGNMENTS:
            return store_assignments(self.lake, good)
        if kind is LABELS:
            return store_labels(self.lake, good)
        return self._store_events(good, summary) if kind is EVENTS else self._merge(good, kind)

    def quarantine(self, bad: DataFrame) -> None:
        self.lake.append(QUARANTINE, Barrier(self.lake).quarantine(bad).exceptAll(self.lake.read(QUARANTINE)))

    def _keep(self, rows: DataFrame, kind: Kind, summary: Summary) -> None:
        """Two commits, each of what is still missing, so an import that died between them is simply run again."""
        if self.dry_run:
            return
        if summary.rejected:
            self.quarantine(rejected(rows, kind))
        if summary.rejected < summary.rows:
            summary.stored = self.store(accepted(rows), kind, summary)
            if kind is ITEMS:
                self._announce(accepted(rows))

    def _store_events(self, rows: DataFrame, summary: Summary) -> int:
        assert summary.first_time
        assert summary.last_time
        table = RECORDS[EVENTS.name]
        # A resent `event_id` may carry a slightly different time, and so a neighbouring day.
        margin = timedelta(days=1)
        nearby = F.col("day").between(summary.first_time.date() - margin, summary.last_time.date() + margin)
        return self.lake.append(table, new_events(keyed(expand_flags(rows)), self.lake.read(table).where(nearby)))

    def _merge(self, rows: DataFrame, kind: Kind) -> int:
        table = RECORDS[kind.name]
        return self.lake.upsert(table, merge_fields(self.lake.read(table), rows, kind), kind.key)

    def _announce(self, items: DataFrame) -> None:
        """A takedown cannot wait for the night. Items that came through the API have been announced by it."""
        if self.lake.stamp(PUBLISHED):
            store = open_store(self.settings)
            if live := store.live():
                refresh_items(self.lake, store, live.version, only=items.select("item_id"))
                save(store, self.settings)
        refresh_pool(self.lake, self.settings)
