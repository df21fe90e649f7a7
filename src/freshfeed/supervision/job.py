"""What the scheduled commands share: a child at low priority, a time limit, retries, and an alert when one fails."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

from freshfeed.config import Settings
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.supervision.children import Child, Exit
from freshfeed.supervision.keeper import TICK_SECONDS, Context
from freshfeed.supervision.notes import Note

NICE = 10


class Job(ABC):
    name: str  # of its command, its log and its alert
    title: str  # starts a sentence
    note: str  # holds the last run
    limit: str  # the key of `schedule` that bounds its hours

    def __init__(self, settings: Settings, command: Sequence[str], context: Context) -> None:
        self._settings, self._command, self._context = settings, command, context
        self._lake, self._note = LakeReader(settings), Note(settings.home, self.note)
        self._last = self._note.read()
        self._child = Child(context.home, self.name, command)
        self._failures, self._retry_at = 0, 0.0

    @abstractmethod
    def look(self, now: datetime) -> None:
        """Run it if it is due."""

    def is_running(self) -> bool:
        return bool(self._child.pid())

    def stop(self) -> None:
        self._child.stop()

    @property
    def _has_failed(self) -> bool:
        return self._last.get("outcome") == "failed"

    def _run(self, options: list[str], now: float) -> tuple[Exit | None, float]:
        """How it ended, unless `up` is stopping, and when."""
        context, hours, start = self._context, getattr(self._settings.schedule, self.limit), time.monotonic()
        self._child = child = Child(context.home, self.name, [*self._command, self.name, *options], NICE)
        context.say(f"Running `{' '.join([self.name, *options])}`.")
        child.start()
        while not (ended := child.exit()):
            if context.stopping.wait(TICK_SECONDS):
                return None, now
            if time.monotonic() - start > hours * 3600:
                ended = Exit(f"took longer than schedule.{self.limit} ({hours:g}). See {child.log}.", -1)
                break
        child.stop()
        return ended, now + time.monotonic() - start

    def _fail(self, text: str, now: float, longest_pause: float = float("inf"), **facts: Any) -> None:
        pause = min(self._settings.schedule.retry_seconds * 2**self._failures, longest_pause)
        self._failures, self._retry_at = self._failures + (pause < longest_pause), now + pause
        self._record("failed", f"{text} It runs again in {pause:g} s.", now, **facts)

    def _record(self, outcome: str, text: str, now: float, **facts: Any) -> None:
        text, incidents = f"{self.title} {text}", self._context.incidents
        self._context.say(text)
        self._last = facts | {"outcome": outcome, "detail": text, "time": now}
        with suppress(OSError):
            self._note.write(**self._last)
        if self._has_failed:
            incidents.open(self.name, text)
        else:
            self._failures = 0
            incidents.close(self.name, text)


def run_jobs(jobs: Sequence[Job], outage: Callable[[], str | None], context: Context) -> None:
    """One at a time, until `stopping` is set. A child that runs then is left to `Job.stop`."""
    stopping, pause = context.stopping, context.config.check_seconds
    while not stopping.is_set():
        for job in jobs:
            while not stopping.is_set() and outage():
                stopping.wait(min(1, pause))
            if not stopping.is_set():
                job.look(datetime.now(UTC))
        stopping.wait(pause)
