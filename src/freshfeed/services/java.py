"""Finding a Java that Spark runs on."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from freshfeed.errors import FreshfeedError

OLDEST = 17
HOW_TO_INSTALL = (
    "Install it with `sudo apt-get install default-jre-headless`, `brew install openjdk@17` or "
    "`micromamba install -c conda-forge openjdk=17`, and put it on PATH or set JAVA_HOME."
)


class Java(NamedTuple):
    program: str
    home: str
    version: int


def find_program(name: str) -> str | None:
    """Look beside this Python first: `make` links what it installs there, and the environment may not be active."""
    return shutil.which(name, path=os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]))


def find_java() -> Java:
    """The Java to use, JAVA_HOME's first as in Spark."""
    home = os.environ.get("JAVA_HOME")
    program = shutil.which("java", path=Path(home, "bin")) if home else find_program("java")
    if not program:
        raise FreshfeedError(f"No Java {f'in JAVA_HOME ({home})' if home else 'on PATH'}. {HOW_TO_INSTALL}")
    # Asked, because `java` is often a shim far from its home.
    command = [program, "-XshowSettings:properties", "-version"]
    report = os.fsdecode(subprocess.run(command, capture_output=True, check=False).stderr)
    properties = dict(re.findall(r"(\S+) = (.*)", report))
    version = int(float(properties.get("java.specification.version", 0)))
    if version < OLDEST:
        raise FreshfeedError(f"Spark needs Java {OLDEST} or newer, and {program} is not. {HOW_TO_INSTALL}")
    return Java(program, properties["java.home"], version)
