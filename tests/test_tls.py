"""Certificates reach executors as text, since they do not have the driver's files."""

import asyncio
import shutil

import pytest
from outside import SECRETS, Outside, openssl
from redis_servers import Servers

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.services.kafka_java import java_properties, source_options, spark_options
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.state.link import RedisLink
from freshfeed.store import Store


@pytest.fixture
def outside(tmp_path, monkeypatch):
    (tmp_path / "driver").mkdir()
    monkeypatch.chdir(tmp_path / "driver")
    with Outside(tmp_path / "servers") as outside:
        yield outside


@pytest.mark.parametrize("kind", ["single", "sentinel", "cluster"])
def test_redis_is_trusted_without_the_file(outside, tmp_path, kind):
    settings = Settings(redis={"url": getattr(outside.enter_context(Servers(tmp_path, tls=True)), kind)()})
    url = open_store(settings).url
    (tmp_path / "cert.pem").unlink()
    Store(url, "").client.set("a", "b")

    async def fetch():
        link = RedisLink(url, 30)
        try:
            return await link.fetch([("a", b"")])
        finally:
            await link.close()

    assert asyncio.run(fetch()) == [b"b"]
    with pytest.raises(FreshfeedError, match=r"ssl_ca_certs in redis\.url names: No such file"):
        open_store(settings)


def test_spark_logs_in_to_kafka_with_a_password_and_a_certificate(outside, tmp_path, spark):
    settings = Settings(kafka=outside.kafka())
    outside.equip(tmp_path / "driver")
    log, config = open_log(settings), settings.kafka
    log.ensure_topics(60)
    start = {log.name(Topic.USERS): log.starts(60)[Topic.USERS]}
    sink, source = spark_options(log, config), source_options(log, config, start)

    openssl(tmp_path / "driver", f"ec -in {outside.folder}/kafka/key.pem -out kafka-client.key")
    with pytest.raises(FreshfeedError, match="PKCS #8"):
        java_properties(log, config)
    shutil.rmtree(tmp_path / "driver")
    spark.sql("SELECT 'hello' AS value").write.format("kafka").options(**sink, topic=log.name(Topic.USERS)).save()
    messages = spark.read.format("kafka").options(**source).load()
    assert [row.value for row in messages.collect()] == [b"hello"]
    plans = messages._jdf.queryExecution().toString()
    assert not any(secret in plans for secret in outside.secrets)
    assert SECRETS["kafka"] in str(source)
