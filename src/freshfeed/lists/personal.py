"""Lists per user, from the users who are most like them or from a model's vector of their taste. Scores sum to 1."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.config import ItemList, Settings
from freshfeed.frames import flat
from freshfeed.lake import LISTS, POPULAR
from freshfeed.lists.batches import list_batch
from freshfeed.lists.item_to_item import item_lists
from freshfeed.lists.library import People
from freshfeed.lists.recommendations import top_n
from freshfeed.similarity.rows import Floats, Rows
from freshfeed.vectors.index import Index, Layout
from freshfeed.vectors.learnt import Learnt

_USER = "\0"  # before a user's id, where it stands among items' ids
_USERS_PER_SEARCH, _MOST_SKIPPED = 500, 1000


def user_cf(name: str, feedback: DataFrame, config: ItemList, settings: Settings) -> DataFrame:
    """A user's neighbours are item lists with the sides swapped, and their items are blended as anchors' lists are."""
    as_item = F.concat(F.lit(_USER), "user_id")
    swapped = feedback.select(F.col("item_id").alias("user_id"), as_item.alias("item_id"), "strength")
    walk = ItemList(method="rp3beta", k=config.depth, alpha=config.alpha, beta=config.beta, binary=config.binary)
    neighbours = item_lists(swapped, {name: walk}, settings.blocks)
    entries = F.sort_array(F.collect_list(F.struct("strength", "item_id")), asc=False)
    own = feedback.groupBy(as_item.alias("item_id")).agg(entries.alias("met"))
    liked = F.slice(F.filter("met", lambda each: each["strength"] > 0), 1, settings.blocks.max_history)
    theirs = own.select(
        F.lit(name).alias("list"), "item_id", liked["item_id"].alias("items"), liked["strength"].alias("scores")
    )
    people = neighbours.join(own, "item_id").select(
        F.substring("item_id", 2, 2**20).alias("user_id"),
        F.concat("items", "met.item_id").alias("items"),
        F.concat("scores", F.array_repeat(F.lit(0).cast("float"), F.size("met"))).alias("scores"),
        F.create_map().cast("map<string,float>").alias("fallbacks"),
    )
    recommend = settings.recommend.model_copy(update={"anchors": config.depth, "popular": 0})
    settings = settings.model_copy(update={"lists": {name: walk}, "recommend": recommend})
    best = top_n(people.localCheckpoint(), theirs, POPULAR.empty(feedback.sparkSession), settings, config.k)
    lists = best.groupBy("user_id").agg(
        F.sort_array(F.collect_list(F.struct("rank", "item_id", "score"))).alias("best")
    )
    lists = lists.withColumn("total", F.aggregate("best.score", F.lit(0.0), lambda total, score: total + score))
    scores = F.transform("best.score", lambda score: (score / F.col("total")).cast("float"))
    return lists.select(
        F.lit(name).alias("list"),
        F.col("user_id").alias("item_id"),
        F.col("best.item_id").alias("items"),
        scores.alias("scores"),
    )


def tastes(
    spark: SparkSession, name: str, k: int, people: People, learnt: Learnt, ids: list[str], is_logit: bool
) -> DataFrame:
    """Each user's best items by the inner product, less their positives."""
    assert learnt.users is not None
    liked = people.trails.positives
    starts = np.searchsorted(liked.users, np.arange(len(people.ids) + 1)).astype(np.int32)
    edges = np.arange(len(people.ids) + 1, dtype=np.int32) * learnt.users.shape[1]
    users = pa.table(
        {
            "user_id": people.ids,
            "taste": pa.ListArray.from_arrays(edges, learnt.users.ravel()),
            "liked": pa.ListArray.from_arrays(starts, liked.tokens),
        }
    )
    # Users with histories of one length go together, since a search must pass over the longest.
    users = users.take(np.argsort(np.diff(starts), kind="stable")[(np.diff(starts) == 0).sum() :])
    run = partial(_search, name=name, k=k, items=learnt.items, ids=ids, is_logit=is_logit)
    return spark.createDataFrame(users).mapInArrow(run, LISTS.schema)


def _search(
    batches: Iterator[pa.RecordBatch], name: str, k: int, items: Floats, ids: list[str], is_logit: bool
) -> Iterator[pa.RecordBatch]:
    index, known, names = Index(Layout.exact(items.shape[1])), np.flatnonzero(items.any(axis=1)), pa.array(ids)
    index.add(items[known], known)
    for batch in (
        each.slice(at, _USERS_PER_SEARCH) for each in batches for at in range(0, len(each), _USERS_PER_SEARCH)
    ):
        (lengths, liked), users = flat(batch["liked"]), np.arange(len(batch))
        queries = batch["taste"].flatten().to_numpy().reshape(len(batch), -1)
        scores, rows = index.search(queries, k + min(int(lengths.max()), _MOST_SKIPPED))
        scores = np.exp(scores - scores[:, :1]) if is_logit else scores
        is_new = ~np.isin(users[:, None] * len(items) + rows, np.repeat(users, lengths) * len(items) + liked.to_numpy())
        kept = is_new & (rows >= 0) & (scores > 0)
        kept &= kept.cumsum(axis=1) <= k
        shares = scores / (scores * kept).sum(axis=1, keepdims=True).clip(1e-30)
        yield list_batch(name, batch["user_id"], Rows.of(kept.sum(axis=1), rows[kept], shares[kept]), names)
