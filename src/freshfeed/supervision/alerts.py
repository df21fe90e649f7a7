"""Incidents: each is told once when it opens and once when it closes, also across restarts of `up`."""

import socket
import time
from contextlib import suppress
from threading import Event, Lock
from typing import Any

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.supervision.channels import Alert, channels
from freshfeed.supervision.notes import Note

MAX_UNSENT = 100  # per channel; the newest are kept


class Incidents:
    def __init__(self, settings: Settings, say: Say) -> None:
        self._settings, self._say, self._channels = settings, say, channels(settings.alerts)
        self._note, self._lock = Note(settings.home, "alerts"), Lock()
        known = self._note.read()
        self._open: dict[str, Any] = known.get("open", {})
        self._unsent: dict[str, list[Alert]] = {name: known.get("unsent", {}).get(name, []) for name in self._channels}
        self._retry_at: dict[str, float] = {}

    def open(self, part: str, text: str) -> None:
        with self._lock:
            if part not in self._open:
                self._open[part] = {"text": text, "since": time.time()}
                self._tell(part, "open", f"Alert: {text}")

    def close(self, part: str, text: str) -> None:
        with self._lock:
            if self._open.pop(part, None):
                self._tell(part, "closed", f"Recovered: {text}")

    def open_now(self) -> dict[str, str]:
        with self._lock:
            return {part: each["text"] for part, each in self._open.items()}

    def deliver(self, stopping: Event) -> None:
        """In a thread of its own, so that a slow receiver delays no restart. What is left goes at the next `up`."""
        while not stopping.wait(0.1):
            for name, unsent in self._unsent.items():
                if unsent and time.monotonic() >= self._retry_at.get(name, 0):
                    self._send(name, unsent[0])

    def _send(self, name: str, alert: Alert) -> None:
        try:
            self._channels[name](alert)
        except FreshfeedError as error:
            if name not in self._retry_at:
                self._say(f"An alert could not be sent by {name}, and will be tried again. {error}")
            self._retry_at[name] = time.monotonic() + self._settings.watchdog.check_seconds
            return
        self._retry_at.pop(name, None)
        with self._lock:
            self._unsent[name][:] = [each for each in self._unsent[name] if each is not alert]
            self._save()

    def _tell(self, part: str, state: str, text: str) -> None:
        self._say(text)
        host, home = socket.gethostname(), str(self._settings.home)
        alert = Alert(
            text=f"Freshfeed on {host}. {text}", part=part, state=state, time=time.time(), host=host, home=home
        )
        for unsent in self._unsent.values():
            unsent[:] = [*unsent, alert][-MAX_UNSENT:]
        self._save()

    def _save(self) -> None:
        with suppress(OSError):  # a full disk is when an alert is needed most
            self._note.write(open=self._open, unsent=self._unsent)
