"""The archive and the imports write to the same tables, so they take turns."""

from contextlib import AbstractContextManager, nullcontext

from filelock import FileLock

from freshfeed.config import Settings
from freshfeed.eventlog import TIMEOUT_SECONDS
from freshfeed.services.kafka_server import has_log, open_log


def turn(settings: Settings) -> AbstractContextManager[object]:
    """Kafka holds the lock when it is shared, since the writers may then be on several machines."""
    if settings.kafka.servers:
        return open_log(settings).turn("archive", TIMEOUT_SECONDS)
    return FileLock(settings.home / "archive.lock") if has_log(settings) else nullcontext()
