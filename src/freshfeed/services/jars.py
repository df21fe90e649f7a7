"""The Delta jars: fetched once with the Ivy that pyspark ships, into a folder that all homes share."""

import os
import re
import subprocess
import tempfile
from importlib.metadata import distribution
from pathlib import Path
from xml.sax.saxutils import quoteattr

from freshfeed.config import Jars
from freshfeed.errors import FreshfeedError
from freshfeed.services.java import find_java

# Named one by one, because Delta's other dependencies are older copies of jars that Spark has.
COORDINATES = [
    ("io.delta", "delta-spark_4.2_2.13", "4.4.1"),
    ("io.delta", "delta-storage", "4.4.1"),
    ("io.delta", "delta-kernel-api", "4.4.1"),
    ("io.delta", "delta-kernel-defaults", "4.4.1"),
    ("io.delta", "delta-kernel-unitycatalog", "4.4.1"),
    ("io.unitycatalog", "unitycatalog-client", "0.6.0"),
    ("io.unitycatalog", "unitycatalog-hadoop", "0.6.0"),
]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "freshfeed"


def spark_home() -> Path:
    return Path(str(distribution("pyspark").locate_file("pyspark")))


def ensure_jars(config: Jars) -> list[Path]:
    """The jars' paths. Nothing is fetched or written when the folder already holds them all."""
    folder = config.folder or cache_folder() / "jars"
    jars = [folder / f"{name}-{version}.jar" for _, name, version in COORDINATES]
    if missing := [jar for jar in jars if not jar.is_file()]:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if cause := _fetch(Path(scratch), config):
                raise FreshfeedError(
                    f"Could not fetch the Delta jars from {'jars.mirror' if config.mirror else 'Maven Central'}: "
                    f"{cause}. Set jars.mirror (FRESHFEED_JARS__MIRROR) to a Maven repository that Java reaches and "
                    f"trusts, or copy these from a machine where `freshfeed jars` works into {folder}: "
                    f"{', '.join(jar.name for jar in missing)}."
                )
            for jar in missing:
                Path(scratch, jar.name).replace(jar)
    return jars


def _fetch(scratch: Path, config: Jars) -> str | None:
    """Returns why it failed, if it did."""
    root = f"root={quoteattr(config.mirror.get_secret_value())}" if config.mirror else ""
    (scratch / "settings.xml").write_text(
        '<ivysettings><settings defaultResolver="maven"/><resolvers>'
        f'<ibiblio name="maven" m2compatible="true" usepoms="false" {root}/></resolvers></ivysettings>'
    )
    wanted = "".join(f'<dependency org="{org}" name="{name}" rev="{rev}"/>' for org, name, rev in COORDINATES)
    (scratch / "ivy.xml").write_text(
        '<ivy-module version="2.0"><info organisation="freshfeed" module="jars"/>'
        f"<dependencies>{wanted}</dependencies></ivy-module>"
    )
    timeouts = [f"-Dsun.net.client.default{phase}Timeout=60000" for phase in ("Connect", "Read")]
    ivy = [find_java().program, *timeouts, "-jar", str(next(spark_home().glob("jars/ivy-*.jar")))]
    options = [
        "-settings",
        "settings.xml",
        "-cache",
        str(scratch / "cache"),
        "-retrieve",
        "[artifact]-[revision].[ext]",
    ]
    done = subprocess.run([*ivy, *options], cwd=scratch, capture_output=True, check=False)
    if not done.returncode:
        return None
    # The cause alone, since the URL before it may hold a password.
    cause = re.search(rb"Server access error at url \S+ \((.*)\)", done.stdout + done.stderr)
    return os.fsdecode(cause[1])[:200] if cause else "it does not have them, or refused"
