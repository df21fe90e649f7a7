"""Turning a file into plain UTF-8, and finding its format, separator and header."""

import csv
import io
import re
import shutil
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import pyarrow as pa

from freshfeed.errors import FreshfeedError
from freshfeed.events import Kind
from freshfeed.ingest.options import FileOptions, find_column, map_columns, plain

SEPARATORS = (",", ";", "\t", "|", "::", " ")
HEAD_LINES = 50
MAX_LINE = 2_000_000
_CODECS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".lz4": "lz4"}
_UNREADABLE = {
    b"PK\x03\x04": "a zip archive or a spreadsheet. Unpack it, or save the sheet as CSV",
    b"\xfd7zX": "compressed with xz. Unpack it first",
    b"\xd0\xcf\x11\xe0": "a spreadsheet. Save the sheet as CSV",
}


@dataclass(frozen=True)
class Layout:
    """Files of one layout are read in one go."""

    format: Literal["parquet", "json-lines", "json-array", "delimited"]
    columns: tuple[str, ...] = ()
    separator: str = ""
    quote: str = ""
    skip: int = 0


def list_files(paths: list[Path]) -> list[Path]:
    """A folder stands for the files in and under it, less those such as `_SUCCESS` and `.DS_Store`."""
    files = []
    for path in paths:
        if (path / "_delta_log").is_dir():
            raise FreshfeedError(f"{path} is a Delta table. Name it under `inputs` in the config, and use --input.")
        found = [path] if path.is_file() else sorted(path.rglob("*"))
        found = [f for f in found if f.is_file() and not any(p[0] in "._" for p in f.relative_to(path).parts)]
        if not found:
            raise FreshfeedError(f"There is no file {'in' if path.is_dir() else 'named'} {path}.")
        files += found
    return files


def prepare(file: Path, copy: Path, kind: Kind, options: FileOptions) -> Layout | None:
    """Make `copy` something that DuckDB reads exactly, and say how. None for a file with no text."""
    with file.open("rb") as start:
        magic = start.read(4)
    if magic in _UNREADABLE:
        raise FreshfeedError(f"It is {_UNREADABLE[magic]}.")
    if magic == b"PAR1":
        copy.symlink_to(file.absolute())  # DuckDB would take brackets in the real name for a pattern
        return Layout("parquet")
    _copy_as_utf8(file, copy, options.encoding)
    with copy.open(encoding="utf-8") as text:
        head = [text.readline(MAX_LINE) for _ in range(HEAD_LINES)]
    start_of_text = "".join(head).lstrip()
    if not start_of_text:
        return None
    if not options.separator and re.match(r"\[\s*[{\]]|\{\s*\n", start_of_text):
        return Layout("json-array")
    if not options.separator and re.search(r'\A(?:(?://|#|```).*\n\s*)*\{\s*"', start_of_text):
        return Layout("json-lines")
    if any(len(line) >= MAX_LINE for line in head):
        raise FreshfeedError(f"A line is longer than the limit of {MAX_LINE:,} characters.")
    return _delimited(head, kind, options)


def _copy_as_utf8(file: Path, copy: Path, encoding: str) -> None:
    """Also unifies line ends: DuckDB refuses mixed ones, unless it may also cut ragged rows silently."""
    try:
        packed = pa.input_stream(file.open("rb"), compression=_CODECS.get(file.suffix.lower()), buffer_size=1 << 20)
        with io.TextIOWrapper(packed, encoding=encoding) as text, copy.open("w", encoding="utf-8") as output:
            shutil.copyfileobj(text, output, 1 << 20)
    except UnicodeError:
        raise FreshfeedError(
            f"It is not {encoding.removesuffix('-sig')} text. Name its encoding, as in --encoding cp1252 or "
            "--encoding utf-16; a compressed file must end in .gz, .bz2, .zst or .lz4."
        ) from None
    except LookupError:
        raise FreshfeedError(f"There is no encoding named {encoding!r}.") from None


def _delimited(head: list[str], kind: Kind, options: FileOptions) -> Layout:
    """The header is the first line that, under some separator, names the columns that we need."""
    separators = [options.separator] if options.separator else SEPARATORS
    tables = {separator: [_split(line, separator) for line in head] for separator in separators}
    if options.columns:
        separator = max(tables, key=lambda each: sum(len(row) == len(options.columns) for row in tables[each]))
        if not any(len(row) == len(options.columns) for row in tables[separator]):
            raise FreshfeedError(
                f"--columns has {len(options.columns)} names, and none of the first lines has as many values. "
                "Name every column, and give --separator if it is unusual."
            )
        return _layout(list(options.columns), separator, 0, options)
    widths = {separator: _usual_width(rows) for separator, rows in tables.items()}
    by_width = sorted(tables, key=lambda separator: (separator == " ", -widths[separator]))
    headers = [
        (tables[separator][line], separator, line + 1)
        for separator in by_width
        for line in range(len(head))
        if any(tables[separator][line])
    ]
    wanted = options.mapping.get(kind.key)
    usual = {plain(name) for name in [kind.key, *kind.fields[0].usual_names.split()]}
    for columns, separator, skip in headers:
        names_key = find_column(columns, wanted) if wanted else usual & set(map(plain, columns))
        # A title such as "User, exported today" names the key too, but is narrower than the table.
        if names_key and len(columns) >= widths[separator] - 1 and (separator != " " or widths[by_width[0]] == 1):
            try:
                map_columns(kind, columns, options)
            except FreshfeedError:
                if len(columns) < widths[separator]:
                    continue
                raise
            return _layout(columns, separator, skip, options)
    columns, separator, skip = next((h for h in headers if len(h[0]) == widths[h[1]]), (head[:1], ",", 1))
    return _layout(columns, separator, skip, options)  # mapping these columns names what is missing


def _layout(columns: list[str], separator: str, skip: int, options: FileOptions) -> Layout:
    # A separator such as `::` is chosen so that nothing needs quoting: there, quotes are text.
    quote = ('"' if len(separator) == 1 else "") if options.quote is None else options.quote
    return Layout("delimited", tuple(column.strip() for column in columns), separator, quote, skip)


def _split(line: str, separator: str) -> list[str]:
    line = line.rstrip("\n")[: csv.field_size_limit()]
    cells = (
        line.split(separator)
        if len(separator) > 1
        else next(csv.reader([line], delimiter=separator, skipinitialspace=True))
    )
    return [cell.strip() for cell in cells]


def _usual_width(rows: list[list[str]]) -> int:
    counts = Counter(len(row) for row in rows if any(row))
    return max(counts, key=lambda width: (counts[width], width), default=1)
