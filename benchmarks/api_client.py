"""A load generator on raw sockets, light enough to share a core with Redis and Kafka."""

import asyncio
import time
from collections.abc import Iterator
from itertools import islice

import numpy as np
import orjson


def request(path: str, body: object = None) -> bytes:
    content = b"" if body is None else orjson.dumps(body)
    head = f"{'POST' if content else 'GET'} {path} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    return f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content


async def run(port: int, requests: Iterator[bytes], count: int, connections: int, rate: float | None = None) -> dict:
    """Send `count` requests: back to back on each connection, or at a `rate` with Poisson arrivals.

    At a rate, a latency runs from when the request was due, so that a stall counts against all that wait behind it.
    """
    queue: asyncio.Queue = asyncio.Queue()
    latencies = []

    async def connection(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        while (job := await queue.get()) is not None:
            due, data = job
            start = due or time.perf_counter()
            writer.write(data)
            head = await reader.readuntil(b"\r\n\r\n")
            body = await reader.readexactly(int(head.split(b"content-length: ")[1].split(b"\r")[0]))
            latencies.append(time.perf_counter() - start)
            assert head.startswith(b"HTTP/1.1 200"), body
            assert b'"degraded":true' not in body, body
        writer.close()

    batch, loop = list(islice(requests, count)), asyncio.get_running_loop()
    streams = [await asyncio.open_connection("127.0.0.1", port) for _ in range(connections)]
    start = time.perf_counter()

    def pace() -> None:  # in a thread, since the event loop's timers are only good to a millisecond
        for due, data in zip(
            start + np.random.default_rng(0).exponential(1 / rate, count).cumsum(), batch, strict=True
        ):
            time.sleep(max(due - time.perf_counter(), 0))
            loop.call_soon_threadsafe(queue.put_nowait, (due, data))

    tasks = asyncio.gather(*[connection(*stream) for stream in streams])
    if rate:
        await asyncio.to_thread(pace)
    for job in [*(() if rate else [(None, data) for data in batch]), *[None] * connections]:
        queue.put_nowait(job)
    await tasks
    p50, p99 = 1000 * np.percentile(latencies, [50, 99])
    return {"rate": count / (time.perf_counter() - start), "p50": p50, "p99": p99}
