"""What a worker does while it is behind: it narrows the funnel, and does not blame Redis for its own delay."""

import asyncio
import time

from freshfeed.serve import metrics

TICK_SECONDS = 0.1
PATIENCE_STEPS = 20  # more turns of the event loop than it takes to connect and ask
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
    """Ends a wait after `seconds`, counted in steps that stretch while the worker is behind.

    With one plain timer, a busy worker would take a healthy Redis for dead while its answer lay unread.
    """

    def __init__(self, timer: asyncio.Timeout, seconds: float) -> None:
        self._timer, self._step, self._loop = timer, seconds / PATIENCE_STEPS, asyncio.get_running_loop()

    def __enter__(self) -> None:
        self._wait(PATIENCE_STEPS)

    def __exit__(self, *_: object) -> None:
        self._handle.cancel()

    def _wait(self, steps: int) -> None:
        if steps:
            self._handle: asyncio.TimerHandle = self._loop.call_later(self._step, self._wait, steps - 1)
        else:
            self._timer.reschedule(self._loop.time())
