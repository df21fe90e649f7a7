"""The stream with default settings: from Kafka to a changed feed, a backlog, the refresh, and `rebuild`."""

import argparse
import os
import re
import subprocess
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import count, islice
from pathlib import Path

import httpx
import numpy as np
import orjson
import pyarrow as pa
import pyarrow.parquet as pq
from api_homes import FRESHFEED
from confluent_kafka import Producer

from freshfeed.batch.session import start_spark
from freshfeed.cli.streaming import with_spare_slots
from freshfeed.config import Settings, load_settings
from freshfeed.eventlog import Topic
from freshfeed.events import EVENTS
from freshfeed.incremental import tables as names
from freshfeed.incremental.counters import COUNTER
from freshfeed.incremental.pairs import rate_of
from freshfeed.incremental.refresh import put_on_agenda
from freshfeed.incremental.tables import Write, each_packed
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.kafka_java import source_options
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import open_store
from freshfeed.state.progress import Progress, read_progress
from freshfeed.state.shards import RedisTables
from freshfeed.state.snapshots import snapshot_note
from freshfeed.store import SCORED_ITEM
from freshfeed.stream.batches import Batches
from freshfeed.stream.run import run_stream
from freshfeed.synthetic import planted_log

ITEMS, USERS, TOPICS = 100_000, 200_000, 100
VISITORS = 3000  # at a time


def traffic(clicks: float, seed: int = 0) -> Iterator[dict]:
    """Visits of 3,000 users at a time, each of all that user's events: 20 on average. A share of them are clicks."""
    log, random = (
        planted_log(events=20 * USERS, users=USERS, items=ITEMS, topics=TOPICS, seed=seed),
        np.random.default_rng(seed),
    )
    order = np.argsort(log.users + VISITORS * random.random(len(log.users)))
    for user, item, draw in zip(log.users[order], log.items[order], random.random(len(order)), strict=True):
        yield {
            "user_id": f"u{user}",
            "item_id": f"v{item}",
            "type": "click" if draw < clicks else "impression",
            "scene": "home",
        }


