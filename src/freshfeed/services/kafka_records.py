"""Writing and reading a few records of our topics, for a caller that can wait."""

import time
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import Any, NamedTuple

from confluent_kafka import KafkaException, Producer, TopicPartition

from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Log, Topic

_DURABLE = {"acks": "all", "max.in.flight": 1, "linger.ms": 1}


class Record(NamedTuple):
    topic: Topic
    key: bytes
    value: bytes | None
    partition: int = 0


def write(log: Log, records: Iterable[Record], timeout: float) -> int:
    """Returns once all are durable, with the last one's offset."""
    failures: list[str] = []
    offset = -1

    def delivered(error: Any, message: Any) -> None:
        nonlocal offset
        if error:
            failures.append(error.str())
        else:
            offset = message.offset()

    producer = Producer({**log.client, **_DURABLE, "message.timeout.ms": round(1000 * timeout)})
    try:
        for count, each in enumerate(records, 1):
            producer.produce(log.name(each.topic), each.value, each.key, each.partition, on_delivery=delivered)
            if not count % 1000 and (producer.flush(timeout) or failures):
                break
    except KafkaException as error:
        failures.append(error.args[0].str())
    if producer.flush(timeout) or failures:
        producer.purge(blocking=False)
        raise FreshfeedError(f"Kafka did not take the records: {next(iter(failures), 'it did not answer in time')}.")
    return offset


def read_changes(log: Log, start: int, end: int, timeout: float) -> Iterator[tuple[int, Record]]:
    """The records of `changes` from `start`, which must not be deleted, to before `end`; each with its offset."""
    if start >= end:
        return
    with closing(log.consumer("erase")) as consumer:
        consumer.assign([TopicPartition(log.name(Topic.CHANGES), 0, start)])
        deadline = time.monotonic() + timeout
        while start < end:
            if (message := consumer.poll(0.1)) is None or message.error():
                if time.monotonic() > deadline:
                    raise FreshfeedError(f"Kafka did not hand over the records of {log.name(Topic.CHANGES)} in time.")
                continue
            offset = message.offset() or 0
            if offset < end:
                yield offset, Record(Topic.CHANGES, message.key() or b"", message.value())
            start, deadline = offset + 1, time.monotonic() + timeout
