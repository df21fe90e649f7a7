"""The routes."""

from collections.abc import Awaitable, Callable, Coroutine
from importlib.metadata import version
from typing import Annotated, Any, get_type_hints

import orjson
from fastapi import FastAPI, HTTPException, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import ValidationError
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from freshfeed.config.section import problems
from freshfeed.errors import FreshfeedError
from freshfeed.events import EVENTS, ITEMS, USERS, Kind
from freshfeed.feed.rules import Edit
from freshfeed.live.records import json_schema
from freshfeed.serve import metrics
from freshfeed.serve.bodies import Answer, FeedBody, RankBody, Receipt, Removal, RuleBody, SimilarQuery
from freshfeed.serve.erasure_routes import add_erasures
from freshfeed.serve.gauges import Gauges
from freshfeed.serve.guard import ADMIN, Guard
from freshfeed.serve.intake import MAX_RECORDS
from freshfeed.serve.producer import KafkaDownError
from freshfeed.serve.wiring import Wiring
from freshfeed.serve.worker import Worker

_REFUSAL = {
    "description": "`detail` names the cause.",
    "content": {"application/json": {"schema": {"type": "object", "properties": {"detail": {"type": "string"}}}}},
}


class _Route(APIRoute):
    """Has pydantic read a `body` straight from its bytes. That is quicker than FastAPI's way, and limits nesting."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        if not (model := get_type_hints(self.endpoint).get("body")):
            return super().get_route_handler()

        async def handle(request: Request) -> Response:
            try:
                body = model.model_validate_json(await request.body())
            except ValidationError as error:
                raise RequestValidationError(error.errors()) from None
            response: Response = await self.endpoint(body)
            return response

        return handle


def create_api(wiring: Wiring, add_more: Callable[[FastAPI, Worker], None]) -> ASGIApp:
    worker = Worker(wiring)
    # Without the pages that show the description, since they load scripts from other hosts.
    app = FastAPI(
        title="Freshfeed",
        version=version("freshfeed"),
        docs_url=None,
        redoc_url=None,
        redirect_slashes=False,
        lifespan=worker.running,
        responses={"4XX": _REFUSAL, 503: _REFUSAL},
    )
    app.router.route_class = _Route
    for add in (_add_answers, _add_probes, _add_intake, _add_admin, add_more):
        add(app, worker)
    add_erasures(app, wiring, worker.intake)
    _add_metrics(app, Gauges(wiring.settings, wiring.folder))
    for error in (FreshfeedError, RequestValidationError, KafkaDownError, ClientDisconnect):
        app.add_exception_handler(error, _refuse)
    description = app.openapi()
    description["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    description["security"] = [{"key": []}]
    return Guard(app, wiring.settings.serve, wiring.admin_key, set(description["paths"]), lambda: worker.is_ready)


def _add_answers(app: FastAPI, worker: Worker) -> None:
    @app.post("/v1/feed", response_model=Answer)
    async def feed(body: FeedBody) -> Response:
        """A page of the user's feed. Its items count as recommended today."""
        return _json(await worker.answers.feed(body, worker.viewer.view()))

    @app.post("/v1/rank", response_model=Answer)
    async def rank(body: RankBody) -> Response:
        """Order the caller's candidates for the user. Seen items stay; forbidden ones are left out."""
        return _json(await worker.answers.rank(body, worker.viewer.view()))

    @app.get("/v1/similar", response_model=Answer)
    async def similar(query: Annotated[SimilarQuery, Query()]) -> Response:
        """An item's neighbours, less what the user saw."""
        return _json(await worker.answers.similar(query, worker.viewer.view()))


def _add_intake(app: FastAPI, worker: Worker) -> None:
    def add(kind: Kind, take: Callable[[bytes], Awaitable[Any]]) -> None:
        one = json_schema(kind)
        schema = {"anyOf": [one, {"type": "array", "items": one, "maxItems": MAX_RECORDS}]}
        body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}

        @app.post(f"/v1/{kind.name}", name=kind.name, response_model=Receipt, openapi_extra=body)
        async def intake(request: Request) -> Response:
            """One record or an array. They are durable when this answers, and safe to send again."""
            return _json(await take(await request.body()))

    add(EVENTS, worker.intake.events)
    add(ITEMS, worker.intake.items)
    add(USERS, worker.intake.users)


def _add_admin(app: FastAPI, worker: Worker) -> None:
    @app.get(f"{ADMIN}rules")
    async def rules() -> list[Edit]:
        """The edit that made each standing rule, oldest first."""
        return list(worker.viewer.view().rules.values())

    @app.post(f"{ADMIN}rules", response_model=Edit)
    async def put_rule(body: RuleBody) -> Response:
        """Pin, boost or ban, add an item to a pool, or turn a source off."""
        return _json((await worker.intake.put_rule(body)).model_dump(mode="json"))

    @app.delete(f"{ADMIN}rules")
    async def remove_rule(removal: Annotated[Removal, Query()]) -> Edit:
        """Remove a rule."""
        return await worker.intake.remove_rule(removal)

    @app.get(f"{ADMIN}edits")
    async def edits() -> list[Edit]:
        """The latest 1,000 changes to the rules, oldest first. The table `edits` has all."""
        return worker.viewer.view().edits


def _add_probes(app: FastAPI, worker: Worker) -> None:
    @app.get("/healthz", openapi_extra={"security": []})
    async def healthz() -> Response:
        """200 as soon as a worker answers."""
        return _json({"status": "ok"})

    @app.get("/readyz", openapi_extra={"security": []})
    async def readyz() -> Response:
        """503 until the catalogue is loaded, the changes since are applied, and the kernels are compiled."""
        if not worker.is_ready:
            raise HTTPException(503, "Loading the catalogue and the changes in Kafka, and compiling kernels.")
        view = worker.viewer.view()
        return _json({"status": "ready", "items": len(view.world.items), "versions": view.versions})

    @app.get("/")
    async def index() -> Response:
        """The name and the version; or the console, for a client that asks for HTML."""
        return _json({"name": app.title, "version": app.version, "openapi": app.openapi_url})


def _add_metrics(app: FastAPI, gauges: Gauges) -> None:
    @app.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        """The metrics of all workers, for Prometheus."""
        return Response(metrics.exposition() + gauges.exposition(), media_type=CONTENT_TYPE_LATEST)


def _json(body: Any, status: int = 200) -> Response:
    return Response(orjson.dumps(body), status, media_type="application/json")


async def _refuse(_: Request, error: Exception) -> Response:
    if isinstance(error, KafkaDownError):
        return _json({"detail": f"Kafka did not take the records ({error}). Send them again later."}, 503)
    detail = problems(error.errors())[:2000] if isinstance(error, RequestValidationError) else str(error)
    return _json({"detail": detail}, 422)
