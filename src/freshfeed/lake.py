"""The Delta tables, each declared once, and the one way to read and write them."""

import json
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import wraps
from typing import Any, Concatenate, ParamSpec, TypeVar

from delta.tables import DeltaTable
from pyspark.sql import Column, DataFrame, Observation, SparkSession
from pyspark.sql import functions as F
from pyspark.sql.types import StructType

from freshfeed import events, lake_format
from freshfeed.config import Settings
from freshfeed.lake_format import FORMAT, FORMAT_KEY, STAMP_KEY, check_format
from freshfeed.s3.writers import admit, only_writer

DAY_SECONDS = 86_400
# Rows are in no order, so minima and maxima would skip no file; they would only copy ids into the Delta log.
_NO_STATISTICS = {"delta.dataSkippingNumIndexedCols": "0"}
_FILES_KEPT, _LOG_DAYS = "delta.deletedFileRetentionDuration", 30
# The profile job reads `events` and `items` as they were on its last run, and other writers may be under way.
APPENDED_KEEP_DAYS = 7
# By default, each compaction would write the day's rows again until they fill a gigabyte.
_COMPACTING = {
    "spark.databricks.delta.optimize.minFileSize": str(8 * 2**20),
    "spark.databricks.delta.optimize.maxFileSize": str(128 * 2**20),
}
# Else even the smallest table is listed by 10,000 tasks, which takes over ten seconds.
_VACUUMING = {"spark.sql.sources.parallelPartitionDiscovery.parallelism": "16"}
# Delta refuses a version that was made longer ago than files are kept, even if it was replaced just now.
_TRAVELLING = {"spark.databricks.delta.vacuum.enforceTimeTravelWithinDeletedFileRetentionDuration": "false"}
_ONE_TRAVELLER = threading.Lock()  # threads share a session, and one must not take that setting from another


@dataclass(frozen=True)
class Table:
    name: str
    schema: str
    partition: str | None = None
    keep_days: int | None = None  # for its replaced files and its log, if not `lake.keep_days`

    def conform(self, rows: DataFrame) -> DataFrame:
        """The table's columns in order, null where `rows` has none."""
        fields = StructType.fromDDL(self.schema)
        assert isinstance(fields, StructType)
        present = set(rows.columns)
        return rows.select(
            [(F.col(f.name) if f.name in present else F.lit(None)).cast(f.dataType).alias(f.name) for f in fields]
        )

    def empty(self, spark: SparkSession) -> DataFrame:
        return self.conform(spark.range(0).where(F.lit(False)))


_RANKED = "items array<string>, scores array<float>"
_INTERESTS = "map<string,float>"

