"""Events that an operator has ruled out, and the one way to read the log without them."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from functools import reduce
from operator import or_

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.forgotten import without_pending
from freshfeed.errors import FreshfeedError
from freshfeed.lake import EVENTS, EXCLUSIONS, Lake

_RANGE = "range"  # the only `kind` of row so far
_TIMES = ("start", "end", "added")
_QUOTED = re.compile(r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`""")
# The profile job adds and takes away what a day gave, which is exact only if an event's verdict never changes.
_CHANGEABLE = re.compile(
    r"(?<![.\w])(select|table|now|curdate|localtimestamp|current_\w+|rand[a-z]*|uniform|uuid|shuffle)\b"
    r"|unix_timestamp\s*\(\s*\)",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Exclusion:
    """The events from `start` up to but not including `end` for which the condition, if any, is true."""

    start: datetime
    end: datetime
    condition: str | None = None
    blocks: bool = False  # a block protects its user, so it stays in force unless this is set
    note: str | None = None
    id: str = field(default_factory=lambda: secrets.token_hex(4))
    added: datetime = field(default_factory=lambda: datetime.now(UTC))

    @property
    def covers(self) -> Column:
        days = F.col("day").between(self.start.astimezone(UTC).date(), self.end.astimezone(UTC).date())
        inside = days & (F.col("time") >= self.start) & (F.col("time") < self.end)
        return inside if self.blocks else inside & (F.col("type") != "block")

    @property
    def verdict(self) -> Column:
        """The condition, or null where it throws."""
        if self.condition is None:
            return F.lit(True)
        # SQL has no general `try`, but this function turns any failure of its argument into null.
        return F.try_to_binary(F.expr(self.condition).cast("string"), F.lit("utf-8")) == F.lit(b"true")

    @property
    def matches(self) -> Column:
        """Never null. Inside a branch, Spark cannot lift a repeated part of the condition out of the `try`."""
        return F.when(self.covers, self.verdict.eqNullSafe(True)).otherwise(False)


@dataclass(frozen=True)
class Reach:
    """What an exclusion does to the stored events."""

    matched: int
    undecided: int  # in the range, and kept since the condition is null or throws
    failure: str | None  # what it throws, if it does


def read_log(lake: Lake, version: int | None = None, exclusions: Sequence[Exclusion] | None = None) -> DataFrame:
    """The events that count, now or at a version of their table: neither excluded, nor of a forgotten person.

    A job that reads twice passes the `exclusions`.
    """
    events = without_pending(lake, lake.read(EVENTS, version))
    for each in read_exclusions(lake) if exclusions is None else exclusions:
        events = events.where(~each.matches)
    return events


def read_excluded(lake: Lake, version: int) -> DataFrame:
    """The events that the exclusions leave out."""
    return lake.read(EVENTS, version).where(reduce(or_, [each.matches for each in read_exclusions(lake)], F.lit(False)))


def read_exclusions(lake: Lake) -> list[Exclusion]:
    """Oldest first."""
    if not lake.exists(EXCLUSIONS):
        return []
    # As numbers, since `collect` gives a timestamp in this process's zone.
    rows = lake.read(EXCLUSIONS).withColumns({name: F.unix_micros(name) for name in _TIMES}).collect()
    found = []
    for row in sorted(rows, key=lambda row: row.added):
        fields = row.asDict()
        if (kind := fields.pop("kind")) != _RANGE:
            raise FreshfeedError(f"The table {EXCLUSIONS.name} has a row of the kind {kind!r}. Upgrade Freshfeed.")
        fields |= {name: datetime.fromtimestamp(row[name] / 1e6, UTC) for name in _TIMES}
        found.append(Exclusion(**fields))
    return found


def add_exclusion(lake: Lake, exclusion: Exclusion) -> Reach:
    events = lake.read(EVENTS)
    if exclusion.start >= exclusion.end:
        raise FreshfeedError("The range is empty: its end, which is not included, must come after its start.")
    if exclusion.condition is not None:
        _check_condition(events, exclusion.condition)
    reach = _reach(events, exclusion)
    columns = {name: F.lit(value) for name, value in (asdict(exclusion) | {"kind": _RANGE}).items()}
    lake.append(EXCLUSIONS, lake.spark.range(1, numPartitions=1).withColumns(columns))
    return reach


def remove_exclusion(lake: Lake, exclusion_id: str) -> Exclusion:
    known = {each.id: each for each in read_exclusions(lake)}
    if exclusion_id not in known:
        raise FreshfeedError(f"There is no exclusion {exclusion_id!r}. There are: {', '.join(known) or 'none'}.")
    lake.delete(EXCLUSIONS, F.col("id") == exclusion_id)
    return known[exclusion_id]


def _check_condition(events: DataFrame, condition: str) -> None:
    if found := _CHANGEABLE.search(_QUOTED.sub("''", condition)):
        raise FreshfeedError(f"The condition must depend on the event alone, so it cannot use {found[0]}.")
    try:
        kind = events.select(F.expr(condition)).dtypes[0][1]
        if kind == "boolean":
            events.where(F.expr(condition))  # refuses aggregates and windows
    except PySparkException as error:
        raise FreshfeedError(f"The condition is not valid: {_cause(error)}") from None
    if kind != "boolean":
        raise FreshfeedError(f"The condition must be true or false, and this one is of the type {kind}.")


def _reach(events: DataFrame, exclusion: Exclusion) -> Reach:
    undecided = F.when(exclusion.covers, exclusion.verdict.isNull())
    covered = events.where(exclusion.covers)
    rows, matched, unknown = covered.agg(F.count("*"), F.count_if(exclusion.matches), F.count_if(undecided)).collect()[
        0
    ]
    failure = None
    if unknown and exclusion.condition:
        try:
            covered.agg(F.count_if(F.expr(exclusion.condition))).collect()
        except (PySparkException, Py4JError) as error:
            failure = _cause(error)
    if failure and unknown == rows:
        raise FreshfeedError(f"The condition works on no event in the range: {failure}")
    return Reach(matched, unknown, failure)


def _cause(error: Exception) -> str:
    text = str(getattr(error, "java_exception", error))
    return text.strip().partition("\n")[0].partition(" SQLSTATE")[0]
