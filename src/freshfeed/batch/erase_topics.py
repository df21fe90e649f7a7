"""Erasing people from Kafka, which can only delete all records before an offset, and frees whole segments only.

A segment is closed by the first record that comes `segment.ms` after its own first. So the cut lies that long after a
person's last record, and a partition that has been idle since gets a filler.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from freshfeed.batch.archive import catch_up
from freshfeed.batch.archived import archived
from freshfeed.batch.serving_tables import refresh_pool
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import FILLER, TIMEOUT_SECONDS, Log, Position, Topic
from freshfeed.lake import DAY_SECONDS, ERASURES, POOL, PUBLISHED, Lake
from freshfeed.serve.changes import Mark, is_about
from freshfeed.services.kafka_records import Record, read_changes, write
from freshfeed.state.progress import read_progress
from freshfeed.state.tombstones import Digests
from freshfeed.store import Store

SEGMENT_MS, HURRIED_MS = 1000 * DAY_SECONDS, 1000
CLOCK_SECONDS = 3600  # by which a broker's clock may be ahead
STREAM_SECONDS = 60
Cuts = dict[Topic, Position]


def shorten_segments(log: Log, say: Say) -> None:
    """To a day, from Kafka's week. It also puts right what a hurried run left, if that was killed."""
    try:
        wrong = [topic for topic, ms in log.segment_ms(TIMEOUT_SECONDS).items() if ms > SEGMENT_MS or ms == HURRIED_MS]
        log.set_segment_ms(wrong, SEGMENT_MS, TIMEOUT_SECONDS)
    except FreshfeedError as error:
        say(f"Set segment.ms of the topics to a day or less, or deleted records stay on the brokers' disks. {error}")


def cuts_after(log: Log, unix_time: float, say: Say) -> Cuts:
    """Positions before which lies every segment that has a record of this time or earlier."""
    closed = unix_time + SEGMENT_MS / 1000 + CLOCK_SECONDS
    if closed > time.time():
        with _hurried(log, say):
            return _filled(log, log.ends(TIMEOUT_SECONDS), {})
    names = {topic: log.name(topic) for topic in Topic}
    later = log.positions(names, OffsetSpec.for_timestamp(int(1000 * closed)), TIMEOUT_SECONDS)
    return _filled(log, log.ends(TIMEOUT_SECONDS), later)


def delete_before(lake: Lake, log: Log, store: Store, cuts: Cuts, say: Say) -> None:
    """Once everyone else's records are where their readers find them. Hold the publishing turn."""
    if not _has_passed(archived(lake), cuts):
        catch_up(lake.spark, lake.settings, say)
    if not _has_passed(archived(lake), cuts):
        raise FreshfeedError("The topics are not archived, so no record was deleted. Run `freshfeed erase` again.")
    _keep_changes(lake, log, cuts[Topic.CHANGES])
    deadline = time.time() + STREAM_SECONDS
    # A live query that has yet to read them would rebuild. One that is not running does so at its start.
    while (live := read_progress(store)) and time.time() < min(live.time + STREAM_SECONDS / 4, deadline):
        if _has_passed(live.done, {topic: cuts[topic] for topic in live.done}):
            break
        time.sleep(0.1)
    log.delete_before(cuts, time.time() + DAY_SECONDS, TIMEOUT_SECONDS)


def _filled(log: Log, ends: Cuts, found: Cuts) -> Cuts:
    """The offsets that were found. Any other partition that was ever written gets a filler, and is cut after it."""
    known = {
        (topic, at): offset for topic, each in found.items() for at, offset in enumerate(each.offsets) if offset >= 0
    }
    written = [(topic, at) for topic, end in ends.items() for at, offset in enumerate(end.offsets) if offset]
    idle = [place for place in written if place not in known]
    write(log, [Record(topic, FILLER.encode(), None, at) for topic, at in idle], TIMEOUT_SECONDS)
    return {
        topic: end._replace(offsets=[known.get((topic, at), offset) for at, offset in enumerate(end.offsets)])
        for topic, end in log.ends(TIMEOUT_SECONDS).items()
    }


@contextmanager
def _hurried(log: Log, say: Say) -> Iterator[None]:
    """While in here, any record closes its partition's segment."""
    try:
        before = log.segment_ms(TIMEOUT_SECONDS)
        log.set_segment_ms(Topic, HURRIED_MS, TIMEOUT_SECONDS)
    except FreshfeedError as error:
        say(f"The deleted records stay on the brokers' disks until their segments are closed and trimmed. {error}")
        yield
        return
    try:
        time.sleep(2 * HURRIED_MS / 1000)  # for the brokers to hear of it, and for the segments to grow that old
        yield
    finally:
        for milliseconds in set(before.values()):
            log.set_segment_ms([each for each in before if before[each] == milliseconds], milliseconds, TIMEOUT_SECONDS)


def _keep_changes(lake: Lake, log: Log, cut: Position) -> None:
    """A server that starts reads from the topic what the pool and the live version lack. That must outlast the cut."""
    [start], [end] = log.starts(TIMEOUT_SECONDS, [Topic.CHANGES])[Topic.CHANGES].offsets, cut.offsets
    marks = (Mark(*lake.stamp(table).get("changes", ())) for table in (POOL, PUBLISHED))
    pool, night = (max(start, mark.offset if mark.topic_id == cut.topic_id else 0) for mark in marks)
    blocks, has_items = [], False
    for offset, record in read_changes(log, min(pool, night), end, TIMEOUT_SECONDS):
        has_items |= record.key == b"items" and offset >= pool
        if record.key == b"events" and offset >= night:
            blocks.append(record)
    if has_items:
        refresh_pool(lake, lake.settings)
    if blocks:  # each has its time, so it may come again and in any order
        forgotten = Digests().plus(lake.read(ERASURES).select("digest").toArrow()["digest"].to_pylist())
        write(log, (each for each in blocks if not is_about(each.value, forgotten)), TIMEOUT_SECONDS)


def _has_passed(positions: Cuts, cuts: Cuts) -> bool:
    return all(
        not any(cut.offsets) or (topic in positions and cut.within(positions[topic])) for topic, cut in cuts.items()
    )
