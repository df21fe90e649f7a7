"""The console's own files. They hold no data, so they need no key: a browser could not send one for them."""

from pathlib import Path

import orjson
from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from freshfeed.config.serving import Serve

STATIC = Path(__file__).parent / "static"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_HEADERS = {
    # Trusted types with no policy: the browser itself refuses to read any text as markup.
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
    "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
    "Vary": "Accept",
}


class Pages:
    def __init__(self, api: ASGIApp, config: Serve) -> None:
        self._api = api
        files = {f"/console/{path.name}": (path.read_bytes(), _TYPES[path.suffix]) for path in _static_files()}
        files["/"] = files.pop("/console/index.html")
        setup = {"demo": config.demo, "locked": config.has_key, "api_locked": bool(config.api_key)}
        files["/console/setup.json"] = orjson.dumps(setup), "application/json"
        self._files = files

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (file := self._files.get(scope.get("path", ""))) and _is_wanted(scope):
            return await Response(file[0], headers=_HEADERS, media_type=file[1])(scope, receive, send)
        return await self._api(scope, receive, send)


def _static_files() -> list[Path]:
    return [path for path in STATIC.iterdir() if path.suffix in _TYPES]


def _is_wanted(scope: Scope) -> bool:
    """`/` stays JSON for a client that does not ask for HTML."""
    is_read = scope.get("method") in ("GET", "HEAD")
    return is_read and (scope["path"] != "/" or "text/html" in Headers(scope=scope).get("accept", ""))
