"""Labelled pairs of items, from which relevance is learnt."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.errors import FreshfeedError
from freshfeed.frames import first_per
from freshfeed.lake import LABELS, Lake

_KEY = r"^p(_-?\d{1,19}){2}$"


def store_labels(lake: Lake, rows: DataFrame) -> int:
    """A pair has one answer, its latest, whichever item comes first. A row with no answer is passed over."""
    exported = F.lower(F.trim("pair")) if "pair" in rows.columns else F.lit("")
    # A spreadsheet may have turned an id into a number, but not the exported key.
    rows = rows.where(F.col("relevant").isNotNull()).withColumn(
        "pair", F.when(exported.rlike(_KEY), exported).otherwise(pair_key())
    )
    hashes = {
        name: F.split_part("pair", F.lit("_"), F.lit(at)).try_cast("long") for at, name in ((2, "item"), (3, "other"))
    }
    if not (latest := first_per(rows, ["pair"], [F.desc("_order")]).withColumns(hashes)).isEmpty():
        return lake.upsert(LABELS, latest, "pair")
    raise FreshfeedError("No pair has an answer. Put yes or no under `relevant`.")


def pair_key() -> Column:
    mine, theirs = F.xxhash64("item_id"), F.xxhash64("other_id")
    return F.concat_ws("_", F.lit("p"), F.least(mine, theirs), F.greatest(mine, theirs))
