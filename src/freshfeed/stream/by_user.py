"""The users' side of a batch: it writes their state in Redis, and returns the changes to the items' sums."""

import secrets
import time
from collections import defaultdict
from collections.abc import Mapping
from functools import partial
from typing import Any

from freshfeed.errors import FreshfeedError
from freshfeed.events import id_hash
from freshfeed.feed.plans import HOME
from freshfeed.incremental.steps import Changes, UserStep
from freshfeed.live.entries import entries_of, served_entries
from freshfeed.live.person import group_of
from freshfeed.live.user import DAY, retractions
from freshfeed.state.journals import FORGOTTEN, Journals, UserKeys
from freshfeed.state.link import Script
from freshfeed.state.shelved import ShelvedFacts, categories_of
from freshfeed.state.user_writes import UserWrites
from freshfeed.store import Shelf
from freshfeed.stream.job import Job
from freshfeed.stream.messages import Messages
from freshfeed.stream.ready import write_ready_lists

_SIGN = Script("redis.call('SETRANGE', KEYS[1], ARGV[1], 'x') redis.call('EXPIRE', KEYS[1], 3600)")
_READ = Script("return redis.call('MGET', unpack(KEYS))")
# Takes pairs of a record, empty for none, and its lifetime; and the journal as one more key.
# A task that was given up must not undo a later batch.
_WRITE = Script(f"""
if redis.call('GET', table.remove(KEYS)) == '{FORGOTTEN.decode()}' then return end
for at, key in ipairs(KEYS) do
    local record = ARGV[2 * at - 1]
    if record ~= '' then
        local old = redis.call('SET', key, record, 'EX', ARGV[2 * at], 'GET')
        local is_same_epoch = old and old:sub(1, 8) == record:sub(1, 8)
        if is_same_epoch and struct.unpack('<I4', old, 9) > struct.unpack('<I4', record, 9) then
            redis.call('SET', key, old, 'KEEPTTL')
        end
    end
end""")


def check_receipts(job: Job, receipts: list[str]) -> None:
    """After a failover in mid-batch, the sums must not take events of which the users' records know nothing."""
    if set(job.store.pipelined(("GET", receipt) for receipt in receipts)) != {b"xx"}:
        raise FreshfeedError("it lost writes during a batch.")


class UsersTask:
    def __init__(self, job: Job, messages: Messages) -> None:
        self._job, self._messages, self._settings = job, messages, job.settings
        self._journals = Journals(job.link, int(job.settings.seen.days * DAY))
        self._keys = {user_id: self._keys_of(user_id) for user_id in messages.activity}

    async def run(self) -> tuple[Changes, str]:
        """Also returns a receipt: a key that is signed before the first write and after the last."""
        receipt = f"{self._settings.redis.prefix}stream:receipt:{secrets.token_hex(8)}"
        await self._job.link.run_each(_SIGN, [((receipt,), (0,))])
        changes = await self._apply()
        await self._job.link.run_each(_SIGN, [((receipt,), (1,))])
        return changes, receipt

    async def _apply(self) -> Changes:
        job, settings, activity = self._job, self._settings, self._messages.activity
        await self._write_users()
        user_ids = list(activity)
        facts = ShelvedFacts(job.store, job.version, self._messages.weighed_items)
        owners, records = (job.store.get(job.version, shelf, user_ids) for shelf in (Shelf.ALIASES, Shelf.PEOPLE))
        calls = [((keys.marks, keys.likes, keys.journal, keys.fields), ()) for keys in self._keys.values()]
        stored = await job.link.run_each(_READ, calls)

        step = UserStep(settings.stream, settings.feedback, facts, job.stamp, settings.counted_types)
        marks, likes = {}, {}
        people, entries = {}, defaultdict(bytes)  # type: dict[str, str], dict[UserKeys, bytes]
        for user_id, owner, record, held in zip(user_ids, owners, records, stored, strict=True):
            old_marks, likes[user_id], journal, fields = held
            if journal == FORGOTTEN:
                continue
            group = group_of(record, fields, settings.popular.group_by)
            marks[user_id] = step.add(user_id, activity[user_id], old_marks, group)
            people[user_id] = owner.decode() if owner else user_id
            # Most came through the API, which has written them already.
            news = self._entries(user_id, facts)
            if news := [each for each in news if each not in journal] if journal else news:
                entries[self._keys_of(people[user_id]) if owner else self._keys[user_id]] += b"".join(news)
        changes, likes = step.finish(
            [likes[user_id] for user_id in step.judges], job.tables, partial(categories_of, job.store, job.version)
        )

        await self._journals.add(entries, time.time())
        if settings.stream.ready_list and not job.is_rebuild:
            await write_ready_lists(job, self._journals, list({people[user_id] for user_id in likes}))
        await self._write_trails(marks, likes)
        return changes

    async def _write_users(self) -> None:
        if records := self._messages.users:
            users = UserWrites(self._job.link, self._journals, self._settings.redis.prefix)
            await users.merge(records, await users.stored(list({record["user_id"] for record in records})))
            gained = await users.claim(records)
            await self._journals.add({self._keys_of(user_id): each for user_id, each in gained.items()}, time.time())

    async def _write_trails(self, marks: Mapping[str, bytes], likes: Mapping[str, bytes]) -> None:
        config = self._settings.stream
        marks_seconds, likes_seconds = int(3600 * config.duplicate_hours) + 1, int(DAY * config.history_days) + 1
        calls = [
            ((keys.marks, keys.likes, keys.journal), (own, marks_seconds, likes.get(user_id, b""), likes_seconds))
            for user_id, keys in self._keys.items()
            if (own := marks.get(user_id))
        ]
        await self._job.link.run_each(_WRITE, calls)

    def _entries(self, user_id: str, facts: ShelvedFacts) -> list[bytes]:
        feedback, activity = self._settings.feedback, self._messages.activity[user_id]
        entries = [entries_of(event, facts, feedback, arrival) for event, arrival in activity.events]
        if excluded := self._messages.excluded.get(user_id):
            entries.append(retractions(b"".join(entries_of(event, facts, feedback, 0) for event in excluded)))
        for page, arrival in activity.pages:
            if page.get("route") == "feed" and arrival - DAY < (served := min(page["time"].timestamp(), arrival)):
                hashes = [id_hash(item["item_id"]) for item in page["items"]]
                entries.append(served_entries(hashes, served, self._lapse_seconds(page)))
        return entries

    def _lapse_seconds(self, page: Mapping[str, Any]) -> int | None:
        arms = ",".join(map("/".join, page.get("arms", {}).items()))
        try:
            return self._job.plans.plan(page.get("scene", HOME), None, arms).feed.lapse_seconds
        except FreshfeedError:  # served under another config
            return self._settings.feed.lapse_seconds

    def _keys_of(self, user_id: str) -> UserKeys:
        return UserKeys.of(self._settings.redis.prefix, user_id)
