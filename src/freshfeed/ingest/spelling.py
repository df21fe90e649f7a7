"""Local spellings of dates, numbers and lists, rewritten in DuckDB to the one spelling that validation reads.

A spelling is decided for a whole column. What cannot be read is passed on unchanged, for validation to refuse.
"""

from dataclasses import dataclass

import duckdb

from freshfeed.errors import FreshfeedError
from freshfeed.events import Form
from freshfeed.ingest.options import UNITS, FileOptions, in_milliseconds, plain

_NOTHING = "('', 'null', 'none', 'nan', 'nat', 'na', 'n/a', '#n/a', '\\n')"
_SHORT_DATE = r"^(\d{1,2})([/.-])(\d{1,2})[/.-](\d{4}|\d{2})\b.*"
_CLOCKS = ["", " %H:%M", " %H:%M:%S", " %H:%M:%S.%f", " %I:%M %p", " %I:%M:%S %p"]
_DATES = ["%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y"]
_COMPACT = r"(19|20)\d\d(0[1-9]|1[0-2])[0-3]\d(\d{6})?"
_SPREADSHEET_EPOCH_DAYS = 25_569
_LONGEST_USUAL_SECONDS = 10_000


def literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


@dataclass(frozen=True)
class Column:
    """One text column of the table `raw`."""

    database: duckdb.DuckDBPyConnection
    sql: str
    field: str
    label: str  # its name in the file
    options: FileOptions

    def example(self, condition: str) -> str | None:
        row = self.database.execute(f"SELECT {self.sql} FROM raw WHERE {condition} LIMIT 1").fetchone()
        return str(row[0]) if row else None

    def like(self, pattern: str) -> str:
        return f"regexp_full_match({self.sql}, {literal(pattern)})"

    def most(self, condition: str) -> bool:
        share = f"avg(coalesce({condition}, false)::INT) FILTER ({self.sql} IS NOT NULL)"
        return bool(self.database.execute(f"SELECT {share} > 0.5 FROM raw").fetchall()[0][0])

    def doubt(self, value: str | None, question: str) -> FreshfeedError:
        return FreshfeedError(f"The column {self.label!r} has the value {value!r}: {question}.")


def respell(column: Column, form: Form) -> str:
    """SQL for the column in the standard spelling."""
    if form in (Form.LABELS, Form.IDS):
        return _list(column, form)
    if form == Form.TEXT:
        return f"nfc_normalize({column.sql})"
    if form in (Form.ID, Form.MAP):
        return column.sql
    value = _time(column) if form == Form.TIME else _seconds(column) if form == Form.SECONDS else None
    value = value or (_number(column) if form in (Form.NUMBER, Form.INTEGER) else column.sql)
    return f"CASE WHEN lower({column.sql}) NOT IN {_NOTHING} THEN {value} END"


def _time(column: Column) -> str:
    value = column.sql
    number = f"TRY_CAST({value} AS DOUBLE)"
    if unit := column.options.units.get(column.field):
        seconds = (
            f"({number} - {_SPREADSHEET_EPOCH_DAYS}) * 86400" if unit == "spreadsheet" else f"{number} * {UNITS[unit]}"
        )
        exact = f"round({seconds})" if unit == "spreadsheet" else seconds
        zone = _zone(column) if unit == "spreadsheet" else "''"
        return f"coalesce(TRY(make_timestamp(({exact} * 1e6)::BIGINT))::VARCHAR || {zone}, {value})"
    if column.most(f"{number} < 1e8 AND NOT {column.like(_COMPACT)}"):
        raise column.doubt(
            column.example(f"{number} < 1e8"),
            f"too small for a Unix time. Give --unit {column.field}=spreadsheet for a spreadsheet's serial dates, "
            f"or --unit {column.field}=s or =days for a count from 1970",
        )
    standard = column.like(r"\d{4}-\d\d-\d\d([ T]\d\d:\d\d[^aApP]*)?|\d{9,13}(\.\d+)?|\d{16,19}")
    if not column.options.timezone and not column.example(f"NOT {standard}"):
        return value
    order = _date_order(column)
    dates = [*_DATES, *([f"{order} %y", f"{order} %Y"] if order else [])]
    formats = [date + clock for date in sorted(dates, key=lambda date: "%y" not in date) for clock in _CLOCKS]
    formats = [each for each in formats if not each.startswith("%Y")] + [f"%Y %m %d{clock}" for clock in _CLOCKS]
    # One separator within the date, so that a few formats cover every spelling.
    tidy = rf"regexp_replace({value}, '^(\w+)[ /.-]+(\w+)[ /.,-]+(\d+),?[ T]*', '\1 \2 \3 ')"
    parsed = (
        f"CASE WHEN {column.like(_COMPACT)} THEN try_strptime({value}, ['%Y%m%d', '%Y%m%d%H%M%S']) "
        f"WHEN {column.like(_SHORT_DATE)} OR regexp_matches({value}, '\\d{{4}}') "
        f"THEN try_strptime(trim({tidy}), [{', '.join(map(literal, formats))}]) END"
    )
    return f"coalesce(({parsed})::VARCHAR || {_zone(column)}, {value})"


