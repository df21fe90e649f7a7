"""`tune`."""

import os
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer
import yaml

from freshfeed.cli.file_options import reads_files
from freshfeed.cli.importing import staging
from freshfeed.cli.shell import AsJson, instant_of, print_json, print_table, say, spark_for, step
from freshfeed.config import read_yaml
from freshfeed.config.feed import overlaid
from freshfeed.errors import FreshfeedError
from freshfeed.events import EVENTS
from freshfeed.feed import MAX_ITEMS
from freshfeed.ingest.options import FileOptions

_CASES = {"lists": "users", "feed": "requests"}


@reads_files
def tune(
    context: typer.Context,
    options: FileOptions,
    out: Annotated[Path, typer.Option(help="The new config: the present one, with what won.")] = Path("tuned.yaml"),
    train: Annotated[Path | None, typer.Option(help="Events to tune on. Default: the imported log.")] = None,
    cut: Annotated[
        str | None, typer.Option(metavar="TIME", help="Validate from here. Default: the last tenth.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="TIME", help="Leave later events out, to score on.")] = None,
    k: Annotated[int, typer.Option("-k", min=1, max=MAX_ITEMS, help="Items per user.")] = 10,
    trials: Annotated[int, typer.Option(min=1, help="Settings of the lists to try.")] = 60,
    feed: Annotated[bool, typer.Option(help="Then search the weights of the feed's sources, by a backtest.")] = True,
    force: Annotated[bool, typer.Option("--force", help="Write over the file of --out.")] = False,
    as_json: AsJson = False,
) -> None:
    """Search the lists' settings and the sources' weights on a validation cut, and write the config that wins."""
    settings, present = context.obj.settings, context.obj.config or os.environ.get("FRESHFEED_CONFIG")
    first, last = (instant_of(text, name) if text else None for text, name in ((cut, "--cut"), (until, "--until")))
    if first and last and first >= last:
        raise FreshfeedError("--cut must come before --until.")
    if not out.parent.is_dir() or out.is_dir():
        raise FreshfeedError(f"Cannot write {out}: give --out a file in a folder that exists.")
    if out.exists() and not force:
        raise FreshfeedError(f"{out} exists. Give another --out, or --force.")
    with (
        staging([train], EVENTS, options, settings) if train else nullcontext() as staged,
        spark_for(settings) as spark,
    ):
        from freshfeed.batch.importing import Importer, read_staged
        from freshfeed.batch.tune import tune

        events = None
        if staged:
            events = Importer(spark, settings).valid_rows(read_staged(spark, staged), EVENTS, staged.mapping, say)
        with step("tuning"):
            report = tune(
                spark, settings, train=events, cut=first, until=last, k=k, trials=trials, with_feed=feed, say=say
            )
    out.touch(0o600)  # the present config may hold passwords
    config = overlaid(read_yaml(Path(present)) if present else {}, report["config"])
    out.write_text(yaml.safe_dump(config, sort_keys=False, allow_unicode=True), encoding="utf-8")
    if as_json:
        print_json(report)
        return
    for part in [part for part in _CASES if part in report]:
        told = report[part]
        print(f"NDCG@{k} of the {part}: {told['ndcg_before']:.4f} before, and {told['ndcg']:.4f} now.")
        print(f"Of {told['cases']:,} {_CASES[part]}, half chose the settings and the other half gave these figures.")
        rows = [[name, each["hits"], each["unique_hits"]] for name, each in told["sources"].items()]
        print_table(["source", "hits", "alone"], rows)
        print()
    print(f"Wrote {out}. Use it with --config.")
