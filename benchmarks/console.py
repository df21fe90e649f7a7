"""What the console costs the feed: `python benchmarks/console.py URL USER`, on a server with one worker and no keys."""

import sys
import threading
import time

import httpx
import numpy as np

SECONDS, PAGES_PER_SECOND = 15, 100


def times(client: httpx.Client, pause: float, method: str, path: str, **more: object) -> list[float]:
    found, end = [], time.monotonic() + SECONDS
    while (start := time.monotonic()) < end:
        client.request(method, path, **more).raise_for_status()
        found.append(1000 * (time.monotonic() - start))
        time.sleep(max(start + pause - time.monotonic(), 0))
    return found


def main(url: str, user_id: str) -> None:
    def look(took: list[float], pause: float, route: str) -> None:
        with httpx.Client(base_url=url, trust_env=False) as client:
            took += times(client, pause, "GET", f"/v1/console/{route}", params={"user_id": user_id})

    cases = {
        "Nothing": [],
        "Health, Models and Experiments open": [(5, "status"), (5, "traffic"), (15, "models"), (15, "experiments")],
        "A user explained each second": [(1, "user")],
        "Users explained without a pause": [(0, "user")],
    }
    print(
        "| Beside the feed | Median page, ms | 99%, ms | Slowest, ms | Median console call, ms |\n|---|---|---|---|---|"
    )
    for title, looks in cases.items():
        took: list[float] = []
        threads = [threading.Thread(target=look, args=[took, *each]) for each in looks]
        for thread in threads:
            thread.start()
        with httpx.Client(base_url=url, trust_env=False) as client:
            pages = times(client, 1 / PAGES_PER_SECOND, "POST", "/v1/feed", json={"user_id": user_id, "dry_run": True})
        for thread in threads:
            thread.join()
        figures = [f"{each:.1f}" for each in np.percentile(pages, [50, 99, 100])]
        print("|", " | ".join([title, *figures, f"{np.median(took):.0f}" if took else ""]), "|")


if __name__ == "__main__":
    main(*sys.argv[1:])
