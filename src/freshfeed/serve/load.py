"""What a worker does while it is behind: it narrows the funnel, and does not blame Redis for its own delay."""

import asyncio
import time

from freshfeed.serve import metrics

TICK_SECONDS, GRACE_SECONDS = 0.1, 0.01
NARROWEST, NARROWING, WIDENING = 0.25, 0.8, 0.05


class Load:
    """Lag is how late the event loop runs a timer. Unlike latency, it does not rise when Redis is merely slow."""

    def __init__(self, busy_seconds: float) -> None:
        self._busy_seconds, self._was_busy = busy_seconds, False
        self.width = 1.0

    def observe(self, lag: float) -> None:
        """One late tick is a large batch or a collection of garbage, not load."""
        is_busy = lag > self._busy_seconds
        if is_busy and self._was_busy:
            self.width = max(self.width * NARROWING, NARROWEST)
        elif not is_busy:
            self.width = min(self.width + WIDENING, 1)
        self._was_busy = is_busy

    async def watch(self) -> None:
        while True:
            metrics.FUNNEL_WIDTH.set(self.width)
            due = time.monotonic() + TICK_SECONDS
            await asyncio.sleep(TICK_SECONDS)
            self.observe(time.monotonic() - due)


class Patience:
    """Ends a wait after `seconds`, unless the worker is behind: the answer may then be there already, unread.

    Without this, a busy worker would take a healthy Redis for dead.
    """

    def __init__(self, timer: asyncio.Timeout, seconds: float) -> None:
        self._timer, self._loop = timer, asyncio.get_running_loop()
        self._arm(seconds, is_last=False)

    def __enter__(self) -> None: ...

    def __exit__(self, *_: object) -> None:
        self._handle.cancel()

    def _arm(self, seconds: float, is_last: bool) -> None:
        self._handle = self._loop.call_later(seconds, self._check, time.monotonic() + seconds, is_last)

    def _check(self, due: float, is_last: bool) -> None:
        if is_last and time.monotonic() < due + GRACE_SECONDS:
            self._timer.reschedule(self._loop.time())
        else:
            self._arm(GRACE_SECONDS, is_last=True)
