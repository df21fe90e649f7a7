"""A command that `up` runs, and the end of all that it started, JVMs and their workers included.

Each has a session of its own, which keeps Ctrl-C from it and by which its descendants are found when it is dead.
"""

import os
import secrets
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from freshfeed.supervision.notes import Note

# In stopping order.
NAMES = {"nightly": "`nightly`", "erase": "`erase`", "train": "`train`", "api": "the API", "stream": "the stream"}
STOP_SECONDS, ORPHAN_SECONDS = 40, 3
MAX_LOG_BYTES = 10_000_000
# A session's id may be a stranger's after a reboot, so its members must also have this in their environment.
_MARK = "UP_FRESHFEED_CHILD"


class Exit(NamedTuple):
    text: str
    code: int  # negative for a signal


class Child:
    def __init__(self, home: Path, name: str, command: Sequence[str], nice: int = 0) -> None:
        self._home, self._name, self._command, self._nice = home, name, command, nice
        self.log = home / "logs" / f"{name}.log"
        self._process: subprocess.Popen[bytes] | None = None
        self._log_start = 0

    def start(self) -> None:
        self.log.parent.mkdir(parents=True, exist_ok=True)
        mark = secrets.token_hex(8)
        with self.log.open("ab") as output:
            self._log_start = output.tell()
            self._process = subprocess.Popen(
                self._command,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                env=os.environ | {_MARK: mark, "PYTHONUNBUFFERED": "1"},
                start_new_session=True,
            )
        _note(self._home, self._name).write(pid=self._process.pid, mark=mark)
        if self._nice:
            with suppress(OSError):
                os.setpriority(os.PRIO_PROCESS, self._process.pid, self._nice)
                # Linux may share the CPU between sessions first, whatever their processes' priority; see sched(7).
                Path(f"/proc/{self._process.pid}/autogroup").write_text(str(self._nice))

    def pid(self) -> int | None:
        return self._process.pid if self._process and self._process.poll() is None else None

    def exit(self) -> Exit | None:
        """None while it runs."""
        self._rotate_log()
        if not self._process or (code := self._process.poll()) is None:
            return None
        how = f"was ended by signal {-code}" if code < 0 else f"exited with {code}"
        # Only Freshfeed's own messages are quoted, since they hold no secret.
        errors = [line.removeprefix("Error:") for line in self.output().splitlines() if line.startswith("Error: ")]
        return Exit(f"{how}.{errors[-1] if errors and code > 0 else ''} See {self.log}.", code)

    def output(self) -> str:
        """Of the last run."""
        with suppress(FileNotFoundError), self.log.open("rb") as file:
            file.seek(self._log_start)
            return file.read().decode(errors="replace")
        return ""

    def stop(self) -> None:
        if self._process:
            _stop_session(self._process.pid, _note(self._home, self._name))
            self._process.kill()
            self._process.wait()
            self._process = None

    def _rotate_log(self) -> None:
        with suppress(OSError):
            if self.log.stat().st_size > MAX_LOG_BYTES:
                shutil.copyfile(self.log, f"{self.log}.1")
                os.truncate(self.log, 0)
                self._log_start = 0


def stop_leftovers(home: Path) -> list[str]:
    """Of an `up` that was killed. Returns the names of those that still ran."""
    notes = {title: _note(home, name) for name, title in NAMES.items()}
    return [title for title, note in notes.items() if (pid := note.read().get("pid")) and _stop_session(pid, note)]


def _note(home: Path, name: str) -> Note:
    return Note(home, f"{name}.session")


def _stop_session(session: int, note: Note) -> bool:
    """The leader ends the others in its own order. Those that it leaves are asked to end, and then killed."""
    mark = note.read().get("mark", "")
    members = _members(session, mark)
    _terminate([each for each in members if each.pid == session], STOP_SECONDS)
    _terminate(_members(session, mark), ORPHAN_SECONDS)
    while left := _members(session, mark):
        for each in left:
            with suppress(psutil.Error):
                each.kill()
        time.sleep(0.02)
    note.delete()
    return bool(members)


def _members(session: int, mark: str) -> list[psutil.Process]:
    """Not the private Redis and Kafka, which have their own sessions whoever started them."""
    members = []
    for pid in psutil.pids():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session and (process := psutil.Process(pid)).environ().get(_MARK) == mark:
                members.append(process)
    return members


def _terminate(processes: list[psutil.Process], seconds: float) -> None:
    for each in processes:
        with suppress(psutil.Error):
            each.terminate()
            each.resume()
    await_end([each.pid for each in processes], seconds)


def await_end(pids: list[int], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for pid in pids:
        with suppress(psutil.Error):
            while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE and time.monotonic() < deadline:
                time.sleep(0.02)
