"""The launchers on a standalone cluster, with a team's own S3, Kafka and Redis. Each test has a lake of its own."""

import io
import json
import os
import random
import re
import socket
import subprocess
import sys
import time
from contextlib import chdir, contextmanager
from datetime import UTC, datetime

import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from confluent_kafka.admin import AdminClient, NewTopic
from outside import BUCKET, SECRETS, Outside
from serving import Api, eventually, ids
from standalone import BIN, ROOT, Machine, Site
from streams import Wire

from freshfeed.config import Settings, load_settings
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.jars import spark_jars
from freshfeed.services.kafka_server import open_log
from freshfeed.synthetic import planted_catalogue, planted_log

pytestmark = pytest.mark.long

DAY = "2024-03-01"
NIGHT = {"recommend": {"top_n": 5}, "training": {"nightly": False}, "blocks": {"max_entries": 1500}}
TABLES = ("feedback", "lists", "popular", "profiles", "recommendations")
OLDER_SPARK = "4.1.4"


def raw_tables():
    log, start = planted_log(events=3000, users=150, items=120, topics=6), datetime.fromisoformat(f"{DAY}T00:00Z")
    events = {
        "user_id": [f"u{user}" for user in log.users],
        "item_id": [f"v{item}" for item in log.items],
        "type": ["click"] * 3000,
        "time": [datetime.fromtimestamp(start.timestamp() + 20 * at, UTC) for at in range(3000)],
    }
    items = planted_catalogue(items=120, topics=6, reuploads=4).records
    return {"events": pa.table(events), "items": pa.Table.from_pylist(items)}


def inputs_under(place):
    return {kind: {"kind": kind, "path": f"{place}/{kind}"} for kind in ("events", "items")}


def contents(settings):
    """As the API's reader finds them, in an order that does not depend on the files."""
    tables = {name: LakeReader(settings).open(name).table.to_pyarrow_dataset().to_table() for name in TABLES}
    return {
        name: sorted(json.dumps(row, default=str) for row in table.to_pylist(maps_as_pydicts="strict"))
        for name, table in tables.items()
    }


@pytest.fixture(scope="module")
def local(shared_home):
    """A night in local mode, with the default lists."""
    home = shared_home
    for name, table in raw_tables().items():
        (home.folder / name).mkdir()
        pq.write_table(table, home.folder / name / "rows.parquet")
    home.config.write_text(json.dumps(NIGHT | {"inputs": inputs_under(home.folder)}))
    home.run("nightly", "--date", DAY)
    home.contents = contents(load_settings(home.config, home.path))
    assert {json.loads(row)["list"] for row in home.contents["lists"]} >= {"rp3beta", "itemcf", "content"}
    return home


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    with pytest.MonkeyPatch.context() as patch, Outside(folder / "servers") as outside:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        sections = {"lake": outside.s3(), "kafka": outside.kafka(), "redis": outside.redis()}
        for name, table in raw_tables().items():
            pq.write_table(table, file := io.BytesIO())
            outside.bucket.put(f"raw/{name}/rows.parquet", file.getvalue())
        with Site(folder, outside, spark_jars(Settings(**sections))) as site:
            site.sections = sections
            yield site


@pytest.fixture
def values(site, request):
    """The settings. Afterwards, no secret may be in any log or among any process's arguments."""
    name, given = request.node.name[:40], site.sections
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        # Any other bucket, and ours without `lake.storage`, leads here and not to a cloud.
        nowhere = {"endpoint": f"http://127.0.0.1:{closed.getsockname()[1]}", "endpoint.region": "nowhere"}
        nowhere |= {"aws.credentials.provider": "org.apache.hadoop.fs.s3a.AnonymousAWSCredentialsProvider"}
        nowhere |= {"path.style.access": "true", "retry.limit": "1"}
        yield {
            "lake": given["lake"] | {"url": f"s3://{BUCKET}/{name}"},
            "kafka": given["kafka"] | {"prefix": f"{name}."},
            "redis": given["redis"] | {"prefix": f"{name}:"},
            "spark": {"conf": {f"spark.hadoop.fs.s3a.{key}": value for key, value in nowhere.items()}},
        }
    assert site.leaks("wrongSecret") == []


@contextmanager
def client(site, values):
    """This process as one more machine."""
    machine = Machine(site, "client", values)
    with chdir(machine.folder):
        machine.settings = load_settings(machine.config, machine.path)
        yield machine


def executors_of(site):
    """Those that have finished a task of the latest application."""
    latest = max(path.name for path in site.logs.glob("executors-*/app-*"))
    return [log for log in site.logs.glob(f"executors-*/{latest}/*/stderr") if "Finished task" in log.read_text()]


