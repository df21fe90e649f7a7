"""Drawing pairs of items to label."""

from datetime import date

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.list_job import last_builder
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.frames import end_of
from freshfeed.ingest.labels import pair_key
from freshfeed.lake import FILES, ITEMS, LABELS, LISTS, Lake
from freshfeed.lists.built import lookup_for

COLUMNS = ("relevant", "title", "other_title", "text", "other_text", "item_id", "other_id", "pair")
_EXCERPT, _ANCHORS = 300, 2000


def pairs_to_label(spark: SparkSession, settings: Settings, n: int, list_name: str | None) -> list[tuple[str, ...]]:
    """Rows of `COLUMNS`, drawn evenly from the candidates. Favouring the first would make every threshold too low."""
    lake, random = Lake(spark, settings), np.random.default_rng(0)
    if not (builder := last_builder(lake)):
        raise FreshfeedError("No list is built yet. Import items with titles or tags, and run `freshfeed nightly`.")
    library, now = builder.library, end_of(date.fromisoformat(lake.stamp(FILES)["day"]))
    if list_name and list_name not in library.lists:
        raise FreshfeedError(f"No built list is named {list_name!r}. There are: {', '.join(library.lists)}.")
    anchors = np.sort(random.permutation(len(library))[:_ANCHORS])
    lookup = lookup_for(builder, lake.read(LISTS), anchors)
    names = [list_name] if list_name else library.lists
    found = [builder.candidates(name, anchors, lookup, now).pairs for name in names]
    keys = [
        np.minimum(each.anchors, each.others) * len(library) + np.maximum(each.anchors, each.others) for each in found
    ]
    drawn = random.permutation(np.unique(np.concatenate(keys)))[: n + lake.read(LABELS).count()]
    if not len(drawn):
        raise FreshfeedError("The built lists have no candidates.")
    ids, (mine, theirs) = pa.array(library.ids), np.divmod(drawn, len(library))
    rows = spark.createDataFrame(
        pa.table({"item_id": ids.take(mine), "other_id": ids.take(theirs), "at": np.arange(len(drawn))})
    )
    rows = rows.withColumn("pair", pair_key()).join(lake.read(LABELS), "pair", "left_anti")
    items = lake.read(ITEMS).select("item_id", "title", F.substring("text", 1, _EXCERPT).alias("text"))
    rows = rows.join(items, "item_id", "left").join(
        items.toDF("other_id", "other_title", "other_text"), "other_id", "left"
    )
    return list(map(tuple, rows.withColumn("relevant", F.lit("")).sort("at").limit(n).select(*COLUMNS).collect()))
