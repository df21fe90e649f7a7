"""Taking people out of Redis, and keeping them out.

A mark in place of a user's journal stops every write to their keys. Shelves have no such guard, so a publish looks at
the register of forgotten digests after it has written, and whoever adds to the register clears the shelves after that.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain
from typing import cast

import orjson

from freshfeed.config import Settings
from freshfeed.events import id_hash
from freshfeed.state.journals import FORGOTTEN, UserKeys
from freshfeed.state.tombstones import Tombstone, digest_of, register, unregistered
from freshfeed.state.user_writes import OWN, RELEASE
from freshfeed.store import Shelf, Store, candidates_list

_BY_PERSON = (Shelf.HISTORIES, Shelf.OVERFLOWS, Shelf.PEOPLE, Shelf.ALIASES, Shelf.DEVICES)
_AT_ONCE = 1000
# It deletes first, after which even a full Redis lets a script write.
_MARK = f"""
local links = {{redis.call('GET', KEYS[4]) or '', redis.call('HKEYS', KEYS[7])}}
redis.call('DEL', unpack(KEYS))
redis.call('SET', KEYS[1], '{FORGOTTEN.decode()}')
return links"""


def ready_key(prefix: str, user_id: str) -> str:
    return f"{prefix}ready:{user_id}"


def ids_of_person(store: Store, user_id: str) -> list[str]:
    """This id, its owner and all the owner's devices, by the live version and the claims since."""
    live, ids = store.live(), [user_id]
    for each in ids:  # which grows
        keys = UserKeys.of(store.prefix, each)
        claimant, claims = store.pipelined([("GET", keys.owner), ("HGETALL", keys.devices)])
        linked = [alias.decode() for alias, state in claims.items() if state == OWN]
        if claimant and store.client.hget(UserKeys.of(store.prefix, claimant.decode()).devices, each) == OWN:
            linked.append(claimant.decode())
        if live:
            [owner], [devices] = (store.get(live.version, shelf, [each]) for shelf in (Shelf.ALIASES, Shelf.DEVICES))
            linked += [*([owner.decode()] if owner else []), *orjson.loads(devices or b"[]")]
        ids += [other for other in dict.fromkeys(linked) if other not in ids]
    return ids


def clear(store: Store, settings: Settings, user_ids: Sequence[str]) -> None:
    """Leave only marks of these ids. Safe to repeat."""
    tombstones = list(map(Tombstone.of, user_ids))
    _clear(store, settings, tombstones, user_ids)
    register(store, tombstones)
    clear_shelves(store, settings, user_ids)  # of a publish that looked at the register a moment ago


def mend(store: Store, settings: Settings, tombstones: Sequence[Tombstone]) -> None:
    """Clear those of whom Redis knows nothing: it was down when they asked, or has lost its data since."""
    if missed := unregistered(store, tombstones):
        digests = {each.digest for each in missed}
        _clear(store, settings, missed, list({each for each in _shelved_ids(store) if digest_of(each) in digests}))
        register(store, missed)


def mark(store: Store, tombstones: Sequence[Tombstone]) -> None:
    """Replace each id's keys with the mark, and cut its links to devices that others claim too."""
    for first in range(0, len(tombstones), _AT_ONCE):
        some = tombstones[first : first + _AT_ONCE]
        keys = [UserKeys.named(store.prefix, each.key) for each in some]
        links = store.pipelined(("EVAL", _MARK, len(each), *each) for each in keys)
        for tombstone, (claimant, aliases) in zip(some, links, strict=True):
            _unlink(store, tombstone.digest, claimant.decode(), [alias.decode() for alias in aliases])


def clear_shelves(store: Store, settings: Settings, user_ids: Collection[str]) -> None:
    """Of every version, also of one that is being written."""
    live = store.live()
    personal = {name for name, each in settings.lists.items() if each.is_personal} | {
        *dict(live.personal if live else [])
    }
    inputs = [candidates_list(name) for name, each in settings.inputs.items() if each.kind == "candidates"]
    fields = [(shelf, user_id) for user_id in user_ids for shelf in _BY_PERSON]
    fields += [(Shelf.LISTS, f"{name}:{id_hash(user_id)}") for user_id in user_ids for name in personal]
    fields += [(Shelf.LISTS, f"{name}:{user_id}") for user_id in user_ids for name in inputs]
    store.pipelined(("HDEL", *store.address(version, *field)) for version in store.versions() for field in fields)


def _clear(store: Store, settings: Settings, tombstones: Sequence[Tombstone], user_ids: Sequence[str]) -> None:
    mark(store, tombstones)
    store.pipelined(("DEL", ready_key(store.prefix, user_id)) for user_id in user_ids)
    clear_shelves(store, settings, user_ids)


def _unlink(store: Store, digest: str, claimant: str, aliases: list[str]) -> None:
    if claimant:
        theirs = UserKeys.of(store.prefix, claimant).devices
        claimed = cast(list[bytes], store.client.hkeys(theirs))
        store.pipelined(("HDEL", theirs, each) for each in claimed if digest_of(each.decode()) == digest)
    for key in (UserKeys.of(store.prefix, alias).owner for alias in aliases):
        if (owner := cast(bytes | None, store.client.get(key))) and digest_of(owner.decode()) == digest:
            store.client.eval(RELEASE, 1, key, owner)


def _shelved_ids(store: Store) -> Iterator[str]:
    """Every id that a version holds, some of them twice. A digest does not say where its id is."""
    prefix = candidates_list("")
    for version in store.versions():
        for shelf in (Shelf.PEOPLE, Shelf.ALIASES):
            yield from chain.from_iterable(store.fields(version, shelf))
        lists = chain.from_iterable(store.fields(version, Shelf.LISTS))
        yield from (field.partition(":")[2] for field in lists if field.startswith(prefix))
