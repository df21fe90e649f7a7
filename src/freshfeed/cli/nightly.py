"""`nightly`."""

from datetime import datetime
from typing import Annotated

import typer

from freshfeed.cli.importing import DAY
from freshfeed.cli.shell import AsJson, alone, print_json, say, spark_for, step


def nightly(
    context: typer.Context,
    day: Annotated[
        datetime | None, typer.Option("--date", formats=DAY, help="Default: the last of real traffic.")
    ] = None,
    force: Annotated[bool, typer.Option("--force", help="Publish even an older, empty or refused day.")] = False,
    as_json: AsJson = False,
) -> None:
    """Archive the topics, check the day, build profiles and lists, gate and publish them, and train."""
    settings = context.obj.settings
    with alone(settings, "nightly", wait=False), spark_for(settings) as spark:
        from freshfeed.batch.nightly import run_nightly

        report = run_nightly(spark, settings, day.date() if day else None, force=force, say=say, step=step)
    if as_json:
        print_json(report)
    elif "publish" in report:
        print(f"Published {report['day']}.")
