"""`experiment`."""

from typing import Annotated

import typer

from freshfeed.cli.shell import AsJson, print_json, printable, say, spark_for, step
from freshfeed.config.reports import given_reading
from freshfeed.experiments.text import report_lines


def experiment(
    context: typer.Context,
    name: Annotated[str | None, typer.Argument(help="Default: all that are configured or imported.")] = None,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="Nothing earlier counts.")] = None,
    end: Annotated[str | None, typer.Option("--to", metavar="TIME", help="Nothing from this time on counts.")] = None,
    control: Annotated[str | None, typer.Option(metavar="ARM", help="What the others are compared with.")] = None,
    shares: Annotated[
        list[str] | None, typer.Option("--share", metavar="ARM=SHARE", help="An expected share. Repeat for each arm.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Report an A/B test: CTR, watch time, conversion and next-day return per arm, with intervals."""
    settings, reading = context.obj.settings, given_reading(start, end, control, shares or [])
    with spark_for(settings) as spark:
        from freshfeed.batch.experiment_job import run_reports

        with step("measuring"):
            reports = run_reports(spark, settings, name, reading, say)
    if as_json:
        bodies = [report.model_dump() for report in reports]
        print_json(bodies if name is None else bodies[0])
    else:
        print("\n\n".join("\n".join(map(printable, report_lines(report))) for report in reports))
