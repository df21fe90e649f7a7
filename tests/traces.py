"""Searching a home for a piece of text: in Redis, in the topics, and in every file."""

from contextlib import closing, suppress

import pyarrow as pa
import pyarrow.parquet as pq
from confluent_kafka import TopicPartition
from serving import eventually

from freshfeed.eventlog import Topic


def dump(store):
    """Every key with its value."""
    client = store.client
    readers = {
        b"string": client.get,
        b"hash": client.hgetall,
        b"set": client.smembers,
        b"zset": lambda key: client.zrange(key, 0, -1),
        b"stream": client.xrange,
        b"none": lambda _: None,  # it has expired meanwhile
    }
    return {key.decode(): readers[client.type(key)](key) for key in client.scan_iter(count=5000)}


def in_redis(store, text):
    return {key: value for key, value in dump(store).items() if text in f"{key} {value}"}


def records_of(log, topic):
    start, end = (ask(30, [topic])[topic].offsets for ask in (log.starts, log.ends))
    records = []
    with closing(log.consumer("search")) as consumer:
        consumer.assign([TopicPartition(log.name(topic), at, offset) for at, offset in enumerate(start)])

        def has_all():
            records.extend((each.key(), each.value()) for each in consumer.consume(10_000, 0.02) if not each.error())
            return len(records) >= sum(end) - sum(start)

        eventually(has_all, 60)
    return records


def in_topics(log, text):
    return {topic.value for topic in Topic if text in str(records_of(log, topic))}


def in_files(home, text):
    """The paths below the home. Parquet is decoded, whichever version of its table it belongs to."""
    found = set()
    for path in home.rglob("*"):
        with suppress(FileNotFoundError, IsADirectoryError):
            if path.suffix not in (".index", ".timeindex") and text.encode() in _content(path):  # Kafka's are offsets
                found.add(str(path.relative_to(home)))
    return found


def _content(path):
    content = path.read_bytes()
    if path.suffix == ".parquet":
        with suppress(pa.ArrowInvalid):
            return content + str(pq.ParquetFile(pa.BufferReader(content)).read().to_pylist()).encode()
    return content


def tables_among(paths):
    return {path.split("/")[1] for path in paths if path.startswith("lake/")}
