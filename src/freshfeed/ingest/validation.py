"""One validation for every input: rows under our field names become typed rows, or get a reason."""

from collections.abc import Callable, Collection
from datetime import datetime
from functools import reduce
from operator import or_

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from freshfeed.events import (
    ASSIGNMENTS,
    CLOCK_SLACK,
    EVENTS,
    EXPECTED,
    MAX_ID_LENGTH,
    MAX_VALUE_LENGTH,
    SQL_TYPES,
    WITHOUT_ITEM,
    Form,
    Kind,
)
from freshfeed.frames import utc_day
from freshfeed.ingest.options import FLAG


def validate(raw: DataFrame, kind: Kind, types: Collection[str], now: datetime) -> DataFrame:
    """Type the fields that `raw` has, and add `reason` (null for a good row) and `record` (the row as it came).

    Fields may be text, in ISO 8601 or Unix time and with JSON for lists and maps, or already typed.
    """
    if kind is ASSIGNMENTS and "time" not in raw.columns:
        raw = raw.withColumn("time", F.lit(None).cast("string"))
    forms = {name: form for name, form in kind.forms.items() if name in raw.columns}
    forms |= {name: Form.FLAG for name in raw.columns if name.startswith(FLAG)}
    texts = {name: as_text(F.col(name), raw.schema[name].dataType) for name in forms}
    values = {name: _PARSERS[form](texts[name]) for name, form in forms.items()}
    if "type" in values:
        values["type"] = F.lower(F.trim(texts["type"]))
    carried = [name for name in raw.columns if name.startswith("_")]
    rows = raw.select(
        *[value.alias(name) for name, value in values.items()],
        *carried,
        F.struct(*[text.alias(name) for name, text in texts.items()]).alias("given"),
    )
    problems = [F.col("_problem")] if "_problem" in carried else []
    problems += [_unreadable(name, form) for name, form in forms.items()]
    problems += _broken_rules(kind, forms, types, now)
    line = F.col("_line") if "_line" in carried else F.lit(None)
    return rows.withColumns({"reason": F.coalesce(*problems), "record": F.coalesce(line, F.to_json("given"))})


def as_text(value: Column, held: T.DataType) -> Column:
    if isinstance(held, T.TimestampType):
        micros = F.lpad(F.pmod(F.unix_micros(value), F.lit(1_000_000)).cast("string"), 6, "0")
        clock = F.make_dt_interval(secs=F.pmod(F.floor(F.unix_micros(value) / 1_000_000), F.lit(86_400)))
        whole_seconds = (utc_day(value).cast("timestamp_ntz") + clock).cast("string")
        return F.concat(whole_seconds, F.lit("."), micros, F.lit("Z"))
    if isinstance(held, T.ArrayType | T.MapType | T.StructType):
        return F.to_json(value)
    if isinstance(held, T.DoubleType | T.FloatType):
        # Spark writes a large double as 1.2E7, which as an id would not meet its twin from another input.
        whole = value.try_cast("long")
        return F.when(whole == value, whole.cast("string")).when(~F.isnan(value), value.cast("string"))
    return F.nullif(value.cast("string"), F.lit(""))


def parse_time(text: Column) -> Column:
    """ISO 8601, in UTC unless it names a zone; or a Unix time, whose size tells its unit."""
    digits = F.length(text)
    # Whole numbers go first and need no regular expression, since they are most of what comes.
    whole = F.when(F.substring(text, 5, 1) != "-", text.try_cast("long"))
    micros = (
        F.when(whole < 10**8, None)
        .when(digits <= 11, whole * 10**6)
        .when(digits <= 14, whole * 10**3)
        .when(digits <= 17, whole)
        .otherwise(F.call_function("div", whole, F.lit(1000)))
    )
    number = text.try_cast("double")
    scale = F.when(number < 1e11, 1e6).when(number < 1e14, 1e3).when(number < 1e17, 1.0).otherwise(1e-3)
    fractional = F.when((number >= 1e8) & (number < 1e19), F.round(number * scale).try_cast("long"))
    text = F.trim(text)
    # Spark would read a time without a zone in the session's zone, and a bare "10:00" as today.
    zoned = (
        F.when(text.rlike(r"^\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d:\d\d(\.\d*)?$"), F.concat(text, F.lit("Z")))
        .when(text.rlike(r"^\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d:\d\d"), text)
        .when(text.rlike(r"^\d{4}-\d\d?-\d\d?$"), F.concat(text, F.lit(" 00:00:00Z")))
        .when(text.rlike(r"^\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d$"), F.concat(text, F.lit(":00Z")))
        .when(text.rlike(r"^\d{4}-\d\d?-\d\d?[ T]\d\d?:\d\d"), F.regexp_replace(text, r"^([^:]+:\d\d)", "$1:00"))
    )
    return F.coalesce(F.timestamp_micros(micros), zoned.try_cast("timestamp"), F.timestamp_micros(fractional))


