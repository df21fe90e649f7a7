"""One worker process: its connections, and its life from warming up to draining."""

import asyncio
import gc
import os
import signal
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from freshfeed.feed.plans import Plans
from freshfeed.serve import metrics, shared
from freshfeed.serve.answers import Answers
from freshfeed.serve.intake import Intake
from freshfeed.serve.load import Load
from freshfeed.serve.people import People
from freshfeed.serve.producer import Producers
from freshfeed.serve.sessions import Sessions
from freshfeed.serve.warm_up import warm_up
from freshfeed.serve.wiring import Wiring
from freshfeed.state.link import RedisLink
from freshfeed.state.user_writes import UserWrites
from freshfeed.store import Store


class Worker:
    def __init__(self, wiring: Wiring) -> None:
        settings = wiring.settings
        self.wiring, self.is_ready = wiring, False
        store, plans = Store(wiring.redis_url, settings.redis.prefix), Plans(settings)
        self.store, self.plans, self._sessions = store, plans, Sessions(plans.networks)
        self.viewer = shared.Viewer(wiring.folder, settings, plans.features.columns, self._sessions)
        self.link = RedisLink(wiring.redis_url, settings.serve.redis_timeout_ms / 1000, metrics.REDIS_FAILURES.inc)
        self._producers, self._load = Producers(wiring.log), Load(settings.serve.busy_ms / 1000)
        people = self._new_people()
        self.answers = Answers(plans, people, self.link, store, self._producers, self._load)
        users = UserWrites(self.link, people.journals, store.prefix)
        self.intake = Intake(settings, plans, self.viewer, self._producers, people, users)

    def onlooker(self) -> Answers:
        """For one look at a user. It has no copies of users, so it mends nothing in Redis and evicts none."""
        return Answers(self.plans, self._new_people(), self.link, self.store, self._producers, self._load)

    def _new_people(self) -> People:
        return People(self.link, self.store, self.wiring.settings, lambda user: user in self.viewer.view().forgotten)

    @asynccontextmanager
    async def running(self, _: object) -> AsyncIterator[None]:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(each) for each in (self._start(), self._watch_loader())]
            yield
            for task in tasks:
                task.cancel()
        await self.link.close()
        self._producers.close()

    async def _start(self) -> None:
        while not self.viewer.board[shared.READY]:
            await asyncio.sleep(0.02)
        await asyncio.to_thread(warm_up)  # from the cache that the main process has filled
        self.viewer.view()
        await asyncio.to_thread(self._sessions.settle)
        # A full collection walks every user's copy and all of Numba's objects, and would stall pages for 100 ms.
        gc.freeze()
        gc.set_threshold(700, 10, 10_000)
        self.is_ready = True
        (self.wiring.folder / f"ready-{os.getpid()}").touch()
        await self._load.watch()

    async def _watch_loader(self) -> None:
        """A worker that outlived its loader would miss every takedown."""
        while os.getppid() == self.wiring.loader_pid:
            await asyncio.sleep(0.2)
        self.is_ready = False
        signal.raise_signal(signal.SIGTERM)
