"""`backtest`."""

from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from freshfeed.cli.shell import AsJson, instant_of, print_json, print_table, say, spark_for
from freshfeed.cli.training import print_predictions
from freshfeed.errors import FreshfeedError
from freshfeed.feed import MAX_ITEMS

_UNITS = {"ms": 0.001, "s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "": 1}


def backtest(
    context: typer.Context,
    start: Annotated[str | None, typer.Option("--from", metavar="TIME", help="Default: a day before the end.")] = None,
    end: Annotated[
        str | None, typer.Option("--to", metavar="TIME", help="Not included. Default: the end of real traffic.")
    ] = None,
    sample: Annotated[
        float | None,
        typer.Option(min=0, max=1, metavar="SHARE", help="Of the positives. Default: 0.03, or all of a short log."),
    ] = None,
    lag: Annotated[str, typer.Option(help="How old the shared signals are, such as 2s, 5m or 1h.")] = "2s",
    k: Annotated[int, typer.Option("-k", min=1, max=MAX_ITEMS, help="Items per page.")] = 10,
    dump: Annotated[Path | None, typer.Option(help="Write each request and its page here, as JSON Lines.")] = None,
    as_json: AsJson = False,
) -> None:
    """Play the stored log through the real feed on a simulated clock, and score it. Nothing live is touched."""
    settings, seconds = context.obj.settings, _seconds(lag)
    first, last = (instant_of(text, name) if text else None for text, name in ((start, "--from"), (end, "--to")))
    with dump.open("wb") if dump else nullcontext() as file, spark_for(settings) as spark:
        from freshfeed.backtest.run import backtest

        scores = backtest(spark, settings, first, last, sample=sample, lag_seconds=seconds, k=k, dump=file, say=say)
    if as_json:
        print_json(scores)
        return
    names = ("hit_rate", "mrr", "ndcg", "coverage", "age_hours")
    rows = [
        [name, *("" if each[metric] is None else f"{each[metric]:.4f}" for metric in names)]
        for name, each in scores.items()
    ]
    print_table([f"at {k}", *names], rows)
    print(f"\n{scores['feed']['requests']:,} requests. The feed's hits, by the sources that found them:")
    sources = scores["feed"]["sources"].items()
    print_table(["source", "hits", "alone"], [[name, each["hits"], each["unique_hits"]] for name, each in sources])
    for goal, scored in scores["feed"].get("objectives", {}).items():
        print(f"\n{scored.pop('impressions'):,} logged impressions:")
        print_predictions(goal, scored)


def _seconds(text: str) -> float:
    number = text.lower().rstrip("abcdefghijklmnopqrstuvwxyz")
    try:
        if 0 <= (seconds := float(number) * _UNITS[text.lower().removeprefix(number)]) < 1e9:
            return seconds
    except (KeyError, ValueError):
        pass
    raise FreshfeedError(f"--lag takes a time such as 0, 2s, 5m or 1h, not {text!r}.")
