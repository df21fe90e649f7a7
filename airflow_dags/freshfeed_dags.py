"""Freshfeed's Airflow DAGs. What a team changes is in freshfeed_airflow/site.py."""

import json
from datetime import timedelta
from importlib import resources
from typing import Any

from airflow.sdk import DAG, BaseOperator, CronTriggerTimetable, Param, chain
from freshfeed_airflow import site
from freshfeed_airflow.days import day_of

# A link to the file from which `freshfeed nightly` takes the order too.
NIGHTLY_STEPS = json.loads(resources.files("freshfeed_airflow").joinpath("steps.json").read_text())


def freshfeed_dag(name: str, about: str, retries: int, pause: timedelta, limit: timedelta, **more: Any) -> DAG:
    """Missed runs are not made up for, since each run does all that is due."""
    return DAG(
        f"freshfeed_{name}",
        description=about,
        # Named, since a bare cron string means what the installation's settings say, and so would the logical date.
        schedule=CronTriggerTimetable(site.SCHEDULES[name], timezone="UTC"),
        catchup=False,
        max_active_runs=1,
        max_active_tasks=1,
        tags={"freshfeed"},
        default_args={
            "retries": retries,
            "retry_delay": pause,
            "retry_exponential_backoff": 2,
            "execution_timeout": limit,
            "on_failure_callback": site.ON_FAILURE,
            "on_success_callback": site.ON_SUCCESS,
        },
        **more,
    )


def launcher(job: str, *arguments: str, needs_spark: bool = True) -> BaseOperator:
    return site.submit(job, list(arguments), needs_spark=needs_spark, task_id=job)


with freshfeed_dag(
    "nightly",
    "Check yesterday, build its profiles and lists, gate and publish them, and train.",
    retries=3,
    pause=timedelta(minutes=5),
    limit=timedelta(hours=12),
    params={
        "day": Param(None, type=["null", "string"], format="date", description="Default: the day before the run."),
        "force": Param(False, type="boolean", description="Go on past the data check and the quality gate."),
    },
    user_defined_macros={"day_of": day_of},
):
    night = "--scheduled", "--date={{ day_of(dag_run, params.day) }}", "--{{ 'force' if params.force else 'no-force' }}"
    chain(*(launcher(step, *night) for step in NIGHTLY_STEPS))

with freshfeed_dag(
    "training", "Train on the new samples.", retries=1, pause=timedelta(minutes=5), limit=timedelta(hours=2)
):
    launcher("train", "--scheduled", "--no-replay")

with freshfeed_dag(
    "health", "Check the stream and its lag.", retries=1, pause=timedelta(minutes=1), limit=timedelta(minutes=4)
):
    launcher("health", needs_spark=False)

with freshfeed_dag(
    "upkeep", "Erase, compact and expire.", retries=3, pause=timedelta(minutes=5), limit=timedelta(hours=6)
):
    # Neither waits for the other's success: an erasure has a deadline.
    launcher("erase")
    launcher("upkeep")
