"""Writing to Kafka from the event loop: with an acknowledgement for intake, and without for served pages."""

import asyncio
import threading
from collections.abc import Sequence
from typing import Any

from confluent_kafka import KafkaException, Producer

from freshfeed.eventlog import Log, Topic
from freshfeed.serve import metrics

ACK_SECONDS, FLUSH_SECONDS = 4, 5
Message = tuple[Topic, str | None, bytes]  # with its key
# One request at a time keeps the order through a retry. A duplicate does no harm, since the archive drops it.
_ACKNOWLEDGED = {
    "acks": "all",
    "max.in.flight": 1,
    "linger.ms": 1,
    "message.timeout.ms": 1000 * ACK_SECONDS - 500,
    "topic.metadata.propagation.max.ms": 1000 * ACK_SECONDS,
    "partitioner": "murmur2_random",  # as Java's clients do
}
# The client compresses a batch on the worker's core. One of a megabyte, its default, would hold up a request.
_PAGES = {
    "linger.ms": 100,
    "batch.size": 200_000,
    "queue.buffering.max.kbytes": 64_000,
    "delivery.report.only.error": True,
}


class KafkaDownError(Exception): ...


class Producers:
    def __init__(self, log: Log) -> None:
        self._names = {topic: log.name(topic) for topic in Topic}
        common = {"compression.type": "lz4", **log.client}
        self._acknowledged = Producer({**common, **_ACKNOWLEDGED})
        self._pages = Producer({**common, **_PAGES, "on_delivery": lambda *_: metrics.PAGES_NOT_LOGGED.inc()})
        self._closing = threading.Event()
        self._poller = threading.Thread(target=self._poll, daemon=True)
        self._poller.start()

    async def send(self, messages: Sequence[Message]) -> int:
        """Make all durable, and return the last offset that they took in `changes`, or -1.

        After a KafkaDownError, some may be durable all the same.
        """
        loop, changes = asyncio.get_running_loop(), self._names[Topic.CHANGES]
        outcome: asyncio.Future[Any] = loop.create_future()
        waiting, last_change = len(messages), -1

        def settle(error: Any) -> None:
            if not outcome.done():
                outcome.set_result(error)

        def delivered(error: Any, message: Any) -> None:
            nonlocal waiting, last_change
            waiting -= 1
            if not error and message.topic() == changes:
                last_change = max(last_change, message.offset())
            if error or not waiting:
                loop.call_soon_threadsafe(settle, error)

        try:
            for topic, key, value in messages:
                self._acknowledged.produce(self._names[topic], value, key, on_delivery=delivered)
            async with asyncio.timeout(ACK_SECONDS):
                error = await outcome
        except (BufferError, KafkaException, TimeoutError) as failure:
            raise KafkaDownError(str(failure) or "it did not answer in time") from None
        if error:
            raise KafkaDownError(error.str())
        return last_change

    def log_page(self, topic: Topic, record: bytes) -> None:
        """Never waits. While Kafka is down, pages queue for five minutes or 64 MB; what is lost then is counted."""
        try:
            self._pages.produce(self._names[topic], record)
        except (BufferError, KafkaException):
            metrics.PAGES_NOT_LOGGED.inc()

    def close(self) -> None:
        self._closing.set()
        self._pages.flush(FLUSH_SECONDS)
        self._poller.join()
        for producer in (self._pages, self._acknowledged):
            producer.purge(blocking=False)

    def _poll(self) -> None:
        while not self._closing.is_set():
            self._acknowledged.poll(0.2)
            self._pages.poll(0)
