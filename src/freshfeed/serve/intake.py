"""Taking in events, items, users and edits: durable in Kafka first, then applied, then acknowledged."""

import asyncio
import hashlib
import os
import time
from collections import defaultdict
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

import orjson
from fastapi import HTTPException

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.eventlog import Topic
from freshfeed.events import EVENTS, ITEMS, USERS, Kind
from freshfeed.feed.plans import Plans
from freshfeed.feed.rules import MAX_RULES, Edit, Rule
from freshfeed.live.entries import entries_of
from freshfeed.live.records import Checker, Record, encoded
from freshfeed.serve import metrics, shared
from freshfeed.serve.bodies import Removal, RuleBody, Signed
from freshfeed.serve.people import People
from freshfeed.serve.producer import Message, Producers
from freshfeed.state.link import RedisDownError
from freshfeed.state.tombstones import Digests
from freshfeed.state.user_writes import UserWrites, cells_in

MAX_RECORDS = 10_000
APPLY_SECONDS = 3
_INSTANT = timedelta(microseconds=1)
_REJECT_LENGTH = 10_000
_FORGOTTEN = "the user is forgotten"


class _Batch:
    """A request's good records with their messages, and its bad ones with their reasons.

    A forgotten user's go nowhere, not even to the quarantine, and are no fault of the request.
    """

    def __init__(self, body: bytes, kind: Kind, checker: Checker, forgotten: Digests) -> None:
        try:
            given = orjson.loads(body)
        except orjson.JSONDecodeError as error:
            raise FreshfeedError(f"The body is not JSON: {error}.") from None
        given = given if isinstance(given, list) else [given]
        if len(given) > MAX_RECORDS:
            raise HTTPException(413, f"A batch holds at most {MAX_RECORDS:,} records, not {len(given):,}.")
        self.kind, self.now = kind, datetime.now(UTC)
        self.records: list[Record] = []
        self.values: list[bytes] = []
        self.rejected: list[Record] = []
        self.rejects: list[Message] = []
        is_forgotten = cache(forgotten.__contains__) if forgotten and kind is not ITEMS else None
        for index, each in enumerate(given):
            if is_forgotten and isinstance(each, dict) and is_forgotten(str(each.get("user_id", ""))):
                self.rejected.append({"index": index, "reason": _FORGOTTEN})
                continue
            try:
                record = checker.check(each, self.now)
                if is_forgotten and "aliases" in record:
                    record["aliases"] = [alias for alias in record["aliases"] if not is_forgotten(alias)]
                self.values.append(encoded(record))
                self.records.append(record)
            except FreshfeedError as error:
                self.rejected.append({"index": index, "reason": str(error)})
                self.rejects.append((Topic.REJECTS, None, _reject(kind, each, str(error))))
        if self.rejects and not self.records:
            metrics.of(metrics.RECORDS, kind.name, "rejected").inc(len(given))
            raise FreshfeedError(
                f"No record is valid, so nothing was stored. In the first: {self.rejected[0]['reason']}."
            )

    def date(self, last_written: Callable[[Record], float]) -> None:
        """A write with no `updated_at` is the latest, even where a clock that runs ahead dated an earlier one."""
        latest: dict[str, datetime] = {}
        for at, record in enumerate(self.records):
            key = record[self.kind.key]
            if "updated_at" not in record:
                stored = datetime.fromtimestamp(max(last_written(record), 0), UTC)
                record["updated_at"] = max(self.now, stored, latest.get(key, self.now)) + _INSTANT
                self.values[at] = orjson.dumps(record, option=orjson.OPT_UTC_Z)
            latest[key] = max(record["updated_at"], latest.get(key, self.now))

    def receipt(self, is_applied: bool) -> Record:
        for outcome, records in (("accepted", self.records), ("rejected", self.rejected)):
            metrics.of(metrics.RECORDS, self.kind.name, outcome).inc(len(records))
        return {"accepted": len(self.records), "rejected": self.rejected, "degraded": not is_applied}


