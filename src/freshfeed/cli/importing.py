"""`import`."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from freshfeed.cli.file_options import reads_files
from freshfeed.cli.shell import AsJson, alone, print_json, print_table, printable, say, spark_for, step
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.events import ASSIGNMENTS, EVENTS, KINDS, Kind
from freshfeed.ingest.options import FileOptions

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from freshfeed.batch.importing import Summary
    from freshfeed.ingest.files import Staged

DAY = ["%Y-%m-%d"]
BRIEF_ROWS = 100_000


@reads_files
def import_records(
    context: typer.Context,
    what: Literal["events", "items", "users", "labels", "assignments"],
    options: FileOptions,
    files: Annotated[
        list[Path] | None, typer.Argument(help="CSV, TSV, JSON Lines or Parquet files, or folders.")
    ] = None,
    source: Annotated[str | None, typer.Option("--input", help="Read this input of the config instead.")] = None,
    first: Annotated[datetime | None, typer.Option("--from", formats=DAY, help="The input's first day.")] = None,
    last: Annotated[datetime | None, typer.Option("--to", formats=DAY, help="The input's last day.")] = None,
    sample_users: Annotated[float | None, typer.Option(min=0, max=1, help="Keep this share of users, whole.")] = None,
    experiment: Annotated[str | None, typer.Option(metavar="NAME", help="The experiment of every assignment.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the mapping, times and rejects only.")] = False,
    as_json: AsJson = False,
) -> None:
    """Read events, items, users, labelled pairs or assignments into the lake. Importing twice changes nothing."""
    settings, kind, options = context.obj.settings, KINDS[what], replace(options, experiment=experiment)
    if bool(files) == bool(source) or (source and options != FileOptions()) or (files and (first or last)):
        raise FreshfeedError("Give either files with their options, or --input NAME with --from and --to.")
    if source and (source not in settings.inputs or settings.inputs[source].kind != what):
        names = [name for name, each in settings.inputs.items() if each.kind == what]
        raise FreshfeedError(
            f"The config has no input of {what} named {source!r}. It has: {', '.join(names) or 'none'}."
        )
    if source and source in settings.topic_inputs:
        if first or last or sample_users is not None:
            raise FreshfeedError("A topic is read from its `start` on, without --from, --to or --sample-users.")
        _import_topic(settings, source, dry_run, as_json)
        return
    with (
        staging(files, kind, options, settings) if files else nullcontext() as staged,
        spark_for(settings, brief=staged is not None and staged.rows < BRIEF_ROWS) as spark,
    ):
        from freshfeed.batch.importing import Importer

        importer = Importer(spark, settings, sample_users, dry_run)
        with step("checking and storing"), nullcontext() if dry_run else _in_turn(spark, settings, kind):
            if staged:
                summary = importer.files(staged, kind)
            else:
                summary = importer.input(
                    str(source), first.date() if first else None, last.date() if last else None, say
                )
                summary.require_a_good_row()
    if as_json:
        print_json(vars(summary))
    else:
        print_summary(summary, kind, dry_run)


def _import_topic(settings: Settings, name: str, dry_run: bool, as_json: bool) -> None:
    """Through our own topics, so that the live state learns of the records too."""
    with spark_for(settings) as spark:
        from freshfeed.batch.archive import catch_up
        from freshfeed.batch.bridge import Bridge

        bridge = Bridge(spark, settings, name, say)
        if dry_run:
            summary = bridge.preview()
            summary.require_a_good_row()
            if as_json:
                print_json(vars(summary))
            else:
                print_summary(summary, KINDS[settings.inputs[name].kind], dry_run)
            return
        with step("reading the topic and archiving"):
            read = bridge.drain()
            catch_up(spark, settings, say)
    if as_json:
        print_json({"rows": read})
    else:
        print(f"Read and archived {read:,} new records. Any that were rejected are in the quarantine table.")


@contextmanager
def _in_turn(spark: "SparkSession", settings: Settings, kind: Kind) -> Iterator[None]:
    """An undated item or user counts as the latest write, so the API's earlier ones are archived first."""
    from freshfeed.batch.archive import catch_up
    from freshfeed.batch.turns import turn

    with alone(settings, "import", wait=True), ExitStack() as stack:
        if kind is not EVENTS:
            catch_up(spark, settings, say)
        try:
            stack.enter_context(turn(settings))
        except FreshfeedError as error:
            if kind is not EVENTS:
                raise
            say(f"Going on without Kafka, which events do not need. {error}")
        yield


@contextmanager
def staging(files: list[Path], kind: Kind, options: FileOptions, settings: Settings) -> Iterator["Staged"]:
    """Comes before Spark starts, so that a file which cannot be understood is refused at once."""
    from freshfeed.ingest.files import stage

    if not settings.spark.master.startswith("local"):
        raise FreshfeedError("Files are read on this machine. Set spark.master to local[*], or use a configured input.")
    with tempfile.TemporaryDirectory(prefix="freshfeed-") as folder:
        with step(f"reading {kind.name}"):
            staged = stage(files, kind, options, settings.feedback.weights, Path(folder))
        yield staged


def print_summary(summary: "Summary", kind: Kind, dry_run: bool = False) -> None:
    print_table(("field", "from"), list(summary.mapping.items()))
    print(f"\n{summary.rows:,} rows: {summary.rows - summary.rejected:,} valid, {summary.rejected:,} rejected")
    if summary.first_time:
        print(f"From {summary.first_time:%Y-%m-%d %H:%M:%S} to {summary.last_time:%Y-%m-%d %H:%M:%S} UTC")
    for reason, count in summary.reasons.most_common():
        print(printable(f"  {count:,} x {reason}, as in {summary.examples[reason]}"))
    if dry_run:
        print("A dry run: nothing was stored.")
    else:
        kept = "; the rejected rows are in the quarantine table" if summary.rejected else ""
        print(f"Stored {summary.stored:,} {'new ' if kind in (EVENTS, ASSIGNMENTS) else ''}{kind.name}{kept}.")
