"""Calling a function that uses PyTorch in a child process: arrays in, arrays out.

PyTorch brings an OpenMP of its own, which can clash with XGBoost's, and its memory returns only when a process ends.
"""

import os
import subprocess
import sys
import threading
import time
from collections.abc import Mapping
from importlib import import_module
from typing import Any

from freshfeed.errors import FreshfeedError
from freshfeed.live.hashing import Records
from freshfeed.models.packing import packed, unpacked


def call_in_child(
    module: str, function: str, options: Mapping[str, Any], arrays: Mapping[str, Records]
) -> dict[str, Records]:
    """Returns `function(options, arrays)`. The options travel as JSON, and only the child imports the module."""
    child = subprocess.run(
        [sys.executable, "-P", "-m", __name__, module, function, str(os.getpid())],
        input=packed({"options": options}, arrays),
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},  # spark-submit adds to the path
    )
    if child.returncode < 0:
        raise FreshfeedError(f"PyTorch's process was ended by signal {-child.returncode}. It may have lacked memory.")
    if child.returncode:
        cause = child.stderr.decode(errors="replace").strip()[-2000:]
        raise FreshfeedError(f"PyTorch's process failed in {module}.{function}:\n{cause}")
    return unpacked(child.stdout)[1]


def _answer(module: str, function: str, parent: str) -> None:
    threading.Thread(target=_die_with, args=[int(parent)], daemon=True).start()
    with os.fdopen(os.dup(1), "wb") as result:
        os.dup2(2, 1)  # so that nothing that a library prints gets into the result
        about, arrays = unpacked(sys.stdin.buffer.read())
        result.write(packed({}, getattr(import_module(module), function)(about["options"], arrays)))


def _die_with(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.2)
    os._exit(1)


if __name__ == "__main__":
    _answer(*sys.argv[1:])
