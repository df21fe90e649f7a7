"""The table `erasures`, and how readers and writers of the other tables leave out the people whom it names."""

import time
from collections.abc import Collection

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.frames import first_per
from freshfeed.lake import ERASURES, USERS, Lake, Table
from freshfeed.state.tombstones import DIGEST_LENGTH, Tombstone

_OF_NOBODY = ("items", "labels", "edits")  # kinds of quarantine rows
_QUOTED = r'"(?:[^"\\]++|\\.)*+"'


def digest(ids: Column) -> Column:
    """As `digest_of`."""
    return F.substring(F.sha2(ids, 256), 1, DIGEST_LENGTH)


def among(ids: Column, digests: Collection[str]) -> Column:
    """Never null. Delta keeps a deletion's condition in its log, so it must not name the ids."""
    return digest(ids).isin(*sorted(digests)).eqNullSafe(True)


def pending(lake: Lake) -> list[Tombstone]:
    """Those whom some version of some table may still hold."""
    if not lake.exists(ERASURES):
        return []
    return [Tombstone(*row) for row in lake.read(ERASURES).where(F.col("done").isNull()).collect()]


def last_sweep(lake: Lake) -> float:
    """A version of a table from before this Unix time may have lost files to an erasure."""
    if not lake.exists(ERASURES):
        return 0
    return float(lake.read(ERASURES).where(F.col("due") <= time.time()).agg(F.max("deleted")).collect()[0][0] or 0)


def store_tombstones(lake: Lake, rows: DataFrame) -> None:
    """Add those that are missing. Hold the archive's turn."""
    whole = ERASURES.conform(rows).dropna(subset=["key", "asked"])
    once = first_per(whole, ["digest"], [F.col("asked")])
    lake.append(ERASURES, once.join(lake.read(ERASURES), "digest", "left_anti"))


def without_pending(lake: Lake, rows: DataFrame, table: Table | None = None) -> DataFrame:
    """For a reader of stored rows with a `user_id`. It costs nothing per row while no erasure is pending."""
    if not (digests := [each.digest for each in pending(lake)]):
        return rows
    rows = rows.where(~among(F.col("user_id"), digests))
    return without_aliases(rows, digests) if table is USERS else rows


def without_aliases(users: DataFrame, digests: Collection[str]) -> DataFrame:
    return users.withColumn("aliases", F.filter("aliases", lambda alias: ~among(alias, digests)))


def quarantined_ids() -> Column:
    """Whom a row of the quarantine may be about: its `user_id`, or, if it has none to read, any of its values."""
    record = F.col("record")
    named, aliases = (F.get_json_object(record, f"$.{name}") for name in ("user_id", "aliases"))
    return (
        F.when(F.col("kind").isin(*_OF_NOBODY), F.array().cast("array<string>"))
        .when(~named.rlike(r"^[\[{]"), F.array_append(_values(aliases), named))
        .otherwise(F.array_append(_values(record), named))
    )


def _values(text: Column) -> Column:
    """Of text that may be JSON, a delimited line, or a piece of either."""
    text = F.coalesce(text, F.lit(""))
    strings = F.transform(
        F.regexp_extract_all(text, F.lit(_QUOTED), F.lit(0)),
        lambda each: F.get_json_object(F.concat(F.lit('{"v":'), each, F.lit("}")), "$.v"),
    )
    fields = F.transform(F.split(text, r"[,;|\t]"), lambda each: F.btrim(each, F.lit(' "\r\n')))
    return F.concat(strings, fields, F.split(text, r'[\s,;|:"\[\]{}]+'))


class Barrier:
    """For a writer of rows that come from outside or from an old version. It knows all who were ever forgotten."""

    def __init__(self, lake: Lake, more: Collection[str] = ()) -> None:
        """`more` are digests that the table may not have yet."""
        self._digests = lake.read(ERASURES).select(F.col("digest").alias("_digest")) if lake.exists(ERASURES) else None
        if more:
            given = lake.spark.createDataFrame(pa.table({"_digest": sorted(more)}))
            self._digests = given if self._digests is None else self._digests.union(given)

    def rows(self, rows: DataFrame, ids: Column | None = None) -> DataFrame:
        """By default, by their `user_id`."""
        return (
            rows if self._digests is None else self._join(rows, F.col("user_id") if ids is None else ids, "left_anti")
        )

    def users(self, rows: DataFrame) -> DataFrame:
        """Nor can anyone claim a forgotten id as an alias."""
        if self._digests is None or "aliases" not in rows.columns:
            return self.rows(rows)
        claimed = self._join(rows.select(F.explode("aliases").alias("alias")), F.col("alias"), "left_semi")
        digests = [each for (each,) in claimed.select(digest(F.col("alias"))).distinct().collect()]
        return self.rows(without_aliases(rows, digests) if digests else rows)

    def quarantine(self, rows: DataFrame) -> DataFrame:
        if self._digests is None:
            return rows
        named = rows.select("kind", "record", F.explode(quarantined_ids()).alias("id"))
        theirs = self._join(named, F.col("id"), "left_semi").select("kind", "record").toDF("_kind", "_record")
        return rows.join(
            theirs, F.col("kind").eqNullSafe(F.col("_kind")) & (F.col("record") == F.col("_record")), "left_anti"
        )

    def _join(self, rows: DataFrame, ids: Column, how: str) -> DataFrame:
        assert self._digests is not None
        return rows.join(self._digests, digest(ids) == F.col("_digest"), how)
