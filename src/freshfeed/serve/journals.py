"""Users' live state in Redis: its keys, and the three writes to it. Each may be repeated."""

import base64
import hashlib
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from freshfeed.live.user import ENTRY, FIRST_HEADER, HEADER_BYTES, MAX_JOURNAL, UserState
from freshfeed.serve.redis_link import RedisLink, Script

# Each script takes a journal and a snapshot per user as keys, and ARGV[1] and ARGV[2] as below.
# A journal is SET and not APPENDed to, since APPEND doubles a string's memory.
_PRELUDE = """
local seconds, first_header = ARGV[1], ARGV[2]
local function journal(user) return redis.call('GET', KEYS[2 * user - 1]) or first_header end
local function store(user, text)
    redis.call('SET', KEYS[2 * user - 1], text, 'EX', seconds)
    redis.call('EXPIRE', KEYS[2 * user], seconds)
end
"""
_APPEND = Script(f"""{_PRELUDE}
local long = {{}}
for user = 1, #KEYS / 2 do
    local text = journal(user) .. ARGV[2 + user]
    store(user, text)
    if #text > {HEADER_BYTES + MAX_JOURNAL * ENTRY.itemsize} then long[#long + 1] = user - 1 end
end
return long""")
# What others appended since the read is no conflict, unless it names one of the page's items.
_COMMIT = Script(f"""{_PRELUDE}
local text, known, page = journal(1), ARGV[3], ARGV[4]
if string.sub(text, 1, #known) ~= known then return false end
for at = 1, #page, {ENTRY.itemsize} do
    if string.find(text, string.sub(page, at, at + 7), #known + 1, true) then return false end
end
store(1, text .. page)
return text .. page""")
_SWAP = Script(f"""{_PRELUDE}
local swapped = {{}}
for user = 1, #KEYS / 2 do
    local text, known = journal(user), ARGV[3 * user]
    swapped[user] = string.sub(text, 1, #known) == known and 1 or 0
    if swapped[user] == 1 then
        redis.call('SET', KEYS[2 * user], ARGV[3 * user + 1], 'EX', seconds)
        store(user, ARGV[3 * user + 2] .. string.sub(text, #known + 1))
    end
end
return swapped""")


class UserKeys(NamedTuple):
    journal: str
    snapshot: str
    fields: str  # JSON: what `/v1/users` was told, by field and with each field's time
    owner: str  # who first claimed this id as an alias

    @classmethod
    def of(cls, prefix: str, user_id: str) -> "UserKeys":
        """A digest keeps keys short and the id out of them. The braces put a user's keys in one cluster slot."""
        digest = base64.urlsafe_b64encode(hashlib.blake2b(user_id.encode(), digest_size=12).digest()).decode()
        stem = f"{prefix}u{{{digest}}}"
        return cls(stem + "j", stem + "s", stem + "f", stem + "o")


def state_of(snapshot: bytes | None, journal: bytes | None) -> UserState:
    """A journal without its own snapshot, as after an eviction, stands alone."""
    journal = journal or FIRST_HEADER
    return UserState(snapshot if snapshot and snapshot.startswith(journal[:HEADER_BYTES]) else FIRST_HEADER, journal)


class Journals:
    def __init__(self, link: RedisLink, seconds: int) -> None:
        self._link, self.seconds = link, seconds

    async def read(self, users: Sequence[UserKeys]) -> list[UserState]:
        values = await self._link.fetch([(key, b"") for keys in users for key in (keys.snapshot, keys.journal)])
        return list(map(state_of, values[::2], values[1::2]))

    async def append(self, entries: Mapping[UserKeys, bytes]) -> list[UserKeys]:
        """Returns the users whose journal is now long."""
        users = list(entries)
        long = await self._link.run(_APPEND, _keys(users), [self.seconds, FIRST_HEADER, *entries.values()])
        return [users[at] for at in long]

    async def commit(self, keys: UserKeys, known: bytes, page: bytes) -> bytes | None:
        """Append a page to the journal that was read as `known`. Returns the new journal, or None on a conflict."""
        journal: bytes | None = await self._link.run(_COMMIT, keys[:2], [self.seconds, FIRST_HEADER, known, page])
        return journal or None

    async def swap(self, states: Mapping[UserKeys, tuple[bytes, UserState]]) -> list[bool]:
        """Put a state in place of each journal that still starts as it was read, keeping what came after."""
        arguments = chain.from_iterable((known, *state) for known, state in states.values())
        return list(
            map(bool, await self._link.run(_SWAP, _keys(list(states)), [self.seconds, FIRST_HEADER, *arguments]))
        )


def _keys(users: Sequence[UserKeys]) -> list[str]:
    return [key for keys in users for key in keys[:2]]
