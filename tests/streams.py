"""Writing to the topics, and looking into the live state that a stream keeps."""

import json
import time
from datetime import UTC, datetime

import numpy as np
import redis
from confluent_kafka import Producer
from serving import eventually
from test_incremental import Sums

from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.incremental.counters import COUNTER, rates_of, sums_at
from freshfeed.incremental.factors import factor_dtype
from freshfeed.incremental.tables import COUNTS, FACTORS
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.state.progress import LIVE_TOPICS, read_progress
from freshfeed.state.shards import RedisTables


class Wire:
    """Writes to our topics as another producer would, and reads the stream's progress."""

    def __init__(self, settings):
        self.settings, self.log, self.store = settings, open_log(settings), open_store(settings)
        self.log.ensure_topics(30)
        self._failures = []
        report = {"delivery.report.only.error": True, "on_delivery": lambda error, _: self._failures.append(error)}
        self.producer = Producer({**self.log.client, **report})

    def send(self, messages, topic=Topic.EVENTS):
        """With no key, so that one user's messages lie in several partitions."""
        for at, message in enumerate(messages):
            value = message if isinstance(message, bytes | None) else json.dumps(message)
            self.producer.produce(self.log.name(topic), value, partition=at % 2 if topic == Topic.EVENTS else 0)
        assert (self.producer.flush(120), self._failures) == (0, [])

    def progress(self):
        try:
            return read_progress(self.store)
        except redis.RedisError:
            return None

    def settled(self, seconds=120):
        """The progress, once all that was sent has been applied and every list is current."""

        def is_settled():
            try:
                ends, progress = self.log.ends(5), self.progress()
            except FreshfeedError:
                return None
            is_done = progress and progress.layout and progress.done == {topic: ends[topic] for topic in LIVE_TOPICS}
            return is_done and not progress.waiting and progress

        return eventually(is_settled, seconds)

    def counters(self):
        """All of them, as of the log's clock, by item and slice."""
        progress = self.progress()
        return by_key(self._records(progress, COUNTS, COUNTER), progress.clock, self.settings)

    def factors(self, name):
        """In order of item."""
        factors = self._records(self.progress(), FACTORS + name, factor_dtype(self.settings.stream.lists[name]))
        return factors[np.argsort(factors["item"])]

    def _records(self, progress, table, dtype):
        tables = RedisTables(self.store, progress.epoch, progress.shards)
        values = [value for shard in range(tables.shards) for value in tables.scan(table, shard, 0, 10**7)[1]]
        return np.frombuffer(b"".join(values), dtype)


def by_key(counters, clock, settings):
    sums = sums_at(counters, clock, rates_of(settings.stream.counters))
    return {
        key: each for key, each in zip(counters[["item", "slice"]].tolist(), sums, strict=True) if each.max() > 1e-6
    }


def assert_equal_counters(found, expected):
    assert found.keys() == expected.keys()
    assert max(np.abs(found[key] - expected[key]).max() for key in expected) < 1e-6


def expected_counters(settings, events):
    """Of a clean run: each event once, in one batch."""
    sums = Sums(features=settings.features)
    sums.take([each | {"time": datetime.fromtimestamp(each["time"], UTC)} for each in events], arrival=time.time())
    counters = np.frombuffer(b"".join(sums.tables.scan(COUNTS, 0, 0, 10**7)[1]), COUNTER)
    return by_key(counters, sums.clock, settings)
