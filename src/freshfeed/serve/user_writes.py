"""Applying `/v1/users` to Redis: fields merge by time, and a new alias hands its recent activity to its owner."""

from collections.abc import Sequence

import orjson

from freshfeed.live.cells import Cells, cells_of, merged
from freshfeed.live.user import IMPRESSION
from freshfeed.serve.people import USERS_PER_SCRIPT, People
from freshfeed.serve.records import Record, in_seconds
from freshfeed.serve.redis_link import RedisLink, Script

# Sets each key that still holds what was read of it, and returns what each holds afterwards.
_EXCHANGE = Script("""
local values = {}
for at, key in ipairs(KEYS) do
    values[at] = redis.call('GET', key) or ''
    if values[at] == ARGV[2 * at] then
        values[at] = ARGV[2 * at + 1]
        redis.call('SET', key, values[at], 'EX', ARGV[1])
    end
end
return values""")


class UserWrites:
    """Every method may raise RedisDownError."""

    def __init__(self, link: RedisLink, people: People) -> None:
        self._link, self._people = link, people

    async def stored(self, user_ids: Sequence[str]) -> dict[str, bytes]:
        values: list[bytes | None] = []
        for at in range(0, len(user_ids), USERS_PER_SCRIPT):
            some = user_ids[at : at + USERS_PER_SCRIPT]
            values += await self._link.fetch([(self._people.keys(each).fields, b"") for each in some])
        return {user_id: value or b"" for user_id, value in zip(user_ids, values, strict=True)}

    async def apply(self, records: list[Record], stored: dict[str, bytes], now: float) -> None:
        """`stored` is what was read of these users before."""
        writes: dict[str, Cells] = {}
        for record in map(in_seconds, records):
            cells = cells_of({name: record.get(name) for name in ("attributes", "interests")}, {}, record["updated_at"])
            writes[record["user_id"]] = merged(writes.get(record["user_id"], {}), cells)
        while writes:
            results = {user_id: merged(cells_in(stored[user_id]), cells) for user_id, cells in writes.items()}
            wanted = {user_id: orjson.dumps(cells) for user_id, cells in results.items()}
            keys = [self._people.keys(user_id).fields for user_id in writes]
            values = await self._exchange(keys, [(stored[user_id], wanted[user_id]) for user_id in writes])
            stored = dict(zip(writes, values, strict=True))
            for user_id, cells in results.items():
                self._people.learn(user_id, cells)
            writes = {user_id: cells for user_id, cells in writes.items() if stored[user_id] != wanted[user_id]}
        await self._hand_over(records, now)

    async def _hand_over(self, records: list[Record], now: float) -> None:
        """Only to the first who claims a device, since a shared one holds other people's activity."""
        claims = [(alias, record["user_id"]) for record in records for alias in record.get("aliases", ())]
        keys = [self._people.keys(alias) for alias, _ in claims]
        owners = await self._exchange([each.owner for each in keys], [(b"", owner.encode()) for _, owner in claims])
        for (alias, claimant), device, owner in zip(claims, keys, owners, strict=True):
            if owner.decode() == claimant != alias:
                [state] = await self._people.journals.read([device])
                entries = state.entries
                if len(entries := entries[entries["kind"] >= IMPRESSION]):
                    await self._people.add({claimant: entries.tobytes()}, now)

    async def _exchange(self, keys: list[str], pairs: list[tuple[bytes, bytes]]) -> list[bytes]:
        values: list[bytes] = []
        for at in range(0, len(keys), USERS_PER_SCRIPT):
            arguments = [value for pair in pairs[at : at + USERS_PER_SCRIPT] for value in pair]
            some = keys[at : at + USERS_PER_SCRIPT]
            values += await self._link.run(_EXCHANGE, some, [self._people.journals.seconds, *arguments])
        return values


def cells_in(stored: bytes) -> Cells:
    return dict(orjson.loads(stored or b"{}"))
