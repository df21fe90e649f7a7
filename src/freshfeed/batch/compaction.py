"""Merging the small files that the archive leaves, one a minute in each table."""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext

from freshfeed.errors import Say
from freshfeed.lake import APPENDED, Lake, Table

CROWDED = 50  # files in a partition


def compact(
    lake: Lake,
    say: Say,
    turn: Callable[[], AbstractContextManager[object]] = nullcontext,
    tables: Iterable[Table] = APPENDED,
) -> None:
    """An import fails if files that it has read are replaced, so hold the archive's turn, or say how to take it."""
    for table in tables:
        if crowded := [name for name, files in lake.files_per_partition(table).items() if files >= CROWDED]:
            with turn():
                merged = lake.compact(table, crowded)
            if merged:
                say(f"Merged {merged:,} small files of {table.name}")
