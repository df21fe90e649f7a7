"""The properties of the Java client that Spark reads Kafka with."""

import json
import re
from collections.abc import Mapping

from freshfeed.certificates import read_pem
from freshfeed.config.serving import Kafka
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Log, Position

_SAME = ("bootstrap.servers", "security.protocol", "allow.auto.create.topics", "ssl.key.password")


def spark_options(log: Log, config: Kafka) -> dict[str, str]:
    """For Spark's Kafka source or sink."""
    return {f"kafka.{name}": value for name, value in java_properties(log, config).items()}


def source_options(
    log: Log, config: Kafka, start: Mapping[str, Position], end: Mapping[str, Position] | None = None
) -> dict[str, str]:
    """For Spark to read topics, by their full names. It joins no consumer group and commits no offsets."""
    bounds = {"startingOffsets": start, "endingOffsets": end}
    return {
        "kafka.fetch.max.wait.ms": "5",  # a task waits out the fetch that the last batch left at a partition's end
        "kafka.max.poll.records": "5000",
        **spark_options(log, config),
        "groupIdPrefix": f"{log.prefix}spark",
        "subscribe": ",".join(start),
        **{
            option: json.dumps({name: dict(enumerate(each.offsets)) for name, each in positions.items()})
            for option, positions in bounds.items()
            if positions
        },
    }


def java_properties(log: Log, config: Kafka) -> dict[str, str]:
    """A login by password and the certificates follow from librdkafka's properties. `kafka.spark` is laid over them."""
    client = log.client
    properties = {name: client[name] for name in _SAME if name in client}
    if mechanism := client.get("sasl.mechanism") or client.get("sasl.mechanisms"):
        properties["sasl.mechanism"] = mechanism
    if "sasl.password" in client:
        module = "plain.PlainLoginModule" if mechanism == "PLAIN" else "scram.ScramLoginModule"
        login = " ".join(
            f"{name}={json.dumps(client.get(f'sasl.{name}', ''), ensure_ascii=False)}"
            for name in ("username", "password")
        )
        properties["sasl.jaas.config"] = f"org.apache.kafka.common.security.{module} required {login};"
    if client.get("ssl.endpoint.identification.algorithm") == "none":
        properties["ssl.endpoint.identification.algorithm"] = ""
    given = {} if log.private else {name: each.get_secret_value() for name, each in config.spark.items()}
    # Java refuses a store that is given both as text and as a file.
    if "ssl.truststore.location" not in given and (authorities := _pem(log, "ssl.ca")):
        properties |= {"ssl.truststore.type": "PEM", "ssl.truststore.certificates": authorities}
    if "ssl.keystore.location" not in given and (key := _pem(log, "ssl.key", "PRIVATE KEY")):
        if not re.search("BEGIN (ENCRYPTED )?PRIVATE KEY", key):
            raise FreshfeedError(
                f"Spark needs the key of {log.section}.client in PKCS #8. Convert it with `openssl pkcs8 -topk8`."
            )
        chain = _pem(log, "ssl.certificate")
        properties |= {"ssl.keystore.type": "PEM", "ssl.keystore.key": key, "ssl.keystore.certificate.chain": chain}
    return properties | given


def _pem(log: Log, name: str, kind: str = "CERTIFICATE") -> str:
    place = log.client.get(f"{name}.location", "probe")  # librdkafka's word for the system's own
    if place == "probe":
        return log.client.get(f"{name}.pem", "")
    return read_pem(place, f"{log.section}.client.{name}.location", kind)
