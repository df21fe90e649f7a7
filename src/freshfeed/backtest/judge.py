"""Asking the feed and each baseline for a page, and scoring them against the item that the user chose."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import BinaryIO

import numpy as np
import orjson

from freshfeed.backtest.history import Night
from freshfeed.backtest.scores import Scores
from freshfeed.config.streaming import TRENDING
from freshfeed.events import id_hash
from freshfeed.feed import funnel
from freshfeed.feed.gate import admitted
from freshfeed.feed.query import Query, World
from freshfeed.feed.ranking import Ranked
from freshfeed.feed.sources import Scope, trending_chart
from freshfeed.incremental.counters import OVERALL
from freshfeed.live.entries import Event
from freshfeed.live.hashing import Keys, Records, find_each
from freshfeed.live.user import UserState

RECOMMENDERS = ("feed", "formula", "nightly", TRENDING, "popular")
# Is told a request's candidates, and which of them the user chose.
OnRequest = Callable[[Ranked, Records], None]


class Judge:
    def __init__(
        self, k: int, births: Mapping[int, float], dump: BinaryIO | None, on_request: OnRequest | None = None
    ) -> None:
        self.k, self._dump, self._on_request = k, dump, on_request
        self.scores = {name: Scores(k, births) for name in RECOMMENDERS}

    def ask(self, query: Query, world: World, night: Night, event: Event) -> Ranked:
        """Returns the feed's candidates."""
        scope, needs = prepared(query, world)
        page, ranked = _page(scope, needs)
        truth, now = id_hash(event["item_id"]), query.now
        self.scores["feed"].add(page.hashes, truth, now, _sources(scope, ranked, truth) if truth in page.hashes else ())
        if self._on_request:
            self._on_request(ranked, world.items.hashes[ranked.candidates["row"]] == truth)
        untrained = _page(*prepared(query, replace(world, models={})))[0] if world.model_of(query.plan) else page
        self.scores["formula"].add(untrained.hashes, truth, now)

        # The baselines leave out the same items as the feed does.
        nightly, needs = prepared(
            replace(query, person=replace(query.person, state=UserState())), world.without_signals
        )
        nightly.gate = scope.gate
        self.scores["nightly"].add(_page(nightly, needs)[0].hashes, truth, now)
        for name, hashes in ((TRENDING, trending_chart(world, OVERALL)["item"].copy()), ("popular", night.popular)):
            self.scores[name].add(self._first_admitted(scope, hashes), truth, now)
        if self._dump:
            items = [item["item_id"] for item in page.items]
            line = {"time": event["time"], "user_id": event["device"], "item_id": event["item_id"], "items": items}
            self._dump.write(orjson.dumps(line, option=orjson.OPT_UTC_Z | orjson.OPT_APPEND_NEWLINE))
        return ranked

    def _first_admitted(self, scope: Scope, hashes: Keys) -> list[int]:
        catalogue = scope.world.items.arrays
        for some in (hashes[: 4 * self.k], hashes):
            found = some[admitted(catalogue, scope.gate, find_each(catalogue.row_of, some).astype(np.int32))]
            if len(found) >= self.k:
                break
        return list(found[: self.k].tolist())


def prepared(query: Query, world: World) -> tuple[Scope, dict[str, list[str]]]:
    scope, needs = funnel.prepare(query, world)
    for lists in (scope.lists, scope.live_lists):  # what is not in memory does not exist
        lists.supply([None] * len(lists.missing))
    return scope, needs


def _page(scope: Scope, needs: dict[str, list[str]]) -> tuple[funnel.Page, Ranked]:
    ranked = funnel.rank(scope, needs, funnel.Trace())
    return funnel.page(scope, ranked), ranked


def _sources(scope: Scope, ranked: Ranked, item: int) -> list[str]:
    candidates = ranked.candidates
    [found_by] = candidates["found_by"][scope.world.items.hashes[candidates["row"]] == item].tolist()
    return funnel.finders(scope, found_by)
