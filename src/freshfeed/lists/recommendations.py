"""Every user's top N. Users are split into blocks, and each list goes once to each block that needs it."""

import math
from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numba import njit
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.config import Settings
from freshfeed.frames import flat, gathered, union_all, useful_cores
from freshfeed.lake import RECOMMENDATIONS
from freshfeed.similarity.blend import OVERALL, Sources, blend
from freshfeed.similarity.rows import Rows

_compiled_blend = njit(cache=True)(blend)
# The `list` of the two kinds of row that are no list. No configured name can be either.
_USER, _UNSERVABLE = ":user", ":unservable"
_LIST_ENTRIES_PER_HISTORY_ENTRY = 4  # in the same memory
_ROWS_PER_BATCH = 200_000


def top_n(
    audience: DataFrame,
    lists: DataFrame,
    popular: DataFrame,
    settings: Settings,
    n: int,
    unservable: DataFrame | None = None,
) -> DataFrame:
    """`user_id`, `rank`, `item_id`, `score`, and the `source` list and anchor (`because`) that gave the most.

    Items in `unservable` are left out. Runs two small queries to choose the number of blocks.
    """
    weights = {name: each.weight for name, each in settings.lists.items() if each.weight}
    lists = lists.where(F.col("list").isin(list(weights))).withColumnRenamed("item_id", "key")
    blocks = settings.blocks.count or _fewest_blocks(audience, lists, settings)
    users = audience.withColumn("block", F.pmod(F.xxhash64("user_id"), F.lit(blocks)).cast("int"))
    anchors = F.slice("items", 1, settings.recommend.anchors)
    names = F.array_append(F.map_keys("fallbacks"), f"{OVERALL}:")
    parts = [
        users.select(
            "block", F.lit(_USER).alias("list"), F.col("user_id").alias("key"), "items", "scores", "fallbacks"
        ),
        users.select("block", F.explode(anchors).alias("key")).distinct().join(lists, "key"),
        users.select("block", F.explode(names).alias("name"))
        .distinct()
        .join(popular, F.col("name") == F.concat_ws(":", "list", "key"))
        .drop("name"),
    ]
    if unservable is not None:
        each_block = F.explode(F.sequence(F.lit(0), F.lit(blocks - 1))).alias("block")
        parts.append(unservable.select(each_block, F.lit(_UNSERVABLE).alias("list"), F.col("item_id").alias("key")))
    run = partial(_run_block, weights=weights, anchors=settings.recommend.anchors, n=n)
    return union_all(parts).repartitionById(blocks, "block").mapInArrow(run, RECOMMENDATIONS.schema)


def _fewest_blocks(audience: DataFrame, lists: DataFrame, settings: Settings) -> int:
    """A block holds its users' histories, and their anchors' lists: at worst all lists."""
    budget = settings.blocks.max_entries
    anchors = F.least(F.size("items"), F.lit(settings.recommend.anchors))
    entries, all_anchors = (
        audience.where(F.col("items").isNotNull()).agg(F.sum(F.size("items")), F.sum(anchors)).collect()[0]
    )
    per_anchor = sum(each.k for each in settings.lists.values() if each.weight) / _LIST_ENTRIES_PER_HISTORY_ENTRY
    distinct_anchors = lists.agg(F.approx_count_distinct("key")).collect()[0][0]
    load = (entries or 0) + (all_anchors * per_anchor if distinct_anchors * per_anchor > budget else 0)
    return max(useful_cores(audience, entries or 0), math.ceil(load / budget))


def _run_block(
    batches: Iterator[pa.RecordBatch], weights: Mapping[str, float], anchors: int, n: int
) -> Iterator[pa.RecordBatch]:
    if (table := gathered(batches)) is None:
        return
    users = table.filter(pc.field("list") == _USER)
    lists = table.filter(~pc.field("list").isin([_USER, _UNSERVABLE]))
    unservable = table.filter(pc.field("list") == _UNSERVABLE)["key"]
    del table
    ids = pc.unique(
        pa.chunked_array(
            [*pc.list_flatten(users["items"]).chunks, *pc.list_flatten(lists["items"]).chunks], pa.string()
        )
    )
    names = pc.binary_join_element_wise(lists["list"], lists["key"], ":").combine_chunks()
    sources = _sources(lists, names, ids, weights, unservable)
    step = max(_ROWS_PER_BATCH // n, 1)
    histories, fallbacks = _rows(users, ids), _fallbacks(users, names)
    for first in range(0, len(users), step):
        some = [rows._replace(offsets=rows.offsets[first : first + step + 1]) for rows in (histories, fallbacks)]
        items, scores, reasons = _compiled_blend(some[0], some[1], sources, anchors, n)
        user, place = np.nonzero(items >= 0)
        reason = lists.select(["list", "key"]).take(reasons[user, place])
        columns = {
            "user_id": users["key"].take(user + first),
            "rank": (place + 1).astype(np.int32),
            "item_id": ids.take(items[user, place]),
            "score": scores[user, place].astype(np.float32),
            "source": reason["list"],
            "because": pc.if_else(pc.equal(reason["key"], ""), None, reason["key"]),
        }
        yield from pa.table(columns).to_batches()


def _places(values: pa.Array | pa.ChunkedArray, among: pa.Array) -> np.ndarray:
    """Where each value stands in `among`, or -1."""
    return np.asarray(pc.index_in(values, among).fill_null(-1).to_numpy())


def _rows(table: pa.Table, ids: pa.Array) -> Rows:
    lengths, scores = flat(table["scores"])
    return Rows.of(lengths, _places(pc.list_flatten(table["items"]), ids), scores.to_numpy())


def _fallbacks(users: pa.Table, names: pa.Array) -> Rows:
    as_list = pa.list_(pa.struct([("key", pa.string()), ("value", pa.float32())]))
    lengths, entries = flat(users["fallbacks"].cast(as_list))
    rows = _places(entries.field("key"), names)
    return Rows.of(lengths, np.maximum(rows, 0), np.where(rows < 0, 0, entries.field("value").to_numpy()))


def _sources(
    lists: pa.Table, names: pa.Array, ids: pa.Array, weights: Mapping[str, float], unservable: pa.ChunkedArray
) -> Sources:
    anchor, named = _places(lists["key"], ids), _places(lists["list"], pa.array(list(weights), pa.string()))
    personal = np.flatnonzero(named >= 0)
    row_of = np.full((len(ids), len(weights)), -1)
    row_of[anchor[personal], named[personal]] = personal
    servable = _places(ids, unservable.combine_chunks()) < 0
    overall = pc.index(names, f"{OVERALL}:").as_py()
    return Sources(_rows(lists, ids), row_of, np.array(list(weights.values()), np.float64), overall, servable)
