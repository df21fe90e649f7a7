"""The options that describe a file, declared once for `import` and `evaluate`."""

import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any, Literal

import typer

from freshfeed.errors import FreshfeedError
from freshfeed.ingest.options import FileOptions


def _option(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Reading files")


def file_options(
    mapping: Annotated[list[str] | None, _option("--map", "FIELD=COLUMN", "A field's column. Repeat for more.")] = None,
    event_type: Annotated[str | None, _option("--type", "TYPE", "The type of every row.")] = None,
    flags: Annotated[
        list[str] | None, _option("--flag", "TYPE=COLUMN", "Where true, a row is also this event.")
    ] = None,
    renames: Annotated[list[str] | None, _option("--rename", "OLD=TYPE", "Read the file's type as ours.")] = None,
    time: Annotated[str | None, _option("--time", "TIME", "The time of every row.")] = None,
    units: Annotated[
        list[str] | None, _option("--unit", "FIELD=UNIT", "ns, us, ms, s, min, h, days, spreadsheet.")
    ] = None,
    columns: Annotated[str | None, _option("--columns", "A,B,C", "Column names for a file with no header.")] = None,
    separator: Annotated[str | None, _option("--separator", "TEXT", "Between values. Default: detected.")] = None,
    quote: Annotated[str | None, _option("--quote", "CHAR", "Around values; '' for none.")] = None,
    encoding: Annotated[str, _option("--encoding", "NAME", "Of text files.")] = "utf-8-sig",
    list_separator: Annotated[str | None, _option("--list-separator", "TEXT", "Between tags or categories.")] = None,
    date_order: Annotated[Literal["dmy", "mdy"] | None, _option("--date-order", "dmy|mdy", "Of 01/02/2024.")] = None,
    decimal: Annotated[Literal[".", ","] | None, _option("--decimal", ".|,", "The decimal mark.")] = None,
    timezone: Annotated[str | None, _option("--timezone", "ZONE", "Of times with no zone. Default: UTC.")] = None,
) -> FileOptions:
    return FileOptions(
        mapping=_pairs("--map", mapping),
        flags=_pairs("--flag", flags),
        type=event_type and event_type.lower(),
        time=time,
        renames=_pairs("--rename", renames),
        units=_pairs("--unit", units),
        columns=[name.strip() for name in columns.split(",")] if columns else (),
        separator="\t" if separator in ("tab", "\\t") else separator,
        quote=quote,
        encoding=encoding,
        list_separator=list_separator,
        date_order=date_order,
        decimal=decimal,
        timezone=timezone,
    )


def reads_files(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the parameters of `file_options` in place of the command's `options`."""
    shared = inspect.signature(file_options).parameters
    own = [each for each in inspect.signature(command).parameters.values() if each.name != "options"]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        command(options=file_options(**{name: given.pop(name) for name in shared}), **given)

    run.__signature__ = inspect.Signature([*own, *shared.values()])  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in [*own, *shared.values()]}
    return run


def _pairs(option: str, given: list[str] | None) -> dict[str, str]:
    if bad := [pair for pair in given or [] if "=" not in pair]:
        raise FreshfeedError(f"{option} takes NAME=VALUE, not {bad[0]!r}.")
    return {name.strip(): value.strip() for name, value in (pair.split("=", 1) for pair in given or [])}
