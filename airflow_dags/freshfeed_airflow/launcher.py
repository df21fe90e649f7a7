"""The operator behind the default `submit`: a launcher of jobs/, in Freshfeed's own environment."""

import json
import os
import subprocess
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from airflow.providers.apache.spark.hooks.spark_submit import SparkSubmitHook
from airflow.sdk import BaseOperator, Context
from airflow.sdk.configuration import conf
from airflow.sdk.exceptions import AirflowException, AirflowFailException, AirflowSkipException
from airflow.sdk.log import mask_secret, redact

from freshfeed_airflow.connections import optional_connection

SPARK_CONNECTION = "spark_default"
ENVIRONMENT_CONNECTION = "freshfeed"  # its extra holds environment variables, such as FRESHFEED_REDIS__URL
# How a launcher starts its last word.
IDLE, REFUSED, ERROR = "Nothing to do:", "Refused:", "Error:"


def option(name: str) -> str:
    """From the section [freshfeed] of Airflow's configuration. The defaults suit DAGs that are in the checkout."""
    checkout = Path(__file__).resolve().parents[2]
    defaults = {"python": checkout / ".venv/bin/python", "jobs": checkout / "jobs", "spark": "{}"}
    return conf.get("freshfeed", name, fallback="") or str(defaults.get(name, ""))


class _Listener(SparkSubmitHook):
    """Keeps the launcher's last word, which the provider only logs."""

    last_word = ""

    def _process_spark_submit_log(self, itr: Iterator[Any]) -> None:
        super()._process_spark_submit_log(self._heard(itr))

    def _heard(self, lines: Iterable[str]) -> Iterator[str]:
        for line in map(_masked, lines):
            self.last_word = _last_word([self.last_word, line])
            yield line


class LauncherOperator(BaseOperator):
    """Skips when the launcher had nothing to do, and fails without a retry when it refused the night."""

    template_fields = ("arguments",)

    def __init__(self, *, job: str, arguments: list[str], needs_spark: bool, **task: Any) -> None:
        super().__init__(**task)
        self.job, self.arguments, self.needs_spark = job, arguments, needs_spark
        self._hook: _Listener | None = None

    def execute(self, context: Context) -> None:
        if not Path(python := option("python")).is_file():
            raise AirflowFailException(f"There is no {python}. Set [freshfeed] python to that of Freshfeed.")
        launcher = f"{option('jobs').rstrip('/')}/{self.job}.py"
        places = [f"--{name}={option(name)}" for name in ("config", "home") if option(name)]
        if not self.needs_spark:
            self._run([python, launcher, *self.arguments, *places])
            return
        if not optional_connection(SPARK_CONNECTION):  # the provider would try YARN
            raise AirflowFailException(f"Add the connection {SPARK_CONNECTION}, whose host is Spark's master.")
        options = json.loads(option("spark"))
        if "jars" not in options:
            options["jars"] = self._run([python, "-P", "-m", "freshfeed.cli", *places, "jars"]).strip()
        hook = self._hook = _Listener(
            conn_id=SPARK_CONNECTION,
            application_args=[*self.arguments, *places],
            **{"name": f"freshfeed {self.job}", **options},
        )
        try:
            hook.submit(launcher, env=_environment())
        except AirflowException:
            if hook.last_word.startswith(REFUSED):
                raise AirflowFailException(hook.last_word.removeprefix(REFUSED).strip()) from None
            if hook.last_word.startswith(ERROR):
                raise AirflowException(hook.last_word.removeprefix(ERROR).strip()) from None
            raise
        if hook.last_word.startswith(IDLE):
            raise AirflowSkipException(hook.last_word)

    def on_kill(self) -> None:
        if self._hook:
            self._hook.on_kill()

    def _run(self, command: list[str]) -> str:
        ended = subprocess.run(command, env=_environment(), capture_output=True, text=True, check=False)
        self.log.info(_masked(ended.stdout + ended.stderr))
        if ended.returncode:
            cause = _last_word(_masked(ended.stderr).splitlines()).removeprefix(ERROR).strip()
            raise AirflowException(cause or f"It ended with the code {ended.returncode}. See the task's log.")
        return ended.stdout


def _masked(text: str) -> str:
    """Airflow masks a worker's log, but neither that of `dags test` nor an exception that an alert quotes."""
    return str(redact(text))


def _last_word(lines: list[str]) -> str:
    return next((line.strip() for line in reversed(lines) if line.startswith((IDLE, REFUSED, ERROR))), "")


def _environment() -> dict[str, str]:
    """Secrets go this way, and not by the provider's `env_vars`, which YARN and Kubernetes get as arguments."""
    python, connection = option("python"), optional_connection(ENVIRONMENT_CONNECTION)
    secrets = {name: str(value) for name, value in connection.extra_dejson.items()} if connection else {}
    mask_secret(list(secrets.values()))
    # First on the path, so that its spark-submit runs, and not that of Airflow's pyspark-client.
    path = os.pathsep.join([str(Path(python).parent), os.environ.get("PATH", os.defpath)])
    return {"PYSPARK_PYTHON": python, **os.environ, "PYSPARK_DRIVER_PYTHON": python, "PATH": path, **secrets}
