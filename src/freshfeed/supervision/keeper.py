"""The watchdog of one part: it starts it, checks it, restarts it with back-off, and alerts when that does not help."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from threading import Event
from typing import Protocol

from freshfeed.config.supervision import Watchdog
from freshfeed.errors import FreshfeedError, Say
from freshfeed.supervision.alerts import Incidents
from freshfeed.supervision.children import Exit
from freshfeed.supervision.health import WELL, Health, cause_of, failing, waiting
from freshfeed.supervision.notes import Note

TICK_SECONDS = 0.1  # between looks at the process
EAGER_SECONDS = 0.5  # between checks of a part that is starting


class Process(Protocol):
    def start(self) -> None: ...
    def pid(self) -> int | None: ...
    def exit(self) -> Exit | None: ...
    def stop(self) -> None: ...


@dataclass(frozen=True)
class Part:
    name: str
    title: str  # starts a sentence
    process: Process | None  # None for a server that others run
    check: Callable[[float], Health]  # is given the time of the last start
    ready: str = ""  # is said when it first works after a start
    is_vital: bool = False  # if it refuses its very first start, `up` ends
    outage: Callable[[], str | None] = lambda: None  # names a server that is down, and without which it cannot run
    wiring: Callable[[], object] = lambda: None  # it is restarted when this changes; None is unknown


@dataclass(frozen=True)
class Context:
    home: Path
    config: Watchdog
    incidents: Incidents
    say: Say
    stopping: Event


class Keeper:
    def __init__(self, part: Part, context: Context) -> None:
        self._part, self._context, self._config = part, context, context.config
        self._failures = self._restarts = 0  # the first in a row, the second in all
        self._has_worked = False
        self._noted: object = None

    def run(self) -> None:
        """Until `stopping` is set. The process is left running, since parts stop in an order."""
        part, context, config = self._part, self._context, self._config
        pause = min(config.backoff_seconds, config.max_backoff_seconds)
        while (fault := self._run_once()) and not context.stopping.is_set():
            if part.is_vital and not self._has_worked and fault.code > 0:
                raise FreshfeedError(f"{part.title} {fault.text}")
            if not part.process:
                context.incidents.open(part.name, f"{part.title} {fault.text}")
                continue
            pause = min(2 * pause if self._failures else config.backoff_seconds, config.max_backoff_seconds)
            context.say(f"{part.title} {fault.text} It starts again in {pause:g} s.")
            self._failures += not part.outage()
            if self._failures >= config.alert_after:
                context.incidents.open(
                    part.name, f"{part.title} failed {self._failures} times in a row. It {fault.text}"
                )
            self._note(failing(fault.text))
            part.process.stop()
            context.stopping.wait(pause)
            self._restarts += 1

    def _run_once(self) -> Exit | None:
        """Why it must start again; None if `up` is stopping."""
        part, stopping = self._part, self._context.stopping
        while not stopping.is_set() and (name := part.outage()):
            self._note(waiting(f"waits for {name}."))
            stopping.wait(min(EAGER_SECONDS, self._config.check_seconds))
        if stopping.is_set():
            return None
        started = time.time()
        self._note(waiting("is starting."))
        try:
            if part.process:
                part.process.start()
        except (FreshfeedError, OSError) as error:
            return Exit(f"did not start. {error}", 1)
        return self._watch(started)

    def _watch(self, started: float) -> Exit | None:
        part, context, config = self._part, self._context, self._config
        is_starting, wiring = bool(part.process), part.wiring()
        next_check, first_well = 0.0, None
        state, since = "", 0.0  # of the last check, and when checks began to find it
        while not context.stopping.wait(min(TICK_SECONDS, config.check_seconds)):
            if part.process and (ended := part.process.exit()):
                return ended
            if time.monotonic() < next_check:
                continue
            health, now = self._check(started), time.monotonic()
            if health.state != state:
                state, since = health.state, now
            if health == WELL and is_starting and part.ready:
                context.say(part.ready)
            if health == WELL:
                is_starting, self._has_worked, first_well = False, True, first_well or now
                if now - first_well >= config.stall_seconds:  # one that crashes soon after each start has not recovered
                    self._failures = 0
                    context.incidents.close(part.name, f"{part.title} works again.")
            elif state == "failing" and now - since >= (config.start_seconds if is_starting else config.stall_seconds):
                return Exit(health.detail, 0)
            if (current := part.wiring()) and current != (wiring := wiring or current):
                return Exit("needs the new address of a private server.", 0)
            self._note(waiting("is starting.") if is_starting and state == "failing" else health)
            next_check = now + min(config.check_seconds, EAGER_SECONDS if is_starting else config.check_seconds)
        return None

    def _check(self, started: float) -> Health:
        try:
            return self._part.check(started)
        except Exception as error:  # whatever it is, the parts that work must stay up
            return failing(f"cannot be checked. {cause_of(error)}")

    def _note(self, health: Health) -> None:
        process = self._part.process
        fields = health._asdict() | {"pid": process.pid() if process else None, "restarts": self._restarts}
        if fields != self._noted:
            with suppress(OSError):  # a full disk must not end the watch
                Note(self._context.home, self._part.name).write(**fields)
                self._noted = fields
