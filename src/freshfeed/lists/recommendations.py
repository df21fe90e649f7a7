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

from freshfeed.config import ItemList, Recommend, Settings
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
    used = {name: each for name, each in settings.lists.items() if each.weight}
    lists = lists.where(F.col("list").isin(list(used)))
    blocks = settings.blocks.count or _fewest_blocks(audience, lists, settings)
    run = partial(_run_block, lists=used, config=settings.recommend, n=n)
    return routed(audience, lists, popular, settings, blocks, unservable).mapInArrow(run, RECOMMENDATIONS.schema)


def routed(
    audience: DataFrame,
    lists: DataFrame,
    popular: DataFrame,
    settings: Settings,
    blocks: int,
    unservable: DataFrame | None = None,
) -> DataFrame:
    """A partition per block, with all that a `Blending` takes."""
    is_personal = F.col("list").isin([name for name, each in settings.lists.items() if each.is_personal])
    lists = lists.withColumnRenamed("item_id", "key")
    users = audience.withColumn("block", F.pmod(F.xxhash64("user_id"), F.lit(blocks)).cast("int"))
    anchors = F.slice("items", 1, settings.recommend.anchors)
    names = F.array_append(F.map_keys("fallbacks"), f"{OVERALL}:")
    parts = [
        users.select(
            "block", F.lit(_USER).alias("list"), F.col("user_id").alias("key"), "items", "scores", "fallbacks"
        ),
        users.select("block", F.explode(anchors).alias("key")).distinct().join(lists.where(~is_personal), "key"),
        users.select("block", F.col("user_id").alias("key")).join(lists.where(is_personal), "key"),
        users.select("block", F.explode(names).alias("name"))
        .distinct()
        .join(popular, F.col("name") == F.concat_ws(":", "list", "key"))
        .drop("name"),
    ]
    if unservable is not None:
        each_block = F.explode(F.sequence(F.lit(0), F.lit(blocks - 1))).alias("block")
        parts.append(unservable.select(each_block, F.lit(_UNSERVABLE).alias("list"), F.col("item_id").alias("key")))
    return union_all(parts).repartitionById(blocks, "block")


def _fewest_blocks(audience: DataFrame, lists: DataFrame, settings: Settings) -> int:
    """A block holds its users' histories, and their anchors' lists: at worst all lists."""
    budget = settings.blocks.max_entries
    anchors = F.least(F.size("items"), F.lit(settings.recommend.anchors))
    entries, all_anchors = (
        audience.where(F.col("items").isNotNull()).agg(F.sum(F.size("items")), F.sum(anchors)).collect()[0]
    )
    per_anchor = sum(each.k for each in settings.lists.values() if each.weight) / _LIST_ENTRIES_PER_HISTORY_ENTRY
    distinct_anchors = lists.agg(F.approx_count_distinct("item_id")).collect()[0][0]
    load = (entries or 0) + (all_anchors * per_anchor if distinct_anchors * per_anchor > budget else 0)
    return max(useful_cores(audience, entries or 0), math.ceil(load / budget))


class Blending:
    """One block as the arguments of `blend`. An item is its place in `ids`, which start with `first_ids`."""

    def __init__(self, table: pa.Table, lists: Mapping[str, ItemList], first_ids: pa.Array | None = None) -> None:
        self.users = users = table.filter(pc.field("list") == _USER)
        self.lists = table.filter(~pc.field("list").isin([_USER, _UNSERVABLE]))
        parts = [pc.list_flatten(each["items"]).chunks for each in (users, self.lists)]
        self.ids = ids = pc.unique(pa.chunked_array([first_ids or [], *parts[0], *parts[1]], pa.string()))
        names = pc.binary_join_element_wise(self.lists["list"], self.lists["key"], ":").combine_chunks()
        self.histories, self.fallbacks = _rows(users, ids), _fallbacks(users, names)
        self.by_item = [name for name, each in lists.items() if not each.is_personal]
        self._own = {
            name: _places(pc.binary_join_element_wise(name, users["key"], ":"), names)
            for name, each in lists.items()
            if each.is_personal
        }
        anchor, named = (
            _places(self.lists["key"], ids),
            _places(self.lists["list"], pa.array(self.by_item, pa.string())),
        )
        of_items, row_of = np.flatnonzero(named >= 0), np.full((len(ids), len(self.by_item)), -1)
        row_of[anchor[of_items], named[of_items]] = of_items
        servable = _places(ids, table.filter(pc.field("list") == _UNSERVABLE)["key"].combine_chunks()) < 0
        overall = pc.index(names, f"{OVERALL}:").as_py()
        self.sources = Sources(_rows(self.lists, ids), row_of, np.zeros(0), overall, servable)

    def best(
        self, sources: Sources, weights: Mapping[str, float], config: Recommend, users: slice, n: int
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """What `blend` returns for these users."""
        rows = np.array([each[users] for each in self._own.values()], np.int64).T
        own_weights = np.where(rows < 0, 0, [weights[name] for name in self._own])
        span, count = slice(users.start, users.stop + 1), len(self.users[users])
        own = Rows.of(np.full(count, len(self._own)), rows.clip(0).ravel(), own_weights.ravel())
        histories, fallbacks = (each._replace(offsets=each.offsets[span]) for each in (self.histories, self.fallbacks))
        of_items = np.array([weights[name] for name in self.by_item], np.float64)
        sources = sources._replace(weights=of_items, popular=float(config.popular))
        return _compiled_blend(histories, own, fallbacks, sources, config.anchors, n)


def _run_block(
    batches: Iterator[pa.RecordBatch], lists: Mapping[str, ItemList], config: Recommend, n: int
) -> Iterator[pa.RecordBatch]:
    if (table := gathered(batches)) is None:
        return
    block, weights = Blending(table, lists), {name: each.weight for name, each in lists.items()}
    del table
    step, unexplained = max(_ROWS_PER_BATCH // n, 1), [OVERALL, *(lists.keys() - set(block.by_item))]
    for first in range(0, len(block.users), step):
        items, scores, reasons = block.best(block.sources, weights, config, slice(first, first + step), n)
        user, place = np.nonzero(items >= 0)
        reason = block.lists.select(["list", "key"]).take(reasons[user, place])
        columns = {
            "user_id": block.users["key"].take(user + first),
            "rank": (place + 1).astype(np.int32),
            "item_id": block.ids.take(items[user, place]),
            "score": scores[user, place].astype(np.float32),
            "source": reason["list"],
            "because": pc.if_else(pc.is_in(reason["list"], pa.array(unexplained)), None, reason["key"]),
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
