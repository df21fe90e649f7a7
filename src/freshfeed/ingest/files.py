"""Staging: users' files become Parquet under our field names, as text in one spelling. Spark is not needed yet."""

import os
import zoneinfo
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import duckdb

from freshfeed.errors import FreshfeedError
from freshfeed.events import ASSIGNMENTS, EVENTS, Form, Kind
from freshfeed.ingest.layout import Layout, list_files, prepare
from freshfeed.ingest.options import FLAG, UNITS, FileOptions, check_fields, map_columns, parts, plain, unused
from freshfeed.ingest.sources import Source, open_source
from freshfeed.ingest.spelling import Column, literal, respell

UNDATED = "1970-01-01T00:00:00Z"
_LOOKS_LIKE_TIME = r"\d{1,4}[-/.]\w{1,3}[-/.]\d{2,4}\b.*|\d\d? \w{3,9} \d{4}\b.*|1\d{9}(\d{3})?(\.\d+)?"


@dataclass
class Staged:
    """Parquet files of rows, each with `_source`, `_order` and, for a line that is no row, `_problem`."""

    files: list[str] = field(default_factory=list)
    mapping: dict[str, str] = field(default_factory=dict)  # field -> where it comes from, for people to read
    rows: int = 0


def stage(paths: list[Path], kind: Kind, options: FileOptions, types: Collection[str], folder: Path) -> Staged:
    """Read every file, or raise for the first that cannot be understood. `types` are the known event types."""
    _check(options, kind, types)
    files = list_files(paths)
    groups: dict[Layout, dict[str, Path]] = defaultdict(dict)
    for place, file in enumerate(files):
        copy = folder / f"{place:07}"
        with _naming([file]):
            if layout := prepare(file, copy, kind, options):
                groups[layout][str(copy)] = file
    if not groups:
        raise FreshfeedError(f"{files[0]} is empty.")
    staged = Staged()
    for place, (layout, copies) in enumerate(groups.items()):
        output = str(folder / f"staged-{place}.parquet")
        # Not a file: DuckDB then skips compressing the table, and still spills when memory runs short.
        settings: dict[str, Any] = {
            "temp_directory": str(folder / "spill"),
            "memory_limit": "2GB",
            "autoinstall_known_extensions": False,
        }
        with _naming(list(copies.values())), duckdb.connect(config=settings) as database:
            with suppress(duckdb.InvalidInputException):  # in Jupyter without ipywidgets it is off, and cannot be set
                database.execute("SET enable_progress_bar = false")
            source = open_source(database, layout, copies)
            group = _Group(database, source, kind, options)
            staged.mapping = group.write(output, copies, types) | staged.mapping
            staged.rows += database.execute("SELECT count(*) FROM raw").fetchall()[0][0]
        staged.files.append(output)
        for name in copies:
            Path(name).unlink()
    return staged


def _check(options: FileOptions, kind: Kind, types: Collection[str]) -> None:
    check_fields(kind, [*options.mapping, *options.units])
    if kind is not EVENTS and (options.type or options.flags or options.renames):
        raise FreshfeedError("--type, --flag and --rename are for events only.")
    if options.time and "time" not in kind.forms:
        raise FreshfeedError("--time is for events and assignments only.")
    if options.experiment and kind is not ASSIGNMENTS:
        raise FreshfeedError("--experiment is for assignments only.")
    for name in filter(None, [options.type, *options.flags, *options.renames.values()]):
        if name not in types:
            raise FreshfeedError(
                f"Unknown event type {name!r}. Use one of {', '.join(types)}, or add it to feedback.weights."
            )
    for name, unit in options.units.items():
        known = {Form.TIME: [*UNITS, "spreadsheet"], Form.SECONDS: [*UNITS]}.get(kind.forms.get(name, Form.MAP), [])
        if unit not in known:
            raise FreshfeedError(
                f"{name} takes {'the units ' + ', '.join(known) if known else 'no unit'}, not {unit!r}."
            )
    if options.timezone and options.timezone not in zoneinfo.available_timezones():
        raise FreshfeedError(f"Unknown time zone {options.timezone!r}. Give a name such as Europe/Berlin.")


