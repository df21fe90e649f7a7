"""The real `up`, with each part killed at a random moment while copied and shuffled events keep coming.

CRASH_ROUNDS and CRASH_SEED make a longer or another run.
"""

import json
import os
import random
import re
import signal
import subprocess
import threading
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import httpx
import pytest
from serving import FRESHFEED, eventually, ids
from streams import Wire, assert_equal_counters, expected_counters

from freshfeed.config import load_settings
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.redis_server import open_store, save
from freshfeed.supervision.down import stop_all
from freshfeed.supervision.status import report

ROUNDS, SEED = int(os.environ.get("CRASH_ROUNDS", "1")), int(os.environ.get("CRASH_SEED", "0"))
PARTS = ["stream", "redis", "kafka", "api"]


@pytest.fixture
def up(tmp_path):
    config, output = tmp_path / "config.yaml", tmp_path / "output"
    values = {
        "kafka": {"archive_seconds": 10},
        "schedule": {"at": None},
        "watchdog": {"check_seconds": 2, "max_backoff_seconds": 1},
    }
    config.write_text(json.dumps(values | {"home": str(tmp_path / "home")}))
    settings = load_settings(config)
    with output.open("w") as file:
        process = subprocess.Popen([FRESHFEED, "up", "--port", "0", "--config", config], stdout=file, stderr=file)
    try:
        eventually(lambda: all(words in output.read_text() for words in ("Ready at", "The stream is live.")), 300)
        with httpx.Client(base_url=re.search(r"Ready at (\S+)", output.read_text())[1], trust_env=False) as client:
            yield settings, client
        process.terminate()
        assert process.wait(120) == 0, output.read_text()
    finally:
        process.kill()
        stop_all(settings)
        print(output.read_text(), (settings.home / "logs" / "stream.log").read_text())


def pid_when_well(settings, name):
    return eventually(lambda: (part := report(settings)["parts"][name])["state"] == "well" and part["pid"], 180)


def posted(client, route, body):
    with suppress(httpx.HTTPError):
        return (response := client.post(f"/v1/{route}", json=body)).status_code == 200 and response.json()


@pytest.mark.long
def test_killing_any_part_loses_no_event_and_counts_none_twice(up):
    settings, client = up
    chance, wire, sent, over = random.Random(SEED), Wire(settings), {}, threading.Event()

    def new_event(draw):
        kind = draw.choice(["impression", "impression", "click", "click", "like", "dislike", "purchase"])
        fields = {"user_id": f"u{draw.randrange(300)}", "item_id": f"v{int(90 * draw.random() ** 2)}", "type": kind}
        event = fields | {"time": round(time.time() - 1 - 600 * draw.random(), 3), "event_id": f"e{len(sent)}"}
        return sent.setdefault(event["event_id"], event | {"scene": draw.choice(["home", "next"])})

    def traffic():
        """Through the API or straight to Kafka, each until it is acknowledged."""
        draw = random.Random(SEED)
        while not over.wait(0.1):
            events = [new_event(draw) for _ in range(10)] + draw.choices(list(sent.values()), k=5)
            draw.shuffle(events)
            if draw.random() < 0.5 or not posted(client, "events", events):
                wire.send(events)

    with ThreadPoolExecutor(1) as thread:
        sending = thread.submit(traffic)
        try:
            for _ in range(ROUNDS):
                for name in chance.sample(PARTS, len(PARTS)):
                    time.sleep(chance.uniform(1, 4 * ROUNDS**0.7))
                    pid = pid_when_well(settings, name)
                    if name == "redis" and chance.random() < 0.7:  # so that it comes back a little behind
                        save(open_store(settings), settings)
                        time.sleep(chance.uniform(0, 2))
                    os.kill(pid, signal.SIGKILL)
            time.sleep(3)
        finally:
            over.set()
        sending.result()

    eventually(lambda: (body := report(settings))["healthy"] and not body["lag"]["archive"]["records"], 240)
    wire.settled()
    assert_equal_counters(wire.counters(), expected_counters(settings, sent.values()))
    stored = [
        each for batch in LakeReader(settings).open("events").batches("event_id") for each in batch[0].to_pylist()
    ]
    assert sorted(stored) == sorted(sent)

    seen, liked = defaultdict(set), {item for item, _ in wire.counters()}
    for event in sent.values():
        seen[event["user_id"]].add(event["item_id"])
    eventually(lambda: len(ids(posted(client, "feed", {"n": 100}) or {"items": []})) > 0.8 * len(liked))
    for user_id, items in seen.items():
        page = posted(client, "feed", {"user_id": user_id, "n": 100, "dry_run": True})
        assert (set(ids(page)) & items, page["degraded"]) == (set(), False)
        assert len(page["items"]) + len(items) > 0.8 * len(liked)
    print(f"{len(sent):,} events")