class Intake:
    def __init__(
        self,
        settings: Settings,
        plans: Plans,
        viewer: shared.Viewer,
        producers: Producers,
        people: People,
        users: UserWrites,
    ) -> None:
        self._plans, self._viewer, self._producers, self._people, self._users = plans, viewer, producers, people, users
        self._checkers = {
            kind.name: Checker(kind, settings.feedback.weights, settings.feedback.top_rating)
            for kind in (EVENTS, ITEMS, USERS)
        }

    async def events(self, body: bytes) -> Record:
        batch, view = self._batch(body, EVENTS), self._viewer.view()
        user_ids = list({event["user_id"] for event in batch.records})
        owners = await self._people.owners(user_ids, view.versions.get("lists"))
        messages: list[Message] = []
        for event, value in zip(batch.records, batch.values, strict=True):
            messages.append((Topic.EVENTS, event["user_id"], value))
            if event["type"] in ("follow", "block"):  # every loader must learn of these
                named = event | {"person": owners.get(event["user_id"])}
                messages.append((Topic.CHANGES, "events", orjson.dumps(named, option=orjson.OPT_UTC_Z)))
        is_loaded = await self._send(messages + batch.rejects)
        entries: dict[str, list[bytes]] = defaultdict(list)
        now, items = batch.now.timestamp(), view.world.items
        for event in batch.records:
            user_id: str = event["user_id"]
            entries[owners.get(user_id, user_id)].append(entries_of(event, items, view.world.settings.feedback, now))
        is_stored = await self._people.add({user_id: b"".join(each) for user_id, each in entries.items()}, now)
        return batch.receipt(is_loaded and is_stored)

    async def items(self, body: bytes) -> Record:
        batch, items = self._batch(body, ITEMS), self._viewer.view().world.items
        batch.date(lambda record: items.last_written(record["item_id"]))
        messages: list[Message] = [(Topic.CHANGES, "items", value) for value in batch.values]
        return batch.receipt(await self._send(messages + batch.rejects))

    async def users(self, body: bytes) -> Record:
        """Refused while Redis is down, since filters would go on with the old attributes when it is back."""
        batch = self._batch(body, USERS)
        try:
            stored = await self._users.stored(list({record["user_id"] for record in batch.records}))
            batch.date(
                lambda record: max((time for time, _ in cells_in(stored[record["user_id"]]).values()), default=0)
            )
            keyed = zip(batch.records, batch.values, strict=True)
            messages: list[Message] = [(Topic.USERS, record["user_id"], value) for record, value in keyed]
            await self._send(messages + batch.rejects)
            for user_id, cells in (await self._users.merge(batch.records, stored)).items():
                self._people.learn(user_id, cells)
            await self._people.add(await self._users.claim(batch.records), batch.now.timestamp())
        except RedisDownError:
            raise HTTPException(503, "Redis is down, so the users were not applied. Send them again later.") from None
        return batch.receipt(is_applied=True)

    async def put_rule(self, body: RuleBody) -> Edit:
        rule, standing = Rule(**body.model_dump(include=set(Rule.model_fields))), self._viewer.view().rules
        if rule.scene:
            self._plans.scene(rule.scene)
        if rule.pool and rule.pool not in self._plans.pools:
            raise FreshfeedError(
                f"No source reads the pool {rule.pool!r}. There are: {', '.join(sorted(self._plans.pools))}."
            )
        if rule.source and rule.source not in self._plans.source_names:
            raise FreshfeedError(
                f"No source is named {rule.source!r}. There are: {', '.join(self._plans.source_names)}."
            )
        subject = rule.model_dump_json(exclude={"position", "factor"})
        rule_id = body.rule_id or hashlib.blake2b(subject.encode(), digest_size=8).hexdigest()
        if rule_id not in standing and len(standing) >= MAX_RULES:
            raise HTTPException(
                413, f"There are {MAX_RULES:,} rules, which is the limit. Remove some, or hide items instead."
            )
        return await self._edit(rule_id, rule, body)

    async def remove_rule(self, removal: Removal) -> Edit:
        if removal.rule_id not in self._viewer.view().rules:
            raise HTTPException(404, f"There is no rule {removal.rule_id!r}.")
        return await self._edit(removal.rule_id, None, removal)

    async def _edit(self, rule_id: str, rule: Rule | None, signed: Signed) -> Edit:
        # Edits apply in the order of their times, so this one must be the last whatever the hosts' clocks say.
        after = [edit.time + _INSTANT for edit in self._viewer.view().edits[-1:]]
        when = max([datetime.now(UTC), *after])
        edit = Edit(
            edit_id=os.urandom(16).hex(), time=when, rule_id=rule_id, rule=rule, editor=signed.editor, note=signed.note
        )
        await self._send([(Topic.CHANGES, "edits", edit.model_dump_json().encode())])
        return edit

    def _batch(self, body: bytes, kind: Kind) -> _Batch:
        return _Batch(body, kind, self._checkers[kind.name], self._viewer.view().forgotten)

    async def _send(self, messages: list[Message]) -> bool:
        """Make them durable, and wait a while for this host's loader to apply the changes among them."""
        return await self.applied(await self._producers.send(messages) if messages else -1)

    async def applied(self, offset: int) -> bool:
        """Wait a while for this host's loader to get past an offset of `changes`."""
        deadline = time.monotonic() + APPLY_SECONDS
        while self._viewer.board[shared.APPLIED] <= offset:
            if time.monotonic() > deadline:
                return False
            await asyncio.sleep(0.001)
        return True


def _reject(kind: Kind, given: Any, reason: str) -> bytes:
    try:
        text = orjson.dumps(given).decode()
    except orjson.JSONEncodeError:
        text = "(nested too deeply)"
    return orjson.dumps({"kind": kind.name, "reason": reason, "record": text[:_REJECT_LENGTH]})
