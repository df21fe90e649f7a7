"""A lake on S3, against a stand-in that can misbehave. test_cluster.py has a real server."""

import hashlib
import os
import re
import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

import freshfeed
from freshfeed.batch.turns import publishing_turn, turn
from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.lake import QUARANTINE, Lake
from freshfeed.s3 import lock, writers
from freshfeed.s3.lock import bucket_lock
from freshfeed.s3.options import delta_rs_options, s3a_properties
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services import jars
from freshfeed.services.kafka_java import java_properties
from freshfeed.services.kafka_server import open_log

KEYS = {"access_key_id": "ourKey", "secret_access_key": "ourSecret", "session_token": "ourToken"}


class Requests(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.server.objects.get(self.path)
        self._answer(404 if body is None else 200, body or b"")

    def do_PUT(self):
        bucket, body = self.server, self.rfile.read(int(self.headers["Content-Length"]))
        with bucket.one_at_a_time:
            old = bucket.objects.get(self.path)
            tag = None if old is None else _tag(old)
            is_met = not (self.headers["If-None-Match"] and tag) and self.headers["If-Match"] in (None, tag)
            if (status := 200 if is_met or bucket.ignores_conditions else 412) == 200 and not bucket.refusal:
                bucket.objects[self.path] = body
                status = 500 if bucket.loses_answers else 200
        self._answer(status, b"", _tag(body))

    def _answer(self, status, body, tag=None):
        if self.server.refusal:  # in the words of S3
            status, body = self.server.refusal, f"<Error><Code>No</Code>{self.headers['x-amz-security-token']}".encode()
        self.send_response(status)
        self.send_header("ETag", tag or _tag(body))
        self.send_header("Last-Modified", self.date_time_string())
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_): ...


def _tag(body):
    return f'"{hashlib.md5(body).hexdigest()}"'


@pytest.fixture
def bucket(monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(lock, "_POLL_SECONDS", 0.01)
    monkeypatch.setattr(lock, "_stores", {})
    with ThreadingHTTPServer(("127.0.0.1", 0), Requests) as server:
        server.objects, server.one_at_a_time = {}, threading.Lock()
        server.ignores_conditions = server.loses_answers = server.refusal = False
        storage = KEYS | {"endpoint": f"http://127.0.0.1:{server.server_port}"}
        server.settings = Settings(lake={"url": "s3://team/lake/", "storage": storage})
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_one_setting_serves_spark_and_delta_rs():
    given = {"AWS_ACCESS_KEY_ID": "a", "aws_secret_access_key": "b", "AWS_ENDPOINT_URL": "http://store:9000"}
    settings = Settings(lake={"url": "s3://my.bucket/lake", "storage": given})
    assert settings.lake_url == "s3a://my.bucket/lake"
    assert delta_rs_options(settings) == given | {"aws_region": "us-east-1", "aws_allow_http": "true"}
    assert {name.removeprefix("fs.s3a.bucket.my.bucket."): each for name, each in s3a_properties(settings).items()} == {
        "access.key": "a",
        "secret.key": "b",
        "endpoint": "http://store:9000",
        "endpoint.region": "us-east-1",
        "path.style.access": "True",
        "aws.credentials.provider": "org.apache.hadoop.fs.s3a.SimpleAWSCredentialsProvider",
    }
    assert s3a_properties(Settings(lake={"url": "s3a://roles/lake"})) == {}
    elsewhere = Settings(lake={"url": "abfss://a@b/lake", "storage": {"endpoint": "x"}})
    assert (s3a_properties(elsewhere), delta_rs_options(elsewhere)) == ({}, {"endpoint": "x"})


def test_the_production_config_takes_its_secrets_from_the_environment(monkeypatch):
    config = Path(__file__).parents[1] / "conf/production.yaml"
    for name in re.findall(r"FRESHFEED_\w+", config.read_text()):
        monkeypatch.setenv(name, "theSecret")
    settings = load_settings(config)
    assert sorted(s3a_properties(settings).values())[::2] == ["eu-west-1", "theSecret"]
    assert 'username="freshfeed" password="theSecret"' in str(java_properties(open_log(settings), settings.kafka))
    assert "theSecret" not in repr(settings)


def test_the_jars_follow_the_lake_and_the_spark_that_is_there(tmp_path, monkeypatch):
    monkeypatch.setattr(jars, "_ensure", lambda wanted, *_: {f"{name}-{version}" for _, name, version in wanted})
    on_s3 = Settings(lake={"url": "s3://team/lake"})
    assert {name.rpartition("-")[0] for name in jars.spark_jars(on_s3) - jars.spark_jars(Settings())} == {
        "hadoop-aws",
        "bundle",
        "analyticsaccelerator-s3",
    }
    monkeypatch.setattr(jars, "find_spec", lambda _: None)
    monkeypatch.setenv("SPARK_HOME", str(tmp_path))
    with pytest.raises(FreshfeedError, match="Set SPARK_HOME"):
        jars.spark_jars(on_s3)
    (folder := tmp_path / "jars").mkdir()
    (core := folder / "spark-core_2.13-4.1.1-vendor-2.jar").touch()
    with pytest.raises(FreshfeedError, match="Put the hadoop-aws"):
        jars.spark_jars(on_s3)
    (folder / "hadoop-aws-3.4.1-vendor-2.jar").touch()
    assert jars.spark_jars(on_s3) == jars.spark_jars(Settings())
    assert jars.spark_jars(on_s3) > {"delta-spark_4.1_2.13-4.4.1", "spark-sql-kafka-0-10_2.13-4.1.1"}
    core.rename(folder / "spark-core_2.12-3.5.6.jar")
    with pytest.raises(FreshfeedError, match=r"needs Spark 4\.1 or 4\.2"):
        jars.spark_jars(on_s3)


@pytest.mark.parametrize("loses_answers", [False, True])
def test_one_holds_the_lock_at_a_time(bucket, loses_answers):
    lock.checked_store(bucket.settings)
    bucket.loses_answers, inside = loses_answers, []

    def work(name):
        with bucket_lock(bucket.settings, "a"), bucket_lock(bucket.settings, "a"):
            inside.append(name)
            time.sleep(0.02)
            inside.append(name)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(8)))
    assert (len(inside), inside[::2]) == (16, inside[1::2])