EVENTS = Table("events", f"{events.EVENTS.schema}, key long, day date", partition="day")
ITEMS = Table(lake_format.ITEMS, f"{events.ITEMS.schema}, field_times map<string,timestamp>")
USERS = Table("users", f"{events.USERS.schema}, field_times map<string,timestamp>")
QUARANTINE = Table("quarantine", "kind string, source string, reason string, record string")
FEEDBACK = Table(
    "feedback",
    "user_id string, item_id string, strength float, time timestamp, impressions long, clicks long, acted boolean",
)
LISTS = Table("lists", f"list string, item_id string, {_RANKED}")
FILES = Table(lake_format.FILES, "name string, part int, bytes binary")
NIGHT = Table("night", "day date", keep_days=1)  # its stamp: what the check saw, and which lists passed the gate
# What the job `vectors` leaves for a job `lists` in another session.
VECTOR_FILES = Table("vector_files", FILES.schema, keep_days=1)
VECTOR_LISTS = Table("vector_lists", LISTS.schema, keep_days=1)
LABELS = Table("labels", "pair string, item long, other long, item_id string, other_id string, relevant boolean")
ITEM_STATS = Table(
    "item_stats",
    "item_id string, users long, fans long, impressions long, clicks long, popularity double, last_time timestamp, "
    "recent_impressions double",
)
POPULAR = Table("popular", f"list string, key string, {_RANKED}")
PROFILE_SUMS = Table("profile_sums", "user_id string, kind string, key string, weight double, parts long")
PROFILE_ITEMS = Table("profile_items", "item_id string, first_day date")
PROFILES = Table("profiles", f"user_id string, categories {_INTERESTS}, tags {_INTERESTS}, authors {_INTERESTS}")
RECOMMENDATIONS = Table(
    "recommendations", "user_id string, rank int, item_id string, score float, source string, because string"
)
POOL = Table(
    lake_format.POOL,
    "hash long, item_id string, title string, categories array<string>, tags array<string>, author_id string, "
    "published_at timestamp, expires_at timestamp, duration_seconds double, hidden boolean, "
    "attributes map<string,string>, vectors map<string,array<float>>, field_times map<string,timestamp>, "
    "popularity double, priority double",
)
HOT_LISTS = Table(lake_format.HOT_LISTS, "list string, anchor long, items array<long>, scores array<float>")
BLOCKS = Table(lake_format.BLOCKS, "user_id string, author_id string, time timestamp")
PUBLISHED = Table(lake_format.PUBLISHED, "version string, day date, tables map<string,long>")
EDITS = Table(lake_format.EDITS, "edit_id string, time timestamp, record string")
SERVED = Table(
    "served",
    "request_id string, time timestamp, route string, user_id string, scene string, fallback boolean, "
    "degraded boolean, arms map<string,string>, versions map<string,string>, forced array<string>, "
    "items array<struct<item_id:string,position:int,score:float,source:string,because:string,slot:string>>, day date",
    partition="day",
)
SERVED_FEATURES = Table(
    "served_features",
    "request_id string, time timestamp, user_id string, layout string, item_ids array<string>, values binary, day date",
    partition="day",
    keep_days=1,
)
SAMPLES = Table(
    lake_format.SAMPLES,
    "request_id string, item_id string, window_minutes double, user_id string, time timestamp, closed timestamp, "
    "route string, scene string, position int, score float, arms map<string,string>, versions map<string,string>, "
    "shown boolean, clicked boolean, watched double, converted boolean, amount double, "
    "objectives map<string,struct<label:boolean,rate:float>>, layout string, features binary, labelled timestamp, "
    "day date",
    partition="day",
    keep_days=1,
)
ARCHIVED = Table(lake_format.ARCHIVED, "topic string, topic_id string, partition int, offset long", keep_days=1)
MODELS = Table(lake_format.MODELS, "model binary, version long", partition="version")
CHAMPION = Table(lake_format.CHAMPION, "version long", keep_days=1)
ONLINE = Table("online", "model binary", keep_days=1)
MONITORING = Table(lake_format.MONITORING, "time timestamp", keep_days=1)
ASSIGNMENTS = Table("assignments", "user_id string, experiment string, arm string, time timestamp")
REPORTS = Table(lake_format.REPORTS, "time timestamp", keep_days=1)
EXCLUSIONS = Table(
    "exclusions",
    "id string, kind string, start timestamp, end timestamp, condition string, blocks boolean, note string, "
    "added timestamp",
)
ERASURES = Table(
    lake_format.ERASURES, "digest string, key string, asked double, deleted double, due double, done double"
)
# A little at a time, by the archive.
APPENDED = (EVENTS, SERVED, SERVED_FEATURES, QUARANTINE, EDITS, ITEMS, USERS, ERASURES)
RECORDS = {table.name: table for table in (EVENTS, ITEMS, USERS)}


_P = ParamSpec("_P")
_R = TypeVar("_R")


def _writes(method: Callable[Concatenate["Lake", Table, _P], _R]) -> Callable[Concatenate["Lake", Table, _P], _R]:
    """For every method that commits to its table or deletes its files. On S3, one driver at a time may."""

    @wraps(method)
    def alone(lake: "Lake", table: Table, /, *arguments: _P.args, **named: _P.kwargs) -> _R:
        with only_writer(lake.spark, lake.settings, table.name):
            return method(lake, table, *arguments, **named)

    return alone


