"""The private broker and the topics."""

import json
import os
import pickle
import signal
import socket
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from confluent_kafka import Producer
from confluent_kafka.admin import AdminClient, ConfigResource, NewTopic

from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.services.kafka_java import java_properties
from freshfeed.services.kafka_server import PrivateKafka, open_log


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    settings = load_settings(home=tmp_path_factory.mktemp("kafka") / "my home, ünïcode")
    yield settings
    PrivateKafka(settings).stop()


def append(producer, log, count):
    for _ in range(count):
        producer.produce(log.name(Topic.CHANGES), b"{}")
    assert not producer.flush(30)


def test_racing_processes_get_one_broker_and_one_set_of_topics(settings):
    def start(_):
        log = open_log(settings)
        log.ensure_topics(20)
        return log

    with ThreadPoolExecutor(4) as pool:
        log, *others = pool.map(start, range(4))
    assert others == [pickle.loads(pickle.dumps(log))] * 3
    assert log.client["sasl.password"] not in repr(log)
    assert stat.S_IMODE((settings.home / "kafka").stat().st_mode) == 0o700
    admin = AdminClient(log.client)
    for topic, end in log.ends(10).items():
        [config] = admin.describe_configs([ConfigResource("topic", log.name(topic))]).values()
        values = {name: entry.value for name, entry in config.result().items()}
        assert (values["retention.ms"], values["message.timestamp.type"]) == ("-1", "LogAppendTime")
        assert (values["flush.messages"] == "1") == (topic not in (Topic.SERVED, Topic.FEATURES))
        assert len(end.offsets) == (2 if topic in (Topic.EVENTS, Topic.SERVED, Topic.FEATURES) else 1)


def test_a_client_and_its_records_outlive_a_killed_broker(settings):
    log, server = replace(open_log(settings), prefix="killed."), PrivateKafka(settings)
    log.ensure_topics(10)
    producer = Producer(log.client | {"enable.idempotence": "true"})
    append(producer, log, 3)
    topic_id = log.topic_id(Topic.CHANGES, 10)
    os.kill(server.pid(), signal.SIGKILL)
    with pytest.raises(FreshfeedError, match="Cannot use Kafka"):
        log.topic_id(Topic.CHANGES, 0.5)
    assert not server.running()
    assert server.start().client == log.client
    append(producer, log, 1)
    assert log.ends(10)[Topic.CHANGES] == (topic_id, [4])


def test_the_broker_moves_when_its_ports_are_taken(settings):
    before, server = open_log(settings), PrivateKafka(settings)
    before.ensure_topics(10)
    ends = before.ends(10)
    assert server.stop()
    assert not server.stop()
    address = json.loads((settings.home / "kafka/address.json").read_text())
    with (
        socket.create_server(("127.0.0.1", address["port"])),
        socket.create_server(("127.0.0.1", address["controller_port"])),
    ):
        assert server.start().ends(10) == ends


def test_changes_must_have_one_partition(settings):
    log = replace(open_log(settings), prefix="wide.")
    admin = AdminClient(log.client)
    admin.create_topics([NewTopic("wide.changes", 3)])["wide.changes"].result()
    with pytest.raises(FreshfeedError, match=r"wide\.changes has 3 partitions"):
        log.ensure_topics(10)


def test_only_records_that_are_both_old_and_covered_are_deleted(settings):
    log = replace(open_log(settings), prefix="trim.")
    log.ensure_topics(10)
    producer = Producer(log.client)
    append(producer, log, 2)
    time.sleep(0.01)
    between = time.time()
    append(producer, log, 2)
    end = log.ends(10)[Topic.CHANGES]
    cases = [
        (end._replace(topic_id="an older one"), between, 0),
        (end, between, 2),
        (end._replace(offsets=[3]), 4e9, 3),
    ]
    for limit, cutoff, first in cases:
        log.delete_before({Topic.CHANGES: limit}, cutoff, 10)
        assert log.starts(10)[Topic.CHANGES].offsets == [first]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"sasl.password": "hush"}, "Authentication failed"),
        ({"security.protocol": "PLAINTEXT"}, "Cannot use Kafka"),
        ({"security.protocol": "hush"}, r"refuses security\.protocol"),
    ],
)
def test_a_bad_login_is_named_without_its_secret_or_noise(settings, capfd, change, message):
    log = open_log(settings)
    with pytest.raises(FreshfeedError, match=message) as error:
        replace(log, client=log.client | change).ensure_topics(1)
    assert "hush" not in str(error.value)
    assert capfd.readouterr() == ("", "")


def test_a_configured_cluster_gives_spark_its_login(tmp_path, monkeypatch):
    (tmp_path / "c.yaml").write_text(
        "kafka:\n  servers: 127.0.0.1:1\n  spark: {receive.buffer.bytes: 9}\n"
        "  client: {sasl.mechanisms: SCRAM-SHA-512, sasl.username: me, socket.keepalive.enable: true}"
    )
    monkeypatch.setenv("FRESHFEED_KAFKA__CLIENT__SASL_PASSWORD", "1e5")
    settings = load_settings(tmp_path / "c.yaml", tmp_path)
    log = open_log(settings)
    assert log.client["socket.keepalive.enable"] == "true"
    java = java_properties(log, settings.kafka)
    assert java["sasl.jaas.config"].endswith('ScramLoginModule required username="me" password="1e5";')
    assert (java["sasl.mechanism"], java["receive.buffer.bytes"]) == ("SCRAM-SHA-512", "9")
    assert not (tmp_path / "kafka").exists()
