"""The API over real HTTP, Redis and Kafka, with default settings.

The worker has the first core to itself. The loader, Redis, Kafka and the load generator share the second.
"""

import argparse
import os
import re
import subprocess
import tempfile
import time
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count, cycle, repeat
from pathlib import Path

import httpx
import numpy as np
import psutil
import uvloop
from api_client import request, run
from api_homes import FRESHFEED, build
from deltalake import DeltaTable

from freshfeed.config import load_settings
from freshfeed.services.redis_server import open_store

USERS, BATCH, CONNECTIONS = 60_000, 500, 8


@contextmanager
def server(home: Path, workers: int) -> Iterator[tuple[int, psutil.Process]]:
    command = [FRESHFEED, "--home", home, "serve", "--port", "0", "--workers", str(workers)]
    start = time.perf_counter()
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            port = next(int(found[1]) for line in process.stderr if (found := re.search(r"Ready at .*:(\d+)", line)))
            row(f"Start to ready, {workers} worker(s)", f"{time.perf_counter() - start:.1f} s")
            yield port, psutil.Process(process.pid)
        finally:
            process.terminate()


def row(what: str, figure: str) -> None:
    print(f"| {what} | {figure} |", flush=True)


def pin(process: psutil.Process, core: int) -> None:
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


def metric(port: int, pattern: str) -> float:
    text = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
    return sum(map(float, re.findall(rf"^freshfeed_{pattern}\S* (\S+)$", text, re.MULTILINE)))


def explain(port: int, user: str | None) -> dict:
    body = {"user_id": user, "explain": True, "dry_run": True}
    return httpx.post(f"http://127.0.0.1:{port}/v1/feed", json=body, trust_env=False).json()


def memory(process: psutil.Process) -> str:
    """Proportional set size, which splits a shared page among those who map it."""
    return f"{sum(each.memory_full_info().pss for each in [process, *process.children()]) / 2**20:,.0f} MB"


def batches(users: np.ndarray, items: np.ndarray, types: np.ndarray) -> Iterator[bytes]:
    now = time.time()
    events = [
        {"user_id": user, "item_id": item, "type": kind, "time": now - (len(users) - at) / 10}
        for at, (user, item, kind) in enumerate(zip(users.tolist(), items.tolist(), types.tolist(), strict=True))
    ]
    return (request("/v1/events", events[at : at + BATCH]) for at in range(0, len(events), BATCH))


def pages(users) -> Iterator[bytes]:
    return (request("/v1/feed", {"user_id": user}) for user in users)


def unpin() -> None:
    os.sched_setaffinity(0, range(os.cpu_count()))


