"""The API servers of a home: a folder for each while it runs, by which `down` finds it."""

import os
import shutil
import signal
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

STOP_SECONDS = 40


@contextmanager
def server_folder(home: Path) -> Iterator[Path]:
    """Named by this process's id, and locked for as long as it lives."""
    root = home / "serve"
    root.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = root / str(os.getpid())
    with FileLock(root / "start.lock"):
        for other in root.glob("[0-9]*"):
            if not _is_running(other):
                shutil.rmtree(other, ignore_errors=True)
        folder.mkdir()
        lock = FileLock(folder / "lock").acquire()
    try:
        with lock:
            yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def stop_servers(home: Path) -> bool:
    """Whether there was one to stop. Each finishes its open requests first."""
    running = [folder for folder in (home / "serve").glob("[0-9]*") if _is_running(folder)]
    for folder in running:
        with suppress(ProcessLookupError):
            os.kill(int(folder.name), signal.SIGTERM)
    for folder in running:
        _is_running(folder, STOP_SECONDS)
    return bool(running)


def _is_running(folder: Path, patience: float = 0) -> bool:
    try:
        with FileLock(folder / "lock", timeout=patience):
            return False
    except Timeout:
        return True
