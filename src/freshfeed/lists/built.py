"""The built lists of a night: the driver teaches the builder, and tasks run it over their share of the anchors."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.builder.attractiveness import Clicks
from freshfeed.builder.build import BATCH, Builder, Lookup
from freshfeed.builder.copies import families
from freshfeed.builder.features import Pairs
from freshfeed.builder.teaching import teach
from freshfeed.config.lists import Building
from freshfeed.frames import flat, gathered, union_all
from freshfeed.lake import LISTS
from freshfeed.lists.batches import list_batch
from freshfeed.live.hashing import Keys, Records
from freshfeed.similarity.rows import Rows
from freshfeed.store import FAMILIES, SCORED_ITEM

SAMPLE = 500  # anchors on whose lists a threshold is calibrated
_ANCHORS_PER_TASK = 5000


def taught(
    builder: Builder, counted: DataFrame, labels: DataFrame | None, clicks: Clicks, config: Building, now: float
) -> dict[str, str]:
    """Gives each list its models, and returns a line on each. `counted` has the lists that are sources."""
    library = builder.library
    anchors = np.sort(np.random.default_rng(0).permutation(len(library))[:SAMPLE])
    mine = theirs = answers = np.zeros(0, np.int64)
    if labels is not None:
        table = (
            labels.select("item", "other", "relevant")
            .toArrow()
            .sort_by([("item", "ascending"), ("other", "ascending")])
        )
        mine, theirs, answers = (column.to_numpy() for column in table.columns)
    pairs = Pairs(library, library.rows_of(mine), library.rows_of(theirs), now)
    known = (pairs.anchors >= 0) & (pairs.others >= 0)
    labelled, lookup = (pairs.take(known), answers[known].astype(np.bool_)), lookup_for(builder, counted, anchors)
    return {
        name: teach(builder, name, builder.candidates(name, anchors, lookup, now), labelled, clicks, config)
        for name in library.lists
    }


def lookup_for(builder: Builder, lists: DataFrame, anchors: Keys) -> Lookup:
    """With those of the lists that are sources, for a few anchors."""
    library = builder.library
    if not (names := {source for name in library.lists for source in builder.sources(name)} - {*library.vector_names}):
        return _lookup_in(None)
    wanted = F.broadcast(lists.sparkSession.createDataFrame(pa.table({"anchor": library.facts["hash"][anchors]})))
    return _lookup_in(
        _hashed(lists.where(F.col("list").isin(list(names)))).join(wanted, "anchor", "left_semi").toArrow()
    )


def built_lists(builder: Builder, counted: DataFrame, now: float) -> DataFrame:
    """Rows of `lists`: the built ones, and under `FAMILIES` the copies of each original."""
    spark = counted.sparkSession
    context = getattr(spark, "sparkContext", None)  # Spark Connect has none
    tasks = max(1, min(len(builder.library) // _ANCHORS_PER_TASK, context.defaultParallelism if context else 1))
    # Each task gets a row of its own, since it has anchors even if no counted list is a source.
    rows = union_all([spark.range(tasks, numPartitions=1).toDF("anchor"), _hashed(counted)])
    routed = rows.repartitionById(tasks, F.pmod("anchor", F.lit(tasks)).cast("int"))
    return routed.mapInArrow(partial(_run_task, builder=builder, tasks=tasks, now=now), LISTS.schema)


def _hashed(lists: DataFrame) -> DataFrame:
    hashes = F.transform("items", lambda item_id: F.xxhash64(item_id))
    return lists.select("list", F.xxhash64("item_id").alias("anchor"), hashes.alias("items"), "scores")


def _run_task(batches: Iterator[pa.RecordBatch], builder: Builder, tasks: int, now: float) -> Iterator[pa.RecordBatch]:
    if (table := gathered(batches)) is None:
        return
    library, task, lookup = builder.library, table["anchor"][0].as_py() % tasks, _lookup_in(table)
    ids, anchors = pa.array(library.ids, pa.string()), np.flatnonzero(library.facts["hash"] % tasks == task)
    for name in library.lists:
        for some in np.split(anchors, range(BATCH, len(anchors), BATCH)):
            yield list_batch(name, ids.take(some), builder.build(name, some, lookup, now), ids)
    if not task and (found := families(library)):
        copies = np.concatenate([each[1:] for each in found])
        lists = Rows.of([len(each) - 1 for each in found], copies, np.ones(len(copies)))
        yield list_batch(FAMILIES, ids.take([each[0] for each in found]), lists, ids)


def _lookup_in(table: pa.Table | None) -> Lookup:
    """A list that the table lacks, such as a live one, is empty."""
    parts: dict[str, pa.Table] = {}

    def lookup(name: str, anchors: Keys) -> tuple[Records, Keys]:
        if table is None:
            return np.zeros(0, SCORED_ITEM), np.zeros(len(anchors) + 1, np.int64)
        if name not in parts:
            parts[name] = table.filter(pc.field("list") == name).combine_chunks()
        rows = parts[name].take(pc.index_in(anchors, parts[name]["anchor"].combine_chunks()))
        (lengths, items), (_, scores) = flat(rows["items"]), flat(rows["scores"])
        entries = np.empty(len(items), SCORED_ITEM)
        entries["item"], entries["score"] = items, scores
        return entries, np.append(0, np.cumsum(lengths, dtype=np.int64))

    return lookup
