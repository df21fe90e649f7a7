"""The routes that forget a person, and that say how far the erasures have got."""

import asyncio
from collections.abc import Callable
from typing import Annotated, TypeVar

from fastapi import FastAPI, HTTPException, Query, Response

from freshfeed.config.section import Section
from freshfeed.errors import FreshfeedError
from freshfeed.serve import forgetting
from freshfeed.serve.bodies import Id
from freshfeed.serve.forgetting import Erasures, Forgotten
from freshfeed.serve.guard import ADMIN
from freshfeed.serve.intake import Intake
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.wiring import Wiring
from freshfeed.store import Store

REDIS_SECONDS = 3
T = TypeVar("T")


class ForgetBody(Section, coerce_numbers_to_str=False):
    user_id: Id


def add_erasures(app: FastAPI, wiring: Wiring, intake: Intake) -> None:
    settings, log = wiring.settings, wiring.log
    store = Store(wiring.redis_url, settings.redis.prefix, REDIS_SECONDS)

    @app.post(f"{ADMIN}forget", response_model=Forgotten)
    async def forget(body: ForgetBody) -> Response:
        """Erase a person with all their devices, for good. It is durable when this answers, and safe to send again."""
        forgotten, offset = await _beside_the_pages(lambda: forgetting.forget(settings, log, store, body.user_id))
        await intake.applied(offset)
        return Response(forgotten.model_dump_json(), media_type="application/json")

    @app.get(f"{ADMIN}erasures")
    async def erasures(user_id: Annotated[Id | None, Query(description="Unset: all.")] = None) -> Erasures:
        """Which erasures are pending, and which are done."""
        return await _beside_the_pages(lambda: forgetting.progress(LakeReader(settings), log, user_id))


async def _beside_the_pages(work: Callable[[], T]) -> T:
    try:
        return await asyncio.to_thread(work)
    except FreshfeedError as error:  # an outage, since the input has been checked
        raise HTTPException(503, str(error)) from None
