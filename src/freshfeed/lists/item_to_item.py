"""Item-to-item lists by the block method: pairs of items are never materialised.

The anchors are split into blocks. Each user's history goes, as one array, to every block that holds one of their
items, and a task runs the kernel over its block for all the configured lists.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.config import Blocks, ItemList
from freshfeed.frames import exact_sum, first_per, gathered, useful_cores
from freshfeed.lake import LISTS
from freshfeed.lists.batches import list_batch
from freshfeed.similarity.rows import Rows
from freshfeed.similarity.weightings import Block, Catalogue, neighbours

_TOTALS = ("users", "total", "squares")
_ENTRIES_PER_BATCH = 500_000
_LONGEST_IN_MEMORY = 200_000


def item_lists(feedback: DataFrame, lists: Mapping[str, ItemList], config: Blocks) -> DataFrame:
    """Per counted `list` and `item_id`: its neighbours as `items` and `scores`, best first.

    `feedback` has one row per `user_id` and `item_id`, with a `strength`. Ties go to the item with more users, then
    to the lower id. Runs a small query to choose the number of blocks, and one more if a list is BM25.
    """
    lists = {name: each for name, each in lists.items() if each.is_counted}
    tasks, catalogue = _routed(feedback, config, any(each.method == "bm25" for each in lists.values()))
    run = partial(_run_block, lists=dict(lists), catalogue=catalogue, max_users=config.max_users)
    return _limit_inbound(tasks.mapInArrow(run, LISTS.schema), lists)


def one_block(feedback: DataFrame, config: Blocks) -> tuple[pa.Array, Block, Catalogue]:
    """The items' ids and all that the kernel needs, in this process. There must be a positive."""
    tasks, catalogue = _routed(feedback, config.model_copy(update={"count": 1}), needs_catalogue=True)
    return *_local_block(tasks.toArrow()), catalogue


def _routed(feedback: DataFrame, config: Blocks, needs_catalogue: bool) -> tuple[DataFrame, Catalogue]:
    """A partition of histories per block."""
    positives = feedback.where(F.col("strength") > 0).select(
        F.xxhash64(F.col("user_id").cast("string")).alias("user"),
        F.col("item_id").cast("string"),
        F.col("strength").cast("float"),
    )
    lengths = _history_lengths(positives)
    cores = useful_cores(feedback, sum(n * users for n, users in lengths.items()))
    blocks = config.count or _fewest_blocks(lengths, config, cores)
    totals = _item_totals(positives)
    catalogue = _catalogue(totals) if needs_catalogue else Catalogue(0, 0, 0.0)
    # The draw that caps a history favours low values, so the one that caps an anchor must be another.
    counts = F.pmod(F.xxhash64(_draw(config.seed, F.col("item_id"))), F.col("users")) < config.max_users
    block = F.when(counts, F.pmod(F.xxhash64("item_id"), F.lit(blocks))).otherwise(-1).cast("int")
    entries = positives.join(totals, "item_id").withColumn("block", block).repartition("user")
    histories = _capped_histories(entries, max(lengths, default=0), config)
    routed = histories.withColumn("block", F.explode(F.array_remove(F.array_distinct("history.block"), -1)))
    return routed.repartitionById(blocks, "block"), catalogue


def _history_lengths(positives: DataFrame) -> dict[int, int]:
    """How many users have each number of items."""
    histogram = positives.groupBy("user").agg(F.count("*").alias("length")).groupBy("length").count()
    return {row.length: row["count"] for row in histogram.collect()}


def _fewest_blocks(lengths: Mapping[int, int], config: Blocks, parallel: int) -> int:
    """A history of n items reaches a given one of b blocks with the chance 1 - (1 - 1/b)^n."""
    capped = [(min(n, config.max_history), users) for n, users in lengths.items()]

    def fits(blocks: int) -> bool:
        return sum(users * n * (1 - (1 - 1 / blocks) ** n) for n, users in capped) <= config.max_entries

    fewest = 1 + bisect_left(range(1, 2**24), True, key=fits)
    return math.ceil(fewest / parallel) * parallel


def _item_totals(positives: DataFrame) -> DataFrame:
    strength = F.col("strength").cast("double")
    return positives.groupBy("item_id").agg(
        F.count("*").cast("int").alias("users"),
        exact_sum(strength).cast("float").alias("total"),
        exact_sum(strength * strength).cast("float").alias("squares"),
    )


def _catalogue(totals: DataFrame) -> Catalogue:
    items, pairs, total = totals.agg(F.count("*"), F.sum("users"), exact_sum(F.col("total"))).collect()[0]
    return Catalogue(items, pairs or 0, total or 0.0)


