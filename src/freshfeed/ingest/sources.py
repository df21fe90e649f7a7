"""Each file format as a DuckDB relation of text columns, and the lines that are not rows of it."""

import re
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path
from urllib.parse import unquote

import duckdb

from freshfeed.errors import FreshfeedError
from freshfeed.ingest.layout import MAX_LINE, Layout
from freshfeed.ingest.spelling import literal

MAX_COLUMNS = 2000
_REASONS = {
    "MISSING COLUMNS": "fewer values than the header has columns",
    "TOO MANY COLUMNS": "more values than the header has columns",
    "UNQUOTED VALUE": "a stray quote",
    "LINE SIZE OVER MAXIMUM": f"a line of more than {MAX_LINE:,} bytes",
}


@dataclass(frozen=True)
class Source:
    rows: str  # SQL for a relation with `_file` and the columns
    columns: list[tuple[str, str]]  # each name, and SQL for its text
    broken: str | None = None  # SQL for (file, reason, line); complete once `rows` has been read to its end


def open_source(database: duckdb.DuckDBPyConnection, layout: Layout, copies: dict[str, Path]) -> Source:
    """`copies` has the original of each prepared file."""
    files = f"[{', '.join(map(literal, copies))}]"
    if layout.format == "parquet":
        source = _parquet(database, files)
    elif layout.format == "delimited":
        source = _delimited(layout, files)
    else:
        source = _json(database, layout, files)
    if len(source.columns) > MAX_COLUMNS:
        raise FreshfeedError(f"It has {len(source.columns):,} columns, and the limit is {MAX_COLUMNS:,}.")
    return replace(source, columns=source.columns + _partition_columns(copies, [name for name, _ in source.columns]))


def _partition_columns(copies: dict[str, Path], inside: list[str]) -> list[tuple[str, str]]:
    """A folder named `type=like` holds a column that its files do not."""
    cases = defaultdict(list)
    for copy, file in copies.items():
        for name, value in re.findall(r"/(\w+)=([^/]+)(?=/)", file.absolute().as_posix()):
            if name not in inside and value != "__HIVE_DEFAULT_PARTITION__":
                cases[name].append(f"WHEN {literal(copy)} THEN {literal(unquote(value))}")
    return [(name, f"CASE _file {' '.join(whens)} END") for name, whens in cases.items()]


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def _parquet(database: duckdb.DuckDBPyConnection, files: str) -> Source:
    rows = f"read_parquet({files}, union_by_name = true, hive_partitioning = false, filename = '_file')"
    described = database.execute(f"DESCRIBE SELECT * EXCLUDE (_file) FROM {rows}").fetchall()
    return Source(rows, [(name, _as_text(_quoted(name), sql_type)) for name, sql_type, *_ in described])


def _as_text(column: str, sql_type: str) -> str:
    if sql_type.endswith(("]", ")")) and not sql_type.startswith(("DECIMAL", "ENUM")):
        return f"to_json({column})::VARCHAR"
    if sql_type in ("DOUBLE", "FLOAT"):  # pandas turns whole-number ids into floats when one is missing
        return rf"nullif(regexp_replace({column}::VARCHAR, '\.0$', ''), 'nan')"
    if sql_type == "TIMESTAMP WITH TIME ZONE":
        return f"make_timestamp(epoch_us({column}))::VARCHAR || 'Z'"
    return f"{column}::VARCHAR"


def _read_csv(files: str, names: list[str], separator: str, quote: str, more: str) -> str:
    columns = ", ".join(f"'{name}': 'VARCHAR'" for name in names)
    return (
        f"read_csv({files}, auto_detect = false, header = false, columns = {{{columns}}}, "
        f"delim = {literal(separator)}, "
        f"quote = {literal(quote)}, escape = {literal(quote)}, new_line = '\\n', max_line_size = {MAX_LINE}, "
        f"hive_partitioning = false, filename = '_file', {more})"
    )


def _delimited(layout: Layout, files: str) -> Source:
    names = [f"c{place}" for place in range(len(layout.columns))]
    rows = _read_csv(files, names, layout.separator, layout.quote, f"skip = {layout.skip}, store_rejects = true")
    reason = " ".join(f"WHEN {literal(error)} THEN {literal(text)}" for error, text in _REASONS.items())
    broken = (
        f"SELECT file_path, min(CASE error_type::VARCHAR {reason} ELSE 'an unreadable line' END), min(csv_line) "
        "FROM reject_errors JOIN reject_scans USING (scan_id, file_id) "
        r"WHERE regexp_matches(csv_line, '[\pL\pN]') GROUP BY file_path, line"
    )
    # `\N` is how databases export a null.
    text = [rf"nullif(nullif(trim({name}), ''), '\N')" for name in names]
    return Source(rows, list(zip(layout.columns, text, strict=True)), broken)


def _json(database: duckdb.DuckDBPyConnection, layout: Layout, files: str) -> Source:
    if layout.format == "json-array":
        lines = f"SELECT filename AS _file, json::VARCHAR AS line FROM read_json_objects({files}, filename = true)"
    else:  # read as text, because the JSON reader drops the text of a line that it cannot parse
        lines = f"FROM {_read_csv(files, ['line'], chr(1), '', 'strict_mode = false')} WHERE trim(line) <> ''"
    database.execute(f"CREATE TABLE lines AS SELECT *, json_valid(line) AND trim(line) ^@ '{{' AS whole FROM ({lines})")
    rows = "(FROM lines WHERE whole)"
    keys = database.execute(f"SELECT DISTINCT unnest(json_keys(line)) AS key FROM {rows} ORDER BY key").fetchall()
    pointers = ["/" + key.replace("~", "~0").replace("/", "~1") for (key,) in keys]
    # One parse of each line for all its keys.
    rows = f"(SELECT _file, json_extract_string(line, [{', '.join(map(literal, pointers))}]) AS cells FROM {rows})"
    columns = [(key, f"nullif(cells[{place}], '')") for place, (key,) in enumerate(keys, 1)]
    return Source(rows, columns, "SELECT _file, 'not a JSON object', line FROM lines WHERE NOT whole")
