"""Time the whole ItemCF job, Delta to Delta with string ids, against a Spark self-join with a window.

Both run in one warm session and write the top 100 cosine neighbours of each item; the scores are checked to be equal.
Then ours alone runs on ten times the data, with the memory of the JVM and its Python workers together.
"""

import argparse
import tempfile
import threading
import time
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from freshfeed.batch.session import start_spark
from freshfeed.config import Blocks, ItemList, load_settings
from freshfeed.lists import item_lists
from freshfeed.synthetic import planted_log

K = 100
NO_CAPS = Blocks(max_history=10**6, max_users=10**9)  # the self-join has none


def ours(feedback: DataFrame) -> DataFrame:
    return item_lists(feedback, {"itemcf": ItemList(method="cosine", k=K)}, NO_CAPS)


def self_join(feedback: DataFrame) -> DataFrame:
    norms = feedback.groupBy("item_id").agg(F.sqrt(F.sum(F.col("strength") * F.col("strength"))).alias("norm"))
    unit = feedback.join(norms, "item_id").select("user_id", "item_id", (F.col("strength") / F.col("norm")).alias("a"))
    pairs = unit.join(unit.toDF("user_id", "other", "b"), "user_id").where(F.col("item_id") != F.col("other"))
    scores = pairs.groupBy("item_id", "other").agg(F.sum(F.col("a") * F.col("b")).alias("score"))
    rank = F.row_number().over(Window.partitionBy("item_id").orderBy(F.desc("score"), "other"))
    return scores.withColumn("rank", rank).where(F.col("rank") <= K)


def write_log(spark: SparkSession, folder: Path, millions: int) -> tuple[str, int]:
    """About this many million distinct pairs. Users and catalogue both grow with the log."""
    scale = {"events": 1_120_000, "users": 30_000, "items": 40_000, "topics": 40}
    log = planted_log(**{name: size * millions for name, size in scale.items()})
    users, items = np.divmod(np.unique(log.users << 32 | log.items), 1 << 32)
    pq.write_table(pa.table({"user": users, "item": items}), folder / "log.parquet")
    rows = spark.read.parquet(str(folder / "log.parquet")).repartition(2 * millions)
    rows = rows.selectExpr("'user-' || user AS user_id", "'item-' || item AS item_id", "float(1) AS strength")
    rows.write.format("delta").save(str(folder / f"log{millions}"))
    return str(folder / f"log{millions}"), len(users)


def seconds(spark: SparkSession, job, source: str) -> float:
    start = time.perf_counter()
    job(spark.read.format("delta").load(source)).write.format("delta").mode("overwrite").save(
        f"{source}-{job.__name__}"
    )
    return time.perf_counter() - start


def check_equal(spark: SparkSession, source: str) -> None:
    """Rank by rank, since the two break ties differently."""
    mine = (
        spark.read.format("delta").load(f"{source}-ours").selectExpr("item_id", "posexplode(scores) AS (place, mine)")
    )
    theirs = spark.read.format("delta").load(f"{source}-self_join").selectExpr("item_id", "rank - 1 AS place", "score")
    differing = mine.join(theirs, ["item_id", "place"], "full").where("(abs(mine - score) < 1e-5) IS NOT TRUE").count()
    if differing:
        raise SystemExit(f"{differing} scores differ")


def watch_memory(peaks: list[int]) -> None:
    while True:
        with suppress(psutil.Error):
            peaks.append(sum(child.memory_info().rss for child in psutil.Process().children(recursive=True)))
        time.sleep(0.1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3, help="of ours, for the median; the self-join runs once")
    runs = parser.parse_args().runs
    with tempfile.TemporaryDirectory() as name:
        spark = start_spark(load_settings(home=name))
        small, pairs = write_log(spark, Path(name), 1)
        seconds(spark, ours, small)
        baseline = seconds(spark, self_join, small)
        fast = median(seconds(spark, ours, small) for _ in range(runs))
        check_equal(spark, small)
        print(f"{pairs:,} pairs: self-join {baseline:.1f} s, ours {fast:.2f} s, {baseline / fast:.1f}x", flush=True)
        large, pairs = write_log(spark, Path(name), 10)
        peaks: list[int] = []
        threading.Thread(target=watch_memory, args=[peaks], daemon=True).start()
        slow = median(seconds(spark, ours, large) for _ in range(runs))
        print(f"{pairs:,} pairs: ours {slow:.1f} s, {slow / fast:.1f}x as long, peak memory {max(peaks) / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