def _number(text: Column) -> Column:
    number = text.try_cast("double")
    return F.when(F.abs(number) < float("inf"), number)  # NaN is larger still


def _integer(text: Column) -> Column:
    return F.when(_number(text) % 1 == 0, _number(text).try_cast("int"))


def _flag(text: Column) -> Column:
    """A count, or an amount above zero, is true too."""
    return F.coalesce(text.try_cast("boolean"), _number(text) > 0)


def _ids(text: Column) -> Column:
    values = F.when(text.startswith("["), F.from_json(text, "array<string>")).otherwise(F.split(text, r"\|"))
    return F.array_distinct(F.filter(values, lambda value: value != ""))


def _labels(text: Column) -> Column:
    return F.array_remove(F.array_distinct(F.transform(_ids(text), lambda label: F.trim(label))), "")


def _map(text: Column) -> Column:
    entries = F.from_json(text, SQL_TYPES[Form.MAP])
    unique = F.size(F.array_distinct(F.map_keys(entries))) == F.size(entries)
    return F.when(unique, F.map_filter(entries, lambda _, value: value != ""))


def _weights(text: Column) -> Column:
    names = _labels(text)
    listed = F.map_from_arrays(names, F.array_repeat(F.lit(1.0), F.size(names)))
    weights = F.when(text.startswith("{"), F.transform_values(_map(text), lambda _, value: _number(value))).otherwise(
        listed
    )
    return F.when(F.forall(F.map_values(weights), lambda weight: weight.isNotNull() & (weight >= 0)), weights)


_PARSERS: dict[Form, Callable[[Column], Column]] = {
    Form.ID: lambda text: F.when((F.length(text) <= MAX_ID_LENGTH) & (F.trim(text) != ""), text),
    Form.TEXT: lambda text: text,
    Form.TIME: parse_time,
    Form.NUMBER: _number,
    Form.SECONDS: lambda text: F.when(_number(text) >= 0, _number(text)),
    Form.INTEGER: _integer,
    Form.FLAG: _flag,
    Form.LABELS: _labels,
    Form.IDS: _ids,
    Form.MAP: _map,
    Form.WEIGHTS: _weights,
    Form.VECTORS: lambda text: F.from_json(text, SQL_TYPES[Form.VECTORS]),
}


def _unreadable(name: str, form: Form) -> Column:
    given = F.col("given")[name]
    reason = F.when(F.octet_length(given) > MAX_VALUE_LENGTH, f"{name} is longer than {MAX_VALUE_LENGTH:,} bytes")
    if form == Form.TEXT:
        return reason
    return reason.when(given.isNotNull() & F.col(name).isNull(), f"{name} is not {EXPECTED[form]}")


def _broken_rules(kind: Kind, present: Collection[str], types: Collection[str], now: datetime) -> list[Column]:
    def absent(name: str) -> Column:
        return F.col(name).isNull() if name in present else F.lit(True)

    needed = [kind.key, "type", "time"] if kind is EVENTS else [kind.key, "item_id", "other_id", "time"]
    if kind is ASSIGNMENTS:
        needed.remove("time")
    rules = [F.when(absent(name), f"no {name}") for name in needed if name in kind.forms]
    if kind is ASSIGNMENTS:
        for name in ("experiment", "arm"):
            rules.append(F.when(absent(name) | (F.trim(name) == ""), f"no {name}"))
            rules.append(F.when(F.length(name) > MAX_ID_LENGTH, f"{name} is longer than {MAX_ID_LENGTH} characters"))
    # A time far ahead would count as fresh, or pin an item's fields, for years.
    latest = int((now + CLOCK_SLACK).timestamp())
    stamps = [name for name in ("time", "updated_at") if name in present]
    rules += [F.when(F.unix_seconds(F.col(name)) > latest, f"{name} is in the future") for name in stamps]
    if "time" in present:
        rules.append(F.when(F.unix_seconds(F.col("time")) < 0, "time is before 1970"))
    if kind is EVENTS:
        sort = F.col("type")
        stands_alone = reduce(or_, [(sort == name) & ~absent(field) for name, field in WITHOUT_ITEM.items()])
        unknown = F.format_string("the type '%s' is not in feedback.weights", F.substring(sort, 1, 40))
        rules += [
            F.when(~sort.isin(*types), unknown),
            F.when(absent("item_id") & ~stands_alone, "no item_id"),
            F.when((sort == "rating") & absent("value"), "a rating with no value"),
        ]
    return rules
