"""Time the main job on all of Globo against its floor: one Spark session that starts, reads the files and writes Delta.

Each figure is the wall time of whole processes, in a fresh home, with default settings.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

FRESHFEED = str(Path(sys.executable).parent / "freshfeed")
CLICKS = ["--type", "click", "--map", "item_id=click_article_id", "--map", "time=click_timestamp"]


def floor(globo: Path, home: Path) -> None:
    """Spark as it comes, with the usual settings for a small machine."""
    from pyspark.sql import SparkSession

    from freshfeed.batch.session import DELTA
    from freshfeed.config import load_settings
    from freshfeed.services.jars import ensure_jars

    small = {
        "spark.driver.extraClassPath": os.pathsep.join(map(str, ensure_jars(load_settings().jars))),
        "spark.driver.host": "127.0.0.1",
        "spark.driver.memory": "3g",
        "spark.sql.shuffle.partitions": os.cpu_count(),
        "spark.databricks.delta.snapshotPartitions": 1,
        "spark.ui.enabled": False,
    }
    spark = SparkSession.builder.master("local[*]").config(map=DELTA | small).getOrCreate()
    for name in ("clicks", "articles.csv"):
        spark.read.csv(str(globo / name), header=True).write.format("delta").save(str(home / name))


def one_round(globo: Path, home: str) -> dict[str, float]:
    ours = [FRESHFEED, "--home", home]
    commands = {
        "floor": [sys.executable, __file__, "--data", globo.parent, "--floor-into", home],
        "import events": [*ours, "import", "events", globo / "clicks", *CLICKS],
        "import items": [*ours, "import", "items", globo / "articles.csv"],
        "nightly": [*ours, "nightly"],
        "similar": [*ours, "similar", "160974"],
        "recommend": [*ours, "recommend", "5890"],
        "down": [*ours, "down"],
        "recommend, with Redis stopped": [*ours, "recommend", "5890"],
        "the same work in one session": [
            *ours,
            "demo",
            "--seconds=0",
            "--events",
            globo / "clicks",
            "--items",
            globo / "articles.csv",
            *CLICKS,
        ],
    }
    seconds = {}
    try:
        for name, command in commands.items():
            start = time.perf_counter()
            subprocess.run(command, check=True, capture_output=True)
            seconds[name] = time.perf_counter() - start
    finally:
        subprocess.run(commands["down"], check=False, capture_output=True)
    del seconds["down"]
    return seconds | {"the three commands": seconds["import events"] + seconds["import items"] + seconds["nightly"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds globo/")
    parser.add_argument("--runs", type=int, default=3, help="the table shows the median")
    parser.add_argument("--floor-into", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    globo = args.data.absolute() / "globo"
    if args.floor_into:
        floor(globo, args.floor_into)
        return
    rounds = defaultdict(list)
    for _ in range(args.runs):
        with tempfile.TemporaryDirectory() as home:
            for name, seconds in one_round(globo, home).items():
                rounds[name].append(seconds)
    print("| Step | Seconds | Times the floor |\n|---|---|---|")
    for name, times in rounds.items():
        print(f"| {name} | {median(times):.2f} | {median(times) / median(rounds['floor']):.2f} |")


if __name__ == "__main__":
    main()
