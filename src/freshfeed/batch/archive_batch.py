"""Writing one batch of messages to Delta. Each write adds only what is missing, so any batch may be written again."""

from collections.abc import Collection
from contextlib import ExitStack

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.forgotten import Barrier, store_tombstones
from freshfeed.batch.importing import Importer, Summary, accepted, rejected
from freshfeed.events import KINDS, Kind
from freshfeed.frames import first_per, union_all, utc_day
from freshfeed.ingest import messages
from freshfeed.ingest.messages import EDITS, ERASURES, FEATURES, PAGES
from freshfeed.lake import EDITS as EDITS_TABLE
from freshfeed.lake import SERVED, SERVED_FEATURES, Lake, Table

_PER_PAGE = {PAGES: SERVED, FEATURES: SERVED_FEATURES}
# Erasures come first, so that they bar the rest of their batch.
_VALIDATED = (ERASURES, KINDS["items"], KINDS["users"], EDITS, KINDS["events"], *_PER_PAGE)
_QUARANTINED = {"rejects": messages.refused, messages.UNKNOWN: messages.unknown}


def write_batch(importer: Importer, batch: DataFrame, kinds: Collection[str]) -> None:
    """`kinds` are those that the labelled batch holds; the others cost nothing."""

    def of(kind: str) -> DataFrame:
        return batch.where(F.col("kind") == kind)

    bad = [rows_of(of(name)) for name, rows_of in _QUARANTINED.items() if name in kinds]
    with ExitStack() as cached:
        for kind in (kind for kind in _VALIDATED if kind.name in kinds):
            table = _PER_PAGE.get(kind)
            raw = messages.pages(of(kind.name), table) if table else messages.records(of(kind.name), kind)
            cached.callback(raw.persist().unpersist)  # so that the JSON is parsed once
            rows, summary = importer.check(messages.composed(raw, kind), kind, {})
            if summary.rejected:
                bad.append(rejected(rows, kind))
            if summary.rejected < summary.rows:
                _store(importer, accepted(rows), kind, summary)
        if bad:
            importer.quarantine(union_all(bad).distinct())


def _store(importer: Importer, rows: DataFrame, kind: Kind, summary: Summary) -> None:
    if kind is EDITS:
        _store_edits(importer.lake, rows)
    elif kind is ERASURES:
        store_tombstones(importer.lake, rows)
    elif kind in _PER_PAGE:
        _store_pages(importer.lake, _PER_PAGE[kind], rows, summary)
    else:
        importer.store(rows, kind, summary)


def _store_edits(lake: Lake, rows: DataFrame) -> None:
    once = first_per(rows, ["edit_id"], [F.col("_order")]).withColumnRenamed("_line", "record")
    lake.append(EDITS_TABLE, once.join(lake.read(EDITS_TABLE), "edit_id", "left_anti"))


def _store_pages(lake: Lake, table: Table, rows: DataFrame, summary: Summary) -> None:
    assert summary.first_time
    assert summary.last_time
    identity = ["request_id", "time"]
    rows = Barrier(lake).rows(rows, F.col("_page.user_id"))
    once = first_per(rows.select(*identity, "_page", "_order"), identity, [F.col("_order")])
    stored = lake.read(table).where(F.col("day").between(summary.first_time.date(), summary.last_time.date()))
    new = once.join(stored, identity, "left_anti")
    lake.append(table, new.select(*identity, "_page.*", utc_day(F.col("time")).alias("day")))
