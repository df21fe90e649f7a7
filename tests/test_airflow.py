"""The DAGs, in Airflow's own environment."""

import json
import os
import re
import shutil
import subprocess
import sys
import threading
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import pairwise
from pathlib import Path

import pytest
from serving import eventually

from freshfeed.batch import launcher
from freshfeed.batch.nightly import JOBS, STEPS
from freshfeed.lake import EVENTS, FEEDBACK, PUBLISHED
from freshfeed.services.ports import listen_on

ROOT = Path(__file__).parents[1]
PYTHON = ROOT / ".venv-airflow/bin/python"
HOOK_SECRET, REDIS_SECRET = "T0-hook-secret", "redis://:hush-hush@127.0.0.1:1/0"
AT_ONCE = """
from datetime import timedelta

def submit(job, arguments, shipped=submit, **task):
    return shipped(job, arguments, retry_delay=timedelta(0), retry_exponential_backoff=0, **task)
"""
# Stands in for spark-submit where the launcher's own work is beside the point. It plays what the test has scripted.
SCRIPTED = f"""#!{sys.executable}
import json, os, pathlib, sys
here = pathlib.Path(__file__).parent
job = next(pathlib.Path(each).stem for each in sys.argv if each.endswith(".py"))
with (here / "calls").open("a") as calls:
    print(json.dumps([job, sys.argv[1:], os.environ.get("FRESHFEED_REDIS__URL")]), file=calls)
script = json.loads((here / "script").read_text())
line, code = script[job].pop(0) if script.get(job) else ("", 0)
(here / "script").write_text(json.dumps(script))
print("INFO SparkContext", line, "INFO ShutdownHookManager", sep="\\n")
sys.exit(code)
"""
SMALL_DATA = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.driver.extraJavaOptions": "-XX:+UseParallelGC -XX:TieredStopAtLevel=1",
    "spark.ui.enabled": "false",
    "spark.log.level": "WARN",
    "spark.sql.shuffle.partitions": "1",
    "spark.sql.artifact.isolation.enabled": "false",
    "spark.python.sql.dataFrameDebugging.enabled": "false",
    "spark.databricks.delta.snapshotPartitions": "1",
}


class Airflow:
    """One process for all requests, since Airflow takes seconds to import."""

    def __init__(self, folder, site, **env):
        assert PYTHON.exists(), "`make test` creates .venv-airflow"
        self.folder, self.log = folder, folder / "airflow.log"
        dags = shutil.copytree(ROOT / "airflow_dags", folder / "dags")
        with (dags / "freshfeed_airflow/site.py").open("a") as file:
            file.write(site)
        own = {name: value for name, value in os.environ.items() if not name.startswith("AIRFLOW")} | {
            "AIRFLOW_HOME": str(folder),
            "AIRFLOW__CORE__DAGS_FOLDER": str(dags),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__FRESHFEED__JOBS": str(ROOT / "jobs"),
            "AIRFLOW_CONN_SPARK_DEFAULT": json.dumps({"conn_type": "spark", "host": "local[2]"}),
            "SCARF_ANALYTICS": "false",
            "no_proxy": "*",
        }
        self.env = own | env
        answers, theirs = os.pipe()
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [PYTHON, "-P", ROOT / "tests/airflow_driver.py", str(theirs)],
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                pass_fds=[theirs],
                cwd=folder,
                env=self.env,
                text=True,
            )
        os.close(theirs)
        self._answers = os.fdopen(answers)

    def ask(self, name, **arguments):
        print(json.dumps([name, arguments]), file=self._process.stdin, flush=True)
        answer = self._answers.readline()
        assert answer, self.log.read_text()[-5000:]
        return json.loads(answer)

    def run(self, dag, **options):
        """Each task's state and tries."""
        return {task: tuple(outcome) for task, outcome in self.ask("run", dag=dag, **options).items()}

    def scripted(self, dag, script=None, **options):
        """The same, and each call of spark-submit."""
        self.ask("environ", **self.stage(script or {}))
        return self.run(dag, **options), self.calls()

    def stage(self, script):
        """Returns the settings under which the stand-in plays it."""
        (self.folder / "bin/script").write_text(json.dumps(script))
        (self.folder / "bin/calls").write_text("")
        secrets = {"conn_type": "generic", "extra": {"FRESHFEED_REDIS__URL": REDIS_SECRET}}
        return {
            "AIRFLOW__FRESHFEED__PYTHON": str(self.folder / "bin/python"),
            "AIRFLOW__FRESHFEED__SPARK": '{"jars": "a.jar"}',
            "AIRFLOW__FRESHFEED__HOME": "",
            "AIRFLOW__FRESHFEED__CONFIG": "",
            "AIRFLOW_CONN_FRESHFEED": json.dumps(secrets),
        }

    def calls(self):
        return list(map(json.loads, (self.folder / "bin/calls").read_text().splitlines()))

    def point_at(self, home):
        self.ask(
            "environ",
            AIRFLOW__FRESHFEED__PYTHON=sys.executable,
            AIRFLOW__FRESHFEED__SPARK=json.dumps({"conf": SMALL_DATA}),
            AIRFLOW__FRESHFEED__HOME=str(home.path),
            AIRFLOW__FRESHFEED__CONFIG=str(home.config),
            AIRFLOW_CONN_FRESHFEED=json.dumps({"conn_type": "generic"}),
        )

    def close(self):
        self._process.kill()
        self._process.communicate()
        self._answers.close()


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path == f"/hooks/{HOOK_SECRET}" and self.server.status == 200:
            self.server.alerts.append(body)
        self.send_response(self.server.status)
        self.end_headers()

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def webhook():
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.alerts, server.status = [], 200
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def alerts(airflow, webhook):
    airflow.ask("clear_variables")
    webhook.alerts.clear()
    return webhook.alerts


