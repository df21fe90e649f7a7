"""Keeps the console's work off the event loop, and small, however many people look."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Generic, TypeVar

from fastapi import HTTPException

from freshfeed.supervision.health import cause_of

T = TypeVar("T")
FRESH_SECONDS, PATIENCE_SECONDS, MAX_WAITING = 3, 20, 8


class Cached(Generic[T]):
    """A blocking read. One runs at a time, and all who ask meanwhile, or soon after, share its outcome."""

    def __init__(self, read: Callable[[], T]) -> None:
        self._read, self._stale_at = read, 0.0
        self._reading: asyncio.Future[T] | None = None

    async def __call__(self) -> T:
        if not self._reading or (self._reading.done() and time.monotonic() >= self._stale_at):
            self._reading = asyncio.ensure_future(asyncio.to_thread(self._timed))
        if not (await asyncio.wait([reading := self._reading], timeout=PATIENCE_SECONDS))[0]:
            raise HTTPException(503, f"The lake, Redis or Kafka has not answered for {PATIENCE_SECONDS} s.")
        if isinstance(error := reading.exception(), Exception):
            raise HTTPException(503, cause_of(error))
        return reading.result()

    def _timed(self) -> T:
        try:
            return self._read()
        finally:
            self._stale_at = time.monotonic() + FRESH_SECONDS


class Aside:
    """One thread for computing, with a short queue."""

    def __init__(self) -> None:
        self._thread, self._waiting = ThreadPoolExecutor(1, "console"), 0

    async def __call__(self, work: Callable[[], T]) -> T:
        if self._waiting >= MAX_WAITING:
            raise HTTPException(429, "The console is busy. Try again in a moment.")
        self._waiting += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(self._thread, work)
        finally:
            self._waiting -= 1
