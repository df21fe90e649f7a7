"""Playing events in order of time. Just before a sampled one, it asks for a page to score or to learn from."""

import math
from collections import deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from freshfeed.backtest.history import Day, Night
from freshfeed.backtest.judge import Judge, prepared
from freshfeed.backtest.readers import Readers
from freshfeed.backtest.site import Site
from freshfeed.backtest.teacher import Teacher
from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.feed import funnel
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query, World
from freshfeed.live.entries import Event, entries_of, weighed
from freshfeed.live.person import NO_PAST, Person
from freshfeed.live.user import UserState

# One in this many samples is taken without live signals, so that the model also ranks where no stream runs.
_BARE = 10
_PAGE = 10


class Pace(NamedTuple):
    lag: float  # seconds for which the shared signals lag, at least
    step: float  # and for how much longer they may, when no page is scored
    scored_from: float


class Player:
    def __init__(
        self, settings: Settings, site: Site, people: Collection[str], pace: Pace, judge: Judge | None
    ) -> None:
        """`people` are those who will be asked for."""
        self._settings, self._site, self._people, self._pace, self._judge = settings, site, people, pace, judge
        self._plans = Plans(settings)
        self.teacher = Teacher(settings, self._plans.features.columns)
        # A page sees its user's events at once. A logged impression sees them after the lag, as a row's outcome may
        # bear the time of its impression.
        self._readers, self._lagging = Readers(settings.seen.days), Readers(settings.seen.days)
        self._night: Night | None = None
        self._unshared: deque[tuple[float, Event]] = deque()
        self._unread: deque[tuple[float, str, bytes]] = deque()
        self._shared = -math.inf

    def play_day(self, day: Day) -> None:
        """No event counts for its own instant."""
        site, lag = self._site, self._pace.lag
        if day.night or not self._night:
            self._night = day.night
            site.wake(day.night, day.midnight)
        if day.labels is not None:
            self.teacher.expect(day.labels)
        for now, together in _instants(day.events):
            site.publish_items(now)
            for event in together:
                if event["is_asked"] or event["is_taught"]:
                    self._before(event, now)
            for event in together:
                self._unshared.append((now, event))
                if event["user_id"] in self._people:
                    self._remember(event, now)
            if len(self._unshared) > self._settings.stream.batch_size and self._unshared[0][0] < now - 2 * lag:
                self._share(now - lag)
        self._share(day.midnight + 86_400 - lag - 1e-6)

    def _remember(self, event: Event, now: float) -> None:
        entries = entries_of(event, self._site.world.items, self._site.feedback, now)
        self._readers.add(event["user_id"], entries)
        self._unread.append((now, event["user_id"], entries))
        if event["type"] in ("follow", "block"):
            self._site.block(event)

    def _share(self, until: float) -> None:
        batch, self._shared = [], until
        while self._unshared and self._unshared[0][0] <= until:
            batch.append(self._unshared.popleft()[1])
        if batch:
            self._site.step(batch, until)

    def _before(self, event: Event, now: float) -> None:
        site, until, is_impression = self._site, now - self._pace.lag, event["type"] == "impression"
        if not is_impression and not weighed(event, site.world.items, site.feedback)[1] > 0:
            return
        if event["is_asked"] or until >= self._shared + self._pace.step:
            self._share(until)
        while self._unread and self._unread[0][0] <= until:
            self._lagging.add(*self._unread.popleft()[1:])
        self.teacher.advance(now)
        world, truth = replace(site.world, models=self.teacher.models), id_hash(event["item_id"])
        is_bare = event["key"] % _BARE == 0 and (now < self._pace.scored_from or not is_impression)
        if is_impression and event["is_taught"]:
            self._add_impression(event, now, world.without_signals if is_bare else world)
            return
        query, ranked = self._query(event, self._readers.state(event["user_id"], now, truth), now), None
        if self._judge and self._night and event["is_asked"]:
            ranked = self._judge.ask(replace(query, n=self._judge.k), world, self._night, event)
        if event["is_taught"]:
            if is_bare or not ranked or (self._judge and self._judge.k != _PAGE):
                ranked = funnel.rank(*prepared(query, world.without_signals if is_bare else world), funnel.Trace())
            for chosen in np.flatnonzero(world.items.hashes[ranked.candidates["row"]] == truth).tolist():
                self.teacher.add_request(ranked, chosen, now)

    def _add_impression(self, event: Event, now: float, world: World) -> None:
        query = self._query(event, self._lagging.state(event["user_id"], now), now)
        rows = np.array([world.items.row(event["item_id"])])
        _, [features] = funnel.given_features(*prepared(query, world), rows, funnel.Trace())
        self.teacher.add_impression(f"{event['key']}/{event['device']}", features, now >= self._pace.scored_from)

    def _query(self, event: Event, state: UserState, now: float) -> Query:
        user_id, scenes = event["user_id"], self._settings.scenes
        scene = event["scene"] if "scene" in event and (not scenes or event["scene"] in scenes) else HOME
        past = self._night.pasts.get(user_id, NO_PAST) if self._night else NO_PAST
        person = Person(tuple(dict.fromkeys([event["device"], user_id])), state, past)
        return Query(
            person, self._plans.plan(scene, event["device"]), now, _PAGE, scene, context=event.get("context", {})
        )


def _instants(events: pa.Table) -> Iterator[tuple[float, list[dict[str, Any]]]]:
    """The events of each instant, as the API's intake types them."""
    last, together = None, []  # type: int | None, list[dict[str, Any]]
    for batch in events.to_batches(50_000):
        names = batch.schema.names
        for row in zip(*(column.to_pylist() for column in batch.columns), strict=True):
            event = {name: value for name, value in zip(names, row, strict=False) if value is not None}
            micros, event["time"] = event["time"], datetime.fromtimestamp(event["time"] / 1e6, UTC)
            if "context" in event:
                event["context"] = dict(event["context"])
            if micros != last and last is not None:
                yield last / 1e6, together
                together = []
            last = micros
            together.append(event)
    if last is not None:
        yield last / 1e6, together