@pytest.fixture(scope="module")
def airflow(tmp_path_factory, webhook):
    folder = tmp_path_factory.mktemp("airflow")
    (folder / "bin").mkdir()
    (folder / "bin/python").symlink_to(sys.executable)
    (folder / "bin/spark-submit").write_text(SCRIPTED)
    (folder / "bin/spark-submit").chmod(0o755)
    url = f"http://127.0.0.1:{webhook.server_port}/hooks/{HOOK_SECRET}"
    airflow = Airflow(
        folder, AT_ONCE, AIRFLOW_CONN_FRESHFEED_ALERTS=json.dumps({"conn_type": "generic", "password": url})
    )
    airflow.ask("initdb")
    yield airflow
    airflow.close()
    assert HOOK_SECRET not in airflow.log.read_text()


def all_but(*steps):
    return "|".join(step for step in STEPS if step not in steps)


def click(user, item, day):
    return {"user_id": user, "item_id": item, "type": "click", "time": f"2024-03-0{day}T12:00:00Z"}


def test_the_dags_import_without_freshfeed_and_follow_the_declaration(airflow):
    assert subprocess.run([PYTHON, "-I", "-c", "import freshfeed"], capture_output=True).returncode
    found = airflow.ask("described", folder=str(airflow.folder / "dags"))
    assert found["errors"] == {}
    dags = {name.removeprefix("freshfeed_"): dag for name, dag in found["dags"].items()}
    assert {name: list(dag["tasks"]) for name, dag in dags.items()} == {
        "nightly": list(STEPS),
        "training": ["train"],
        "health": ["health"],
        "upkeep": ["erase", "upkeep"],
    }
    assert all(dags["nightly"]["tasks"][step]["after"] == [before] for before, step in pairwise(STEPS))
    assert {*STEPS} == {"inputs", *JOBS, "train"}
    assert (ROOT / "airflow_dags/freshfeed_airflow/steps.json").samefile(ROOT / "src/freshfeed/batch/steps.json")
    for dag in dags.values():
        assert (dag["catchup"], dag["max_active_runs"], dag["timetable"]) == (False, 1, "CronTriggerTimetable")
        for name, task in dag["tasks"].items():
            assert (ROOT / "jobs" / f"{name}.py").exists()
            assert (task["retries"] > 0, task["has_limit"], task["on_failure"]) == (True, True, ["open_incident"])


def test_the_documented_swap_replaces_every_task(tmp_path):
    [swap] = re.findall(r"```python\n(.*?)```", (ROOT / "docs/airflow.md").read_text(), re.DOTALL)
    swapped = Airflow(tmp_path, swap)
    try:
        found = swapped.ask("described", folder=str(tmp_path / "dags"))
    finally:
        swapped.close()
    tasks = [task for dag in found["dags"].values() for task in dag["tasks"].values()]
    assert (found["errors"], len(tasks)) == ({}, len(STEPS) + 4)
    assert {task["operator"] for task in tasks} == {"SparkSubmitOperator", "BashOperator"}
    assert all(task["retries"] and task["on_failure"] for task in tasks)


