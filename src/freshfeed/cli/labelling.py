"""`pairs`, which exports pairs of items to label. `import labels` reads them back."""

import csv
import re
from pathlib import Path
from typing import Annotated

import typer

from freshfeed.cli.shell import spark_for, step
from freshfeed.errors import FreshfeedError

MAX_PAIRS = 100_000


def pairs(
    context: typer.Context,
    file: Annotated[Path, typer.Argument(help="A new CSV file.")],
    n: Annotated[int, typer.Option("-n", min=1, max=MAX_PAIRS, help="How many pairs.")] = 500,
    list_name: Annotated[str | None, typer.Option("--list", help="A built list. Default: all of them.")] = None,
) -> None:
    """Export candidates of the built lists that are not labelled yet, to be marked as relevant or not."""
    if file.exists():
        raise FreshfeedError(f"{file} exists, and may hold labels. Name a new file.")
    with spark_for(context.obj.settings, brief=True) as spark, step("drawing pairs"):
        from freshfeed.batch.labels import COLUMNS, pairs_to_label

        rows = pairs_to_label(spark, context.obj.settings, n, list_name)
    with file.open("x", encoding="utf-8-sig", newline="") as output:  # a spreadsheet needs the mark to read UTF-8
        csv.writer(output).writerows([COLUMNS, *([_as_text(cell) for cell in row] for row in rows)])
    print(f"Wrote {len(rows):,} pairs. Put yes or no under `relevant`, then run `freshfeed import labels {file}`.")


def _as_text(cell: str | None) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = " ".join((cell or "").split())
    return f"'{text}" if re.match(r"[=+\-@]", text) else text
