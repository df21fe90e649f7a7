"""How far a reader of the topics is behind."""

import time
from collections.abc import Iterable, Mapping
from contextlib import closing
from itertools import zip_longest

from confluent_kafka import Consumer, TopicPartition

from freshfeed.eventlog import Log, Position, Topic

Unread = dict[tuple[Topic, int], range]  # the offsets that wait in each partition that has any


class Backlog:
    """The topics at one moment."""

    def __init__(self, log: Log, timeout: float) -> None:
        self._log, self._timeout = log, timeout
        present = log.present(timeout)
        self._starts = log.starts(timeout, present) if present else {}
        self._ends = log.ends(timeout, present) if present else {}

    def unread(self, done: Mapping[Topic, Position], topics: Iterable[Topic]) -> Unread:
        unread = {}
        for topic in filter(self._ends.__contains__, topics):
            start, end, own = self._starts[topic], self._ends[topic], done.get(topic)
            read = own.offsets if own and own.topic_id == end.topic_id else []
            for partition, (*firsts, last) in enumerate(zip_longest(start.offsets, read, end.offsets, fillvalue=0)):
                if offsets := range(max(firsts), last):
                    unread[topic, partition] = offsets
        return unread

    def seconds(self, unread: Unread) -> float | None:
        """Since the oldest of these records reached Kafka. None if Kafka does not hand them over in time."""
        if not unread:
            return 0
        log, deadline = self._log, time.monotonic() + self._timeout
        times: dict[tuple[str, int], float] = {}
        options = {"group.id": f"{log.prefix}status", "enable.auto.commit": "false", "fetch.wait.max.ms": "10"}
        with closing(Consumer({**log.client, **options})) as consumer:
            consumer.assign([TopicPartition(log.name(topic), at, each.start) for (topic, at), each in unread.items()])
            while len(times) < len(unread):
                if time.monotonic() > deadline:
                    return None
                if (message := consumer.poll(0.05)) is not None and not message.error():
                    place = str(message.topic()), message.partition() or 0
                    times[place] = times.get(place) or message.timestamp()[1] / 1000
                    consumer.pause([TopicPartition(*place)])
        return max(0, time.time() - min(times.values()))