def test_a_night_is_submitted_in_order_and_retried_with_its_secrets_in_the_environment(airflow, alerts):
    script = {"lists": [[f"Error: Cannot reach {REDIS_SECRET}.", 1]]}
    tasks, calls = airflow.scripted("nightly", script, logical_date="2024-03-02T02:00Z")
    assert tasks == {step: ("success", 1 + (step == "lists")) for step in STEPS}
    assert list(dict.fromkeys(job for job, *_ in calls)) == list(STEPS)
    for job, arguments, url in calls:
        assert arguments[:2] == ["--master", "local[2]"]
        assert arguments[-4:] == [str(ROOT / f"jobs/{job}.py"), "--scheduled", "--date=2024-03-01", "--no-force"]
        assert (url, "hush" in str(arguments)) == (REDIS_SECRET, False)
    assert "hush-hush" not in airflow.log.read_text()
    assert alerts == []


@pytest.mark.parametrize(
    ("run", "arguments"),
    [
        ({"logical_date": "2024-03-05T01:00+09:00"}, ["--date=2024-03-03", "--no-force"]),
        ({"run_after": "2024-03-06T23:59Z"}, ["--date=2024-03-05", "--no-force"]),  # by hand, with no logical date
        ({"run_conf": {"day": "2024-02-29", "force": True}}, ["--date=2024-02-29", "--force"]),
    ],
)
def test_the_day_of_a_run_and_a_night_with_nothing_to_do(airflow, run, arguments):
    tasks, calls = airflow.scripted("nightly", {"inputs": [[f"{launcher.IDLE} publishing is held.", 0]]}, **run)
    assert [given[-2:] for _, given, _ in calls] == [arguments]
    assert {state for state, _ in tasks.values()} == {"skipped"}


def test_a_day_that_is_not_over_is_refused(airflow, alerts):
    tomorrow = (datetime.now(UTC) + timedelta(days=1)).date().isoformat()
    tasks, calls = airflow.scripted("nightly", run_conf={"day": tomorrow})
    assert (tasks["inputs"], tasks["publish"][0], calls) == (("failed", 1), "upstream_failed", [])
    assert [alert["text"] for alert in alerts] == [
        f"freshfeed_nightly.inputs failed. {tomorrow} is not over in UTC, so it is not built."
    ]


def test_an_incident_is_told_when_it_opens_and_when_it_closes(airflow, webhook, alerts):
    refusal = {"train": [[f"{launcher.REFUSED} It will not do.", 1]]}
    webhook.status = 500
    assert airflow.scripted("training", refusal)[0] == {"train": ("failed", 1)}
    webhook.status = 200
    assert "the receiver answered 500" in airflow.log.read_text()
    tasks, calls = airflow.scripted("training", {"train": [["Error: MLflow is down.", 1]] * 2})
    assert (tasks, calls[0][1][-2:]) == ({"train": ("failed", 2)}, ["--scheduled", "--no-replay"])
    airflow.scripted("training", refusal)
    airflow.scripted("training")
    assert [(alert["state"], alert["text"]) for alert in alerts] == [
        ("open", "freshfeed_training.train failed. MLflow is down."),
        ("closed", "freshfeed_training.train works again."),
    ]


def test_the_check_through_spark_submit_and_health_without_it(airflow, home, alerts):
    """The one real submit of the default run."""
    airflow.point_at(home)
    home.load("events", [click("u", "A", 1), click("u", "B", 2)])
    tasks = airflow.run("nightly", logical_date="2024-03-02T02:30Z", mark_success_pattern=all_but("check"))
    assert tasks["check"] == ("success", 1)
    assert "Day 2024-03-01: 1 events (1 later events are left out)" in airflow.log.read_text()
    assert airflow.run("health") == {"health": ("failed", 2)}
    assert "Redis does not answer" in alerts[-1]["text"]


