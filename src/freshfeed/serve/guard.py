"""What every request passes before its route: origin, keys, readiness and size."""

import ipaddress
import time
from collections.abc import Callable, Collection
from hmac import compare_digest
from urllib.parse import urlsplit

from fastapi import HTTPException
from fastapi.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from freshfeed.config.serving import Serve
from freshfeed.serve import metrics

PROBES = ("/healthz", "/readyz")
INTAKE = ("/v1/events", "/v1/items", "/v1/users")
ADMIN, CONSOLE = "/v1/admin/", "/v1/console/"
HEALTH = (f"{CONSOLE}status", f"{CONSOLE}traffic")  # which may tell why the server is not ready
MAX_BODY, MAX_INTAKE_BODY = 2**20, 10 * 2**20


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


class Guard:
    def __init__(
        self, app: ASGIApp, config: Serve, admin_key: str, paths: Collection[str], is_ready: Callable[[], bool]
    ) -> None:
        self._app, self._paths, self._is_ready = app, paths, is_ready
        self._api_key = config.api_key.get_secret_value().encode() if config.api_key else None
        self._admin_key = admin_key.encode()
        # With no key set, the console's pages are as open as the feed: to this machine alone.
        self._for_admins = (ADMIN, CONSOLE) if config.has_key else (ADMIN,)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in PROBES:
            return await self._app(scope, receive, send)
        start, status, path = time.perf_counter(), 500, scope["path"]
        limit = room = MAX_INTAKE_BODY if path in INTAKE else MAX_BODY

        async def limited() -> Message:
            nonlocal room
            message = await receive()
            room -= len(message.get("body", b""))
            if room < 0:
                raise _too_large(limit)
            return message

        async def noted(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._check(scope, limit)
        except HTTPException as refusal:
            await JSONResponse({"detail": refusal.detail}, refusal.status_code, refusal.headers)(scope, receive, noted)
        else:
            await self._app(scope, limited, noted)
        finally:
            route = path if path in self._paths else "other"
            metrics.of(metrics.REQUEST_SECONDS, route, status).observe(time.perf_counter() - start)

    def _check(self, scope: Scope, limit: int) -> None:
        headers, path = dict(scope["headers"]), scope["path"]
        host = headers.get(b"host", b"localhost")
        origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site", b"none")
        if (origin and origin.partition(b"://")[2] != host) or site not in (b"none", b"same-origin"):
            raise HTTPException(403, "A web page of another origin may not call this API. Call it from your backend.")
        # Without a key, a page could point its own domain at 127.0.0.1 and so count as the same origin.
        if not self._api_key and not _names_loopback(host):
            raise HTTPException(403, "Without serve.api_key, the Host header must be localhost or a loopback address.")
        is_admins = path.startswith(self._for_admins)
        name, key = ("serve.admin_key", self._admin_key) if is_admins else ("serve.api_key", self._api_key)
        if key and not compare_digest(
            headers.get(b"x-api-key") or headers.get(b"authorization", b"").partition(b" ")[2], key
        ):
            raise HTTPException(401, f"Send {name} as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})
        if int(headers.get(b"content-length", 0)) > limit:
            raise _too_large(limit)
        if scope["method"] == "POST" and not headers.get(b"content-type", b"").lower().startswith(b"application/json"):
            raise HTTPException(415, "Send JSON, with the header `Content-Type: application/json`.")
        if path.startswith("/v1/") and not self._is_ready() and path not in HEALTH:
            raise HTTPException(503, "The server is still loading; see /readyz.", {"Retry-After": "1"})


def _names_loopback(host: bytes) -> bool:
    try:
        return host.startswith(b"127.0.0.1:") or is_loopback(urlsplit(b"//" + host).hostname.decode())  # type: ignore[union-attr]
    except (ValueError, AttributeError):
        return False


def _too_large(limit: int) -> HTTPException:
    return HTTPException(413, f"The body is larger than {limit // 2**20} MiB, the limit of this route.")
