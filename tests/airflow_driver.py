"""Runs in Airflow's environment. Reads one request a line, and answers each in JSON on the descriptor it is given."""

import json
import os
import sys
import time
from datetime import datetime
from unittest.mock import patch

from airflow.dag_processing.dagbag import DagBag
from airflow.models import Variable
from airflow.utils.db import initdb
from airflow.utils.session import create_session


def described(folder):
    bag = DagBag(folder)
    dags = {
        name: {
            "catchup": dag.catchup,
            "max_active_runs": dag.max_active_runs,
            "timetable": type(dag.timetable).__name__,
            "tasks": {
                task.task_id: {
                    "operator": type(task).__name__,
                    "after": sorted(task.upstream_task_ids),
                    "retries": task.retries,
                    "has_limit": task.execution_timeout is not None,
                    "on_failure": [each.__name__ for each in task.on_failure_callback],
                }
                for task in dag.tasks
            },
        }
        for name, dag in bag.dags.items()
    }
    return {"errors": bag.import_errors, "dags": dags}


def run(dag, logical_date=None, run_after=None, **options):
    dates = {"logical_date": logical_date, "run_after": run_after}
    dates = {name: text and datetime.fromisoformat(text) for name, text in dates.items()}
    # It would sleep a second for each task that is skipped.
    with patch("time.sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.02))):
        done = DagBag(FOLDER).dags[f"freshfeed_{dag}"].test(**dates, **options)
    return {each.task_id: [each.state, each.try_number] for each in done.get_task_instances()}


def clear_variables():
    with create_session() as session:
        session.query(Variable).delete()


def environ(**values):
    os.environ.update(values)


if __name__ == "__main__":
    FOLDER = os.environ["AIRFLOW__CORE__DAGS_FOLDER"]
    sys.path.append(FOLDER)
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            name, arguments = json.loads(line)
            action = {each.__name__: each for each in (initdb, described, run, clear_variables, environ)}[name]
            print(json.dumps(action(**arguments)), file=answers, flush=True)