@pytest.mark.long
def test_a_whole_night_and_a_backfill_after_it(airflow, home):
    airflow.point_at(home)
    older = [click(user, item, 1) for user, items in {"u": "AB", "w": "ABC"}.items() for item in items]
    home.load("events", [*older, click("w", "D", 2), click("w", "too late", 3)])
    home.configure(training={"nightly": True})
    assert airflow.run("nightly", logical_date="2024-03-03T02:00Z") == dict.fromkeys(STEPS, ("success", 1))
    assert sorted(home.ids("recommend", "u")) == ["C", "D"]
    before = home.lake.stamp(PUBLISHED), home.lake.version(FEEDBACK)
    assert before[0]["day"] == "2024-03-02"

    tasks = airflow.run("nightly", logical_date="2024-03-02T02:00Z", run_conf={"force": True})
    assert {step: state for step, (state, _) in tasks.items()} == dict.fromkeys(STEPS, "skipped") | {
        "inputs": "success"
    }
    assert (home.lake.stamp(PUBLISHED), home.lake.version(FEEDBACK)) == before


@pytest.mark.long
def test_upkeep_and_training(airflow, home):
    airflow.point_at(home)
    home.load("events", [click(f"u{n}", "A", 1) for n in range(60)])
    rows = home.lake.read(EVENTS).repartition(60).localCheckpoint()
    rows.write.format("delta").save(home.lake.path(EVENTS), mode="overwrite")
    assert home.lake.files_per_partition(EVENTS)["2024-03-01"] >= 50
    assert airflow.run("upkeep") == dict.fromkeys(["erase", "upkeep"], ("success", 1))
    assert (home.lake.files_per_partition(EVENTS), home.lake.read(EVENTS).count()) == ({"2024-03-01": 1}, 60)
    assert "Vacuumed events" in airflow.log.read_text()
    assert airflow.run("training") == {"train": ("skipped", 1)}


@pytest.mark.long
def test_a_backfill_under_the_real_scheduler(airflow, alerts):
    """Unlike `dag.test()`, it runs each task in a worker, which reaches connections and variables through the API."""
    refusal = f"{launcher.REFUSED} The day is broken, says {REDIS_SECRET}."
    script = {"check": [[f"{launcher.IDLE} not today.", 0], [refusal, 1], ["", 0]], "feedback": [[launcher.IDLE, 0]]}
    with listen_on(0) as free:
        port = free.getsockname()[1]
    env = airflow.env | airflow.stage(script)
    env |= {"AIRFLOW__API__BASE_URL": f"http://127.0.0.1:{port}", "AIRFLOW__CORE__PARALLELISM": "1"}
    command = [PYTHON.with_name("airflow")]
    with ExitStack() as stack:
        log = stack.enter_context((airflow.folder / "servers.log").open("w"))
        options = {"env": env, "cwd": airflow.folder, "stdout": log, "stderr": log}
        span = "--from-date=2024-04-02", "--to-date=2024-04-05", "--max-active-runs=1"
        for arguments in (["dags", "reserialize"], ["backfill", "create", "--dag-id=freshfeed_nightly", *span]):
            subprocess.run([*command, *arguments], check=True, **options)
        for arguments in (["api-server", "--host=127.0.0.1", f"--port={port}"], ["scheduler", "--skip-serve-logs"]):
            stack.callback(stack.enter_context(subprocess.Popen([*command, *arguments], **options)).terminate)
        eventually(lambda: "Application startup complete" in (airflow.folder / "servers.log").read_text(), 240)
        subprocess.run([*command, "dags", "unpause", "freshfeed_nightly"], check=True, **options)
        eventually(lambda: len(alerts) == 2 and airflow.calls()[-1][0] == "feedback", 240)
    calls = [(job, arguments[-2].removeprefix("--date=")) for job, arguments, _ in airflow.calls()]
    days = ["2024-04-01", "2024-04-02", "2024-04-03"]
    assert calls == [*((job, day) for day in days for job in ("inputs", "check")), ("feedback", days[-1])]
    assert [alert["text"] for alert in alerts] == [
        "freshfeed_nightly.check failed. The day is broken, says ***.",
        "freshfeed_nightly.check works again.",
    ]
    logs = "".join(path.read_text() for path in airflow.folder.rglob("*.log"))
    assert ("The day is broken" in logs, "hush-hush" in logs, HOOK_SECRET in logs) == (True, False, False)