@contextmanager
def _naming(files: list[Path]) -> Iterator[None]:
    """Put the file's name in front of whatever goes wrong with it."""
    try:
        yield
    except (FreshfeedError, OSError, duckdb.Error) as error:
        name = f"{files[0]}" + (f" (or one of {len(files) - 1} files like it)" if len(files) > 1 else "")
        raise FreshfeedError(f"Cannot import {name}. {str(error).splitlines()[0]}") from None


class _Group:
    """Files of one layout."""

    def __init__(self, database: duckdb.DuckDBPyConnection, source: Source, kind: Kind, options: FileOptions) -> None:
        self.database, self.source, self.kind, self.options = database, source, kind, options
        self.names = [name for name, _ in source.columns]
        self.found = map_columns(kind, self.names, options)

    def write(self, output: str, copies: dict[str, Path], types: Collection[str]) -> dict[str, str]:
        """Stage the rows, and return the mapping."""
        if self.kind is ASSIGNMENTS and "time" not in {*self.found, *self.options.constants, *self.options.mapping}:
            self._refuse_unmapped("time", _LOOKS_LIKE_TIME, "--time 2024-01-31")
        constants = self._constants(types) if self.kind is EVENTS else self.options.constants
        cells = self._load(constants)
        self.database.execute("CREATE TABLE files (_file VARCHAR, _source VARCHAR)")
        names = [os.fsencode(file.resolve()).decode(errors="replace") for file in copies.values()]
        self.database.execute("INSERT INTO files SELECT unnest(?), unnest(?)", [list(copies), names])
        fields = ", ".join(f'{sql} AS "{name}"' for name, sql in self._fields(cells).items())
        # Files are numbered in the order given; with the row's place, that orders writes to one item.
        order = "(_file[-7:]::BIGINT << 36) + raw.rowid"
        problem = f"CASE WHEN {self._is_totals_row(cells)} THEN 'a totals row' END"
        rows = f"SELECT _source, {order} AS _order, {problem} AS _problem, {fields} FROM raw JOIN files USING (_file)"
        if self.source.broken:
            self.database.execute(f"CREATE TABLE broken (_file, _problem, _line) AS {self.source.broken}")
            self._refuse_open_quotes()
            rows += " UNION ALL BY NAME SELECT _source, _problem, _line FROM broken JOIN files USING (_file)"
        self.database.execute(f"SET preserve_insertion_order = false; COPY ({rows}) TO {literal(output)}")
        return self.found | {name: f"(always {value})" for name, value in constants.items()}

    def _text(self, name: str) -> str:
        """SQL for a mapped column, a path into one, or several joined by a space."""
        pieces = []
        for column, path in parts(self.names, name):
            sql = self.source.columns[self.names.index(column)][1]
            pieces.append(f"TRY(json_extract_string({sql}, {literal('/' + '/'.join(path))}))" if path else sql)
        return " || ' ' || ".join(pieces)

    def _load(self, constants: dict[str, str]) -> dict[str, str]:
        """Fill the table `raw`, less empty rows and repeats of the header. Returns each field's column there."""
        texts = {name: self._text(column) for name, column in self.found.items()}
        cells = {name: f"f{place}" for place, name in enumerate([*texts, *constants])}
        filled = " OR ".join(f"{cells[name]} IS NOT NULL" for name in texts)
        is_header = " AND ".join(f"{cells[name]} = {literal(column)}" for name, column in self.found.items())
        texts |= {name: literal(value) for name, value in constants.items()}
        select = ", ".join(f"{sql} AS {cells[name]}" for name, sql in texts.items())
        self.database.execute(f"CREATE TABLE raw AS SELECT _file, {select} FROM {self.source.rows}")
        self.database.execute(f"DELETE FROM raw WHERE NOT ({filled}) OR ({is_header})")
        return cells

    def _is_totals_row(self, cells: dict[str, str]) -> str:
        """A spreadsheet's last row, which would otherwise pass for an item named Total."""
        numeric = (Form.NUMBER, Form.SECONDS, Form.INTEGER, Form.MAP)
        others = [
            name for name in self.found if name != self.kind.key and self.kind.forms.get(name, Form.MAP) not in numeric
        ]
        conditions = [
            "raw.rowid IN (SELECT max(rowid) FROM raw GROUP BY _file)",
            f"regexp_full_match({cells[self.kind.key]}, '(?i)(grand )?totals?:?')",
        ]
        return " AND ".join([*conditions, *(f"{cells[name]} IS NULL" for name in others)])

    def _fields(self, cells: dict[str, str]) -> dict[str, str]:
        fields: dict[str, str] = {}
        entries: dict[str, list[str]] = defaultdict(list)
        for name, cell in cells.items():
            head, dot, key = name.partition(".")
            if dot:
                entries[head].append(f"{literal(key)}, {cell}")
            else:
                column = Column(self.database, cell, name, self.found.get(name, f"--{name}"), self.options)
                fields[name] = respell(column, Form.FLAG if name.startswith(FLAG) else self.kind.forms[name])
        for head, pairs in entries.items():
            whole = fields.get(head, "NULL")
            merged = f"json_merge_patch(coalesce({whole}, '{{}}'), json_object({', '.join(pairs)}))"
            fields[head] = f"coalesce(TRY({merged})::VARCHAR, {whole})"
        if self.options.renames:
            cases = " ".join(
                f"WHEN {literal(old.lower())} THEN {literal(new)}" for old, new in self.options.renames.items()
            )
            fields["type"] = f"CASE lower(trim({fields['type']})) {cases} ELSE {fields['type']} END"
        return fields

    def _constants(self, types: Collection[str]) -> dict[str, str]:
        """The type and time of a log that has no column for them, unless one of its other columns looks the part."""
        constants = {}
        if "time" not in self.found:
            if not self.options.time:
                self._refuse_unmapped("time", _LOOKS_LIKE_TIME, "--time 2024-01-31")
            constants["time"] = self.options.time or UNDATED
        if "type" not in self.found:
            if not self.options.type:
                self._refuse_unmapped("type", f"(?i){'|'.join(types)}|view|play|buy", "--type click")
            constants["type"] = self.options.type or self._likely_type()
        return constants

    def _likely_type(self) -> str:
        if self.options.flags:
            return "impression"
        if "value" in self.found and any(word in plain(self.found["value"]) for word in ("rating", "stars")):
            return "rating"
        return "watch" if "watch_seconds" in self.found else "click"

    def _refuse_unmapped(self, name: str, pattern: str, constant: str) -> None:
        columns = unused(self.names, self.found)
        shares = [f"avg(regexp_full_match({self._text(column)}, {literal(pattern)})::INT)" for column in columns]
        if not columns:
            return
        # A cursor of its own keeps this look's rejected lines apart from those of the real read.
        row = self.database.cursor().execute(f"SELECT {', '.join(shares)} FROM (FROM {self.source.rows} LIMIT 1000)")
        alike = [column for column, share in zip(columns, row.fetchall()[0], strict=True) if (share or 0) > 0.5]
        if alike:
            raise FreshfeedError(
                f"No column is known as {name}, but the values of {', '.join(map(repr, alike))} look the part. "
                f"Name it with --map {name}={alike[-1]}, or give every row one {name}, as in {constant}."
            )

    def _refuse_open_quotes(self) -> None:
        """An open quote swallows the good rows after it, so setting one line aside would not do."""
        swallowing = "_problem = 'a stray quote' AND contains(trim(_line, chr(10)), chr(10))"
        if row := self.database.execute(f"SELECT _line FROM broken WHERE {swallowing} LIMIT 1").fetchone():
            raise FreshfeedError(
                f"A quote is opened and not closed in the line {row[0].strip().splitlines()[0][:200]!r}. "
                "Mend it, or give --quote '' if quotes are plain text in this file."
            )