def measure(home: Path, is_live: bool) -> None:
    random = np.random.default_rng(0)
    log = DeltaTable(home / "lake" / "feedback").to_pyarrow_dataset().to_table(columns=["user_id", "item_id"])
    users = random.permutation(log["user_id"].unique().to_numpy(zero_copy_only=False))[:USERS]
    clicked = log["item_id"].take(random.integers(len(log), size=10 * USERS)).to_numpy()
    redis = open_store(load_settings(home=home)).client
    for key in redis.scan_iter("freshfeed:[su][{t]*", 10_000):  # the live state of an earlier run
        redis.delete(key)

    with server(home, 1) as (port, process):
        [worker] = [each for each in process.children() if "spawn_main" in " ".join(each.cmdline())]
        broker = int((home / "kafka" / "pid").read_text())
        for pid in (os.getpid(), process.pid, broker, redis.info("server")["process_id"]):
            pin(psutil.Process(pid), 1)
        pin(worker, 0)

        def load(requests: Iterator[bytes], total: int, connections: int = CONNECTIONS, rate: float | None = None):
            return uvloop.run(run(port, requests, total, connections, rate))

        row("Empty route", f"{load(repeat(request('/healthz')), 50_000)['rate']:,.0f} a second")
        # Ten events for each user, one in each round; so a batch has as many users as events.
        types = random.choice(["impression", "click"], size=len(clicked), p=[0.7, 0.3])
        intake = load(batches(np.tile(users, 10), clicked, types), len(clicked) // BATCH, connections=4)
        row(f"Intake in batches of {BATCH}", f"{BATCH * intake['rate']:,.0f} events a second")

        if is_live:
            subprocess.run([FRESHFEED, "--home", home, "rebuild"], check=True, capture_output=True, preexec_fn=unpin)
            while not explain(port, None)["items"][0]["counters"]:
                time.sleep(0.5)
            time.sleep(20)  # for the system to write the new arrays out

        load(pages(cycle(users[:500])), 1000)
        explained = [explain(port, user) for user in users[:100]]
        ranked = np.mean([page["explain"]["ranked"] for page in explained])
        row("Model; candidates that it ranks", f"{explained[0]['versions'].get('model', 'none')}; {ranked:.0f}")
        fresh_users = iter(users[500:])  # each asks once, so the worker has no copy of them
        full = load(pages(fresh_users), 20_000)["rate"]
        row("Pages", f"{full:,.0f} a second")
        for rate in (full / 2, 350, 225):
            at = load(pages(fresh_users), 10_000, connections=64, rate=rate)
            row(f"Latency at {rate:,.0f} a second", f"p50 {at['p50']:.2f} ms, p99 {at['p99']:.2f} ms")
        from_memory = metric(port, 'list_look_ups_total{place="memory"') / metric(port, "list_look_ups_total")
        row("List look-ups served from memory", f"{from_memory:.1%}")
        narrowed, skipped = metric(port, 'pages_total.*narrowed="true"'), metric(port, "sources_skipped_total")
        row("Pages narrowed; sources skipped", f"{narrowed:.0f}; {skipped:.0f}")

        heavy = [f"heavy{number}" for number in range(5)]
        for user in heavy:
            load(batches(np.full(100_000, user), clicked[:100_000], types[:100_000]), 100_000 // BATCH, connections=1)
        typical = [next(fresh_users) for _ in range(5)]
        means = [1000 / load(pages(cycle(group)), 150, connections=1)["rate"] for group in (typical, heavy)]
        row("Mean page of a typical user; of one with 100,000 events", "{:.2f} ms; {:.2f} ms".format(*means))

        given = (
            {"user_id": user, "item_ids": clicked[at : at + 100].tolist()} for at, user in zip(count(), fresh_users)
        )
        others = {
            "`/v1/rank` of 100 items": (request("/v1/rank", body) for body in given),
            "`/v1/similar`": (request(f"/v1/similar?item_id={item}") for item in clicked),
        }
        for name, requests in others.items():
            at = load(requests, 2000, connections=1)
            row(name, f"p50 {at['p50']:.2f} ms, p99 {at['p99']:.2f} ms")
    for pid in (os.getpid(), broker, redis.info("server")["process_id"]):
        for thread in psutil.Process(pid).threads():
            os.sched_setaffinity(thread.id, range(os.cpu_count()))

    for workers in (1, 2):
        with server(home, workers) as (port, process):
            uvloop.run(run(port, pages(cycle(users)), 5000 * workers, 16))
            row(f"Memory, {workers} worker(s)", memory(process))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("catalogue", choices=["globo", "million"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds globo/")
    parser.add_argument("--home", type=Path, help="build it here, or reuse it; default: a temporary folder")
    parser.add_argument("--live", action="store_true", help="with the counters and live lists of a `rebuild`")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        home = (args.home or Path(scratch)).absolute()
        try:
            build(args.catalogue, home, args.data.absolute())
            print(f"| {args.catalogue} | |\n|---|---|")
            measure(home, args.live)
        finally:
            subprocess.run([FRESHFEED, "--home", home, "down"], check=False, capture_output=True)


if __name__ == "__main__":
    main()
