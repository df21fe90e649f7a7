"""`train`."""

from typing import Annotated

import typer

from freshfeed.cli.shell import AsJson, print_json, print_table, say, spark_for, step

_METRICS = ("auc", "log_loss", "mean_prediction", "rate")


def train(
    context: typer.Context,
    force: Annotated[bool, typer.Option("--force", help="Promote the new model whatever the gate says.")] = False,
    replay: Annotated[bool, typer.Option(help="Replay the log if the served pages have too few samples.")] = True,
    as_json: AsJson = False,
) -> None:
    """Train a ranker, register it in MLflow, and promote it if it beats the champion on later data."""
    settings = context.obj.settings
    with spark_for(settings) as spark, step("training"):
        from freshfeed.batch import train as job

        report = job.train(spark, settings, "always" if replay else "never", force=force, say=say)
    if as_json:
        print_json(report)
        return
    metrics = report["metrics"]
    print(f"On the latest {metrics['holdout']:,.0f} samples:")
    for goal in report["objectives"]:
        scorers = ("linear", "trees", *report["networks"])
        print_predictions(
            goal, {each: {name: metrics.get(f"{goal}.{each}.{name}") for name in _METRICS} for each in scorers}
        )
    print(f"\n{job.told(report)}")


def print_predictions(goal: str, scorers: dict[str, dict[str, float | None]]) -> None:
    rows = [
        [scorer, *("" if each[name] is None else f"{each[name]:.4f}" for name in _METRICS)]
        for scorer, each in scorers.items()
    ]
    print_table([goal, *_METRICS], rows)
