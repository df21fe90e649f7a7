"""A lock that is kept in the lake's bucket, so that all who can write to the lake share it.

It is one small object, which only conditional writes change. The holder keeps rewriting it. Whoever has watched it
stay the same for `LAPSE_SECONDS` may take it, so no two clocks are ever compared.
"""

import json
import os
import secrets
import socket
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

from obstore.exceptions import AlreadyExistsError, BaseError, PreconditionError
from obstore.store import S3Store

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.s3.options import cause_without_secrets, s3_options

LAPSE_SECONDS = 60.0
FOLDER = "_locks"
_POLL_SECONDS, _QUIET_SECONDS = 0.2, 10
_REQUEST = timedelta(seconds=8)  # with its retries, well under half of the lapse
_STORE_OPTIONS = (
    *("access_key_id", "secret_access_key", "session_token", "region", "endpoint", "virtual_hosted_style_request"),
    *("server_side_encryption", "sse_kms_key_id"),
)
_stores: dict[str, S3Store] = {}  # those that have passed the check
_thread = threading.local()
_released: dict[tuple[str, str], float] = {}


@contextmanager
def bucket_lock(settings: Settings, name: str, on_loss: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Waits for as long as another holds it. A thread may take it again.

    If it cannot be renewed, `on_loss` is called, again and again, well before another may take it.
    """
    held: set[tuple[str, str]] = vars(_thread).setdefault("held", set())
    if (key := (settings.lake_url, name)) in held:
        yield
        return
    lock, over = _Lock(checked_store(settings), name), threading.Event()
    # Those who wait get a look first. Else an archive with a backlog would keep them out.
    time.sleep(max(0, _released.get(key, 0) + 2 * _POLL_SECONDS - time.monotonic()))
    with _explained(settings):
        lock.take()
    keeper = threading.Thread(target=lock.keep, args=[over, on_loss], daemon=True)
    keeper.start()
    held.add(key)
    try:
        yield
    finally:
        held.remove(key)
        over.set()
        keeper.join()
        lock.release()
        _released[key] = time.monotonic()
        if lock.is_lost:  # which is also the cause of whatever `on_loss` has made fail
            raise FreshfeedError(
                f"The lock {settings.lake_url}/{FOLDER}/{name} could not be renewed, so the write may not have "
                "happened. Run it again when the storage answers."
            )


def checked_store(settings: Settings) -> S3Store:
    """The folder of the locks. Some stores take a conditional write and ignore its condition, so they are tried."""
    options = s3_options(settings)
    if (key := json.dumps([settings.lake_url, options])) not in _stores:
        with _explained(settings):
            store = _open(f"{settings.lake_url}/{FOLDER}", options)
            store.put("probe", b"probe")
            if _put(store, "probe", b"probe", None) or _put(store, "probe", b"probe", f'"{"0" * 32}"'):
                raise FreshfeedError(
                    f"The storage of {settings.lake_url} ignores conditional writes (If-None-Match and If-Match), "
                    "so nothing can keep two drivers from overwriting each other's commits. Upgrade it, or give "
                    "lake.url another place."
                )
        _stores[key] = store
    return _stores[key]


class _State(NamedTuple):
    tag: str | None = None
    holder: str | None = None
    nonce: str = ""


class _Lock:
    def __init__(self, store: S3Store, name: str) -> None:
        self._store, self._name = store, name
        self._us = f"{socket.gethostname()}, process {os.getpid()} ({secrets.token_hex(8)})"
        self._tag: str | None = None
        self._watched = _State()  # as it has been `_since`
        self._renewed = self._since = 0.0
        self.is_lost = False

    def take(self) -> None:
        began = answered = time.monotonic()
        has_told = False
        while True:
            try:
                if self._try_to_take():
                    return
                answered = time.monotonic()
            except (BaseError, OSError):  # the client does not repeat a conditional write that timed out
                if time.monotonic() > answered + LAPSE_SECONDS / 2:
                    raise
            if (holder := self._watched.holder) and not has_told and time.monotonic() > began + _QUIET_SECONDS:
                print(f"Waiting for the lock {self._name}, which is held by {holder}.", file=sys.stderr)
                has_told = True
            time.sleep(_POLL_SECONDS)

    def keep(self, over: threading.Event, on_loss: Callable[[], object]) -> None:
        while not self.is_lost and not over.wait(LAPSE_SECONDS / 12):
            try:
                self.is_lost = not self._rewrite(self._us)
            except (BaseError, OSError):
                self.is_lost = time.monotonic() > self._renewed + LAPSE_SECONDS / 2
        while self.is_lost and not over.is_set():
            on_loss()
            over.wait(_POLL_SECONDS)

    def release(self) -> None:
        may_have_lapsed = time.monotonic() > self._renewed + LAPSE_SECONDS  # if this process was stopped
        with suppress(BaseError, OSError):  # it lapses by itself
            if not self.is_lost:
                self.is_lost = not self._rewrite(None) and may_have_lapsed

    def _try_to_take(self) -> bool:
        asked, found = time.monotonic(), self._read()
        if found != self._watched:
            self._watched, self._since = found, time.monotonic()
        is_free = found.holder in (None, self._us) or asked > self._since + LAPSE_SECONDS
        return is_free and self._write(self._us, found.tag)

    def _rewrite(self, holder: str | None) -> bool:
        """False if it is another's by now. Our tag is stale if a write has timed out, and yet gone through."""
        if self._write(holder, self._tag):
            return True
        return (found := self._read()).holder == self._us and self._write(holder, found.tag)

    def _read(self) -> _State:
        try:
            found = self._store.get(self._name)
        except FileNotFoundError:
            return _State()
        return _State(found.meta["e_tag"], **json.loads(bytes(found.bytes())))

    def _write(self, holder: str | None, over: str | None) -> bool:
        began, nonce = time.monotonic(), secrets.token_hex(8)  # a tag may be a hash of the content
        tag = _put(self._store, self._name, json.dumps({"holder": holder, "nonce": nonce}).encode(), over)
        if not tag and (found := self._read()).nonce == nonce:  # its answer was lost, and the retry refused
            tag = found.tag
        if tag:
            self._tag, self._renewed = tag, began
        return bool(tag)


def _put(store: S3Store, name: str, body: bytes, tag: str | None) -> str | None:
    """The new tag, if the object still had this one; or, without one, if there was no object."""
    try:
        return store.put(name, body, mode={"e_tag": tag} if tag else "create")["e_tag"]
    except (AlreadyExistsError, PreconditionError):
        return None


def _open(url: str, options: dict[str, str]) -> S3Store:
    config: Any = {name: options[name] for name in _STORE_OPTIONS if name in options}
    client: Any = {"timeout": _REQUEST} | ({"allow_http": options["allow_http"]} if "allow_http" in options else {})
    if "certificate_path" in options:
        client["root_certificate"] = Path(options["certificate_path"]).read_bytes()
    retries: Any = {"max_retries": 5, "retry_timeout": _REQUEST}
    return S3Store.from_url(url, config=config, client_options=client, retry_config=retries)


@contextmanager
def _explained(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (BaseError, OSError, ValueError) as error:
        raise FreshfeedError(
            f"Cannot write to {settings.lake_url}: {cause_without_secrets(error, settings)}. "
            "Check lake.url and lake.storage."
        ) from None