def _zone(column: Column) -> str:
    return literal(f" {column.options.timezone}" if column.options.timezone else "")


def _date_order(column: Column) -> str | None:
    """The strptime order of dates like 01/02/2024, if the column has any."""
    if column.options.date_order:
        return {"dmy": "%d %m", "mdy": "%m %d"}[column.options.date_order]
    if not column.example(column.like(_SHORT_DATE)):
        return None
    first, mark, second = (f"regexp_extract({column.sql}, {literal(_SHORT_DATE)}, {group})" for group in (1, 2, 3))
    first, second = (f"TRY_CAST({part} AS INT)" for part in (first, second))
    day_first = column.example(f"{first} > 12 OR {mark} = '.'")
    month_first = column.example(f"{second} > 12")
    if day_first and month_first:
        raise column.doubt(day_first, f"the day comes first, but not in {month_first!r}. Give --date-order dmy or mdy")
    if not day_first and not month_first and (unclear := column.example(f"{first} <> {second}")):
        raise column.doubt(unclear, "the day may come first or second. Give --date-order dmy or mdy")
    return "%m %d" if month_first else "%d %m"


def _number(column: Column) -> str:
    if not column.options.decimal and not column.example(rf"regexp_matches({column.sql}, '\d[,\p{{Zs}}]\d')"):
        return column.sql
    digits = rf"regexp_replace({column.sql}, '(\d)\p{{Zs}}(\d\d\d)', '\1\2', 'g')"
    if (column.options.decimal or _decimal_mark(column)) == ",":
        grouped = column.like(r"[-+]?(\d+|\d{1,3}([.\p{Zs}]\d{3})+)(,\d+)?")
        return f"CASE WHEN {grouped} THEN replace(replace({digits}, '.', ''), ',', '.') ELSE {column.sql} END"
    grouped = column.like(r"[-+]?\d{1,3}([,\p{Zs}]\d{3})+(\.\d+)?")
    return f"CASE WHEN {grouped} THEN replace({digits}, ',', '') ELSE {column.sql} END"


def _decimal_mark(column: Column) -> str:
    comma = column.example(column.like(r"[-+]?([\d.\p{Zs}]+,(\d\d?|\d{4,})|(0|\d{4,}|[\d.]+\.\d{3}),\d{3})"))
    point = column.example(column.like(r"[-+]?([\d,\p{Zs}]+\.(\d\d?|\d{4,})|[\d,]+,\d{3}(\.\d+|,\d{3}))"))
    unclear = column.example(column.like(r"[-+]?[1-9]\d{0,2}[,.]\d{3}"))
    if unclear and bool(comma) == bool(point):
        raise column.doubt(unclear, "its mark may be a decimal or a thousands mark. Give --decimal , or --decimal .")
    return "," if comma else "."


def _seconds(column: Column) -> str:
    text = _number(column)
    number = f"TRY_CAST({text} AS DOUBLE)"
    unit = column.options.units.get(column.field)
    if not unit and in_milliseconds(column.label):
        unit = "ms"
    if not unit and "second" not in plain(column.label) and column.most(f"{number} > {_LONGEST_USUAL_SECONDS}"):
        raise column.doubt(
            column.example(f"{number} > {_LONGEST_USUAL_SECONDS}"),
            f"very long for seconds. Give --unit {column.field}=ms or --unit {column.field}=s",
        )
    clock = column.like(r"\d+:\d\d:\d\d(\.\d+)?")
    seconds = f"CASE WHEN {clock} THEN epoch(TRY_CAST({text} AS INTERVAL)) ELSE {number} / {1 / UNITS[unit or 's']} END"
    return f"coalesce(({seconds})::VARCHAR, {text})"


def _list(column: Column, form: Form) -> str:
    """A JSON array, split at the first separator that the column uses."""
    is_array = column.like(r"(?s)\[.*\]")
    # A comma in a lone category, or in an id, is more likely a part of it.
    whole = form == Form.IDS or plain(column.label) in ("category", "genre", "section")
    marks = "|;" if whole else "|;,"
    used = (mark for mark in marks if column.example(f"contains({column.sql}, '{mark}') AND NOT {is_array}"))
    mark = column.options.list_separator or next(used, "|")
    split = f"to_json(list_transform(string_split({column.sql}, {literal(mark)}), lambda part: trim(part)))::VARCHAR"
    array = f"CASE WHEN {is_array} THEN {column.sql} ELSE {split} END"
    return array if form == Form.IDS else f"nfc_normalize({array})"
