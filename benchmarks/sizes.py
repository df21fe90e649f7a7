"""Bytes per event, user and item in Delta, Kafka, Redis and the API's memory, on a generated log.

python benchmarks/sizes.py stores   # runs a night, the API and the archive
python benchmarks/sizes.py blocks   # runs the counted lists
python benchmarks/sizes.py pool     # needs no Spark
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

import httpx
import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from api_homes import FRESHFEED
from deltalake import DeltaTable, write_deltalake

from freshfeed.config import Blocks, Settings
from freshfeed.live.pool import POOL_SCHEMA, Pool
from freshfeed.serve.lake_reader import LakeReader, Snapshot
from freshfeed.serve.pool_table import pool_table
from freshfeed.services.redis_server import open_store
from freshfeed.store import BUCKETS, Shelf
from freshfeed.synthetic import planted_catalogue, planted_log

PAGES, USERS, ITEMS, SERVED = 50_000, 2_500, 10_000, 500
RANDOM = np.random.default_rng(0)


def random_ids(count: int) -> np.ndarray:
    return np.array([str(uuid.UUID(bytes=RANDOM.bytes(16))) for _ in range(count)])


def write_log(folder: Path, users: np.ndarray) -> None:
    """A day of pages with ten impressions and two clicks each. Users and pages have UUIDs, and items 11 characters."""
    log = planted_log(events=PAGES * 10, users=USERS, items=ITEMS, topics=20)
    items = np.array([f"{at:05}{each[:6]}" for at, each in enumerate(random_ids(ITEMS))])
    shown = np.arange(PAGES * 10)
    rows = np.append(shown, shown[RANDOM.random(len(shown)) < 0.2])
    start = time.time() // 86_400 * 86_400 - 86_400
    seconds = start + 86_000 * RANDOM.random(PAGES)[rows // 10] + 60 * RANDOM.random(len(rows))
    events = {
        "user_id": users[log.users[rows]],
        "item_id": items[log.items[rows]],
        "type": np.where(np.arange(len(rows)) < len(shown), "impression", "click"),
        "time": pa.array(np.int64(1000 * seconds), pa.timestamp("ms", "UTC")),
        "request_id": random_ids(PAGES)[rows // 10],
        "position": rows % 10,
    }
    pq.write_table(pa.table(events), folder / "events.parquet")
    records = planted_catalogue(items=ITEMS, topics=20, reuploads=0).records
    pq.write_table(pa.Table.from_pylist(records).set_column(0, "item_id", [items]), folder / "items.parquet")


def serve_pages(home: Path, users: np.ndarray) -> None:
    """Each page is answered as in the log."""
    with subprocess.Popen(
        [FRESHFEED, "--home", home, "serve", "--port", "0"], stderr=subprocess.PIPE, text=True
    ) as api:
        try:
            url = next(found[1] for line in api.stderr if (found := re.search(r"Ready at (\S+)", line)))
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                for user in users[:SERVED]:
                    page = client.post("/v1/feed", json={"user_id": user}).raise_for_status().json()
                    same = {"user_id": user, "request_id": page["request_id"], "time": time.time()}
                    shown = [
                        same | {"item_id": each["item_id"], "position": at} for at, each in enumerate(page["items"])
                    ]
                    events = [each | {"type": "impression"} for each in shown]
                    client.post("/v1/events", json=events + [each | {"type": "click"} for each in shown[:2]])
        finally:
            api.terminate()


def report_delta(settings: Settings) -> None:
    for folder in sorted(Path(settings.lake_url).iterdir()):
        data = LakeReader(settings).open(folder.name).table.to_pyarrow_dataset()
        size = sum((folder / file).stat().st_size for file in data.files)
        if (rows := data.count_rows()) >= SERVED:
            print(f"Delta {folder.name}: {rows:,} rows of {size / rows:,.1f} bytes")


def report_redis(settings: Settings) -> None:
    store = open_store(settings)
    for shelf in Shelf:
        keys = {store.address(store.live().version, shelf, str(at))[0] for at in range(100 * BUCKETS)}
        if entries := sum(map(store.client.hlen, keys)):
            size = sum(store.client.memory_usage(key, samples=0) or 0 for key in keys)
            print(f"Redis {shelf}: {entries:,} entries of {size / entries:,.0f} bytes")


def report_kafka(home: Path) -> None:
    sizes = Counter()
    for segment in home.glob("kafka/data/freshfeed.*/*.log"):
        sizes[re.split(r"[.-]", segment.parent.name)[1]] += segment.stat().st_size
    for topic, (count, unit) in {"events": (12, "event"), "served": (1, "page"), "features": (1, "page")}.items():
        print(f"Kafka {topic}: {sizes[topic] / count / SERVED:,.0f} bytes per {unit}")


def stores(folder: Path) -> None:
    from freshfeed.batch.archive import catch_up
    from freshfeed.batch.nightly import run_nightly
    from freshfeed.batch.session import start_spark

    inputs = {kind: {"kind": kind, "path": str(folder / f"{kind}.parquet")} for kind in ("events", "items")}
    settings = Settings(home=folder / "home", inputs=inputs, training={"nightly": False})
    write_log(folder, users := random_ids(USERS))
    try:
        run_nightly(spark := start_spark(settings), settings, say=partial(print, file=sys.stderr))
        report_redis(settings)
        serve_pages(settings.home, users)
        report_kafka(settings.home)
        catch_up(spark, settings)
        report_delta(settings)
    finally:
        subprocess.run([FRESHFEED, "--home", settings.home, "down"], check=True, stdout=sys.stderr)


def blocks(folder: Path) -> None:
    """What the counted lists pay for each further copy of a history's entry, with the same log in more blocks."""
    from freshfeed.batch.session import start_spark
    from freshfeed.lists import item_lists

    conf = {
        "spark.shuffle.compress": "true",
        "spark.local.dir": str(folder),
        "spark.cleaner.referenceTracking": "false",
    }
    settings, users, length = Settings(home=folder / "home", spark={"conf": conf}), 10_000, 50
    item = "substring(md5(string(floor(50000 * pow(rand(1), 2)))), 1, 11) AS item_id"
    rows = start_spark(settings).range(users * length).selectExpr(f"id % {users} AS user_id", item, "rand(2) strength")
    feedback = rows.dropDuplicates(["user_id", "item_id"]).localCheckpoint()

    def spent() -> np.ndarray:
        times = [each.cpu_times() for each in psutil.Process().children(recursive=True)]
        return np.array(
            [sum(sum(each[:4]) for each in times), sum(map(os.path.getsize, folder.rglob("shuffle*.data")))]
        )

    def cost(count: int) -> np.ndarray:
        before = spent()
        item_lists(feedback, settings.lists, Blocks(count=count)).write.format("noop").mode("overwrite").save()
        return np.append(spent() - before, users * length * count * (1 - (1 - 1 / count) ** length))

    _warming, few, many = cost(4), cost(2), cost(64)
    seconds, size, entries = many - few
    print(f"An entry in a block: {1e6 * seconds / entries:.2f} µs of CPU, {size / entries:.0f} bytes of shuffle")


