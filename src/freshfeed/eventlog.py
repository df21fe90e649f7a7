"""The Kafka topics, each declared once, and the administration of them."""

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from enum import StrEnum
from itertools import zip_longest
from typing import Any, NamedTuple, TypeVar

from confluent_kafka import Consumer, IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition
from confluent_kafka.admin import (  # type: ignore[attr-defined]
    AdminClient,
    AlterConfigOpType,
    ConfigEntry,
    ConfigResource,
    NewTopic,
    OffsetSpec,
    ResourceType,
)

from freshfeed.errors import FreshfeedError

T = TypeVar("T")

TIMEOUT_SECONDS = 10  # for which a command waits on Kafka
# An acknowledged record must not expire before it is archived, whatever the cluster's defaults.
_TOPIC_CONFIG = {
    "cleanup.policy": "delete",
    "retention.ms": "-1",
    "retention.bytes": "-1",
    "message.timestamp.type": "LogAppendTime",
}
# What a broker answers for a moment after it has started, or has created a topic.
_PASSING = {
    KafkaError.UNKNOWN_TOPIC_OR_PART,
    KafkaError.LEADER_NOT_AVAILABLE,
    KafkaError.NOT_LEADER_FOR_PARTITION,
    KafkaError.TOPIC_ALREADY_EXISTS,
    KafkaError._TRANSPORT,
}
_TURN = {
    "group.protocol": "classic",
    "enable.auto.commit": "false",
    "heartbeat.interval.ms": "500",
    "session.timeout.ms": "10000",
    "max.poll.interval.ms": "86400000",
}


class Topic(StrEnum):
    EVENTS = "events"  # keyed by user id
    USERS = "users"  # keyed by user id
    CHANGES = "changes"  # keyed by the table that each is for; one partition, so one offset says what was seen
    SERVED = "served"
    FEATURES = "features"
    REJECTS = "rejects"


_PER_PAGE = (Topic.SERVED, Topic.FEATURES)
FILLER = "freshfeed.filler"  # the key of a record with no value, which only makes the broker start a new segment


class Position(NamedTuple):
    """An offset in each partition of a topic. It means nothing in a topic with another id."""

    topic_id: str
    offsets: list[int]

    def within(self, end: "Position") -> bool:
        """False for a topic that was made anew, or that lost its newest records."""
        pairs = zip_longest(self.offsets, end.offsets, fillvalue=0)
        return self.topic_id == end.topic_id and all(offset <= last for offset, last in pairs)

    def later(self, other: "Position") -> "Position":
        if other.topic_id != self.topic_id:
            return self
        return self._replace(offsets=[max(pair) for pair in zip_longest(self.offsets, other.offsets, fillvalue=0)])


