"""`doctor` and `jars`: the set-up of this machine."""

import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated

import redis
import typer

from freshfeed.cli.shell import AsJson, print_json, print_table, spark_for, step
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.events import KINDS
from freshfeed.s3.options import is_on_s3
from freshfeed.services.redis_server import PrivateRedis, eviction_policies, find_redis_server, open_store


def doctor(context: typer.Context, as_json: AsJson = False) -> None:
    """Check Java, the jars, Redis, Kafka, the lake and each input, and say how to mend what is wrong."""
    settings = context.obj.settings
    results = {name: _attempt(partial(check, settings)) for name, check in _CHECKS.items()}
    if is_on_s3(settings):
        results["storage"] = _attempt(partial(_storage, settings))
    if all(results[name][0] for name in ("java", "jars", "storage") if name in results):
        results["lake"] = _attempt(partial(_lake, settings))
        results |= {f"input {name}": _attempt(partial(_input, settings, name)) for name in settings.inputs}
    if as_json:
        print_json({name: {"ok": ok, "detail": detail} for name, (ok, detail) in results.items()})
    else:
        print_table(
            ("check", "state", ""), [(name, "ok" if ok else "FAILED", detail) for name, (ok, detail) in results.items()]
        )
    raise typer.Exit(0 if all(ok for ok, _ in results.values()) else 1)


def jars(
    context: typer.Context,
    broker: Annotated[bool, typer.Option("--broker", help="Those of the private Kafka broker instead.")] = False,
) -> None:
    """Fetch Spark's Delta, Kafka and S3 jars if need be, and print their paths for `spark-submit --jars`."""
    from freshfeed.services.jars import ensure_broker_jars, spark_jars

    settings = context.obj.settings
    with step("fetching jars"):
        paths = ensure_broker_jars(settings.jars) if broker else spark_jars(settings)
    print(",".join(map(str, paths)))


def _attempt(check: Callable[[], str]) -> tuple[bool, str]:
    try:
        return True, check()
    except (FreshfeedError, OSError) as error:
        return False, str(error)


def _home(settings: Settings) -> str:
    try:
        settings.home.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=settings.home).close()
    except OSError as error:
        raise FreshfeedError(
            f"Cannot write to {settings.home} ({error.strerror}). Choose another with --home."
        ) from None
    return str(settings.home)


def _java(settings: Settings) -> str:
    from freshfeed.services.java import find_java

    java = find_java()
    return f"version {java.version} in {java.home}"


def _jars(settings: Settings) -> str:
    from freshfeed.services.jars import spark_jars

    return _intact(partial(spark_jars, settings))


def _intact(ensure: Callable[[], list[Path]]) -> str:
    import zipfile

    with step("fetching jars"):
        paths = ensure()
    if damaged := [str(path) for path in paths if not zipfile.is_zipfile(path)]:
        raise FreshfeedError(f"Damaged: {', '.join(damaged)}. Delete what is damaged, and it is fetched again.")
    return f"{len(paths)} in {paths[0].parent}"


def _redis(settings: Settings) -> str:
    if not settings.redis.url and not PrivateRedis(settings.home).running():
        return f"{find_redis_server()} starts when a command needs it"
    try:
        store = open_store(settings)
        store.client.set(f"{store.prefix}doctor", 1, ex=1)
        live, policies = store.live(), eviction_policies(store)
    except redis.RedisError as error:
        raise FreshfeedError(f"{error} Check that redis.url names a running primary, with its password.") from None
    if policy := next((each for each in policies if each.startswith("allkeys")), None):
        raise FreshfeedError(f"The policy {policy} can evict part of a version. Set maxmemory-policy to noeviction.")
    return f"version {live.version} is live" if live else "answers; nothing is published yet"


def _kafka(settings: Settings) -> str:
    from freshfeed.eventlog import TIMEOUT_SECONDS
    from freshfeed.services.jars import ensure_broker_jars
    from freshfeed.services.kafka_server import PrivateKafka, open_log

    log = open_log(settings) if settings.kafka.servers else PrivateKafka(settings).running()
    if not log:
        jars = _intact(partial(ensure_broker_jars, settings.jars))
        return f"a private broker starts when a command needs it; its jars: {jars}"
    log.ensure_topics(TIMEOUT_SECONDS)
    return f"{log.client['bootstrap.servers']} has the topics {log.prefix}*"


def _storage(settings: Settings) -> str:
    """With the two clients that are not Spark's. Spark would retry an endpoint that is wrong for minutes."""
    from freshfeed.lake_format import PUBLISHED
    from freshfeed.s3.lock import checked_store
    from freshfeed.serve.lake_reader import LakeReader

    checked_store(settings)
    LakeReader(settings).open(PUBLISHED)
    return f"{settings.lake_url} can be read and written, and keeps the locks that writers share"


def _lake(settings: Settings) -> str:
    with spark_for(settings) as spark:
        from freshfeed.lake import RECORDS, Lake

        lake = Lake(spark, settings)
        return f"{settings.lake_url}: " + ", ".join(
            f"{lake.read(table).count():,} {name}" for name, table in RECORDS.items()
        )


def _input(settings: Settings, name: str) -> str:
    with spark_for(settings) as spark:
        from freshfeed.batch.bridge import PREVIEW_SIZE, Bridge
        from freshfeed.ingest.tables import read_input

        config = settings.inputs[name]
        if config.topic:
            if not (newest := Bridge(spark, settings, name).preview()).rows:
                return f"{config.topic} can be read; its last {PREVIEW_SIZE} records per partition give no rows"
            newest.require_a_good_row()
            return f"the end of {config.topic} gives {newest.rows - newest.rejected:,} valid rows of {newest.rows:,}"
        return "gives " + ", ".join(read_input(spark, name, config, KINDS[config.kind], settings.feedback.weights)[1])


_CHECKS = {"home": _home, "java": _java, "jars": _jars, "redis": _redis, "kafka": _kafka}
