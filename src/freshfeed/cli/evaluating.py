"""`evaluate`."""

from contextlib import ExitStack
from pathlib import Path
from typing import Annotated

import typer

from freshfeed.cli.file_options import reads_files
from freshfeed.cli.importing import staging
from freshfeed.cli.shell import AsJson, instant_of, print_json, print_table, say, spark_for, step
from freshfeed.errors import FreshfeedError
from freshfeed.evaluation import METRICS, with_only
from freshfeed.events import EVENTS, RECOMMENDATIONS
from freshfeed.feed import MAX_ITEMS
from freshfeed.ingest.options import FileOptions


@reads_files
def evaluate(
    context: typer.Context,
    options: FileOptions,
    train: Annotated[Path | None, typer.Option(help="Events to build from.")] = None,
    test: Annotated[Path | None, typer.Option(help="Events to score on.")] = None,
    cut: Annotated[str | None, typer.Option(metavar="TIME", help="Split the imported log at this time.")] = None,
    list_name: Annotated[str | None, typer.Option("--list", help="Recommend from this list alone.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, max=MAX_ITEMS, help="Items per user.")] = 10,
    other: Annotated[str | None, typer.Option(help="Score this file or table of recommendations too.")] = None,
    as_json: AsJson = False,
) -> None:
    """Score top-N recommendations, beside the most-popular baseline. Nothing is stored or published."""
    if bool(train) != bool(test) or bool(train) == bool(cut):
        raise FreshfeedError("Give either --train FILE and --test FILE, or --cut TIME.")
    settings = with_only(context.obj.settings, list_name) if list_name else context.obj.settings
    instant = instant_of(cut, "--cut") if cut else None
    other_file = Path(other) if other and Path(other).exists() and not Path(other, "_delta_log").exists() else None
    files = {
        "train": (train, EVENTS, options),
        "test": (test, EVENTS, options),
        "other": (other_file, RECOMMENDATIONS, FileOptions()),
    }
    with ExitStack() as stack:
        staged = {
            name: (stack.enter_context(staging([path], kind, how, settings)), kind)
            for name, (path, kind, how) in files.items()
            if path
        }
        spark = stack.enter_context(spark_for(settings))
        stack.enter_context(step("building and scoring"))
        from freshfeed.batch import evaluate as job
        from freshfeed.batch.importing import Importer, read_staged

        importer = Importer(spark, settings)
        frames = {
            name: importer.valid_rows(read_staged(spark, each), kind, each.mapping, say)
            for name, (each, kind) in staged.items()
        }
        if other and not other_file:
            raw, mapping = job.read_recommendations(spark, other)
            frames["other"] = importer.valid_rows(raw, RECOMMENDATIONS, mapping, say)
        frames |= job.split_lake(spark, settings, instant) if instant else {}
        scores = job.evaluate(settings=settings, k=k, alone=(), **frames)
    if as_json:
        print_json(scores)
        return
    names = [*METRICS, "coverage"]
    print_table(
        [f"at {k}", *names], [[name, *(f"{each[metric]:.4f}" for metric in names)] for name, each in scores.items()]
    )
    print(f"{scores['feed']['users']:,} users scored; {scores['feed']['skipped_users']:,} with no test item skipped.")