@dataclass(frozen=True)
class Log:
    """The topics under one prefix. `client` holds librdkafka's properties, credentials included."""

    client: dict[str, str] = field(repr=False)
    prefix: str
    partitions: int
    private: bool = False
    section: str = "kafka"  # of the settings, for errors to name

    def name(self, topic: Topic) -> str:
        return self.prefix + topic.value

    def consumer(self, reader: str) -> Consumer:
        """For partitions that the caller assigns. It joins no group, though the client wants a name for one."""
        own = {"group.id": self.prefix + reader, "enable.auto.commit": False, "auto.offset.reset": "earliest"}
        return Consumer({**self.client, **own, "fetch.error.backoff.ms": 100})

    def ensure_topics(self, timeout: float) -> None:
        """Create the topics that are missing. Several processes may do so at once."""

        def create(admin: AdminClient, seconds: float) -> int:
            present = admin.list_topics(timeout=seconds).topics
            if missing := [self._declare(topic) for topic in Topic if self.name(topic) not in present]:
                _results(admin.create_topics(missing, request_timeout=seconds, operation_timeout=seconds))
            return len(_describe(admin, self._names(), seconds)[Topic.CHANGES].partitions)

        if (count := self._ask(create, timeout)) != 1:
            raise FreshfeedError(
                f"The topic {self.name(Topic.CHANGES)} has {count} partitions, and needs exactly one to keep its "
                "order. Delete it, or choose another kafka.prefix."
            )

    def topic_id(self, topic: Topic, timeout: float) -> str:
        """Tells a topic from one that was deleted and made anew under the same name."""
        return self._ask(
            lambda admin, seconds: _id(_describe(admin, {topic: self.name(topic)}, seconds)[topic]), timeout
        )

    def present(self, timeout: float) -> list[Topic]:
        """For a reader that creates none: after an upgrade, a new topic is missing until a writer has started."""
        names = self._ask(lambda admin, seconds: admin.list_topics(timeout=seconds).topics, timeout)
        return [topic for topic in Topic if self.name(topic) in names]

    def starts(self, timeout: float, topics: Iterable[Topic] = Topic) -> dict[Topic, Position]:
        """The first offsets that were not deleted."""
        return self.positions(self._names(topics), OffsetSpec.earliest(), timeout)  # type: ignore[no-untyped-call]

    def ends(self, timeout: float, topics: Iterable[Topic] = Topic) -> dict[Topic, Position]:
        """The offsets that the next records will get."""
        return self.positions(self._names(topics), OffsetSpec.latest(), timeout)  # type: ignore[no-untyped-call]

    def positions(self, names: Mapping[T, str], spec: OffsetSpec, timeout: float) -> dict[T, Position]:
        """Of any topics on this cluster, by their full names. An open transaction lies beyond the end."""

        def look_up(admin: AdminClient, seconds: float) -> dict[T, Position]:
            topics = _describe(admin, names, seconds)
            parts = {
                topic: [TopicPartition(found.name, number) for number in range(len(found.partitions))]
                for topic, found in topics.items()
            }
            wanted = {part: spec for each in parts.values() for part in each}
            committed = IsolationLevel.READ_COMMITTED
            offsets = _results(admin.list_offsets(wanted, isolation_level=committed, request_timeout=seconds))
            return {
                topic: Position(_id(found), [offsets[part].offset for part in parts[topic]])
                for topic, found in topics.items()
            }

        return self._ask(look_up, timeout)

    def delete_before(self, limits: Mapping[Topic, Position], unix_time: float, timeout: float) -> None:
        """Delete the records that are both below these positions and older than this time."""
        recent = self.positions(self._names(limits), OffsetSpec.for_timestamp(max(0, int(unix_time * 1000))), timeout)
        cuts = [
            TopicPartition(self.name(topic), partition, limit if first_recent < 0 else min(limit, first_recent))
            for topic, position in limits.items()
            if position.topic_id == recent[topic].topic_id
            for partition, (limit, first_recent) in enumerate(
                zip(position.offsets, recent[topic].offsets, strict=False)
            )
        ]
        if cuts:
            self._ask(lambda admin, seconds: _results(admin.delete_records(cuts, request_timeout=seconds)), timeout)

    def segment_ms(self, timeout: float) -> dict[Topic, int]:
        """Per topic, the age at which a segment is closed by the next record."""
        topics = {ConfigResource(ResourceType.TOPIC, name): topic for topic, name in self._names().items()}
        found = self._ask(
            lambda admin, left: _results(admin.describe_configs([*topics], request_timeout=left)), timeout
        )
        return {topics[resource]: int(config["segment.ms"].value) for resource, config in found.items()}

    def set_segment_ms(self, topics: Iterable[Topic], milliseconds: int, timeout: float) -> None:
        entry = ConfigEntry("segment.ms", str(milliseconds), incremental_operation=AlterConfigOpType.SET)
        if each := [
            ConfigResource(ResourceType.TOPIC, self.name(topic), incremental_configs=[entry]) for topic in topics
        ]:
            self._ask(
                lambda admin, left: _results(admin.incremental_alter_configs(each, request_timeout=left)), timeout
            )

    def check(self, timeout: float) -> None:
        """Raises unless a broker answers."""
        self._ask(lambda admin, seconds: admin.list_topics(timeout=seconds), timeout)

    def check_properties(self) -> None:
        """Raises if the client refuses them. No broker has to answer."""
        self._admin(lambda _: None)

    @contextmanager
    def turn(self, task: str, timeout: float) -> Iterator[None]:
        """A lock across machines, which a dead holder loses in seconds. Waits for as long as Kafka answers.

        A consumer group gives the one partition of `changes` to one member, and cannot move it until that one polls.
        """
        self.ensure_topics(timeout)
        with closing(Consumer({**self.client, **_TURN, "group.id": self.prefix + task})) as member:
            member.subscribe([self.name(Topic.CHANGES)], on_revoke=lambda *_: None)
            checked = time.monotonic()
            while not member.assignment():
                message = member.poll(0.02)
                if message is not None and (error := message.error()):
                    raise self._failure(error)
                if time.monotonic() > checked + timeout:
                    self.check(timeout)
                    checked = time.monotonic()
            yield

    def _declare(self, topic: Topic) -> NewTopic:
        # A lone broker has no replica to fall back on, so it syncs each write. Served pages are not worth that.
        synced = {"flush.messages": "1"} if self.private and topic not in _PER_PAGE else {}
        partitions = self.partitions if topic in (Topic.EVENTS, *_PER_PAGE) else 1
        return NewTopic(self.name(topic), partitions, config=_TOPIC_CONFIG | synced)

    def _names(self, topics: Iterable[Topic] = Topic) -> dict[Topic, str]:
        return {topic: self.name(topic) for topic in topics}

    def _ask(self, request: Callable[[AdminClient, float], T], timeout: float) -> T:
        """Run a request, which is told the seconds that are left, until it fails for good or they are over."""
        deadline = time.monotonic() + timeout
        heard: list[KafkaError] = []
        admin = self._admin(heard.append)
        while True:
            try:
                return request(admin, max(deadline - time.monotonic(), 0.1))
            except KafkaException as exception:
                error = exception.args[0]
            if error.code() not in _PASSING or time.monotonic() >= deadline:
                admin.poll(0)  # a request only times out; why the connection failed comes this way
                causes = [each for each in heard if each.code() != KafkaError._ALL_BROKERS_DOWN]
                raise self._failure(causes[-1] if causes and error.code() < 0 else error)
            time.sleep(0.05)

    def _admin(self, on_error: Callable[[KafkaError], None]) -> AdminClient:
        try:
            properties: dict[str, Any] = {**self.client, "error_cb": on_error}
            return AdminClient(properties)
        except KafkaException as error:  # its text may quote a value, which may be a secret
            named = [name for name in self.client if name in error.args[0].str()]
            raise FreshfeedError(
                f"Kafka's client refuses {', '.join(named) or 'the properties'} in {self.section}.client. "
                "See librdkafka's configuration reference."
            ) from None

    def _failure(self, error: KafkaError) -> FreshfeedError:
        cause = re.sub(r"^\S+: | \(after \d+ms.*", "", error.str()).rstrip(".")
        advice = (
            "Run `freshfeed doctor`." if self.private else f"Check {self.section}.servers and {self.section}.client."
        )
        return FreshfeedError(f"Cannot use Kafka at {self.client['bootstrap.servers']}: {cause}. {advice}")


def _describe(admin: AdminClient, names: Mapping[T, str], seconds: float) -> dict[T, Any]:
    found = _results(admin.describe_topics(TopicCollection(list(names.values())), request_timeout=seconds))
    return {topic: found[name] for topic, name in names.items()}


def _id(description: Any) -> str:
    """In URL-safe base64, as Kafka's own tools show it."""
    return str(description.topic_id).replace("+", "-").replace("/", "_")


def _results(futures: Mapping[T, "Future[Any]"]) -> dict[T, Any]:
    return {key: future.result() for key, future in futures.items()}
