"""The one file to edit: how a launcher is submitted, who hears of a failure, and when each DAG runs."""

from typing import Any

from airflow.sdk import BaseOperator

from freshfeed_airflow.alerts import close_incident, open_incident
from freshfeed_airflow.launcher import LauncherOperator

SCHEDULES = {"nightly": "0 2 * * *", "training": "30 * * * *", "health": "*/5 * * * *", "upkeep": "0 14 * * *"}  # UTC

# Of every task. Any Airflow callback or notifier may join or replace these.
ON_FAILURE = [open_incident]
ON_SUCCESS = [close_incident]


def submit(job: str, arguments: list[str], *, needs_spark: bool, **task: Any) -> BaseOperator:
    """The task that runs jobs/JOB.py. Every task of every DAG comes from here, so return your own operator.

    Give it `task`, and put the `arguments`, which may be Jinja templates, in one of its templated fields.
    """
    return LauncherOperator(job=job, arguments=arguments, needs_spark=needs_spark, **task)
