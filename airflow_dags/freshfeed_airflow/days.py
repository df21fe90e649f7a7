"""Which day a nightly run builds."""

from datetime import UTC, date, datetime, timedelta
from typing import Any

from airflow.sdk.exceptions import AirflowFailException


def day_of(dag_run: Any, given: str | None = None) -> str:
    """The day in UTC before the run was due, which every task and retry of the run agree on.

    The logical date is when the schedule fires. A run by hand may have none, and is due when it is triggered.
    """
    due = dag_run.logical_date or dag_run.run_after
    day = date.fromisoformat(given) if given else due.astimezone(UTC).date() - timedelta(days=1)
    if day >= datetime.now(UTC).date():
        raise AirflowFailException(f"{day} is not over in UTC, so it is not built.")
    return day.isoformat()
