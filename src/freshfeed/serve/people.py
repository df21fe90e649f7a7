"""Reading and changing users, through a worker's versioned copies of those it met lately.

A copy spares Redis the large parts, which seldom change; stands in while Redis is down; and gives back what a
failover lost.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from weakref import WeakValueDictionary

import orjson
from cachetools import TTLCache

from freshfeed.config import Settings
from freshfeed.live.cells import Cells, merged
from freshfeed.live.person import NO_PAST, Past, Person
from freshfeed.live.user import DAY, UserState
from freshfeed.serve import metrics
from freshfeed.state.journals import FORGOTTEN, Journals, UserKeys, state_of
from freshfeed.state.link import Address, RedisDownError, RedisLink
from freshfeed.store import Shelf, Store

COPY_SECONDS = 1800

_COPY_OVERHEAD = 2000
_SHELVES = (Shelf.ALIASES, Shelf.HISTORIES, Shelf.OVERFLOWS, Shelf.PEOPLE)


@dataclass(slots=True)
class Copy:
    keys: UserKeys
    state: UserState = field(default_factory=UserState)
    cells: Cells = field(default_factory=dict)
    version: str | None = None  # that `owner` and `past` were read from
    owner: str | None = None
    past: Past = NO_PAST
    is_cut_off: bool = False  # the last read failed, so `state` is not what Redis holds

    @property
    def size(self) -> int:
        past = self.past
        return (
            _COPY_OVERHEAD
            + sum(map(len, self.state))
            + past.history.nbytes
            + past.overflow.nbytes
            + 16 * len(past.shares)
        )


class _ForgottenError(Exception): ...


class People:
    def __init__(
        self, link: RedisLink, store: Store, settings: Settings, is_forgotten: Callable[[str], bool] = lambda _: False
    ) -> None:
        """`is_forgotten` answers from memory, for when Redis is down or has lost its marks."""
        self._link, self._store, self._is_forgotten = link, store, is_forgotten
        self.journals = Journals(link, int(settings.seen.days * DAY))
        room = settings.serve.user_copies_mb * 2**20
        self._copies: TTLCache[str, Copy] = TTLCache(room, COPY_SECONDS, getsizeof=lambda copy: copy.size)
        self._locks: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()

    def keys(self, user_id: str) -> UserKeys:
        return UserKeys.of(self._store.prefix, user_id)

    def lock(self, user_id: str) -> asyncio.Lock:
        """Within a worker, a user's pages take turns instead of conflicting."""
        return self._locks.setdefault(user_id, asyncio.Lock())

    async def read(self, user_id: str, version: str | None, now: float) -> tuple[Person, bool]:
        """The person behind an id, and whether some of it may be missing or stale. A forgotten one is anonymous."""
        try:
            copy, is_stale = await self._refreshed(user_id, version, now)
            person = Person((user_id,), copy.state, copy.past, copy.cells)
            if not (owner := copy.owner):
                return person, is_stale
            copy, is_stale = await self._refreshed(owner, version, now)
        except _ForgottenError as error:
            for each in (user_id, *error.args):
                self._copies.pop(each, None)
            return Person(), False
        return Person((user_id, owner), copy.state, copy.past, copy.cells, person.attributes), is_stale

    async def commit(self, person: Person, page: bytes, now: float) -> bool:
        """Record a page, unless it conflicts with one that came since `person` was read. Raises RedisDownError."""
        user_id = person.ids[-1]
        copy = self._copy(user_id)
        if copy.is_cut_off:
            raise RedisDownError
        if not (journal := await self.journals.commit(copy.keys, person.state.journal, page)):
            return False
        copy.state = UserState(person.state.snapshot, journal)
        if copy.state.is_long:
            with suppress(RedisDownError):
                folded = copy.state.folded_up(now, self.journals.seconds)
                if await self.journals.swap({copy.keys: (journal, folded)}) == [True]:
                    copy.state = folded
        self._keep(user_id, copy)
        return True

    async def owners(self, user_ids: Sequence[str], version: str | None) -> dict[str, str]:
        """Of those that are aliases. While Redis is down, of those that this worker knows."""
        try:
            found = await self._link.fetch(
                [self._address(version, Shelf.ALIASES, each) for each in user_ids if version]
            )
            return {user_id: owner.decode() for user_id, owner in zip(user_ids, found, strict=False) if owner}
        except RedisDownError:
            return {each: copy.owner for each in user_ids if (copy := self._copies.get(each)) and copy.owner}

    async def add(self, entries: Mapping[str, bytes], now: float) -> bool:
        """Append to these users' journals. False if Redis missed some, which then wait in this worker's copies."""
        try:
            await self.journals.add({self.keys(user_id): each for user_id, each in entries.items()}, now)
            is_stored = True
        except RedisDownError:
            is_stored = False
        for user_id, each in entries.items():
            if not is_stored or user_id in self._copies:
                self.remember(user_id, each, now, is_stored)
        return is_stored

    def remember(self, user_id: str, entries: bytes, now: float, is_stored: bool = False) -> None:
        """Add to the copy alone. The next read hands Redis what it lacks."""
        copy = self._copy(user_id)
        copy.state = copy.state.with_entries(entries)
        # Folding here makes the copy look newer than Redis, so it is a last resort against growth.
        if len(copy.state.news) > 2000:
            if is_stored:
                del self._copies[user_id]
                return
            copy.state = copy.state.folded_up(now, self.journals.seconds)
        self._keep(user_id, copy)

    def learn(self, user_id: str, cells: Cells) -> None:
        """New fields, for the case that Redis is down at the user's next request."""
        if copy := self._copies.get(user_id):
            copy.cells = merged(copy.cells, cells)

    async def _refreshed(self, user_id: str, version: str | None, now: float) -> tuple[Copy, bool]:
        if self._is_forgotten(user_id):
            raise _ForgottenError(user_id)
        copy, is_stale = self._copy(user_id), False
        keys, held = copy.keys, copy.state
        addresses: list[Address] = [(keys.journal, b""), (keys.fields, b"")]
        if wants_snapshot := not held.folded:
            addresses.append((keys.snapshot, b""))
        if wants_past := bool(version) and copy.version != version:
            addresses.append((self._store.versions_key, b"z" + str(version).encode()))
            addresses += [self._address(str(version), shelf, user_id) for shelf in _SHELVES]
        try:
            journal, fields, *more = await self._link.fetch(addresses)
            if journal == FORGOTTEN:
                raise _ForgottenError(user_id)
            stored = state_of(more.pop(0) if wants_snapshot else held.snapshot, journal)
            if stored.folded and not stored.snapshot.startswith(stored.header):
                [stored] = await self.journals.read([keys])
            if wants_past and not (is_stale := more[0] in (None, b"0")):  # else Redis lacks it, or is refilling
                copy.version, copy.owner, copy.past = version, more[1].decode() if more[1] else None, Past.of(*more[2:])
            copy.cells = merged(copy.cells, orjson.loads(fields)) if fields else copy.cells
            copy.state = stored if stored.journal.startswith(held.journal) else await self._mended(copy, stored, now)
            copy.is_cut_off = False
        except RedisDownError:
            is_stale = copy.is_cut_off = True
        self._keep(user_id, copy)
        return copy, is_stale

    async def _mended(self, copy: Copy, stored: UserState, now: float) -> UserState:
        """Redis holds something else than the copy plus later entries: another worker folded it, or it lost writes."""
        held = copy.state
        if held.folded > stored.folded:
            ahead = held.with_entries(held.lacks(stored.entries, now))
            if await self.journals.swap({copy.keys: (stored.journal, ahead)}) == [True]:
                metrics.USERS_MENDED.inc()
            return ahead
        if lost := stored.lacks(held.news, now):
            await self.journals.append({copy.keys: lost})
            metrics.USERS_MENDED.inc()
        return stored.with_entries(lost)

    def _address(self, version: str, shelf: Shelf, user_id: str) -> Address:
        key, name = self._store.address(version, shelf, user_id)
        return key, b"h" + name

    def _copy(self, user_id: str) -> Copy:
        return self._copies.get(user_id) or Copy(self.keys(user_id))

    def _keep(self, user_id: str, copy: Copy) -> None:
        with suppress(ValueError):  # larger than all the room
            self._copies[user_id] = copy