class Lake:
    """The tables under one URL. A table that was never written reads as empty."""

    def __init__(self, spark: SparkSession, settings: Settings) -> None:
        self.spark, self.settings = spark, settings
        admit(spark, settings)
        self._url = settings.lake_url
        self._keep_days = settings.lake.keep_days

    def path(self, table: Table) -> str:
        return f"{self._url}/{table.name}"

    def exists(self, table: Table) -> bool:
        """Every read and write asks this first, so it is also where a table of another format is refused."""
        if not DeltaTable.isDeltaTable(self.spark, self.path(table)):
            return False
        found = self.spark.read.format("delta").load(self.path(table)).schema.fields[0].metadata.get(FORMAT_KEY)
        check_format(self.path(table), found)
        return True

    def read(self, table: Table, version: int | None = None) -> DataFrame:
        """The table now, or at a version. Version -1 is the time before its first write."""
        if version == -1 or not self.exists(table):
            return table.empty(self.spark)
        reader = self.spark.read.format("delta")
        if version is None:
            return reader.load(self.path(table))
        with _ONE_TRAVELLER, self._configured(_TRAVELLING):
            return reader.option("versionAsOf", version).load(self.path(table))

    def version(self, table: Table) -> int:
        return int(self._delta(table).history(1).collect()[0].version) if self.exists(table) else -1

    def identity(self, table: Table) -> str:
        """Tells a table from one that was deleted and written anew at the same path."""
        return str(self._delta(table).detail().collect()[0]["id"])

    def stamp(self, table: Table) -> dict[str, Any]:
        """What `replace` recorded with the table's present rows."""
        return dict(json.loads(self._properties(table).get(STAMP_KEY, "{}")))

    @_writes
    def append(self, table: Table, rows: DataFrame) -> int:
        """Returns the number of rows."""
        self.exists(table)  # for its check of the format
        written = Observation()
        if table.partition:  # else each task writes a small file into each partition
            rows = rows.hint("rebalance", table.partition)
        # Unlike `writeTo`, this writer creates a table over the files of a first write that was killed.
        writer = (
            _stored(table, rows)
            .observe(written, F.count("*").alias("rows"))
            .write.format("delta")
            .option("mergeSchema", True)  # a table from an earlier release takes the columns that were added since
            .options(**_NO_STATISTICS, **(_retention(table, table.keep_days) if table.keep_days else {}))
        )
        writer.save(self.path(table), mode="append", partitionBy=table.partition)
        return int(written.get.get("rows", 0))

    @_writes
    def upsert(self, table: Table, rows: DataFrame, key: str) -> int:
        """Replace the rows with these keys, and add the others. Returns the number of rows."""
        if not self.exists(table):
            return self.append(table, rows)
        merge = self._delta(table).alias("old").merge(table.conform(rows).alias("new"), f"old.{key} = new.{key}")
        return int(merge.whenMatchedUpdateAll().whenNotMatchedInsertAll().execute().collect()[0]["num_affected_rows"])

    @_writes
    def delete(self, table: Table, condition: Column) -> None:
        self._delta(table).delete(condition)

    @_writes
    def replace(self, table: Table, rows: DataFrame, stamp: dict[str, Any]) -> None:
        """Swap in new rows and their stamp in one commit. Files of older versions go every `keep_days`.

        A table that the live version pins is left to the publish that replaces it, however long that takes to come.
        """
        now, keep_days = time.time(), table.keep_days or self._keep_days
        swept = float(self._properties(table).get("freshfeed.swept", now))
        due = now - swept > keep_days * DAY_SECONDS
        properties = _NO_STATISTICS | {
            STAMP_KEY: json.dumps(stamp),
            "freshfeed.swept": str(now if due else swept),
            **_retention(table, keep_days),
        }
        writer = _stored(table, rows).writeTo(self._sql_name(table)).using("delta")
        for name, value in properties.items():
            writer.tableProperty(name, value)
        writer.createOrReplace()
        if due and table.name not in self.stamp(PUBLISHED).get("tables", {}):
            self.vacuum(table)

    @_writes
    def vacuum(self, table: Table) -> None:
        """Delete the files that were replaced longer ago than the table keeps them."""
        if self.exists(table):
            with self._configured(_VACUUMING):
                self._delta(table).vacuum()

    def files_per_partition(self, table: Table) -> Counter[str]:
        """By the partition's value; under "" if the table has no partitions. Reads the Delta log only."""
        paths = self.read(table).inputFiles() if self.exists(table) else []
        return Counter(path.split("/")[-2].partition("=")[2] if table.partition else "" for path in paths)

    @_writes
    def compact(self, table: Table, partitions: list[str]) -> int:
        """Merge the small files of these partitions, and return how many there were."""
        wanted = _retention(table, table.keep_days or max(self._keep_days, APPENDED_KEEP_DAYS))
        # Only where it differs from Delta's default or the last time, since this commit would fail any other write.
        if self._properties(table).get(_FILES_KEPT, "interval 7 days") != wanted[_FILES_KEPT]:
            pairs = ", ".join(f"'{name}' = '{value}'" for name, value in wanted.items())
            self.spark.sql(f"ALTER TABLE {self._sql_name(table)} SET TBLPROPERTIES ({pairs})")
        optimize = self._delta(table).optimize()
        if table.partition:
            optimize = optimize.where(f"{table.partition} IN ({', '.join(map(repr, partitions))})")
        with self._configured(_COMPACTING):
            return int(optimize.executeCompaction().collect()[0].metrics.numFilesRemoved)

    @contextmanager
    def _configured(self, defaults: dict[str, str]) -> Iterator[None]:
        """For settings that Delta takes from the session alone. The session's own values win, and none is left."""
        unset = [name for name in defaults if self.spark.conf.get(name, None) is None]
        for name in unset:
            self.spark.conf.set(name, defaults[name])
        try:
            yield
        finally:
            for name in unset:
                self.spark.conf.unset(name)

    def _sql_name(self, table: Table) -> str:
        return "delta.`" + self.path(table).replace("`", "``") + "`"

    def _delta(self, table: Table) -> DeltaTable:
        return DeltaTable.forPath(self.spark, self.path(table))

    def _properties(self, table: Table) -> dict[str, str]:
        # Not SHOW TBLPROPERTIES, which blanks any value that holds a word such as "url" or "token".
        return dict(self._delta(table).detail().collect()[0].properties) if self.exists(table) else {}


def _retention(table: Table, days: int) -> dict[str, str]:
    """An old version needs its part of the log as much as its files."""
    log_days = table.keep_days or max(days, _LOG_DAYS)
    return {_FILES_KEPT: f"interval {days} days", "delta.logRetentionDuration": f"interval {log_days} days"}


def _stored(table: Table, rows: DataFrame) -> DataFrame:
    """The format is stamped on the first column, where every kind of write carries it in the same commit."""
    rows = table.conform(rows)
    return rows.withMetadata(rows.columns[0], {FORMAT_KEY: FORMAT})
