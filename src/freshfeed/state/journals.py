"""Users' live state in Redis: its keys, and the three writes to it. Each may be repeated."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from freshfeed.live.user import ENTRY, FIRST_HEADER, HEADER_BYTES, LONG_JOURNAL_BYTES, UserState
from freshfeed.state.link import RedisLink, Script
from freshfeed.state.tombstones import key_of

# In place of a forgotten user's journal, for good. Every script that writes a user's keys looks for it first.
# It is blank, so that no id equals it.
FORGOTTEN = b" "
# Each script takes a user's journal and snapshot as keys, and their lifetime as the first argument.
# A journal is SET and not APPENDed to, since APPEND doubles a string's memory.
_PRELUDE = f"""
local text = redis.call('GET', KEYS[1]) or string.char({", ".join(map(str, FIRST_HEADER))})
if text == '{FORGOTTEN.decode()}' then return 0 end
local function store(journal)
    redis.call('SET', KEYS[1], journal, 'EX', ARGV[1])
    redis.call('EXPIRE', KEYS[2], ARGV[1])
    return journal
end
"""
_APPEND = Script(f"{_PRELUDE} return #store(text .. ARGV[2])")
# What others appended since the read is no conflict, unless it names one of the page's items.
_COMMIT = Script(f"""{_PRELUDE}
local known, page = ARGV[2], ARGV[3]
if string.sub(text, 1, #known) ~= known then return false end
for at = 1, #page, {ENTRY.itemsize} do
    if string.find(text, string.sub(page, at, at + 7), #known + 1, true) then return false end
end
return store(text .. page)""")
_SWAP = Script(f"""{_PRELUDE}
local known = ARGV[2]
if string.sub(text, 1, #known) ~= known then return 0 end
redis.call('SET', KEYS[2], ARGV[3])
store(ARGV[4] .. string.sub(text, #known + 1))
return 1""")


class UserKeys(NamedTuple):
    journal: str
    snapshot: str
    fields: str  # JSON: what `/v1/users` was told, by field and with each field's time
    owner: str  # who first claimed this id as an alias
    marks: str  # the stream's: the keys of the latest events
    likes: str  # and the latest positives
    devices: str  # a hash of the aliases that this id claimed first

    @classmethod
    def of(cls, prefix: str, user_id: str) -> "UserKeys":
        return cls.named(prefix, key_of(user_id))

    @classmethod
    def named(cls, prefix: str, name: str) -> "UserKeys":
        """The braces put a user's keys in one cluster slot."""
        stem = f"{prefix}u{{{name}}}"
        return cls(stem + "j", stem + "s", stem + "f", stem + "o", stem + "m", stem + "l", stem + "d")


def state_of(snapshot: bytes | None, journal: bytes | None) -> UserState:
    """A journal without its own snapshot, as after an eviction, stands alone."""
    journal = journal if journal and journal != FORGOTTEN else FIRST_HEADER
    return UserState(snapshot if snapshot and snapshot.startswith(journal[:HEADER_BYTES]) else FIRST_HEADER, journal)


class Journals:
    """Every method may raise RedisDownError."""

    def __init__(self, link: RedisLink, seconds: int) -> None:
        self._link, self.seconds = link, seconds

    async def read(self, users: Sequence[UserKeys]) -> list[UserState]:
        values = await self._link.fetch([(key, b"") for keys in users for key in (keys.snapshot, keys.journal)])
        return list(map(state_of, values[::2], values[1::2]))

    async def append(self, entries: Mapping[UserKeys, bytes]) -> list[UserKeys]:
        """Returns the users whose journal is now long."""
        calls = [(keys[:2], (self.seconds, each)) for keys, each in entries.items()]
        lengths = await self._link.run_each(_APPEND, calls)
        return [keys for keys, length in zip(entries, lengths, strict=True) if length > LONG_JOURNAL_BYTES]

    async def add(self, entries: Mapping[UserKeys, bytes], now: float) -> None:
        """Append, and fold the journals that have grown long."""
        if long := await self.append(entries):
            states = zip(long, await self.read(long), strict=True)
            await self.swap({keys: (state.journal, state.folded_up(now, self.seconds)) for keys, state in states})

    async def commit(self, keys: UserKeys, known: bytes, page: bytes) -> bytes | None:
        """Append a page to the journal that was read as `known`. Returns the new journal, or None on a conflict."""
        [journal] = await self._link.run_each(_COMMIT, [(keys[:2], (self.seconds, known, page))])
        return journal or None

    async def swap(self, states: Mapping[UserKeys, tuple[bytes, UserState]]) -> list[bool]:
        """Put a state in place of each journal that still starts as it was read, keeping what came after."""
        calls = [(keys[:2], (self.seconds, known, *state)) for keys, (known, state) in states.items()]
        return list(map(bool, await self._link.run_each(_SWAP, calls)))
