"""What the driver tells each task, and the connections that an executor's process keeps between tasks."""

import asyncio
from dataclasses import dataclass, field
from functools import cache, cached_property

from freshfeed.config import Settings
from freshfeed.feed.plans import Plans
from freshfeed.incremental.trail import Stamp
from freshfeed.state.link import RedisLink
from freshfeed.state.shards import RedisTables
from freshfeed.store import Store

REDIS_SECONDS = 60


@dataclass(frozen=True)
class Job:
    settings: Settings  # with the night's `min_rating`
    redis_url: str = field(repr=False)
    version: str  # whose shelves are read
    epoch: str
    batch: int
    clock: float
    is_rebuild: bool
    is_held: bool  # by a rollback, whose bad day is in the live lists too

    @property
    def stamp(self) -> Stamp:
        return Stamp(int(self.epoch, 16), self.batch)

    @cached_property
    def plans(self) -> Plans:
        return _plans(self.settings.model_dump_json(include={"feed", "scenes", "experiments"}), self.settings)

    @property
    def store(self) -> Store:
        return _store(self.redis_url, self.settings.redis.prefix)

    @property
    def tables(self) -> RedisTables:
        return RedisTables(self.store, self.epoch, self.settings.stream.shards)

    @property
    def link(self) -> RedisLink:
        """For coroutines that `event_loop()` runs."""
        return _link(self.redis_url)

    def shards_of(self, task: int, tasks: int) -> list[int]:
        return list(range(task, self.settings.stream.shards, tasks))


event_loop, _store = cache(asyncio.new_event_loop), cache(Store)


@cache
def _link(url: str) -> RedisLink:
    return RedisLink(url, REDIS_SECONDS)


_built_plans: dict[str, Plans] = {}


def _plans(config: str, settings: Settings) -> Plans:
    """Many arms take seconds to build, and each task has its own copy of the settings."""
    if config not in _built_plans:
        _built_plans[config] = Plans(settings)
    return _built_plans[config]