def _draw(seed: int, item_id: Column) -> Column:
    return F.xxhash64(F.lit(seed), "user", item_id)


def _capped_histories(entries: DataFrame, longest: int, config: Blocks) -> DataFrame:
    """One array per user, of the `max_history` entries with the lowest draw."""
    cap = config.max_history
    if longest > _LONGEST_IN_MEMORY:  # a window sorts everybody's rows, but can spill a crawler's
        entries = first_per(entries, ["user"], [_draw(config.seed, F.col("item_id"))], cap)
    entry = F.struct("item_id", "strength", *_TOTALS, "block")
    histories = entries.groupBy("user").agg(F.collect_list(entry).alias("history"))
    drawn = F.transform("history", lambda each: F.struct(_draw(config.seed, each["item_id"]), each.alias("entry")))
    capped = F.slice(F.sort_array(drawn), 1, cap)["entry"]
    return histories.withColumn("history", F.when(F.size("history") > cap, capped).otherwise(F.col("history")))


def _run_block(
    batches: Iterator[pa.RecordBatch], lists: Mapping[str, ItemList], catalogue: Catalogue, max_users: int
) -> Iterator[pa.RecordBatch]:
    if (table := gathered(batches)) is None:
        return
    ids, block = _local_block(table)
    del table
    pa.default_memory_pool().release_unused()
    for name, config in lists.items():
        yield from _as_batches(name, ids, neighbours(block, config, catalogue, max_users))


def _local_block(table: pa.Table) -> tuple[pa.Array, Block]:
    """Put users and items in an order that is the same in every block, so that sums and ties repeat exactly.

    Items go by falling popularity, then id, which also keeps the busiest totals together in the CPU's cache.
    """
    entries = pc.list_flatten(table["history"])
    field = dict(zip(entries.type.names, entries.flatten(), strict=True))
    encoded = pc.dictionary_encode(field["item_id"]).combine_chunks()
    codes = encoded.indices.to_numpy()
    some_entry = np.empty(len(encoded.dictionary), np.int64)
    some_entry[codes] = np.arange(len(codes))
    items = pa.table({"id": encoded.dictionary} | {name: field[name].take(some_entry) for name in _TOTALS})
    order = pc.sort_indices(items, [("users", "descending"), ("id", "ascending")]).to_numpy()
    items = items.take(order)

    by_user = np.argsort(table["user"].to_numpy())
    lengths = pc.list_value_length(table["history"]).to_numpy()
    moved = np.cumsum(lengths)[by_user] - np.cumsum(lengths[by_user])
    source = np.repeat(moved, lengths[by_user]) + np.arange(len(codes))
    columns = np.argsort(order).astype(np.uint32)[codes[source]]
    histories = Rows.of(lengths[by_user], columns, field["strength"].to_numpy()[source])
    counts = (field["block"].to_numpy() == table["block"][0].as_py())[source]
    totals = [items[name].to_numpy().astype(np.float64) for name in _TOTALS]
    return items["id"].combine_chunks(), Block(histories, counts, *totals)


def _as_batches(name: str, ids: pa.Array, lists: Rows) -> Iterator[pa.RecordBatch]:
    step = _ENTRIES_PER_BATCH // lists.lengths.max(initial=1)
    for first in range(0, len(ids), step):
        some = lists._replace(offsets=lists.offsets[first : first + step + 1])
        yield list_batch(name, ids[first : first + step], some, ids)


def _limit_inbound(result: DataFrame, lists: Mapping[str, ItemList]) -> DataFrame:
    """Keep each neighbour only in the lists where it scores highest. This one step shuffles the kept pairs."""
    limits = {name: config.max_inbound for name, config in lists.items() if config.max_inbound}
    if not limits:
        return result
    limit = F.create_map(*[F.lit(part) for pair in limits.items() for part in pair])[F.col("list")]
    pairs = result.where(limit.isNotNull()).select("list", "item_id", F.posexplode(F.arrays_zip("items", "scores")))
    pairs = pairs.select("list", "item_id", "pos", "col.items", "col.scores").repartition("list", "items")
    kept = first_per(pairs, ["list", "items"], [F.desc("scores"), F.col("item_id")], max(limits.values()))
    entries = F.sort_array(F.collect_list(F.struct("pos", "items", "scores"))).alias("entries")
    regrouped = (
        kept.where(F.col("rank") <= limit).repartition("list", "item_id").groupBy("list", "item_id").agg(entries)
    )
    limited = regrouped.select("list", "item_id", "entries.items", "entries.scores")
    return limited if len(limits) == len(lists) else limited.unionByName(result.where(limit.isNull()))
