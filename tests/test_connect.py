"""The nightly transforms give the same rows over Spark Connect as on a session of this process."""

import json
import os
import socket
import subprocess
import sys
from contextlib import suppress
from datetime import date

import pyarrow as pa
import pytest
from redis_servers import free_port
from serving import eventually
from standalone import end

from freshfeed.config import Settings
from freshfeed.lake import EVENTS, ITEMS, USERS
from freshfeed.lists import audience, barred_items, item_stats, popular_lists, top_n
from freshfeed.lists.every import Material, every_list
from freshfeed.profiles import (
    alias_owners,
    groups,
    implicit_feedback,
    interest_sums,
    merge_aliases,
    strongest_interests,
)
from freshfeed.services.jars import spark_home
from freshfeed.synthetic import planted_catalogue, planted_log

DAY = date(2024, 3, 1)


def night_of(spark):
    """The rows of each table, sorted."""
    log = planted_log(events=2000, users=100, items=120, topics=6)
    clicks = {"user_id": [f"u{user}" for user in log.users], "item_id": [f"v{item}" for item in log.items]}
    events = spark.createDataFrame(pa.table(clicks | {"at": range(2000)})).selectExpr(
        "*",
        "'click' AS type",
        f"timestamp '{DAY} 00:00:00Z' + make_dt_interval(0, 0, 0, at) AS time",
        f"date '{DAY}' day",
    )
    events = EVENTS.conform(events)
    catalogue = pa.Table.from_pylist(planted_catalogue(items=120, topics=6, reuploads=4).records)
    items = ITEMS.conform(spark.createDataFrame(catalogue))
    users = USERS.conform(
        spark.range(50).selectExpr(
            "concat('u', id) user_id",
            "map('country', string(id % 2)) attributes",
            "array(concat('u', id + 90)) aliases",
        )
    )
    lists = {name: each.model_dump() for name, each in Settings().lists.items()}
    lists |= {"bm25": {"method": "bm25", "max_inbound": 20}, "users": {"method": "usercf"}}
    settings = Settings(lists=lists, blocks={"count": 2})

    owners, members = alias_owners(users), groups(users, settings.popular)
    feedback = implicit_feedback(merge_aliases(events, owners), items, settings.feedback, DAY).localCheckpoint()
    lists = every_list(Material(DAY, feedback, events, items), settings).rows.localCheckpoint()
    sums = interest_sums(events, items, settings.feedback, settings.profiles, DAY)
    profiles = strongest_interests(sums, users, owners, settings.profiles).localCheckpoint()
    stats = item_stats(feedback, settings.popular, DAY)
    popular = popular_lists(stats, feedback, items, members, settings.popular, DAY).localCheckpoint()
    people = audience(feedback, barred_items(events, items), profiles, members).localCheckpoint()
    tables = {"feedback": feedback, "lists": lists, "profiles": profiles, "popular": popular}
    tables["recommendations"] = top_n(people, lists, popular, settings, 5)
    return {
        name: sorted(json.dumps(row, default=str) for row in rows.drop("time").toArrow().to_pylist())
        for name, rows in tables.items()
    }


@pytest.mark.long
def test_the_transforms_run_over_spark_connect(spark, tmp_path):
    """The server is plain Spark, and the client a process with no Java."""
    port = free_port()
    conf = {"spark.connect.grpc.binding.address": "127.0.0.1", "spark.connect.grpc.binding.port": port}
    conf |= {"spark.driver.host": "127.0.0.1", "spark.ui.enabled": "false", "spark.sql.shuffle.partitions": 2}
    command = [spark_home() / "bin/spark-submit", "--master", "local[2]"]
    command += [part for name, value in conf.items() for part in ("--conf", f"{name}={value}")]
    command += ["--driver-java-options", "-XX:TieredStopAtLevel=1"]
    command += ["--class", "org.apache.spark.sql.connect.service.SparkConnectServer", "spark-internal"]
    env = os.environ | {
        "PYSPARK_PYTHON": sys.executable,
        "SPARK_HOME": str(spark_home()),
        "SPARK_LOCAL_IP": "127.0.0.1",
    }
    with (tmp_path / "server.log").open("w") as log:
        server = subprocess.Popen(command, cwd=tmp_path, env=env, stdout=log, stderr=log)

    def listens():
        assert server.poll() is None, (tmp_path / "server.log").read_text()[-3000:]
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return True

    try:
        eventually(listens, 240)
        client = [sys.executable, __file__, f"sc://127.0.0.1:{port}", tmp_path / "rows.json"]
        subprocess.run(client, env=os.environ | {"JAVA_HOME": os.devnull, "no_proxy": "*"}, check=True)
    finally:
        end(server)
    remote, local = json.loads((tmp_path / "rows.json").read_text()), night_of(spark)
    assert {json.loads(row)["list"] for row in remote["lists"]} >= {"rp3beta", "itemcf", "content", "bm25", "users"}
    assert all(remote.values())
    assert [name for name in local if remote[name] != local[name]] == []


if __name__ == "__main__":
    from pathlib import Path

    from pyspark.sql import SparkSession

    Path(sys.argv[2]).write_text(json.dumps(night_of(SparkSession.builder.remote(sys.argv[1]).getOrCreate())))