def test_a_night_gives_the_lists_of_local_mode_and_another_machine_serves_them(site, values, local):
    values |= NIGHT | {"inputs": inputs_under(f"s3://{BUCKET}/raw")}
    output = site.submit("jobs/nightly.py", values, "--date", DAY, ship_all=True)
    assert "is live" in output
    assert len(executors_of(site)) == 2
    with client(site, values) as machine:
        found = contents(machine.settings)
        assert [name for name in TABLES if found[name] != local.contents[name]] == []
        with Api(machine) as api:
            assert ids(api.similar("v1", list="itemcf")) == local.ids("similar", "v1", "--list", "itemcf")
            page = api.feed("u1")
            assert (len(page["items"]), page["fallback"], page["degraded"]) == (10, False, False)
        assert not {"lake", "redis", "kafka"} & {path.name for path in machine.path.iterdir()}
    # The search for secrets has something to search.
    assert any("CoarseGrainedExecutorBackend" in line for line in site.arguments)
    assert any("SparkListenerSQLExecutionStart" in file.read_text() for file in site.logs.glob("events/*/events_*"))


def test_the_stream_trains_rebuilds_and_erases(site, values, subtests):
    """Spark's default file system is not the local one, as on YARN; and it does not answer."""
    warehouse = (site.folder / "warehouse").as_uri()
    values["spark"]["conf"] |= {"spark.hadoop.fs.defaultFS": "s3a://other", "spark.sql.warehouse.dir": warehouse}
    others = {name: {"trained": False} for name in ("positive", "long_watch", "conversion")}
    values |= {
        "objectives": {"click": {"window_minutes": 0.05}, **others},
        "samples": {"grace_seconds": 0, "every_seconds": 10},
        "training": {"min_positives": 50, "trees": 5, "depth": 2},
        "mlflow": {"url": f"sqlite:///{site.folder}/mlflow.db", "artifacts": (site.folder / "artifacts").as_uri()},
    }
    values["kafka"] |= {"archive_seconds": 5}
    rng, items = random.Random(0), [f"v{at}" for at in range(20)]
    with client(site, values) as machine, Api(machine) as api:
        api.post("items", [{"item_id": item} for item in items])
        eventually(lambda: len(api.peek("anyone", n=20)) == 20, 120)
        for user in range(40):
            page = api.feed(f"u{user}", n=20)
            same = {"user_id": f"u{user}", "request_id": page["request_id"], "time": time.time()}
            shown = [same | {"item_id": item, "type": "impression"} for item in ids(page)]
            clicked = [each for each in shown if rng.random() < (0.8 if each["item_id"] in items[:6] else 0.1)]
            api.post("events", shown + [each | {"type": "click"} for each in clicked])

        def rows_of(name):
            table = LakeReader(machine.settings).open(name)
            return table.table.to_pyarrow_dataset().count_rows() if table else 0

        def holders_of(user):
            """The Parquet files in the bucket, of any version, that have the user's rows."""
            bucket, lake = site.outside.bucket, machine.settings.lake_url.rpartition("/")[2]
            files = [each["path"] for each in bucket.list(lake).collect() if each["path"].endswith(".parquet")]
            tables = {file: pq.read_table(io.BytesIO(bucket.get(file).bytes())) for file in files}
            return [file for file, rows in tables.items() if user in rows.to_pydict().get("user_id", ())]

        wire = Wire(machine.settings)
        with site.submitted("streaming/stream.py", values) as driver:

            def is_labelled():
                assert driver.process.poll() is None, driver.tail()
                time.sleep(1)
                return rows_of("samples")

            eventually(is_labelled, 600)
            with subtests.test("stream"):
                wire.settled()
                assert set(eventually(lambda: ids(api.similar("v0", list="live", n=3)), 30)) < set(items[1:6])
                assert (rows_of("items"), rows_of("samples")) == (20, 40 * 19)  # the fresh slot gives none
                assert len(executors_of(site)) == 2
            next(each for each in psutil.Process(driver.process.pid).children() if "python" in each.name()).terminate()
            assert driver.process.wait(120) == 0, driver.tail()

        with subtests.test("train"):
            output = site.submit("jobs/train.py", values, "--no-replay", "--force")
            assert "Model 1 (click) is the champion" in output
            assert "barrier" in output.lower()  # as `xgboost.spark` trains
            eventually(lambda: api.feed("new", dry_run=True)["versions"].get("model") == "1", 30)

        with subtests.test("rebuild"):
            counted = wire.counters()
            site.outside.cache.flushall()
            site.submit("streaming/rebuild.py", values)
            assert wire.counters().keys() == counted.keys() != set()

        with subtests.test("erase"):
            assert holders_of("u7")
            api.admin("POST", "forget", json={"user_id": "u7"})
            site.submit("jobs/erase.py", values, "--now")
            assert (holders_of("u7"), bool(holders_of("u8"))) == ([], True)


