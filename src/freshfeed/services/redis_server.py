"""The private redis-server of a home: on loopback, under a generated password, started when first needed."""

import secrets
import subprocess
import time
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import redis

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.redis_url import portable
from freshfeed.services.java import find_program
from freshfeed.services.pid_file import PidFile
from freshfeed.services.ports import listen_on
from freshfeed.store import Store

START_SECONDS, STOP_SECONDS = 300, 120


def open_store(settings: Settings) -> Store:
    """The configured Redis, or else the private one."""
    url = settings.redis.url.get_secret_value() if settings.redis.url else PrivateRedis(settings.home).start()
    return Store(portable(url), settings.redis.prefix)


def save(store: Store, settings: Settings) -> None:
    """Put the private server's data on disk now. Another server's persistence is its owner's to set."""
    while not settings.redis.url:
        try:
            store.client.save()
            return
        except redis.ResponseError as error:
            if "in progress" not in str(error):  # the server's own snapshot, which may be older than our writes
                raise
            time.sleep(0.1)


def eviction_policies(store: Store) -> set[str]:
    """Of each primary. They come from INFO, since a managed Redis forbids CONFIG."""
    client: Any = store.client
    servers = [node.redis_connection for node in client.get_primaries()] if store.is_cluster else [client]
    return {server.info("memory").get("maxmemory_policy", "") for server in servers}


def find_redis_server() -> str:
    if program := find_program("redis-server"):
        return program
    raise FreshfeedError(
        "No redis-server on PATH. Install it with `sudo apt-get install redis-server`, `brew install redis` or "
        "`micromamba install -c conda-forge redis-server`, or set redis.url (FRESHFEED_REDIS__URL) to your own."
    )


class PrivateRedis:
    def __init__(self, home: Path) -> None:
        self._folder = home / "redis"
        self._address = self._folder / "url"
        self._pid = PidFile(self._folder / "pid")

    def pid(self) -> int | None:
        return self._pid.pid()

    def url(self) -> str | None:
        """Unless the server is known to have ended. It may not answer."""
        has_ended = self._pid.path.exists() and not self.pid()
        return None if has_ended else self._last_url()

    def running(self) -> str | None:
        """The URL, if the server answers. Waits while it loads its snapshot."""
        if not (url := self.url()):
            return None
        deadline = time.monotonic() + START_SECONDS
        with redis.Redis.from_url(url, socket_timeout=START_SECONDS) as client:
            while time.monotonic() < deadline:
                try:
                    client.ping()
                except redis.BusyLoadingError:
                    time.sleep(0.01)
                except redis.RedisError:
                    return None
                else:
                    return url
        raise FreshfeedError(f"The private Redis is still loading after {START_SECONDS} s. Try again later.")

    def start(self) -> str:
        if url := self.running():
            return url
        from filelock import FileLock  # slow to import, and most calls return above

        self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(self._folder / "start.lock"):
            return self.running() or self._launch()

    def stop(self) -> bool:
        """Whether there was a server to stop. It saves its data first."""
        if self._pid.stop(STOP_SECONDS):
            return True
        if url := self.running():  # its pid file is lost
            redis.Redis.from_url(url, socket_timeout=START_SECONDS).shutdown()
        return bool(url)

    def _last_url(self) -> str | None:
        return self._address.read_text() if self._address.exists() else None

    def _launch(self) -> str:
        self._pid.stop(STOP_SECONDS)  # one that hangs
        # The last address stays if it can, so that a running API finds the server again.
        last = urlsplit(self._last_url() or "")
        with listen_on(last.port or 0) as probe:
            port = probe.getsockname()[1]
        password = last.password or secrets.token_hex(24)
        settings = ["bind 127.0.0.1", f"port {port}", f"requirepass {password}", "save 300 1", "rdbcompression no"]
        (self._folder / "redis.conf").write_text("\n".join(settings))
        # Written whole, since readers take no lock.
        draft = self._address.with_suffix(".new")
        draft.write_text(f"redis://:{password}@127.0.0.1:{port}/0")
        draft.replace(self._address)
        log = self._folder / "redis.log"
        with log.open("w") as output, self._pid.held() as pid:
            server = subprocess.Popen(
                [find_redis_server(), "redis.conf"],
                cwd=self._folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[pid.fileno()],
                start_new_session=True,
            )
            print(server.pid, file=pid)
        while server.poll() is None:
            if url := self.running():
                return url
            time.sleep(0.005)
        raise FreshfeedError(f"The private Redis did not start; {log} says why.")
