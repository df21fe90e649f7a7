"""The routes that answer with items: the I/O around the funnel."""

import asyncio
import os
import time
from contextlib import nullcontext, suppress
from typing import Any, NamedTuple

import numpy as np
from cachetools import TTLCache
from fastapi import HTTPException

from freshfeed.config.feed import NETWORKS
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.events import id_hash
from freshfeed.feed import funnel, related
from freshfeed.feed.funnel import Json, Page, Trace
from freshfeed.feed.plans import Plan, Plans
from freshfeed.feed.query import Query
from freshfeed.feed.ranking import Ranked
from freshfeed.feed.sources import Scope
from freshfeed.incremental.tables import LISTS
from freshfeed.live.entries import served_entries
from freshfeed.live.hot_lists import Lists
from freshfeed.live.person import Person
from freshfeed.models.forest import Floats
from freshfeed.serve import cursor as cursors
from freshfeed.serve import metrics
from freshfeed.serve.bodies import FeedBody, RankBody, SimilarQuery
from freshfeed.serve.cursor import MAX_SHOWN, Cursor
from freshfeed.serve.load import Load
from freshfeed.serve.page_log import count_page, features_record, record_of
from freshfeed.serve.people import People
from freshfeed.serve.producer import Producers
from freshfeed.serve.shared import View
from freshfeed.state.link import RedisDownError, RedisLink
from freshfeed.state.shards import RedisTables
from freshfeed.store import Shelf, Store

ATTEMPTS = 50  # each conflict means that another page of the same user went through
RANKINGS, RANKING_SECONDS = 600, 300  # each takes about 80 KB
_LISTS_SHARE_OF_DEADLINE = 2 / 3
_ANONYMOUS = Person()


class _Ranking(NamedTuple):
    """Kept for a cursor's next page, which reuses it if nothing in `basis` has changed."""

    basis: tuple[Any, ...]
    ranked: Ranked
    time: float


