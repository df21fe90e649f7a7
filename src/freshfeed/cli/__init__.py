"""The `freshfeed` command. A command imports Spark only when it runs, so `similar` and `recommend` start fast."""

import argparse
import io
import sys

import redis
import typer

from freshfeed.cli import (
    answers,
    backtesting,
    bad_day,
    demo,
    evaluating,
    experimenting,
    forgetting,
    importing,
    labelling,
    nightly,
    operating,
    serving,
    setup,
    streaming,
    training,
    tuning,
)
from freshfeed.cli.shell import Invocation, say
from freshfeed.errors import FreshfeedError

app = typer.Typer(
    help="An open feed recommender on Spark, Delta and Redis.",
    epilog="Every command takes --home DIR (FRESHFEED_HOME) and --config FILE (FRESHFEED_CONFIG).",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
app.command("import")(importing.import_records)
for command in (
    nightly.nightly,
    training.train,
    answers.similar,
    answers.recommend,
    serving.serve,
    serving.console,
    operating.up,
    operating.status,
    operating.down,
    streaming.stream,
    streaming.rebuild,
    evaluating.evaluate,
    backtesting.backtest,
    tuning.tune,
    experimenting.experiment,
    labelling.pairs,
    demo.demo,
    setup.doctor,
    setup.jars,
    bad_day.exclude,
    bad_day.rollback,
    forgetting.forget,
    forgetting.erase,
):
    app.command()(command)


def main(arguments: list[str] | None = None) -> None:
    # Taken out first, so that they may stand before or after the command's name.
    shared = argparse.ArgumentParser(prog="freshfeed", add_help=False, allow_abbrev=False)
    shared.add_argument("--home")
    shared.add_argument("--config")
    given, rest = shared.parse_known_args(arguments)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(rest, prog_name="freshfeed", obj=Invocation(given.config, given.home))
    except (FreshfeedError, OSError) as error:
        say(f"Error: {error}")
        sys.exit(1)
    except redis.RedisError as error:
        say(f"Error: Redis failed: {error} Run `freshfeed doctor`.")
        sys.exit(1)
