"""The job `erase`: it deletes forgotten people's rows, and a week later the old files and records that hold them.

In that week, the versions that a rollback, the profile job or a running reader may need go out of use by themselves.
Each step may be repeated, and a person's row in `erasures` moves on only after a step is whole.
"""

import time
from contextlib import closing
from functools import partial

import pyarrow as pa
import redis
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch import erase_topics
from freshfeed.batch.archive import catch_up
from freshfeed.batch.archived import archived_changes
from freshfeed.batch.erase_tables import TABLES, TableEraser
from freshfeed.batch.forgotten import among, pending, store_tombstones
from freshfeed.batch.turns import labelling_turn, nightly_turn, publishing_turn, turn
from freshfeed.batch.versions import record
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.lake import (
    APPENDED,
    APPENDED_KEEP_DAYS,
    ASSIGNMENTS,
    DAY_SECONDS,
    ERASURES,
    PUBLISHED,
    SAMPLES,
    USERS,
    Lake,
)
from freshfeed.profiles import alias_owners
from freshfeed.serve.changes import FILE_NAME, ChangeCopy, Mark
from freshfeed.serve.forgetting import KEY, told, unarchived
from freshfeed.services.kafka_server import has_log, open_log
from freshfeed.services.redis_server import open_store, save
from freshfeed.state import erasures
from freshfeed.state.tombstones import Digests, Tombstone, acknowledge, digest_of, handed_over
from freshfeed.store import Store

_IN_THE_ARCHIVES_TURN = (*APPENDED, ASSIGNMENTS)


def erase(spark: SparkSession, settings: Settings, say: Say = print, now: bool = False) -> dict[str, int]:
    """Counts the ids whose rows it `deleted`, those that it has `finished`, and those that are still `pending`.

    With `now` it finishes all, and so gives up the old versions of the tables that held them.
    """
    lake = Lake(spark, settings)
    for take_in in (partial(_archive_requests, say=say), _take_requests_from_redis):
        try:
            take_in(lake)
        except (FreshfeedError, redis.RedisError) as error:
            say(f"Requests to be forgotten that the lake lacks may wait for the next run. {error}")
    waiting = pending(lake)
    if not any(now or each.has_work(time.time()) for each in waiting):
        return {"deleted": 0, "finished": 0, "pending": len(waiting)}
    with nightly_turn(settings, say):
        return _erase(lake, open_store(settings), say, now)


def _archive_requests(lake: Lake, say: Say) -> None:
    if has_log(lake.settings) and unarchived(open_log(lake.settings), Mark(*archived_changes(lake))):
        catch_up(lake.spark, lake.settings, say)


def _take_requests_from_redis(lake: Lake) -> None:
    if not (lake.settings.redis.url or has_log(lake.settings)):  # nobody has asked, so no server need start
        return
    store = open_store(lake.settings)
    if requests := list(told((KEY, message) for message in handed_over(store))):
        if not {each.digest for each in requests} <= {each.digest for each in pending(lake)}:
            with turn(lake.settings):
                store_tombstones(lake, _rows(lake, requests))
        acknowledge(store, requests)


def _erase(lake: Lake, store: Store, say: Say, now: bool) -> dict[str, int]:
    settings = lake.settings
    _add_devices(lake, store)
    waiting = pending(lake)
    new = {each.digest for each in waiting if each.deleted is None}
    due = {each.digest for each in waiting if now or each.is_due(time.time())}
    erasures.mend(store, settings, waiting)
    if log := open_log(settings) if has_log(settings) else None:
        erase_topics.shorten_segments(log, say)
    eraser = TableEraser(lake, lake.stamp(PUBLISHED), [each.digest for each in waiting], due, bool(new - due))
    for table in (table for table in TABLES if table in _IN_THE_ARCHIVES_TURN and lake.exists(table)):
        with turn(settings):
            eraser.clear(table)
    with labelling_turn(settings):
        eraser.clear(SAMPLES)
    with publishing_turn(settings, say):
        _clear_nightly_tables(lake, eraser)
        moment, wait = time.time(), max(settings.lake.keep_days, APPENDED_KEEP_DAYS) * DAY_SECONDS
        moved = [
            each._replace(deleted=each.deleted or moment, due=moment if each.digest in due else moment + wait)
            for each in waiting
            if each.digest in new | due
        ]
        _update(lake, moved)  # before any file goes, since the profile job and a night's steps go by `due`
        if new:
            say(f"Deleted the rows of {len(new):,} forgotten ids")
        if finished := [each for each in moved if each.digest in due]:
            files = eraser.remove_files()
            if log:
                cuts = erase_topics.cuts_after(log, max(each.deleted or moment for each in finished), say)
                erase_topics.delete_before(lake, log, store, cuts, say)
            _clear_home(settings, store, Digests().plus(sorted(due)))
            _update(lake, [each._replace(done=time.time()) for each in finished])
            say(f"Finished the erasure of {len(due):,} ids, and removed {files:,} old files")
    return {"deleted": len(new), "finished": len(due), "pending": len(waiting) - len(due)}


def _add_devices(lake: Lake, store: Store) -> None:
    """The table `users` may know of aliases that Redis did not, such as those that were imported that day."""
    waiting = pending(lake)
    new = [each.digest for each in waiting if each.deleted is None]
    users = lake.read(USERS)
    if not new or users.where(F.size("aliases") > 0).isEmpty():
        return
    # Never from a device to its owner, who may be someone else that has claimed it since the request.
    ids = alias_owners(users).where(among(F.col("owner"), new)).select("alias")
    known = {each.digest for each in waiting}
    if others := [each for (each,) in ids.collect() if digest_of(each) not in known]:
        with turn(lake.settings):
            store_tombstones(lake, _rows(lake, list(map(Tombstone.of, others))))
        erasures.clear(store, lake.settings, others)


def _clear_nightly_tables(lake: Lake, eraser: TableEraser) -> None:
    """The live version moves to pins that are without them. It stays the same version, and held if it was."""
    stamp = lake.stamp(PUBLISHED)
    pins = dict(stamp.get("tables", {}))
    for table in (table for table in TABLES if table not in (*_IN_THE_ARCHIVES_TURN, SAMPLES)):
        if (version := eraser.clear(table, pins.get(table.name))) is not None:
            pins[table.name] = version
    if pins != stamp.get("tables", {}):
        record(lake, stamp | {"tables": pins})


def _clear_home(settings: Settings, store: Store, forgotten: Digests) -> None:
    """The private Redis's snapshot, and the API's copy of the changes, in case the API is not running."""
    save(store, settings)
    if (path := settings.home / "serve" / FILE_NAME).exists():
        with closing(ChangeCopy(path)) as copy:
            copy.erase(forgotten)


def _update(lake: Lake, tombstones: list[Tombstone]) -> None:
    if tombstones:
        with turn(lake.settings):
            lake.upsert(ERASURES, _rows(lake, tombstones), "digest")


def _rows(lake: Lake, tombstones: list[Tombstone]) -> DataFrame:
    types = [pa.string()] * 2 + [pa.float64()] * 4
    columns = [pa.array(values, kind) for values, kind in zip(zip(*tombstones, strict=True), types, strict=True)]
    return lake.spark.createDataFrame(pa.table(columns, Tombstone._fields))
