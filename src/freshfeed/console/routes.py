"""The routes behind the pages. None of them changes anything: edits go through `/v1/admin/rules`."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import orjson
from fastapi import APIRouter, FastAPI, HTTPException, Query, Response
from pydantic import BaseModel, Field
from pydantic import Json as InJson

from freshfeed.console import cards
from freshfeed.console.background import Aside, Cached
from freshfeed.console.editor_page import editor_page
from freshfeed.console.item_page import item_page, refresh_of, wanted_lists
from freshfeed.console.readings import Readings
from freshfeed.console.user_page import user_page
from freshfeed.errors import FreshfeedError
from freshfeed.events import MAX_ID_LENGTH, id_hash
from freshfeed.feed.plans import HOME
from freshfeed.serve.bodies import Body, Context, FeedBody, Id
from freshfeed.serve.guard import ADMIN, CONSOLE
from freshfeed.serve.traffic import recorded_traffic
from freshfeed.serve.worker import Worker
from freshfeed.state.shards import RedisTables
from freshfeed.supervision.servers import PROBE_SECONDS
from freshfeed.supervision.status import report

MAX_PAGE = 100


class Look(Body):
    item_id: Id | None = None
    n: int = Field(10, ge=1, le=MAX_PAGE)
    context: InJson[Context] | None = None


class Some(BaseModel):
    ids: InJson[Annotated[list[Id], Field(max_length=MAX_PAGE)]]


def add_routes(app: FastAPI, worker: Worker) -> None:
    """They are the pages' own, and no promise, so the API's description leaves them out."""
    routes, readings = APIRouter(), Readings(worker.wiring.settings, worker.wiring.redis_url)
    _add_reports(routes, worker, readings)
    _add_looks(routes, worker, readings)
    app.include_router(routes, include_in_schema=False)


def _add_reports(routes: APIRouter, worker: Worker, readings: Readings) -> None:
    wiring = worker.wiring

    def add(path: str, cached: Cached[Any]) -> None:
        @routes.get(path)
        async def answer() -> Response:
            return _json(await cached())

    add(f"{CONSOLE}status", Cached(partial(report, wiring.settings)))
    add(f"{CONSOLE}traffic", Cached(partial(recorded_traffic, wiring.folder)))
    add(f"{CONSOLE}models", Cached(readings.models))
    add(f"{CONSOLE}experiments", Cached(readings.experiments))
    # Without a key nobody learns who the users are, unless they are made up.
    add(f"{CONSOLE if wiring.settings.serve.demo == 'simulated' else ADMIN}users", Cached(readings.users))


def _add_looks(routes: APIRouter, worker: Worker, readings: Readings) -> None:
    settings, computing, reading = worker.wiring.settings, Aside(), Aside()

    @routes.get(f"{CONSOLE}choices")
    async def choices() -> Response:
        arms = [f"{name}/{arm}" for name, each in settings.experiments.items() for arm in each.arms]
        return _json({"scenes": list({HOME: None} | settings.scenes), "arms": arms})

    @routes.get(f"{CONSOLE}user")
    async def user(look: Annotated[Look, Query()]) -> Response:
        body = FeedBody(**look.model_dump(exclude={"item_id"}))
        scope, needs, is_stale = await worker.onlooker().prepared(body, worker.viewer.view(), n=look.n)
        return _json(await computing(partial(user_page, scope, needs, look.item_id)) | {"is_stale": is_stale})

    @routes.get(f"{CONSOLE}item")
    async def item(item_id: Id) -> Response:
        view, item = worker.viewer.view(), id_hash(item_id)
        if view.world.items.is_whole and not view.world.items.row(item_id):
            raise HTTPException(404, f"The item {item_id!r} is not in the catalogue.")
        nightly, live = wanted_lists(view.world, item)
        await worker.answers.fetch(nightly, live, view, worker.plans.plan(HOME, None))
        body = await computing(partial(item_page, view.world, item, nightly, live, time.time()))
        if view.live_layout:
            body["refresh"] = await refresh_of(worker.link, RedisTables(worker.store, *view.live_layout), item)
        with suppress(FreshfeedError, OSError):  # the rest is worth seeing without the lake
            async with asyncio.timeout(PROBE_SECONDS):
                body["night"] = await reading(partial(readings.night, item_id))
        return _json(body | {"item_id": item_id})

    @routes.get(f"{CONSOLE}search")
    async def search(text: Annotated[str, Query(max_length=MAX_ID_LENGTH)] = "") -> Response:
        return _json(await computing(partial(cards.search, worker.viewer.view().world.items, text)))

    @routes.get(f"{CONSOLE}cards")
    async def described(query: Annotated[Some, Query()]) -> Response:
        items = worker.viewer.view().world.items
        return _json([cards.card(items, items.row(each)) for each in query.ids])

    @routes.get(f"{ADMIN}editor")
    async def editor() -> Response:
        return _json(await computing(partial(editor_page, worker.viewer.view(), worker.plans)))


def _json(body: Any) -> Response:
    return Response(orjson.dumps(body), media_type="application/json", headers={"Cache-Control": "no-store"})
