"""How far the topics are archived. The lake holds this beside the data, so the two are lost or restored together."""

import time
from collections.abc import Iterable, Mapping
from datetime import UTC, datetime

from pyspark.sql import functions as F

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import TIMEOUT_SECONDS, Log, Position, Topic
from freshfeed.lake import ARCHIVED, Lake
from freshfeed.services.backlog import Backlog
from freshfeed.services.kafka_server import has_log, open_log


def archived(lake: Lake) -> dict[Topic, Position]:
    """Per topic, the offsets below which every message is in Delta."""
    return {Topic(topic): Position(*position) for topic, position in lake.stamp(ARCHIVED).items()}


def archived_changes(lake: Lake) -> tuple[str, int]:
    """The id of the topic `changes`, and the offset below which it is in Delta; ("", 0) before the first archive.

    Ask before reading the tables: they then hold at least this much.
    """
    position = archived(lake).get(Topic.CHANGES)
    return (position.topic_id, position.offsets[0]) if position else ("", 0)


def archived_until(lake: Lake, log: Log, topics: Iterable[Topic]) -> float:
    """The Unix time before which all that reached these topics is in Delta. Ask before reading the tables."""
    done, now = archived(lake), time.time()
    backlog = Backlog(log, TIMEOUT_SECONDS)
    if (behind := backlog.seconds(backlog.unread(done, topics))) is None:
        raise FreshfeedError("Kafka did not say how far the archive is behind.")
    return now - behind


def complete_until(lake: Lake, settings: Settings) -> datetime:
    """How far the lake has all events and pages. An archive that lags must not look like users who stayed away."""
    if not has_log(settings):
        return datetime.now(UTC)
    return datetime.fromtimestamp(archived_until(lake, open_log(settings), (Topic.EVENTS, Topic.SERVED)), UTC)


def record_archived(lake: Lake, positions: Mapping[Topic, Position]) -> None:
    """Call only after the data has been committed."""
    entries = [
        F.struct(*map(F.lit, (topic.value, position.topic_id, partition, offset)))
        for topic, position in positions.items()
        for partition, offset in enumerate(position.offsets)
    ]
    rows = lake.spark.range(1, numPartitions=1).select(F.inline(F.array(*entries)))
    stamp = {topic.value: position for topic, position in positions.items()}
    lake.replace(ARCHIVED, rows.toDF("topic", "topic_id", "partition", "offset"), stamp)
