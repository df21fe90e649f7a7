"""What all commands share: settings, progress and output. Results go to stdout, and all else to stderr."""

import json
import logging
import re
import signal
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any

import typer
from pydantic import TypeAdapter

from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]


@dataclass
class Invocation:
    config: str | None
    home: str | None

    @cached_property
    def settings(self) -> Settings:
        return load_settings(self.config, self.home)


def instant_of(text: str, option: str) -> datetime:
    try:
        instant = TypeAdapter(datetime).validate_python(text)
    except ValueError:
        raise FreshfeedError(
            f"{option} takes a time such as 2024-01-31 or 2024-01-31T12:00:00Z, not {text!r}."
        ) from None
    return instant if instant.tzinfo else instant.replace(tzinfo=UTC)


def printable(text: object) -> str:
    """Titles and ids are users' text, which must not steer the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", str(text))


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(body: Any) -> None:
    print(json.dumps(body, indent=2, default=lambda value: value.isoformat()))


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Columns are never cut or wrapped, so that an id can be copied."""
    from rich.cells import cell_len

    cells = [[printable(cell) for cell in row] for row in [header, *rows]]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(
            "  ".join(cell + " " * (width - cell_len(cell)) for cell, width in zip(row, widths, strict=True)).rstrip()
        )


@contextmanager
def step(name: str) -> Iterator[None]:
    """A spinner with the time so far on a terminal; elsewhere, a line when a step has taken a while."""
    from rich.console import Console
    from rich.progress import Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    console, start = Console(stderr=True), time.monotonic()
    columns = SpinnerColumn(), TextColumn(name, markup=False), TimeElapsedColumn()
    with Progress(
        *columns, console=console, transient=True, disable=not console.is_terminal, redirect_stdout=False
    ) as progress:
        progress.add_task(name)
        yield
    if (seconds := time.monotonic() - start) >= 1:
        say(f"  {name} took {seconds:.1f} s")


@contextmanager
def spark_for(settings: Settings, brief: bool = False) -> Iterator["SparkSession"]:
    """A session whose failures reach the user as one line, with the trace in the log."""
    from freshfeed.services.jars import spark_home

    spark_home()  # which says so if there is no Spark
    with step("starting Spark"):
        from py4j.protocol import Py4JError
        from pyspark.errors import PySparkException

        from freshfeed.batch.session import logged_cause, spark_log, start_spark

        spark = start_spark(settings, brief)
    # On Ctrl-C, pyspark's handler fails and py4j logs its traces. The JVM ends with this process anyway.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    logging.getLogger().setLevel(logging.CRITICAL)
    try:
        yield spark
    except (Py4JError, PySparkException) as error:
        raise FreshfeedError(
            f"Spark failed: {logged_cause(error, settings)} The full trace is in {spark_log(settings)}."
        ) from None


@contextmanager
def alone(settings: Settings, task: str, wait: bool) -> Iterator[None]:
    """One such task at a time in a home."""
    from filelock import FileLock, Timeout

    settings.home.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(settings.home / f"{task}.lock").acquire(blocking=wait)
    except Timeout:
        raise FreshfeedError(f"Another `{task}` is running in {settings.home}. Wait for it to end.") from None
    with lock:
        yield
