"""The audience as a client of the real API."""

import time
from collections import Counter
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

import orjson
from pydantic import SecretStr

from freshfeed.demo.audience import Audience, Event
from freshfeed.errors import FreshfeedError

SCENE = "simulated"  # of all the audience's pages and events
# Pages a second. The first ones come faster, so that a result and a model need no long wait.
RUSH_PACE, RUSH_PAGES, PACE = 40, 6000, 5
MAX_PAGES = 20_000  # about 50 minutes. All that the audience does is stored, so this bounds the disk and the memory
PAGES_PER_UPLOAD = 25
_TIMEOUT_SECONDS, _STEP_SECONDS = 10, 1


class UnavailableError(FreshfeedError):
    """The API may answer later."""


class Client:
    def __init__(self, url: str, key: SecretStr | None = None) -> None:
        self._address = urlsplit(url).netloc
        self._headers = {"Content-Type": "application/json"} | ({"X-API-Key": key.get_secret_value()} if key else {})

    def post(self, route: str, body: Any) -> Any:
        try:
            with closing(HTTPConnection(self._address, timeout=_TIMEOUT_SECONDS)) as connection:
                connection.request("POST", f"/v1/{route}", orjson.dumps(body), self._headers)
                response = connection.getresponse()
                content = response.read()
        except (OSError, HTTPException) as error:
            raise UnavailableError(f"The API does not answer: {error}.") from None
        if response.status != 200:
            kind = UnavailableError if response.status >= 500 else FreshfeedError
            raise kind(f"/v1/{route} answered {response.status}: {content[:300].decode(errors='replace')}")
        return orjson.loads(content)


class Driver:
    def __init__(self, audience: Audience, client: Client, max_pages: int = MAX_PAGES) -> None:
        self._audience, self._client, self._max_pages = audience, client, max_pages
        self._unsent: dict[str, list[Event]] = {"items": [], "events": []}
        self.pages = self.uploads = 0
        self.events: Counter[str] = Counter()
        self.versions: dict[str, Any] = {}  # of the latest page that a model ranked

    @property
    def has_left(self) -> bool:
        return self.pages >= self._max_pages and not any(self._unsent.values())

    def step(self) -> None:
        """A second's visits, or as many as fit in it. After an UnavailableError, the next step sends what is left."""
        self._send()
        deadline, pace = time.monotonic() + _STEP_SECONDS, RUSH_PACE if self.pages < RUSH_PAGES else PACE
        for _ in range(min(pace, self._max_pages - self.pages)):
            self._visit()
            if time.monotonic() > deadline:
                break
        self._send()

    def _visit(self) -> None:
        audience, viewer = self._audience, self._audience.next_viewer()
        page = self._client.post("feed", {"user_id": viewer.user_id, "scene": SCENE})
        events = audience.react(viewer, [item["item_id"] for item in page["items"]], time.time())
        self._unsent["events"] += [event | {"request_id": page["request_id"], "scene": SCENE} for event in events]
        self.events.update(event["type"] for event in events)
        self.versions = page["versions"] if page["versions"].get("model") else self.versions
        self.pages += 1
        if self.pages % PAGES_PER_UPLOAD == 0:
            self._unsent["items"].append(audience.catalogue.upload(time.time()).record())
            self.uploads += 1

    def _send(self) -> None:
        for route, records in self._unsent.items():
            if records and (rejected := self._client.post(route, records)["rejected"]):
                raise FreshfeedError(f"The API rejected {len(rejected)} of the audience's {route}: {rejected[0]}")
            records.clear()