def test_two_drivers_never_write_one_table_at_once(site, values, tmp_path):
    with (
        site.submitted("tests/racing_writer.py", values, "a", 5, tmp_path, master="local[1]") as one,
        site.submitted("tests/racing_writer.py", values, "b", 5, tmp_path, master="local[1]") as other,
    ):
        for driver in (one, other):
            assert driver.process.wait(600) == 0, driver.tail()
    with client(site, values) as machine:
        table = LakeReader(machine.settings).open("quarantine").table
        rows, history = (
            table.to_pyarrow_dataset().to_table().to_pylist(),
            sorted(table.history(), key=lambda each: each["version"]),
        )
    assert sorted(row["source"] + row["record"] for row in rows) == [f"{name}{at}" for name in "ab" for at in range(5)]
    # No write began before the one ahead of it had ended.
    assert [each.get("readVersion", -1) for each in history] == list(range(-1, 9))


def test_wrong_passwords_and_missing_settings_are_named_and_no_secret_is(site, values, tmp_path):
    wrong = json.loads(
        re.sub("|".join(SECRETS[each] for each in ("s3", "kafka", "redis")), "wrongSecret", json.dumps(values))
    )
    machine = Machine(site, "doctor", wrong)
    assert machine.start(BIN / "freshfeed", "doctor", "--json").wait(300) == 1
    report = json.loads(re.search(r"^\{.*", machine.output(), re.DOTALL | re.MULTILINE)[0])
    failed = {name: each["detail"] for name, each in report.items() if not each["ok"]}
    assert failed.keys() == {"storage", "kafka", "redis"}
    for name, setting in {"storage": "lake.storage", "kafka": "kafka.client", "redis": "redis.url"}.items():
        assert setting in failed[name]

    reader = "tests/racing_writer.py", values | {"lake": wrong["lake"]}, "a", 0, tmp_path  # Spark is its first client
    assert "AccessDeniedException" in site.submit(*reader, master="local[1]", code=1)
    login = 'org.apache.kafka.common.security.scram.ScramLoginModule required username="a" password="wrongSecret";'
    machine = Machine(
        site, "doctor", values | {"inputs": {"own": {"topic": "own", "spark": {"sasl.jaas.config": login}}}}
    )
    with client(site, values) as ours:
        admin = AdminClient(open_log(ours.settings).client)
        admin.create_topics([NewTopic("own", 1)])["own"].result(60)
    assert machine.start(BIN / "freshfeed", "doctor", "--json").wait(600) == 1
    report = json.loads(re.search(r"^\{.*", machine.output(), re.DOTALL | re.MULTILINE)[0])
    assert [name for name, each in report.items() if not each["ok"]] == ["input own"]
    assert "Authentication failed" in report["input own"]["detail"]

    output = site.submit("jobs/nightly.py", {"kafka": values["kafka"]}, code=1)
    assert "On a cluster, set lake.url and redis.url" in output


def test_a_managed_spark_brings_its_own_pyspark(site, values, local):
    """The page's commands, beside an older Spark that pip did not install."""
    values |= NIGHT | {"inputs": inputs_under(f"s3a://{BUCKET}/raw")}
    values["lake"]["url"] = values["lake"]["url"].replace("s3:", "s3a:")
    driver, spark = Machine(site, "managed", values), site.folder / "managed"
    install = [BIN / "uv", "pip", "install", "--quiet", "--python", sys.executable, "--no-deps", "--target", spark]
    subprocess.run([*install, f"pyspark=={OLDER_SPARK}"], check=True)
    section = (ROOT / "docs/cluster.md").read_text().split("### A managed Spark")[1]
    script = re.search(r"```sh\n(.*?)```", section, re.DOTALL)[1].replace("/opt/freshfeed", str(driver.folder / "env"))
    subprocess.run(
        ["bash", "-ec", script], cwd=ROOT, check=True, env=os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}"}
    )
    python = driver.folder / "env/bin/python"
    assert subprocess.run([python, "-c", "import pyspark"], capture_output=True, check=False).returncode

    # Java fetches these with the machine's own authorities.
    own = {"SPARK_HOME": str(spark / "pyspark"), "PYSPARK_PYTHON": str(python)}
    fetching = driver.env | own | {"JAVA_TOOL_OPTIONS": os.environ.get("JAVA_TOOL_OPTIONS", "")}
    jars = subprocess.check_output([python.with_name("freshfeed"), "jars"], env=fetching, text=True).strip()
    assert "delta-spark_4.1_" in jars
    driver.env |= own
    assert driver.start(python.with_name("freshfeed"), "doctor").wait(600) == 0, driver.tail()
    output = site.submit(
        "jobs/nightly.py", values, "--date", DAY, master="local[2]", driver=driver, jars=jars.split(",")
    )
    assert f"Running Spark version {OLDER_SPARK}" in output
    with client(site, values) as machine:
        found = contents(machine.settings)
    assert [name for name in TABLES if found[name] != local.contents[name]] == []