class Answers:
    def __init__(
        self, plans: Plans, people: People, link: RedisLink, store: Store, producers: Producers, load: Load
    ) -> None:
        self._plans, self._people, self._link, self._store = plans, people, link, store
        self._producers, self._load = producers, load
        self._rankings: TTLCache[str, _Ranking] = TTLCache(RANKINGS, RANKING_SECONDS)

    async def feed(self, body: FeedBody, view: View) -> Json:
        cursor, body = cursors.decode(body)
        if body.exclude:
            cursor = cursor.without(list(map(id_hash, body.exclude)))
        trace = Trace()
        async with self._people.lock(body.user_id) if body.user_id else nullcontext():
            for _ in range(ATTEMPTS):
                query, is_stale = await self._query(
                    body,
                    view,
                    n=body.n,
                    categories=body.categories,
                    excluded=cursor.shown,
                    offset=cursor.offset,
                    tail=cursor.tail,
                    width=self._load.width,
                )
                trace.done("user")
                page, ranking = await self._page(query, view, cursor, body.explain, trace)
                if body.dry_run or not query.person.ids or not page.hashes:
                    break
                entries = served_entries(page.hashes, query.now, query.plan.feed.lapse_seconds)
                try:
                    if await self._people.commit(query.person, entries, query.now):
                        break
                except RedisDownError:
                    self._people.remember(query.person.ids[-1], entries, query.now)
                    is_stale = True
                    break
                metrics.CONFLICTS.inc()
            else:
                raise HTTPException(429, "Too many requests for this user at once. Send fewer.")
        trace.done("commit")
        answer = _answer(query, view, page.items, page.is_fallback, is_stale or bool(trace.skipped))
        name = os.urandom(16).hex()
        following = cursor.after(name, page.hashes)
        if len(page.hashes) == body.n and len(following.shown) < MAX_SHOWN:
            answer["cursor"] = cursors.encode(following, body)
            if not answer["degraded"]:
                self._rankings[name] = ranking
        if body.explain:
            answer["explain"] = _explained(trace, query, ranking.ranked)
        if not body.dry_run:
            self._log(answer, name, "feed", query, view, page.features)
            asyncio.get_running_loop().call_soon(count_page, answer, trace, query)
        return answer

    async def rank(self, body: RankBody, view: View) -> Json:
        scope, needs, is_stale = await self.prepared(body, view)
        query, trace = scope.query, Trace()
        page = related.ordered(scope, needs, body.item_ids, trace)
        answer = _answer(query, view, page.items, page.is_fallback, is_stale or bool(trace.skipped))
        if not body.dry_run:
            self._log(answer, os.urandom(16).hex(), "rank", query, view, page.features)
        return answer

    async def similar(self, body: SimilarQuery, view: View) -> Json:
        world, anchor = view.world, np.array([id_hash(body.item_id)])
        if body.list and body.list not in (known := [*world.list_weights, *world.settings.stream.lists]):
            raise FreshfeedError(f"No list named {body.list!r} is published. There are: {', '.join(known)}.")
        query, is_stale = await self._query(body, view, n=body.n, excluded=anchor)
        nightly, live = related.want_neighbours(world, anchor, body.list)
        await self.fetch(nightly, live, view, query.plan)
        items = related.similar(query, world, body.item_id, nightly, live)
        if not items and world.items.is_whole and not world.items.row(body.item_id):
            raise HTTPException(404, f"The item {body.item_id!r} is not in the catalogue.")
        is_fallback = not any(item["source"] != related.SHARED_LABELS for item in items)
        answer = _answer(query, view, items, is_fallback, is_stale or bool(nightly.missing or live.missing))
        answer["versions"] = view.versions  # no model had a part in it
        self._log(answer, os.urandom(16).hex(), "similar", query, view)
        return answer

    async def prepared(
        self, body: FeedBody | RankBody, view: View, **more: Any
    ) -> tuple[Scope, dict[str, list[str]], bool]:
        """All that the funnel needs, and whether the user's state may be stale."""
        query, is_stale = await self._query(body, view, categories=body.categories, **more)
        scope, needs = funnel.prepare(query, view.world)
        await self.fetch(scope.lists, scope.live_lists, view, query.plan)
        return scope, needs, is_stale

    async def _query(self, body: FeedBody | RankBody | SimilarQuery, view: View, **more: Any) -> tuple[Query, bool]:
        """And whether the user's state may be stale."""
        person, is_stale, now = _ANONYMOUS, False, time.time()
        if body.user_id:
            person, is_stale = await self._people.read(body.user_id, view.versions.get("lists"), now)
        plan = self._plans.plan(body.scene, body.user_id if person.ids else None, body.arm)  # the forgotten have no id
        if plan.feed.scorer in NETWORKS and not isinstance(body, SimilarQuery):
            plan = self._affordable(plan, view)
        if body.arm:
            more["forced"] = self._plans.forced(body.arm)
        return Query(
            person, plan, now, scene=body.scene, filter=body.filter or {}, context=body.context or {}, **more
        ), is_stale

    def _affordable(self, plan: Plan, view: View) -> Plan:
        """Settled once for a request, so that its answer names the scorer that ranked it."""
        if not (model := view.world.model_of(plan)):
            return plan
        if model.ranker.serving(network := plan.feed.scorer) != network:
            reason = "gate"
        elif self._load.width < 1:
            reason = "load"
        elif not model.ranker.networks[network].is_open:
            reason = "opening"
        else:
            return plan
        metrics.of(metrics.NETWORK_FALLBACKS, network, reason).inc()
        return plan.cheaper

    async def _page(
        self, query: Query, view: View, cursor: Cursor, explain: bool, trace: Trace
    ) -> tuple[Page, _Ranking]:
        scope, needs = funnel.prepare(query, view.world)
        trace.done("profile")
        basis = (
            view.numbers,
            id(query.plan),
            query.scene,
            query.categories,
            query.filter,
            query.context,
            query.person.cells,
            scope.profile.digest,
        )
        ranking = self._rankings.pop(cursor.name, None) if cursor.name and not explain else None
        if ranking and ranking.basis == basis and query.now < ranking.time + RANKING_SECONDS:
            ranking = ranking._replace(ranked=funnel.still_admitted(scope, ranking.ranked))
        else:
            ranking = None
        if not ranking or len(ranking.ranked.scores) < 2 * query.n:
            start, seconds = time.perf_counter(), query.plan.feed.deadline_ms / 1000
            await self.fetch(scope.lists, scope.live_lists, view, query.plan)
            # A wait behind other requests is no fault of the sources in memory, which keep their share.
            trace.deadline = max(start + seconds, time.perf_counter() + seconds * (1 - _LISTS_SHARE_OF_DEADLINE))
            trace.done("lists")
            ranking = _Ranking(basis, funnel.rank(scope, needs, trace), query.now)
        page = funnel.page(scope, ranking.ranked, explain)
        trace.done("display")
        return page, ranking

    async def fetch(self, nightly: Lists, live: Lists, view: View, plan: Plan) -> None:
        """The lists that are not in memory, in one round trip. What does not come in time stays missing."""
        if not (version := view.versions.get("lists")):
            nightly.supply([None] * len(nightly.missing))
        addresses = [self._store.address(str(version), Shelf.LISTS, field) for field in nightly.missing]
        first_live = len(addresses)
        if live.missing and view.live_layout:
            tables, fields = RedisTables(self._store, *view.live_layout), (each.split(":") for each in live.missing)
            addresses += [tables.address(LISTS + name, int(anchor)) for name, anchor in fields]
        metrics.of(metrics.LIST_LOOK_UPS, "memory").inc(nightly.look_ups + live.look_ups - len(addresses))
        if addresses:
            metrics.of(metrics.LIST_LOOK_UPS, "redis").inc(len(addresses))
            seconds = plan.feed.deadline_ms / 1000 * _LISTS_SHARE_OF_DEADLINE
            with suppress(RedisDownError):
                values = await self._link.fetch([(key, b"h" + field) for key, field in addresses], seconds)
                nightly.supply(values[:first_live])
                live.supply(values[first_live:])

    def _log(
        self, answer: Json, request_id: str, route: str, query: Query, view: View, features: Floats | None = None
    ) -> None:
        """The records are made after the answer has been written."""

        def send() -> None:
            self._producers.log_page(Topic.SERVED, record_of(answer, route, query))
            if features is not None and (
                record := features_record(answer, features, query, view.world.settings.samples)
            ):
                self._producers.log_page(Topic.FEATURES, record)

        answer["request_id"] = request_id
        asyncio.get_running_loop().call_soon(send)


def _answer(query: Query, view: View, items: list[Json], is_fallback: bool, is_degraded: bool) -> Json:
    model = view.world.model_of(query.plan)
    return {
        "request_id": None,
        "items": items,
        "cursor": None,
        "fallback": is_fallback,
        "degraded": is_degraded,
        "arms": query.plan.arms,
        "versions": view.versions | model.versions | {"scorer": query.plan.feed.scorer} if model else view.versions,
    }


def _explained(trace: Trace, query: Query, ranked: Ranked) -> Json:
    milliseconds = {stage: round(1000 * seconds, 3) for stage, seconds in trace.seconds.items()}
    counts = {"recalled": trace.recalled, "skipped": trace.skipped, "ranked": len(ranked.scores)}
    return counts | {"milliseconds": milliseconds, "width": query.width}