def write_pool(path: Path, inside: int, outside: int) -> None:
    """Items with a title, a category, four tags, an author and two attributes, and the hashes of those left out."""

    def names(prefix: str, distinct: int, each: int = 1) -> pa.Array:
        numbers = pa.array((distinct * RANDOM.random(inside * each) ** 3).astype(int)).cast(pa.string())
        return pc.binary_join_element_wise(prefix, numbers, "")

    def grouped(values: pa.Array) -> pa.Array:
        return pa.ListArray.from_arrays(np.arange(0, len(values) + 1, len(values) // inside, dtype=np.int32), values)

    def entries(keys: list[str], values: pa.Array) -> pa.Array:
        return pa.MapArray.from_arrays(np.arange(0, len(values) + 1, len(keys), dtype=np.int32), keys * inside, values)

    fields = ["title", "categories", "tags", "author_id", "published_at", "attributes.a", "attributes.b"]
    columns = {
        "hash": RANDOM.integers(2**63, size=inside),
        "item_id": pa.array(np.arange(inside) + 10**10).cast(pa.string()),
        "title": pc.binary_join(grouped(names("word", 30_000, 6)), " "),
        "categories": grouped(names("category ", 200)),
        "tags": grouped(names("tag", 50_000, 4)),
        "author_id": names("author", inside // 10),
        "published_at": time.time() - 365 * 86_400 * RANDOM.random(inside),
        "attributes": entries(["a", "b"], names("", 10, 2)),
        "field_times": entries(fields, pa.repeat(time.time(), 7 * inside)),
        "priority": RANDOM.random(inside),
    }
    parts = [POOL_SCHEMA.empty_table(), pa.table(columns), pa.table({"hash": RANDOM.integers(2**63, size=outside)})]
    write_deltalake(path, pa.concat_tables(parts, promote_options="permissive"))


def load_pool(path: Path) -> tuple[int, int]:
    """The bytes that stay, and the most on the way, as the loader builds a catalogue."""
    pool = Pool(pool_table(Snapshot(DeltaTable(path))))
    _arrays = pool.write(Settings().index, time.time())
    pa.default_memory_pool().release_unused()
    return psutil.Process().memory_info().rss, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def pool(folder: Path) -> None:
    def measured(inside: int, outside: int) -> np.ndarray:
        path = folder / f"{inside}-{outside}"
        for work, arguments in ((write_pool, (path, inside, outside)), (load_pool, (path,))):
            with ProcessPoolExecutor(1, get_context("spawn")) as process:
                result = process.submit(work, *arguments).result()
        return np.array(result)

    base = measured(10_000, 0)
    for name, count, sizes in (("in", 990_000, (10**6, 0)), ("outside", 40_000_000, (10_000, 40_000_000))):
        kept, peak = (measured(*sizes) - base) / count
        print(f"An item {name} the pool: {kept:,.0f} bytes kept, {peak:,.0f} at the peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["stores", "blocks", "pool"])
    with tempfile.TemporaryDirectory() as scratch:
        {"stores": stores, "blocks": blocks, "pool": pool}[parser.parse_args().part](Path(scratch))
