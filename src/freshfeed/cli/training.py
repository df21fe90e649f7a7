"""`train`."""

from typing import Annotated

import typer

from freshfeed.cli.shell import AsJson, print_json, print_table, say, spark_for, step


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
    metrics, names = report["metrics"], ("auc", "log_loss", "mean_prediction", "rate")
    rows = [
        [
            goal,
            scorer,
            *(f"{metrics[key]:.4f}" if (key := f"{goal}.{scorer}.{name}") in metrics else "" for name in names),
        ]
        for goal in report["objectives"]
        for scorer in ("linear", "trees")
    ]
    print_table(["on the holdout", "", *names], rows)
    print(f"\n{job.told(report)}")
