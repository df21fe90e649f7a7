"""Whether the API and the stream do their work, beyond having a process."""

import time
from collections.abc import Callable
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

import redis

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.backlog import Backlog, Unread
from freshfeed.state.progress import LIVE_TOPICS, REBUILDING, read_progress
from freshfeed.store import Store
from freshfeed.supervision.health import WELL, Health, failing, waiting
from freshfeed.supervision.lag import archived
from freshfeed.supervision.servers import PROBE_SECONDS, Servers


def check_api(url: str, outage: Callable[[], str | None]) -> Health:
    """An API that is ready stays so without Redis and Kafka, but it may need them to get there."""
    parts = urlsplit(url)
    host = parts.hostname or "0.0.0.0"
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    try:
        with closing(HTTPConnection(host, parts.port, timeout=PROBE_SECONDS)) as connection:
            connection.request("GET", "/readyz")
            status = connection.getresponse().status
    except (OSError, HTTPException):
        return failing("does not answer.")
    if status == 200:
        return WELL
    return waiting(f"waits for {name}.") if (name := outage()) else failing("is not ready.")


def is_rebuilding(store: Store) -> bool:
    return bool(store.client.exists(store.prefix + REBUILDING))


class StreamCheck:
    """It must finish batches, and both of its queries must take the records that wait for them."""

    def __init__(self, settings: Settings, servers: Servers, is_night: Callable[[], bool]) -> None:
        self._servers, self._lake, self._is_night = servers, LakeReader(settings), is_night
        self._archive_seconds = settings.kafka.archive_seconds + settings.watchdog.start_seconds
        self._batch_time = 0.0
        # They outlive a restart, so that a stream which is stuck in the same place again is never taken for well.
        self._live, self._archive = _Standstill(), _Standstill()

    def __call__(self, started: float) -> Health:
        try:
            health = self._look(started)
        except (redis.RedisError, FreshfeedError) as error:
            health = failing(f"cannot be checked. {error}")
        if health.state == "failing" and (name := self._servers.outage()):
            health = waiting(f"waits for {name}.")
        if health.state == "waiting":
            self._archive = _Standstill()
        return health

    def _look(self, started: float) -> Health:
        store = self._servers.store()
        if is_rebuilding(store):
            return waiting("is rebuilding Redis.")
        progress = read_progress(store)
        if not progress or progress.time <= max(started, self._batch_time):
            return failing("finishes no batch.")
        self._batch_time = progress.time
        backlog = Backlog(self._servers.log(), PROBE_SECONDS)
        if self._live.seconds(backlog.unread(progress.done, LIVE_TOPICS)):
            return failing("leaves records unread.")
        # `nightly` holds the archive up while it imports.
        unarchived = {} if self._is_night() else backlog.unread(archived(self._lake), Topic)
        return failing("archives nothing.") if self._archive.seconds(unarchived) > self._archive_seconds else WELL


class _Standstill:
    def __init__(self) -> None:
        self._unread: Unread = {}
        self._since = 0.0

    def seconds(self, unread: Unread) -> float:
        """For how long a reader has taken none of the records that were waiting for it."""
        if self._unread and all(at in unread and unread[at].start == old.start for at, old in self._unread.items()):
            return time.monotonic() - self._since
        self._unread, self._since = unread, time.monotonic()
        return 0
