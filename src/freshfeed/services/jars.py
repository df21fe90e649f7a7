"""Spark's and the broker's jars: fetched once with pyspark's Ivy, into a folder that all homes share."""

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from xml.sax.saxutils import quoteattr

from freshfeed.config import Jars, Settings
from freshfeed.errors import FreshfeedError
from freshfeed.s3.options import is_on_s3
from freshfeed.services.java import find_java

DELTA = "4.4.1"
_SPARKS = ("4.1", "4.2")
# Named one by one, because their other dependencies are copies, some of them older, of jars that Spark has.
_FOR_ANY_SPARK = [
    ("io.delta", "delta-storage", DELTA),
    ("io.delta", "delta-kernel-api", DELTA),
    ("io.delta", "delta-kernel-defaults", DELTA),
    ("io.delta", "delta-kernel-unitycatalog", DELTA),
    ("io.unitycatalog", "unitycatalog-client", "0.6.0"),
    ("io.unitycatalog", "unitycatalog-hadoop", "0.6.0"),
    ("org.apache.kafka", "kafka-clients", "3.9.2"),
    ("org.apache.commons", "commons-pool2", "2.13.1"),
]
# S3A works only with its own version of Hadoop, and with the AWS SDK and the accelerator that it was built against.
_AWS_BY_HADOOP = {"3.4.2": ("2.29.52", "1.2.1"), "3.5.0": ("2.35.4", "1.3.1")}


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "freshfeed"


def spark_home() -> Path:
    """That of the pyspark which pip has installed here. A managed Spark brings its own, and says where."""
    package = find_spec("pyspark")
    places = [*((package and package.submodule_search_locations) or ()), os.environ.get("SPARK_HOME")]
    for home in map(Path, filter(None, places)):
        if any(home.glob("jars/spark-core_*.jar")):
            return home
    raise FreshfeedError("There is no Spark here. Set SPARK_HOME to yours, or install Freshfeed with its pyspark.")


def spark_jars(settings: Settings) -> list[Path]:
    """The paths of all jars that Spark needs for these settings."""
    wanted = [*spark_coordinates(), *(s3_coordinates() if is_on_s3(settings) else ())]
    return _ensure(wanted, _folder(settings.jars), settings.jars, "freshfeed jars")


def ensure_jars(config: Jars) -> list[Path]:
    """Only those for Delta and Kafka."""
    return _ensure(spark_coordinates(), _folder(config), config, "freshfeed jars")


def spark_coordinates() -> list[tuple[str, str, str]]:
    version = str(_version_of("spark-core_2.13"))
    if (minor := version.rpartition(".")[0]) not in _SPARKS:
        raise FreshfeedError(f"Freshfeed needs Spark {' or '.join(_SPARKS)}, and the one in {spark_home()} is not.")
    return [
        ("io.delta", f"delta-spark_{minor}_2.13", DELTA),
        ("org.apache.spark", "spark-sql-kafka-0-10_2.13", version),
        ("org.apache.spark", "spark-token-provider-kafka-0-10_2.13", version),
        *_FOR_ANY_SPARK,
    ]


def s3_coordinates() -> list[tuple[str, str, str]]:
    """None if Spark has its own S3A, as a managed one does."""
    if _version_of("hadoop-aws"):
        return []
    if (hadoop := str(_version_of("hadoop-client-api"))) not in _AWS_BY_HADOOP:
        raise FreshfeedError(f"Put the hadoop-aws of this Spark's Hadoop, and its AWS SDK, into {spark_home()}/jars.")
    sdk, accelerator = _AWS_BY_HADOOP[hadoop]
    return [
        ("org.apache.hadoop", "hadoop-aws", hadoop),
        ("software.amazon.awssdk", "bundle", sdk),
        ("software.amazon.s3.analyticsaccelerator", "analyticsaccelerator-s3", accelerator),
    ]


def ensure_broker_jars(config: Jars) -> list[Path]:
    """The private broker's class path. It has a folder of its own, since its versions clash with Spark's."""
    return _ensure(broker_coordinates(), _folder(config) / "broker", config, "freshfeed jars --broker")


def broker_coordinates() -> list[list[str]]:
    lines = Path(__file__).with_name("broker_jars.txt").read_text().splitlines()
    return [line.split(":") for line in lines if not line.startswith("#")]


def _version_of(artifact: str) -> str | None:
    """Among Spark's own jars, without a vendor's suffix."""
    names = " ".join(jar.name for jar in spark_home().glob(f"jars/{artifact}-*.jar"))
    found = re.search(rf"{re.escape(artifact)}-(\d+\.\d+\.\d+)", names)
    return found[1] if found else None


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
