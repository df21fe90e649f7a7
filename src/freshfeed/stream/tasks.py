"""What the executors run: a batch by user, then by shard of the items, and a cycle of the refresh."""

import gc
import pickle
from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql.pandas.types import from_arrow_schema

from freshfeed.incremental.counters import keys_of
from freshfeed.incremental.refresh import Cycle, Outcome, run_cycle
from freshfeed.incremental.steps import Changes, item_step, together
from freshfeed.incremental.tables import COUNTS, Write, shard_of
from freshfeed.state.change_feed import announce
from freshfeed.state.shelved import born_of
from freshfeed.stream.by_user import UsersTask, check_receipts
from freshfeed.stream.job import Job, event_loop
from freshfeed.stream.messages import Messages

Batches = Iterable[pa.RecordBatch]
PARCEL = "task int, receipt string, changes binary"
_REPORT = pa.schema(
    {
        "clock": pa.float64(),
        "refreshed": pa.int64(),
        "waiting": pa.int64(),
        "waiting_since": pa.float64(),
        "swept": pa.float64(),
    }
)
REPORT = from_arrow_schema(_REPORT)


def whole_batch(batches: Batches, job: Job, cycle: Cycle) -> Iterator[pa.RecordBatch]:
    """A small batch is quickest as one task, with no shuffle."""
    changes, receipt = _by_user(batches, job)
    changes = together([changes], job.clock)
    _by_shard(changes, [receipt], job, job.shards_of(0, 1))
    yield _report(changes.clock, _refresh(job, cycle._replace(clock=changes.clock)))


def users_side(batches: Batches, job: Job, tasks: int) -> Iterator[pa.RecordBatch]:
    """One parcel for each task of the items' side, even an empty one, since every shard commits every batch."""
    changes, receipt = _by_user(batches, job)
    parcels = [pickle.dumps(_within(changes, job, job.shards_of(task, tasks)), 5) for task in range(tasks)]
    yield pa.record_batch(
        {
            "task": pa.array(range(tasks), pa.int32()),
            "receipt": [receipt] * tasks,
            "changes": pa.array(parcels, pa.binary()),
        }
    )


def items_side(batches: Batches, job: Job, tasks: int) -> Iterator[pa.RecordBatch]:
    if parcels := [parcel for batch in batches for parcel in batch.to_pylist()]:
        changes = together((pickle.loads(parcel["changes"]) for parcel in parcels), job.clock)
        _by_shard(changes, [parcel["receipt"] for parcel in parcels], job, job.shards_of(parcels[0]["task"], tasks))
        yield _report(changes.clock)


def refresh_side(batches: Batches, job: Job, cycle: Cycle, tasks: int) -> Iterator[pa.RecordBatch]:
    for task in (task for batch in batches for task in batch["id"].to_pylist()):
        yield _report(job.clock, _refresh(job, cycle._replace(shards=job.shards_of(task, tasks))))


def _by_user(batches: Batches, job: Job) -> tuple[Changes, str]:
    gc.disable()  # it would walk a large batch's events again and again, and none of them is in a cycle
    try:
        return event_loop().run_until_complete(UsersTask(job, Messages(batches, job.settings.feedback)).run())
    finally:
        gc.enable()


def _by_shard(changes: Changes, receipts: list[str], job: Job, shards: list[int]) -> None:
    tables, writes = job.tables, []
    if (unfinished := tables.unfinished(shards, job.batch)) != shards:
        # The run that committed the others may have died before it announced their counters.
        keys = np.unique(keys_of(_within(changes, job, list(set(shards) - set(unfinished))).counts))
        writes, changes = [Write(COUNTS, keys, tables.get(COUNTS, keys))], _within(changes, job, unfinished)
    new = item_step(tables, changes, job.settings.stream)
    check_receipts(job, receipts)
    tables.commit(new, unfinished, job.batch - 1, job.batch)
    if not job.is_rebuild:
        announce(job.store, job.epoch, writes + new)


def _refresh(job: Job, cycle: Cycle) -> Outcome:
    writes, outcome = run_cycle(job.tables, cycle, job.settings, partial(born_of, job.store, job.version))
    if not job.is_rebuild:  # first, so that after a crash between the two the anchors are still on the agenda
        announce(job.store, job.epoch, writes)
    job.tables.commit(writes, cycle.shards, job.batch, job.batch)
    return outcome


def _within(changes: Changes, job: Job, shards: list[int]) -> Changes:
    count = job.settings.stream.shards
    is_own = np.isin(np.arange(count), shards)
    counts = changes.counts[is_own[shard_of(changes.counts["item"], count)]]
    pairs = {name: each[is_own[shard_of(each["anchor"], count)]] for name, each in changes.pairs.items()}
    names = {item: changes.names[item] for item in np.unique(counts["item"]).tolist() if item in changes.names}
    moves = {name: each[is_own[shard_of(each["item"], count)]] for name, each in changes.moves.items()}
    return changes._replace(counts=counts, pairs=pairs, names=names, moves=moves)


def _report(clock: float, outcome: Outcome | None = None) -> pa.RecordBatch:
    return pa.RecordBatch.from_pylist([{"clock": clock} | (outcome._asdict() if outcome else {})], _REPORT)
