"""A worker's connections to Redis. Each call is one script and one round trip, and fails at once while Redis is down.

It uses redis-py's connections without the client and the pool around them, which took a fifth of a page's time.
"""

import asyncio
import hashlib
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import hiredis
import redis
from redis.asyncio import ConnectionPool
from redis.asyncio.connection import AbstractConnection
from redis.exceptions import NoScriptError

from freshfeed.serve import metrics
from freshfeed.serve.load import Patience

DOWN_SECONDS, WARNING_SECONDS = 1, 60
# A key, and what to read of it: b"" for a string, b"h" and a field for a hash, b"z" and a member for a sorted set.
Address = tuple[str, bytes]


class Script:
    """Lua that is safe to run twice."""

    def __init__(self, source: str) -> None:
        self.source, self.digest = source, hashlib.sha1(source.encode(), usedforsecurity=False).hexdigest()


_FETCH = Script("""
local values = {}
for at, key in ipairs(KEYS) do
    local kind, name = string.sub(ARGV[at], 1, 1), string.sub(ARGV[at], 2)
    if kind == '' then values[at] = redis.call('GET', key)
    else values[at] = redis.call(kind == 'h' and 'HGET' or 'ZSCORE', key, name) end
end
return values""")


class RedisDownError(Exception): ...


class RedisLink:
    def __init__(self, url: str, timeout: float) -> None:
        self._connect: Callable[[], AbstractConnection] = ConnectionPool.from_url(
            url, socket_timeout=None
        ).make_connection
        self._idle: list[AbstractConnection] = []
        self._timeout, self._down_until = timeout, -float("inf")

    async def fetch(self, addresses: Sequence[Address], timeout: float | None = None) -> list[bytes | None]:
        keys, reads = zip(*addresses, strict=True)
        values: list[bytes | None] = await self.run(_FETCH, keys, reads, timeout)
        return values

    async def run(
        self, script: Script, keys: Sequence[str], arguments: Sequence[Any], timeout: float | None = None
    ) -> Any:
        """A shorter `timeout` is the caller's own impatience, and says nothing of Redis."""
        if time.monotonic() < self._down_until:
            raise RedisDownError
        connection = self._idle.pop() if self._idle else self._connect()
        seconds = min(timeout or self._timeout, self._timeout)
        try:
            async with asyncio.timeout(None) as timer:
                with Patience(timer, seconds):
                    reply = await _evaluate(connection, script, (len(keys), *keys, *arguments))
        except (redis.RedisError, OSError) as error:  # which includes TimeoutError
            await connection.disconnect(nowait=True)  # its name may lead to another primary by now
            metrics.REDIS_FAILURES.inc()
            # A Redis that refuses writes, being full or a replica, may still be read.
            if not isinstance(error, redis.ResponseError) and not (
                isinstance(error, TimeoutError) and seconds < self._timeout
            ):
                self._give_up(error)
            raise RedisDownError from error
        self._idle.append(connection)
        return reply

    async def close(self) -> None:
        for connection in self._idle:
            await connection.disconnect(nowait=True)

    def _give_up(self, error: Exception) -> None:
        if time.monotonic() > self._down_until + WARNING_SECONDS:
            logging.getLogger(__name__).warning("Redis does not answer, so pages are degraded: %r", error)
        self._down_until = time.monotonic() + DOWN_SECONDS


async def _evaluate(connection: AbstractConnection, script: Script, arguments: tuple[Any, ...]) -> Any:
    async def ask(*command: str) -> Any:
        packed = hiredis.pack_command((*command, *arguments))  # type: ignore[arg-type]
        await connection.send_packed_command(packed, check_health=False)
        return await connection.read_response()

    try:
        return await ask("EVALSHA", script.digest)
    except (NoScriptError, redis.ConnectionError):  # a restart empties the script cache and breaks idle connections
        return await ask("EVAL", script.source)