class Sender:
    def __init__(self, settings: Settings) -> None:
        self.log = open_log(settings)
        self.log.ensure_topics(30)
        self._producer = Producer(
            {**self.log.client, "linger.ms": 5, "compression.type": "lz4", "queue.buffering.max.messages": 10**7}
        )

    def send(self, events: Iterator[dict] | list[dict]) -> None:
        for event in events:
            self._producer.produce(
                self.log.name(Topic.EVENTS), orjson.dumps({"time": time.time()} | event), event["user_id"]
            )
        assert not self._producer.flush(120)


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def freshfeed(settings: Settings, *arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([FRESHFEED, "--home", settings.home, *arguments], check=True, stdout=subprocess.DEVNULL)
    return time.perf_counter() - start


def publish(settings: Settings, users: np.ndarray, items: np.ndarray) -> None:
    """Clicks over the last two days."""
    times = time.time() - 2 * 86_400 * np.random.default_rng(0).random(len(users))
    columns = {
        "user_id": np.char.add("u", users.astype(str)),
        "item_id": np.char.add("v", items.astype(str)),
        "time": times,
    }
    pq.write_table(pa.table(columns), settings.home / "clicks.parquet")
    freshfeed(settings, "import", "events", settings.home / "clicks.parquet", "--type", "click")
    freshfeed(settings, "nightly")


@contextmanager
def up(settings: Settings) -> Iterator[str]:
    command = [FRESHFEED, "--home", settings.home, "up", "--port", "0"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            said = ""
            while "The stream is live" not in said or "Ready at" not in said:
                said += next(process.stderr)
            yield re.search(r"Ready at (\S+)", said)[1]
        finally:
            process.terminate()


def latency(settings: Settings, given: argparse.Namespace) -> None:
    """Twice a second, a new user clicks two new items. Both go to Kafka only, and the API is asked every 50 ms.

    The other events answer pages that the API served. Their windows are short, so that the run also has the labelling,
    online learning and monitoring of each minute.
    """
    log = planted_log(events=300_000, users=30_000, items=ITEMS, topics=TOPICS, seed=1)
    publish(settings, log.users, log.items)
    short = {name: {"window_minutes": 0.25} for name in ("click", "positive", "long_watch")}
    os.environ |= {"FRESHFEED_OBJECTIVES": orjson.dumps(short).decode(), "FRESHFEED_SAMPLES__GRACE_SECONDS": "5"}
    with up(settings) as url, httpx.Client(base_url=url, trust_env=False) as client, ThreadPoolExecutor(40) as pool:
        sender, events, over = Sender(settings), traffic(given.clicks), threading.Event()
        next(events)

        def answered() -> Iterator[dict]:
            random = np.random.default_rng(0)
            for visitor in events:
                page = client.post("/v1/feed", json={"user_id": visitor["user_id"]}).json()
                for item_id in [item["item_id"] for item in page["items"]]:
                    shown = visitor | {"type": "impression", "item_id": item_id, "request_id": page["request_id"]}
                    yield from [shown, shown | {"type": "click"}][: 1 + (random.random() < given.clicks)]

        def background() -> None:
            answers = answered()
            start = time.monotonic()
            for tick in count(1):
                sender.send(islice(answers, 50))
                if over.wait(start + tick / 20 - time.monotonic()):
                    row("Events sent", f"{50 * tick / (time.monotonic() - start):,.0f} a second")
                    return

        def probe(name: str) -> list[float]:
            sender.send(
                [{"user_id": name, "item_id": item, "type": "click"} for item in ("v0", f"{name}a", f"{name}b")]
            )
            start, found = time.perf_counter(), []
            for has_changed in (
                lambda: not client.post("/v1/feed", json={"user_id": name, "dry_run": True}).json()["fallback"],
                lambda: f'"{name}b"' in client.get("/v1/similar", params={"item_id": f"{name}a", "list": "next"}).text,
            ):
                while not has_changed() and time.perf_counter() < start + 30:
                    time.sleep(0.05)
                found.append(time.perf_counter() - start)
            return found

        loading = pool.submit(background)
        probes = [time.sleep(0.5) or pool.submit(probe, f"probe{at}") for at in range(2 * given.seconds)]
        seconds = np.array([each.result() for each in probes])
        over.set()
        loading.result()
        row("Samples labelled", f"{LakeReader(settings).open('samples').table.count():,}")
        row("Online snapshots", "{passed} passed, {held_back} held back".format(**snapshot_note(open_store(settings))))
    for what, column in zip(("The user's feed has changed", "A new item is in a live list"), seconds.T, strict=True):
        row(f"{what}: p50, p99, most", "{:.2f}, {:.2f}, {:.2f} s".format(*np.percentile(column, [50, 99, 100])))
    print("Most per 10 s:", seconds.reshape(-1, 20, 2).max(axis=1).round(1).T.tolist())


def backlog(settings: Settings, given: argparse.Namespace) -> None:
    """The clock starts when the query does. The parsing query runs after it, in the same JVM."""
    sender, store, spark = Sender(settings), open_store(settings), start_spark(with_spare_slots(settings))

    def drain(queries: tuple[str, ...]) -> float:
        end, stopping, said = sender.log.ends(10)[Topic.EVENTS], threading.Event(), {}
        with ThreadPoolExecutor(1) as thread:
            running = thread.submit(
                run_stream,
                spark,
                settings,
                queries,
                lambda words: said.setdefault(words, time.perf_counter()),
                stopping,
            )
            while not running.done() and (
                "The stream is live." not in said or read_progress(store).done[Topic.EVENTS] != end
            ):
                time.sleep(0.05)
            seconds = time.perf_counter()
            stopping.set()
            running.result()
        return seconds - said["The stream is live."]

    def parse(start: dict) -> float:
        options = source_options(sender.log, settings.kafka, start) | {
            "maxOffsetsPerTrigger": settings.stream.batch_size
        }
        rows = spark.readStream.format("kafka").options(**options).load()
        rows = rows.selectExpr(
            f"from_json(string(value), '{EVENTS.schema.replace('timestamp', 'double')}') AS e"
        ).select("e.*")
        began = time.perf_counter()
        rows.writeStream.format("noop").trigger(availableNow=True).start().awaitTermination()
        return time.perf_counter() - began

    drain(("live",))  # which makes the live state
    events = traffic(given.clicks)
    for name, queries in {
        "In a new JVM": ("live",),
        "Again": ("live",),
        "Beside the archive": ("live", "archive"),
    }.items():
        start = {sender.log.name(Topic.EVENTS): sender.log.ends(10)[Topic.EVENTS]}
        sender.send(islice(events, given.events))
        ours, parsing = drain(queries), parse(start)
        row(name, f"{given.events / ours:,.0f} a second; parsing alone {given.events / parsing:,.0f}")
    row("Redis", f"{store.client.info('memory')['used_memory'] / 2**20:,.0f} MB")


def refresh(settings: Settings, given: argparse.Namespace) -> None:
    """A million anchors have 256 counts of `live`, drawn evenly. The agenda is kept full, so each cycle must choose."""
    store, config, random, now = open_store(settings), settings.stream, np.random.default_rng(0), time.time()
    progress, items = Progress("0b", "", config.shards, clock=now), random.integers(-(2**62), 2**62, 10**6)
    tables, every = RedisTables(store, progress.epoch, config.shards), range(config.shards)
    tables.create(names.table_names(config.lists))
    for some in np.split(items, 100):
        rows, counters = np.empty((len(some), 257), SCORED_ITEM), np.zeros(len(some), COUNTER)
        rows["item"], rows["score"] = np.sort(random.choice(items, rows.shape)), random.pareto(1.5, rows.shape) + 1
        rows["item"][:, 0], rows["score"][:, 0] = int(now * rate_of(config.lists["live"])), rows["score"].max(axis=1)
        counters["item"], counters["time"], counters["sums"] = some, now, random.pareto(1, (len(some), 1, 1))
        values = {
            names.PAIRS + "live": [each.tobytes() for each in rows],
            names.TOTALS + "live": each_packed(rows[:, 0]),
            names.COUNTS: each_packed(counters),
        }
        tables.commit([Write(table, some, each) for table, each in values.items()], every, 0, 0)
    batches, seconds = Batches(start_spark(with_spare_slots(settings)), settings, store), []
    for joining in [config.refresh.agenda, *[10_000] * 10]:
        tables.commit([put_on_agenda(tables, random.choice(items, joining))], every, 0, 0)
        start, before = time.perf_counter(), batches.refreshed
        progress = batches.refresh(progress, more=joining, seconds=5)
        seconds.append((batches.refreshed - before, time.perf_counter() - start))
    anchors, spent = np.sum(seconds[1:], axis=0)
    [some_list] = tables.scan(names.LISTS + "live", 0, 0, 1)[1][:1]
    assert len(some_list) == 100 * SCORED_ITEM.itemsize
    row(
        "Anchors a second",
        f"{anchors / spent:,.0f}, in cycles of {anchors / 10:,.0f} with {progress.waiting:,} waiting",
    )


def rebuild(settings: Settings, given: argparse.Namespace) -> None:
    """A million users with three clicks each, into an empty Redis."""
    log = planted_log(events=3 * 10**6, users=10**6, items=ITEMS, topics=TOPICS)
    publish(settings, np.arange(len(log.items)) // 3, log.items)
    store = open_store(settings)
    store.client.flushall()
    row("`rebuild`", f"{freshfeed(settings, 'rebuild'):.0f} s")
    row("Redis", f"{store.client.info('memory')['used_memory'] / 2**20:,.0f} MB")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (latency, backlog, refresh, rebuild)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--clicks", type=float, default=0.1, help="their share of the events; the rest are impressions")
    parser.add_argument("--seconds", type=int, default=240, help="of `latency`, in tens")
    parser.add_argument("--events", type=int, default=1_200_000, help="of each `backlog`, up to 1.3 million")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        try:
            parts[arguments.part](load_settings(home=Path(home)), arguments)
        finally:
            freshfeed(load_settings(home=Path(home)), "down")
