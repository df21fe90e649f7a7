"""Settings, the jars, `doctor`, and the ways to start the main job other than from the checkout."""

import functools
import http.server
import json
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from freshfeed.batch.nightly import STEPS
from freshfeed.config import Jars, load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.services.jars import broker_coordinates, ensure_broker_jars, ensure_jars, spark_coordinates
from freshfeed.services.redis_server import PrivateRedis

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent


def test_the_environment_overrides_the_file_key_by_key(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text("blocks: {seed: 1, max_history: 9}\nfeedback: {weights: {cart: 4}}\npopular:\n")
    for name, value in {"BLOCKS__SEED": "2", "LISTS__ITEMCF__K": "7", "FEEDBACK__HALF_LIFE_DAYS": "null"}.items():
        monkeypatch.setenv(f"FRESHFEED_{name}", value)
    monkeypatch.setenv("FRESHFEED_CONFIG", str(tmp_path / "c.yaml"))
    settings = load_settings()
    assert (settings.blocks.seed, settings.blocks.max_history, settings.feedback.half_life_days) == (2, 9, None)
    assert (settings.feedback.weights["cart"], settings.feedback.weights["click"]) == (4, 1)
    assert (list(settings.lists), settings.lists["itemcf"].k) == (["rp3beta", "itemcf", "content", "fresh"], 7)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("list: {}", "Unknown key 'list'"),
        ("lists: {a: {k: 0}}", "lists.a.k"),
        ("lists: {popular: {}}", "popular"),
        ("redis: {ulr: 'redis://:secret@x'}", "redis.ulr"),
        ("redis:\n\turl: redis://:secret@x", "line 2"),
        ("inputs: {a: {}}", "exactly one of"),
    ],
)
def test_bad_settings_name_the_key_and_no_secret(tmp_path, text, message):
    (tmp_path / "c.yaml").write_text(text)
    with pytest.raises(FreshfeedError, match=message) as error:
        load_settings(tmp_path / "c.yaml")
    assert "secret@" not in str(error.value)


def test_jars_come_from_a_mirror_and_then_need_none(tmp_path):
    mirror = tmp_path / "mirror"
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=mirror)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        config = Jars(folder=tmp_path / "my jars [1]", mirror=f"http://127.0.0.1:{server.server_port}")
        with pytest.raises(FreshfeedError, match=r"does not have them.*jars\.mirror.*delta-storage"):
            ensure_jars(config)
        for group, name, version in [*spark_coordinates(), *broker_coordinates()]:
            folder = mirror.joinpath(*group.split("."), name, version)
            folder.mkdir(parents=True)
            (folder / f"{name}-{version}.jar").write_text(name)
        jars, broker = ensure_jars(config), ensure_broker_jars(config)
        server.shutdown()
    assert [jar.read_text() for jar in jars] == [name for _, name, _ in spark_coordinates()]
    assert (ensure_jars(config), ensure_broker_jars(config)) == (jars, broker)
    assert {jar.parent for jar in broker} == {config.folder / "broker"}


def test_doctor_says_how_to_mend(home, monkeypatch):
    assert all(check["ok"] for check in home.json("doctor").values())
    wrong = PrivateRedis(home.path).start().replace("://:", "://:secret")
    home.configure(redis={"url": wrong})
    monkeypatch.setenv("JAVA_HOME", str(home.folder))
    text = home.run("doctor", "--json", code=1).out
    report = json.loads(text)
    assert "apt-get install" in report["java"]["detail"]
    assert "redis.url" in report["redis"]["detail"]
    assert "secret" not in text


@pytest.mark.long
def test_launchers_run_from_a_table_to_an_outside_redis(home, spark, tmp_path):
    assert {path.stem for path in (ROOT / "jobs").glob("*.py")} > {*STEPS, "nightly"}
    rows = [(user, item, "click", "2024-03-01") for user, items in {"u": "AB", "w": "ABC"}.items() for item in items]
    spark.createDataFrame(rows, "user_id string, item_id string, type string, time string").write.parquet(
        str(tmp_path / "log")
    )
    outside = PrivateRedis(tmp_path / "outside")
    home.configure(inputs={"log": {"path": str(tmp_path / "log")}}, redis={"url": outside.start()})

    def submit(job):
        command = [BIN / "spark-submit", "--master", "local[1]", "--jars", home.run("jars").out.strip()]
        command += ["--conf", "spark.sql.shuffle.partitions=1", "--conf", "spark.databricks.delta.snapshotPartitions=1"]
        command += ["--conf", "spark.driver.host=127.0.0.1", "--conf", "spark.ui.enabled=false"]
        command += [ROOT / "jobs" / f"{job}.py", "--home", home.path, "--config", home.config, "--date", "2024-03-01"]
        return subprocess.run(command, capture_output=True, text=True, cwd=tmp_path, check=False)

    try:
        assert submit("nightly").returncode == 0
        assert home.ids("recommend", "u") == ["C"]
        assert not (home.path / "redis").exists()
        shutil.rmtree(home.path / "lake/feedback")
        failed = submit("lists")
        assert failed.returncode == 1
        assert "Run the feedback job first" in failed.stdout + failed.stderr
    finally:
        outside.stop()