def test_a_lock_lapses_only_when_its_holder_is_dead(bucket, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 1.5)

    def wait_for(name):
        with bucket_lock(bucket.settings, name):
            return time.monotonic()

    bucket.objects["/team/lake/_locks/dead"] = b'{"holder": "another machine"}'
    with ThreadPoolExecutor(2) as threads:
        with bucket_lock(bucket.settings, "alive"):
            began, after_dead, after_us = (
                time.monotonic(),
                *(threads.submit(wait_for, name) for name in ("dead", "alive")),
            )
            assert after_dead.result(60) > began + 1.5
            time.sleep(0.5)
            assert not after_us.done()
        assert after_us.result(60)


@pytest.mark.parametrize("fault", ["taken", "down"])
def test_a_holder_who_loses_the_lock_is_stopped(bucket, monkeypatch, fault):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0.6)
    stopped, theirs = threading.Event(), b'{"holder": "another machine"}'

    def write():
        with bucket_lock(bucket.settings, "a", stopped.set):
            with bucket.one_at_a_time:
                bucket.objects["/team/lake/_locks/a"], bucket.refusal = theirs, fault == "down" and 403
            assert stopped.wait(60)

    with pytest.raises(FreshfeedError, match="could not be renewed"):
        write()
    assert stopped.is_set()
    assert bucket.objects["/team/lake/_locks/a"] == theirs


def test_a_store_that_cannot_lock_is_refused_before_any_write(bucket, spark):
    bucket.ignores_conditions = True
    lake, rows = Lake(spark, bucket.settings), QUARANTINE.empty(spark)
    writes = {"append": [rows], "upsert": [rows, "kind"], "replace": [rows, {}], "delete": [None], "vacuum": []}
    for method, arguments in (writes | {"compact": [[]]}).items():
        with pytest.raises(FreshfeedError, match="ignores conditional writes"):
            getattr(lake, method)(QUARANTINE, *arguments)
    assert list(bucket.objects) == ["/team/lake/_locks/probe"]


def test_a_lost_lock_ends_the_jobs_of_its_write(bucket, spark, monkeypatch):
    monkeypatch.setattr(lock, "LAPSE_SECONDS", 0.6)

    def write():
        with writers.only_writer(spark, bucket.settings, "events"):
            bucket.refusal = 403
            spark.range(10**14, numPartitions=1).selectExpr("max(hash(id))").collect()

    with pytest.raises(FreshfeedError, match="tables/events could not be renewed"):
        write()
    assert spark.range(3).count() == 3


def test_turns_are_kept_in_the_bucket_and_need_no_kafka(bucket):
    with turn(bucket.settings), publishing_turn(bucket.settings, pytest.fail):
        held = {path for path, body in bucket.objects.items() if str(os.getpid()).encode() in body}
    assert held == {"/team/lake/_locks/turns/archive", "/team/lake/_locks/turns/publish"}


def test_a_refusal_quotes_no_key(bucket):
    bucket.refusal = 403
    for attempt in (lock.checked_store, lambda settings: LakeReader(settings).open("pool")):
        with pytest.raises(FreshfeedError, match=r"Check lake\.url and lake\.storage") as error:
            attempt(bucket.settings)
        assert not any(secret in str(error.value) for secret in KEYS.values())


def test_kernels_compile_where_only_the_temporary_folder_can_be_written(tmp_path):
    """Files stand where the caches would be made, which stops root too."""
    package = tmp_path / "site/freshfeed"
    shutil.copytree(Path(freshfeed.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    for folder in [package, *filter(Path.is_dir, package.rglob("*"))]:
        (folder / "__pycache__").touch()
    env = {"PYTHONPATH": str(package.parent), "HOME": os.devnull, "TMPDIR": str(tmp_path)}
    code = "import freshfeed.similarity.selection as kernels; print(kernels.__file__)"
    assert subprocess.check_output([sys.executable, "-c", code], env=env, text=True).startswith(str(package))
    assert list(tmp_path.glob("freshfeed-numba-*/similarity*"))
