"""A real `freshfeed serve` in a process of its own, and a client for it."""

import itertools
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

FRESHFEED = Path(sys.executable).parent / "freshfeed"
_numbers = itertools.count()


def eventually(check, seconds=15):
    """The first true result of `check`."""
    deadline = time.monotonic() + seconds
    while not (result := check()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.03)
    return result


def ids(page):
    return [item["item_id"] for item in page["items"]]


class Api:
    def __init__(self, home, *options, key=None, **environment):
        self.home, self.key = home, key
        self.log = home.folder / f"serve-{next(_numbers)}.log"
        command = [FRESHFEED, "serve", "--port", "0", *options, "--home", home.path, "--config", home.config]
        with self.log.open("w") as output:
            self.process = subprocess.Popen(command, stderr=output, env=os.environ | environment)

    def __enter__(self):
        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"Ready at (\S+)", self.log.read_text())

        try:
            self.url = eventually(announced, 240)[1]
        except BaseException:
            self.process.kill()
            raise
        headers = {"Authorization": f"Bearer {self.key}"} if self.key else {}
        self.client = httpx.Client(base_url=self.url, headers=headers, timeout=30, trust_env=False)
        return self

    def __exit__(self, *_):
        self.client.close()
        self.process.terminate()
        self.process.wait(40)
        assert "Traceback" not in self.log.read_text(), self.log.read_text()

    def call(self, method, path, status=200, **more):
        response = self.client.request(method, path, **more)
        assert response.status_code == status, response.text
        return response.json()

    def post(self, route, body, status=200):
        return self.call("POST", f"/v1/{route}", status, json=body)

    def feed(self, user_id, **body):
        return self.post("feed", {"user_id": user_id, **body})

    def peek(self, user_id, **body):
        return ids(self.feed(user_id, dry_run=True, **body))

    def similar(self, item_id, **query):
        return self.call("GET", "/v1/similar", params={"item_id": item_id, **query})

    def act(self, user_id, kind, *item_ids, status=200, **more):
        event = {"user_id": user_id, "type": kind, "time": time.time(), **more}
        return self.post("events", [event | {"item_id": item_id} for item_id in item_ids] or event, status)

    def admin(self, method, route="rules", status=200, **more):
        key = (self.home.path / "admin.key").read_text()
        return self.call(method, f"/v1/admin/{route}", status, headers={"Authorization": f"Bearer {key}"}, **more)

    def metric(self, name, **labels):
        samples = [
            each
            for family in text_string_to_metric_families(self.client.get("/metrics").text)
            for each in family.samples
        ]
        return sum(
            each.value for each in samples if each.name == f"freshfeed_{name}" and labels.items() <= each.labels.items()
        )
