"""The Spark session of the `freshfeed` command, and the settings that any session needs for Delta."""

import os
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from pyspark.errors import PySparkRuntimeError
from pyspark.logger import PySparkLogger
from pyspark.sql import SparkSession

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.services.jars import spark_home, spark_jars
from freshfeed.services.java import find_java

DELTA = {
    "spark.sql.extensions": "io.delta.sql.DeltaSparkSessionExtension",
    "spark.sql.catalog.spark_catalog": "org.apache.spark.sql.delta.catalog.DeltaCatalog",
}
MAX_LOG_BYTES = 10_000_000
_JVM_OPTIONS = (
    "-XX:+IgnoreUnrecognizedVMOptions",
    "-XX:+UseParallelGC",
    "-XX:+UseTransparentHugePages",
    "-XX:InitialRAMPercentage=8",
    "-XX:MetaspaceSize=512m",
    "-XX:-DontCompileHugeMethods",  # validation generates one, which takes five times as long when interpreted
    # With its default inlining, the optimising compiler takes over a quarter of a short run's CPU time.
    "-XX:MaxInlineLevel=6",
    "-XX:FreqInlineSize=100",
    "-XX:InlineSmallCode=600",
    "-XX:LoopUnrollLimit=0",
    "-XX:-DoEscapeAnalysis",
)
_QUICK_COMPILER = ("-XX:TieredStopAtLevel=1", "-XX:ReservedCodeCacheSize=240m")


def spark_log(settings: Settings) -> Path:
    return settings.home / "logs" / "spark.log"


def start_spark(settings: Settings, brief: bool = False) -> SparkSession:
    """Start Spark with Delta. All that the JVM and its Python workers print goes to the home's log.

    A `brief` session has too little work for the optimising compiler to pay for itself, and does without it.
    """
    java = find_java()
    jars = [str(jar) for jar in spark_jars(settings)]
    # The pyspark of this environment is the one that the jars match, whatever else is installed.
    os.environ |= {"SPARK_HOME": str(spark_home()), "JAVA_HOME": java.home}
    for name in ("DataFrameQueryContextLogger", "SQLQueryContextLogger"):  # they print the trace of every error
        PySparkLogger.getLogger(name).disabled = True
    options: dict[str, str | bool] = {
        **DELTA,
        "spark.master": settings.spark.master,
        "spark.app.name": "freshfeed",
        "spark.driver.memory": settings.spark.memory,
        "spark.driver.extraClassPath": os.pathsep.join(jars),
        "spark.sql.session.timeZone": "UTC",
        "spark.sql.warehouse.dir": str(settings.home / "warehouse"),
        "spark.python.sql.dataFrameDebugging.enabled": False,  # several calls into the JVM per column expression
        "spark.sql.icu.caseMappings.enabled": False,  # its tables are slow to build, at the first lower()
        "spark.sql.parquet.outputTimestampType": "TIMESTAMP_MICROS",
        "spark.ui.enabled": False,
        "spark.ui.showConsoleProgress": False,
    }
    if settings.spark.master.startswith("local"):
        os.environ["PYSPARK_PYTHON"] = sys.executable
        options |= _one_machine(settings.spark.master, brief)
    else:
        options["spark.jars"] = ",".join(jars)
    log = spark_log(settings)
    try:
        with _output_to(log):
            spark = SparkSession.builder.config(map={**options, **settings.spark.conf}).getOrCreate()
    except PySparkRuntimeError:
        raise FreshfeedError(f"Spark did not start; {log} says why. Try `freshfeed doctor`.") from None
    check_is_shared(spark, settings)
    return spark


def submitted_session(settings: Settings, name: str, conf: dict[str, str]) -> SparkSession:
    """The session of a launcher. Its master, resources and jars are spark-submit's."""
    # The JVM interprets a longer generated method, such as validation's, at a fifth of the speed.
    options = {**DELTA, "spark.sql.codegen.hugeMethodLimit": "8000", **conf}
    spark = (
        SparkSession.builder.appName(f"freshfeed {name}").config(map={**options, **settings.spark.conf}).getOrCreate()
    )
    check_is_shared(spark, settings)
    return spark


def is_local(spark: SparkSession) -> bool:
    return str(spark.conf.get("spark.master", "")).startswith("local")


def check_is_shared(spark: SparkSession, settings: Settings, *more: str) -> None:
    """On a cluster, nothing may be left on the driver's disk or loopback: executors miss it, and it goes with it."""
    if is_local(spark):
        return
    values = {
        "lake.url": settings.lake.url,
        "redis.url": settings.redis.url,
        "kafka.servers": settings.kafka.servers,
        "mlflow.url": settings.mlflow.url,
    }
    if unset := [name for name in ("lake.url", "redis.url", *more) if not values[name]]:
        raise FreshfeedError(
            f"On a cluster, set {' and '.join(unset)} to what all machines reach. The default is this machine's own."
        )


def logged_cause(error: Exception, settings: Settings) -> str:
    """Write a Spark failure to the log, and return the line that says most."""
    trace = "".join(traceback.format_exception(error))
    with spark_log(settings).open("a", encoding="utf-8") as log:
        log.write(trace)
    if "OutOfMemoryError" in trace:
        return f"It ran out of memory. Raise spark.memory above {settings.spark.memory}."
    return cause_of(error)


def cause_of(error: Exception) -> str:
    causes = re.findall(r"^(?:Caused by|): (.+)|^(\w+Error: .+)", str(error), re.MULTILINE)
    line = "".join(causes[-1]) if causes else str(error).strip().partition("\n")[0]
    return line[:500] or type(error).__name__


def _one_machine(master: str, brief: bool) -> dict[str, str | bool]:
    """Spark's defaults suit a cluster. These cut the fixed cost of each query, which is most of a laptop's run."""
    threads = master.removeprefix("local").strip("[]").split(",")[0] or "1"
    cores = int(threads) if threads.isdigit() else os.cpu_count() or 1
    return {
        "spark.driver.host": "127.0.0.1",
        "spark.driver.bindAddress": "127.0.0.1",
        "spark.driver.extraJavaOptions": " ".join([*_JVM_OPTIONS, *(_QUICK_COMPILER if brief else ())]),
        "spark.sql.shuffle.partitions": str(cores),
        # Spark merges these again while they are small.
        "spark.sql.adaptive.coalescePartitions.initialPartitionNum": str(8 * cores),
        "spark.sql.adaptive.autoBroadcastJoinThreshold": "64m",  # here a broadcast crosses no network
        "spark.buffer.pageSize": "2m",
        "spark.shuffle.compress": False,
        "spark.sql.artifact.isolation.enabled": False,  # else tasks fetch each generated class through RPC
        "spark.databricks.delta.snapshotPartitions": "1",
    }


@contextmanager
def _output_to(log: Path) -> Iterator[None]:
    """Processes that start inside keep the log as their output; pyspark offers no other way to set it."""
    log.parent.mkdir(parents=True, exist_ok=True)
    full = log.exists() and log.stat().st_size > MAX_LOG_BYTES
    saved = {stream: os.dup(stream) for stream in (1, 2)}
    with log.open("w" if full else "a") as output:
        try:
            for stream in saved:
                os.dup2(output.fileno(), stream)
            yield
        finally:
            for stream, original in saved.items():
                os.dup2(original, stream)
                os.close(original)
