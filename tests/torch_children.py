"""Functions for `call_in_child` to run."""

import os
import signal
import time
from pathlib import Path


def scale(options, arrays):
    os.write(1, b"what a library prints")
    return {"scaled": arrays["values"] * options["factor"]}


def fail(options, arrays):
    if options["is_killed"]:
        os.kill(os.getpid(), signal.SIGKILL)
    raise ValueError("no good")


def linger(options, arrays):
    Path(options["file"]).write_text(str(os.getpid()))
    time.sleep(60)
