"""Applying writes to users in Redis: fields merge by time, and a new alias hands its recent activity to its owner."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Literal

import orjson

from freshfeed.live.cells import Cells, cells_of, merged
from freshfeed.live.records import Record, in_seconds
from freshfeed.live.user import IMPRESSION
from freshfeed.state.journals import FORGOTTEN, Journals, UserKeys
from freshfeed.state.link import RedisLink, Script

OWN, _SHARED = b"own", b"shared"  # of a user's device: whether anyone else has claimed it
RELEASE = "if redis.call('GET', KEYS[1]) == ARGV[1] then redis.call('DEL', KEYS[1]) end"
_RELEASE = Script(RELEASE)
# These take the user's journal as their second key, and return the mark of one who is forgotten.
_UNLESS_FORGOTTEN = f"if redis.call('GET', KEYS[2]) == '{FORGOTTEN.decode()}' then return '{FORGOTTEN.decode()}' end"
_NOTE_DEVICE = Script(f"""{_UNLESS_FORGOTTEN}
redis.call(ARGV[3] == '{OWN.decode()}' and 'HSETNX' or 'HSET', KEYS[1], ARGV[2], ARGV[3])
redis.call('EXPIRE', KEYS[1], ARGV[1])""")
# Sets the key if it still holds what was read of it, and returns what it holds afterwards.
_EXCHANGE = Script(f"""{_UNLESS_FORGOTTEN}
local value = redis.call('GET', KEYS[1]) or ''
if value ~= ARGV[2] then return value end
redis.call('SET', KEYS[1], ARGV[3], 'EX', ARGV[1])
return ARGV[3]""")


class UserWrites:
    """Every method may raise RedisDownError."""

    def __init__(self, link: RedisLink, journals: Journals, prefix: str) -> None:
        self._link, self._journals, self._prefix = link, journals, prefix

    async def stored(self, user_ids: Sequence[str]) -> dict[str, bytes]:
        values = await self._link.fetch([(self._keys(each).fields, b"") for each in user_ids])
        return {user_id: value or b"" for user_id, value in zip(user_ids, values, strict=True)}

    async def merge(self, records: list[Record], stored: dict[str, bytes]) -> dict[str, Cells]:
        """`stored` is what was read of these users before. Returns their fields as they are afterwards."""
        writes: dict[str, Cells] = {}
        for record in map(in_seconds, records):
            cells = cells_of({name: record.get(name) for name in ("attributes", "interests")}, {}, record["updated_at"])
            writes[record["user_id"]] = merged(writes.get(record["user_id"], {}), cells)
        results: dict[str, Cells] = {}
        while writes:
            results |= {user_id: merged(cells_in(stored[user_id]), cells) for user_id, cells in writes.items()}
            wanted = {user_id: orjson.dumps(results[user_id]) for user_id in writes}
            values = await self._exchange("fields", [(each, stored[each], wanted[each]) for each in writes])
            stored = dict(zip(writes, values, strict=True))
            writes = {each: cells for each, cells in writes.items() if stored[each] not in (wanted[each], FORGOTTEN)}
        return results

    async def claim(self, records: list[Record]) -> dict[str, bytes]:
        """The entries that each user gains from their aliases.

        Only the first who claims a device does, since a shared one holds other people's activity.
        """
        claims = [(alias, record["user_id"]) for record in records for alias in record.get("aliases", ())]
        owners = await self._exchange("owner", [(alias, b"", claimant.encode()) for alias, claimant in claims])
        firsts = [(*claim, owner.decode()) for claim, owner in zip(claims, owners, strict=True) if owner != FORGOTTEN]
        await self._note_devices(firsts)
        won = [(alias, claimant) for alias, claimant, first in firsts if first == claimant != alias]
        states = await self._journals.read([self._keys(alias) for alias, _ in won])
        gained: dict[str, bytes] = defaultdict(bytes)
        for (_, claimant), state in zip(won, states, strict=True):
            entries = state.entries
            gained[claimant] += entries[entries["kind"] >= IMPRESSION].tobytes()
        return {claimant: entries for claimant, entries in gained.items() if entries}

    def _keys(self, user_id: str) -> UserKeys:
        return UserKeys.of(self._prefix, user_id)

    async def _note_devices(self, claims: list[tuple[str, str, str]]) -> None:
        """Each alias under its first claimant, so that forgetting them finds it. One who is forgotten lets it go."""
        seconds, keys = self._journals.seconds, [self._keys(first) for _, _, first in claims]
        calls = [
            ((each.devices, each.journal), (seconds, alias, OWN if claimant == first else _SHARED))
            for each, (alias, claimant, first) in zip(keys, claims, strict=True)
        ]
        replies = zip(claims, await self._link.run_each(_NOTE_DEVICE, calls), strict=True)
        void = [((self._keys(alias).owner,), (first,)) for (alias, _, first), reply in replies if reply == FORGOTTEN]
        await self._link.run_each(_RELEASE, void)

    async def _exchange(self, key: Literal["fields", "owner"], wishes: list[tuple[str, bytes, bytes]]) -> list[bytes]:
        """Takes each user's id, what was read of that key of theirs, and what it is to hold."""
        keyed = [(self._keys(user_id), values) for user_id, *values in wishes]
        calls = [((getattr(keys, key), keys.journal), (self._journals.seconds, *values)) for keys, values in keyed]
        return await self._link.run_each(_EXCHANGE, calls)


def cells_in(stored: bytes) -> Cells:
    return dict(orjson.loads(stored or b"{}"))
