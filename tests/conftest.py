import csv
import json
import os
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck
from hypothesis import settings as hypothesis_settings

from freshfeed.batch.session import start_spark
from freshfeed.cli import main
from freshfeed.config import load_settings
from freshfeed.config.lists import DEFAULT_LISTS
from freshfeed.lake import Lake
from freshfeed.services.kafka_server import PrivateKafka
from freshfeed.services.redis_server import PrivateRedis

hypothesis_settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
hypothesis_settings.load_profile("seeded")

# A developer's own settings must not reach the tests, least of all the URL of a real Redis.
for name in [name for name in os.environ if name.startswith("FRESHFEED_") and "JARS" not in name]:
    del os.environ[name]


# The built lists add seconds to each night, so only the tests that ask for the defaults have them.
ALL_LISTS = {name: each.model_dump(exclude_defaults=True) for name, each in DEFAULT_LISTS.items()}
COUNTED_LISTS = {name: ALL_LISTS[name] for name in ("rp3beta", "itemcf")}
PATIENT = {
    "airflow",
    "audience",
    "bad_day",
    "builder",
    "built_lists",
    "champion",
    "docs",
    "evaluate",
    "experiment_statistics",
    "feedback",
    "files",
    "import",
    "lake",
    "lists",
    "night_steps",
    "nightly",
    "notebooks",
    "pages",
    "profiles",
    "public_data",
    "setup",
    "training",
    "tune",
    "vectors",
}


def pytest_itemcollected(item):
    if item.path.stem.removeprefix("test_") in PATIENT:
        item.add_marker("patient")


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """One session for all tests. Its time zone is not UTC, since a caller's session may not be."""
    session = start_spark(load_settings(home=tmp_path_factory.mktemp("spark")))
    session.conf.set("spark.sql.session.timeZone", "Asia/Kathmandu")
    session.conf.set("spark.sql.execution.arrow.pyspark.validateSchema.enabled", "true")
    return session


@pytest.fixture(scope="session")
def data():
    folder = Path(__file__).parents[2] / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not in ../shared/data")
    return folder


@dataclass
class Result:
    code: int
    out: str
    err: str


class Home:
    """Runs the real command line in this process, so that it finds the shared Spark session."""

    def __init__(self, folder, spark):
        self.folder, self.spark = folder, spark
        self.path = folder / "my home"
        self.config = folder / "config.yaml"
        self.configure()

    def configure(self, **values):
        values = {"training": {"nightly": False, "every_minutes": None}} | values  # it takes longer than the rest
        values = {"lists": COUNTED_LISTS} | values
        self.config.write_text(yaml.safe_dump(values, sort_keys=False))
        self.settings = load_settings(self.config, self.path)
        self.lake = Lake(self.spark, self.settings)

    def run(self, *arguments, code=0):
        out, err = StringIO(), StringIO()
        with redirect_stdout(out), redirect_stderr(err), pytest.raises(SystemExit) as end:
            main([*map(str, arguments), "--home", str(self.path), "--config", str(self.config)])
        self.spark.conf.set("spark.sql.session.timeZone", "Asia/Kathmandu")
        assert end.value.code == code, err.getvalue()
        return Result(end.value.code, out.getvalue(), err.getvalue())

    def json(self, *arguments):
        return json.loads(self.run(*arguments, "--json").out)

    def ids(self, *arguments):
        return [item["item_id"] for item in self.json(*arguments)["items"]]

    def write(self, name, text):
        (self.folder / name).write_text(text, encoding="utf-8")
        return self.folder / name

    def table(self, name, header, rows):
        with (self.folder / name).open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerows([header.split(","), *rows])
        return self.folder / name

    def load(self, kind, records):
        return self.json("import", kind, self.write(f"{kind}.jsonl", "\n".join(map(json.dumps, records))))

    def close(self):
        PrivateRedis(self.path).stop()
        PrivateKafka(self.settings).stop()


@pytest.fixture
def home(tmp_path, spark):
    home = Home(tmp_path, spark)
    yield home
    home.close()


@pytest.fixture(scope="module")
def shared_home(tmp_path_factory, spark):
    home = Home(tmp_path_factory.mktemp("shared"), spark)
    yield home
    home.close()
