"""The last hour of this host's traffic. The main process reads it off the workers' metrics, and leaves it in a file."""

import struct
import threading
import time
from collections import Counter, defaultdict, deque
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import orjson
from prometheus_client.multiprocess import MultiProcessCollector

from freshfeed.serve.metrics import SECONDS

TICK_SECONDS, KEPT_SECONDS, RECENT_SECONDS = 5, 3600, 300
FILE = "traffic.json"
Json = dict[str, Any]
Counts = dict[str, Counter[str]]  # by metric, then by a label's value or a bucket's upper bound
_ANSWERED_FEED = {"route": "/v1/feed", "status": "200"}


class Traffic:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._points: deque[Json] = deque(maxlen=KEPT_SECONDS // TICK_SECONDS)
        self._totals: deque[tuple[float, Counts]] = deque([(time.time(), {})], RECENT_SECONDS // TICK_SECONDS + 1)

    def run(self, stopping: threading.Event) -> None:
        while not stopping.wait(TICK_SECONDS):
            with suppress(OSError, struct.error):  # a full disk, or a file that a worker is only just making
                self.record(time.time())

    def record(self, now: float) -> None:
        totals, (last, before) = self._read(), self._totals[-1]
        self._totals.append((now, totals))
        new, recent = _less(totals, before), _less(totals, self._totals[0][1])
        rates = {name: new[name].total() / (now - last) for name in ("pages", "events", "errors")}
        self._points.append({"time": now, **rates, **_latency(new["feed"])})
        body = {
            "points": list(self._points),
            "seconds": now - self._totals[0][0],
            "feed": _latency(recent["feed"]),
            "stages": {key[6:]: _latency(each) for key, each in recent.items() if key.startswith("stage ") and each},
            "recalled": recent["source_items_total"],
            "skipped": recent["sources_skipped_total"],
            **{name: recent[name].total() for name in ("pages", "events", "errors", "fallback", "degraded")},
        }
        draft = self._folder / f"{FILE}.new"
        draft.write_bytes(orjson.dumps(body))
        draft.replace(self._folder / FILE)

    def _read(self) -> Counts:
        counts: Counts = defaultdict(Counter)
        for family in MultiProcessCollector(None, str(self._folder)).collect():  # type: ignore[no-untyped-call]
            for sample in family.samples:
                for metric, key in _places(sample.name.removeprefix("freshfeed_"), sample.labels):
                    counts[metric][key] += sample.value
        return counts


def recorded_traffic(folder: Path) -> Json | None:
    """None in a server's first seconds."""
    with suppress(FileNotFoundError):
        return dict(orjson.loads((folder / FILE).read_bytes()))
    return None


def _places(name: str, labels: dict[str, str]) -> list[tuple[str, str]]:
    """Where a sample counts."""
    if name in ("stage_seconds_bucket", "stage_seconds_sum"):
        return [(f"stage {labels['stage']}", labels.get("le", "sum"))]
    if name in ("request_seconds_bucket", "request_seconds_sum") and labels == labels | _ANSWERED_FEED:
        return [("feed", labels.get("le", "sum"))]
    if name == "request_seconds_count" and labels["status"].startswith("5") and labels["route"].startswith("/v1/"):
        return [("errors", "")]
    if name == "records_total" and labels == {"kind": "events", "outcome": "accepted"}:
        return [("events", "")]
    if name == "pages_total":
        return [("pages", ""), *((flag, "") for flag in ("fallback", "degraded") if labels[flag] == "true")]
    return [(name, labels["source"])] if "source" in labels else []


def _less(totals: Counts, before: Counts) -> Counts:
    return defaultdict(Counter, {name: each - before.get(name, Counter()) for name, each in totals.items()})


def _latency(histogram: Counter[str]) -> Json:
    """In milliseconds. The mean is exact; quantiles are interpolated within a bucket, as Prometheus does."""
    if not (count := histogram["+Inf"]):
        return dict.fromkeys(("mean", "p50", "p99"))
    bounds, below = np.array([0, *SECONDS]), np.array([0, *(histogram[str(float(each))] for each in SECONDS)])

    def quantile(share: float) -> float:
        end = int(np.searchsorted(below, share * count)) + 1
        return float(np.interp(share * count, below[end - 2 : end], bounds[end - 2 : end]))

    seconds = {"mean": histogram["sum"] / count, "p50": quantile(0.5), "p99": quantile(0.99)}
    return {name: round(1000 * value, 3) for name, value in seconds.items()}
