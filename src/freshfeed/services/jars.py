"""Spark's and the broker's jars: fetched once with pyspark's Ivy, into a folder that all homes share."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.metadata import distribution
from pathlib import Path
from xml.sax.saxutils import quoteattr

from freshfeed.config import Jars
from freshfeed.errors import FreshfeedError
from freshfeed.services.java import find_java

# Named one by one, because their other dependencies are copies, some of them older, of jars that Spark has.
COORDINATES = [
    ("io.delta", "delta-spark_4.2_2.13", "4.4.1"),
    ("io.delta", "delta-storage", "4.4.1"),
    ("io.delta", "delta-kernel-api", "4.4.1"),
    ("io.delta", "delta-kernel-defaults", "4.4.1"),
    ("io.delta", "delta-kernel-unitycatalog", "4.4.1"),
    ("io.unitycatalog", "unitycatalog-client", "0.6.0"),
    ("io.unitycatalog", "unitycatalog-hadoop", "0.6.0"),
    ("org.apache.spark", "spark-sql-kafka-0-10_2.13", "4.2.0"),
    ("org.apache.spark", "spark-token-provider-kafka-0-10_2.13", "4.2.0"),
    ("org.apache.kafka", "kafka-clients", "3.9.2"),
    ("org.apache.commons", "commons-pool2", "2.13.1"),
]


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "freshfeed"


def spark_home() -> Path:
    return Path(str(distribution("pyspark").locate_file("pyspark")))


def ensure_jars(config: Jars) -> list[Path]:
    """The paths of the jars that Spark needs for Delta and Kafka."""
    return _ensure(COORDINATES, _folder(config), config, "freshfeed jars")


def ensure_broker_jars(config: Jars) -> list[Path]:
    """The private broker's class path. It has a folder of its own, since its versions clash with Spark's."""
    return _ensure(broker_coordinates(), _folder(config) / "broker", config, "freshfeed jars --broker")


def broker_coordinates() -> list[list[str]]:
    lines = Path(__file__).with_name("broker_jars.txt").read_text().splitlines()
    return [line.split(":") for line in lines if not line.startswith("#")]


def _folder(config: Jars) -> Path:
    return config.folder or cache_folder() / "jars"


def _ensure(coordinates: Sequence[Sequence[str]], folder: Path, config: Jars, command: str) -> list[Path]:
    """Nothing is fetched or written when the folder already holds them all."""
    jars = {folder / f"{name}-{version}.jar": (group, name, version) for group, name, version in coordinates}
    if missing := [jar for jar in jars if not jar.is_file()]:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            if cause := _fetch([jars[jar] for jar in missing], Path(scratch), config):
                raise FreshfeedError(
                    f"Could not fetch the jars from {'jars.mirror' if config.mirror else 'Maven Central'}: "
                    f"{cause}. Set jars.mirror (FRESHFEED_JARS__MIRROR) to a Maven repository that Java reaches and "
                    f"trusts, or copy these from a machine where `{command}` works into {folder}: "
                    f"{', '.join(jar.name for jar in missing)}."
                )
            for jar in missing:
                Path(scratch, jar.name).replace(jar)
    return list(jars)


def _fetch(coordinates: Sequence[Sequence[str]], scratch: Path, config: Jars) -> str | None:
    """Returns why it failed, if it did."""
    root = f"root={quoteattr(config.mirror.get_secret_value())}" if config.mirror else ""
    (scratch / "settings.xml").write_text(
        '<ivysettings><settings defaultResolver="maven"/><resolvers>'
        f'<ibiblio name="maven" m2compatible="true" usepoms="false" {root}/></resolvers></ivysettings>'
    )
    wanted = "".join(f'<dependency org="{org}" name="{name}" rev="{rev}"/>' for org, name, rev in coordinates)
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
