"""A worker's connection to Redis. Each call is one script and one round trip, and fails at once while Redis is down."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

import redis
import redis.asyncio
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff

from freshfeed.serve import metrics

DOWN_SECONDS = 1
MAX_CONNECTIONS = 2000
# A key, and what to read of it: b"" for a string, b"h" and a field for a hash, b"z" and a member for a sorted set.
Address = tuple[str, bytes]
_FETCH = """
local values = {}
for at, key in ipairs(KEYS) do
    local kind, name = string.sub(ARGV[at], 1, 1), string.sub(ARGV[at], 2)
    if kind == '' then values[at] = redis.call('GET', key)
    else values[at] = redis.call(kind == 'h' and 'HGET' or 'ZSCORE', key, name) end
end
return values"""


class RedisDownError(Exception): ...


class RedisLink:
    def __init__(self, url: str, timeout: float) -> None:
        # One retry gets past a connection that a restart has broken. Every script may run twice.
        retry = Retry(NoBackoff(), 1, supported_errors=(redis.ConnectionError,))
        self.client = redis.asyncio.Redis.from_url(
            url, retry=retry, max_connections=MAX_CONNECTIONS, socket_timeout=None
        )
        self._timeout, self._down_until = timeout, 0.0
        self._fetch = self.script(_FETCH)

    def script(self, source: str) -> Any:
        return self.client.register_script(source)

    async def fetch(self, addresses: Sequence[Address], timeout: float | None = None) -> list[bytes | None]:
        keys, reads = zip(*addresses, strict=True)
        return list(await self.run(self._fetch, keys, reads, timeout))

    async def run(
        self, script: Any, keys: Sequence[str], arguments: Sequence[Any], timeout: float | None = None
    ) -> Any:
        """A shorter `timeout` is the caller's own impatience, and says nothing of Redis."""
        if time.monotonic() < self._down_until:
            raise RedisDownError
        try:
            async with asyncio.timeout(min(timeout or self._timeout, self._timeout)):
                return await script(keys, arguments)
        except (redis.RedisError, OSError) as error:  # which includes TimeoutError
            metrics.REDIS_FAILURES.inc()
            is_impatience = isinstance(error, TimeoutError) and (timeout or self._timeout) < self._timeout
            # A Redis that refuses writes, being full or a replica, may still be read.
            if not is_impatience and not isinstance(error, redis.ResponseError):
                if time.monotonic() > self._down_until + 60 * DOWN_SECONDS:
                    logging.getLogger(__name__).warning("Redis does not answer, so pages are degraded: %r", error)
                self._down_until = time.monotonic() + DOWN_SECONDS
            raise RedisDownError from error
