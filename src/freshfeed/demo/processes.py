"""The demo's processes, and their end. Each has a session of its own, so that only the demo hears Ctrl-C."""

import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from freshfeed.config import load_settings
from freshfeed.services.pid_file import PidFile
from freshfeed.supervision.down import stop_all

PYTHON = (sys.executable, "-P", "-m")
_MARK = "DEMO_FRESHFEED_HOME"  # in the environment of all that the demo starts, however far removed
# Its input closes when the demo dies, even of SIGKILL. Until then it costs only a shell.
_WHEN_INPUT_CLOSES = ("sh", "-c", 'read _; exec "$@"', "freshfeed-demo-janitor")


class Crew:
    def __init__(self, home: Path, variables: Mapping[str, str]) -> None:
        scratch = str(home / "tmp")  # a process that is killed leaves its temporary files
        self._env = {**os.environ, **variables, _MARK: str(home), "TMPDIR": scratch, "SPARK_LOCAL_DIRS": scratch}
        self.started: list[subprocess.Popen[bytes]] = []

    def start(self, module: str, *arguments: str) -> "subprocess.Popen[bytes]":
        """It prints where the demo does."""
        command = [*PYTHON, module, *arguments]
        self.started.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, env=self._env, start_new_session=True))
        return self.started[-1]


@contextmanager
def crew_of(home: Path, variables: Mapping[str, str]) -> Iterator[Crew]:
    """Nothing that it has started outlives it."""
    with _janitor(home).held() as pid:
        janitor = subprocess.Popen(
            [*_WHEN_INPUT_CLOSES, *PYTHON, __name__, str(home)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            pass_fds=[pid.fileno()],
            start_new_session=True,
        )
        print(janitor.pid, file=pid)
    crew = Crew(home, variables)
    try:
        yield crew
    finally:
        _end_crew(home)
        janitor.kill()
        for each in (janitor, *crew.started):
            each.communicate()


def end_all(home: Path) -> None:
    """Of an earlier demo, or of commands that were run in its home."""
    _janitor(home).stop(5)
    _end_crew(home)


def kill(process: "subprocess.Popen[bytes]") -> None:
    """With its JVM, which shares its process group."""
    if process.poll() is None:
        with suppress(OSError):
            os.killpg(process.pid, signal.SIGKILL)


def _janitor(home: Path) -> PidFile:
    return PidFile(home / "janitor.pid")


def _end_crew(home: Path) -> None:
    """In order first, so that the home stays usable. What was only just starting has no pid file yet, and is killed."""
    settings = load_settings(home=home)
    try:
        stop_all(settings)
    finally:
        while left := _marked(home):
            for each in left:
                with suppress(psutil.Error):
                    each.kill()
            time.sleep(0.02)
    stop_all(settings)  # a Redis that was started meanwhile has written its title over its environment
    shutil.rmtree(home / "tmp", ignore_errors=True)


def _marked(home: Path) -> list[psutil.Process]:
    return [each for each in psutil.process_iter(["environ"]) if (each.info["environ"] or {}).get(_MARK) == str(home)]


if __name__ == "__main__":
    _end_crew(Path(sys.argv[1]))
