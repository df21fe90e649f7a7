"""Filling Redis with a version and making it live: what a publish, a restore and a rollback share."""

import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import date
from functools import cached_property

import redis
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.archived import archived_changes
from freshfeed.batch.forgotten import Barrier, among
from freshfeed.batch.night import Present
from freshfeed.batch.versions import Stamp, unheld
from freshfeed.errors import FreshfeedError
from freshfeed.frames import union_all
from freshfeed.lake import DAY_SECONDS, ITEMS, PUBLISHED
from freshfeed.lists import audience, barred_items
from freshfeed.lists.audience import copies_met, families_of, follows_and_blocks, remembered
from freshfeed.profiles import groups, merge_aliases
from freshfeed.state.erasures import clear_shelves
from freshfeed.state.tombstones import registered_since
from freshfeed.store import FAMILIES, MAX_FOLLOWS, Manifest, Shelf, Store

EXACT_HISTORY = 200
_UNARCHIVED_SECONDS = 7 * DAY_SECONDS  # for which Redis is asked who was forgotten, in case the lake lacks them


class Filler:
    """Reads follows and blocks from the whole log as it is now, since a block holds from the moment that it is made."""

    def __init__(self, present: Present, store: Store, manifest: Manifest, lists: DataFrame) -> None:
        self._present, self._store, self._manifest = present, store, manifest
        self._lists, self._families = lists.where(F.col("list") != FAMILIES), families_of(lists)
        self._written: list[DataFrame] = []  # the `user_id`s on the shelves
        self.changes, log = archived_changes(present.lake), present.log()
        self.types = {row.type for row in log.select("type").distinct().collect()}
        # Most logs have neither, and Spark then drops the joins.
        self._log = log.where(F.lit(bool(self.types & {"follow", "block"})))
        self.standing = follows_and_blocks(merge_aliases(self._log, present.owners), present.lake.read(ITEMS))

    def audience(self, feedback: DataFrame, profiles: DataFrame, blocks_until: date = date.max) -> DataFrame:
        present, settings = self._present, self._present.settings
        barred = barred_items(self._log.where(F.col("day") <= blocks_until), present.items)
        met = remembered(feedback, settings.seen, date.fromisoformat(self._manifest.day))
        barred = merge_aliases(barred, present.owners).unionByName(copies_met(met, self._families))
        return self._barrier.rows(audience(met, barred, profiles, groups(present.users, settings.popular)))

    @contextmanager
    def going_live(self, seen: Stamp, item_ids: DataFrame | None = None) -> Iterator[None]:
        """Make live what the block writes, unless the stamp is no longer as `seen`.

        Item records go last, so that they miss no takedown: those of `item_ids`, or of all items that are known now.
        """
        lake, store, version = self._present.lake, self._store, self._manifest.version
        # The live version is written over in place, so that it keeps serving.
        if not is_live(store, version):
            store.discard(version, finished=True)
            store.begin(version)
        try:
            yield
            self._clear_the_latest()
            catalogue = shelves.refresh_items(lake, store, version, item_ids)
            if lake.stamp(PUBLISHED) != seen:  # by a machine that shares no lock with this one
                if not seen.get("held"):
                    unheld(lake)
                raise FreshfeedError("Another publish or rollback ended during this one. Run it again.")
            store.go_live(self._manifest, self._present.settings.redis.keep_versions)
        except (FreshfeedError, redis.RedisError):
            # After any other failure, tasks may still be writing. The next run clears away whatever is left.
            with suppress(redis.RedisError):
                store.discard(version)
            raise
        if lake.version(ITEMS) != catalogue:  # an import wrote to the version that was live a moment ago
            shelves.refresh_items(lake, store, version, item_ids)

    def fill_lists(self, popular: DataFrame, candidates: Iterable[DataFrame]) -> None:
        lists, candidates = self._lists, [self._barrier.rows(each, F.col("key")) for each in candidates]
        self._written += [each.select(F.col("key").alias("user_id")) for each in candidates]
        if personal := [name for name, _ in self._manifest.personal]:
            lists = self._barrier.rows(lists, F.when(F.col("list").isin(personal), F.col("item_id")))
        by_anchor = lists.withColumn("key", F.xxhash64("item_id").cast("string")).drop("item_id")
        # A score of 1 starts each family.
        members = F.sort_array(F.collect_list("members"))
        marks = F.transform(members, lambda each: F.transform(each, lambda _, at: (at == 0).cast("float")))
        copies = self._families.groupBy(F.lit(FAMILIES).alias("list"), F.lit("").alias("key")).agg(
            F.flatten(members).alias("items"), F.flatten(marks).alias("scores")
        )
        rows, field = union_all([by_anchor, copies, popular, *candidates]), F.concat_ws(":", "list", "key")
        shelves.write(self._store, self._manifest.version, rows, field, {Shelf.LISTS: shelves.scored_items()})

    def fill_people(self, people: DataFrame) -> None:
        present, store, version = self._present, self._store, self._manifest.version
        people, values = with_own_words(people, self.standing, present.users), person_values(self._manifest.anchors)
        shelves.write(store, version, self._barrier.rows(people), F.col("user_id"), values)
        owners = self._barrier.rows(self._barrier.rows(present.owners, F.col("alias")), F.col("owner"))
        shelves.write(store, version, owners, F.col("alias"), {Shelf.ALIASES: F.col("owner")})
        devices = owners.groupBy("owner").agg(F.collect_list("alias").alias("aliases"))
        shelves.write(store, version, devices, F.col("owner"), {Shelf.DEVICES: F.to_json("aliases")})
        self._written += [people.select("user_id"), owners.select(F.col("alias").alias("user_id"))]

    @cached_property
    def _barred(self) -> set[str]:
        return registered_since(self._store, time.time() - _UNARCHIVED_SECONDS)

    @cached_property
    def _barrier(self) -> Barrier:
        return Barrier(self._present.lake, self._barred)

    def _clear_the_latest(self) -> None:
        """Those who were forgotten while the shelves were being written. Whoever comes after this clears their own."""
        if self._written and (late := registered_since(self._store, time.time() - _UNARCHIVED_SECONDS) - self._barred):
            ids = union_all(self._written).where(among(F.col("user_id"), late)).distinct().collect()
            clear_shelves(self._store, self._present.settings, [each for (each,) in ids])


def with_own_words(people: DataFrame, standing: DataFrame, users: DataFrame) -> DataFrame:
    """The audience with the authors whom each follows and blocks, and their attributes."""
    latest = F.sort_array(F.collect_list(F.when(~F.col("blocks"), F.struct("time", "author_id"))), asc=False)
    follows = F.slice(latest["author_id"], 1, MAX_FOLLOWS).alias("follows")
    blocks = F.sort_array(F.collect_list(F.when(F.col("blocks"), F.col("author_id")))).alias("blocks")
    people = people.join(standing.groupBy("user_id").agg(follows, blocks), "user_id", "full")
    times = F.transform_values("field_times", lambda _, time: F.unix_micros(time) / 1e6).alias("times")
    return people.join(users.select("user_id", "attributes", times), "user_id", "full")


def person_values(anchors: int) -> dict[Shelf, Column]:
    """In the order in which `Past.of` takes them."""
    exact = max(anchors, EXACT_HISTORY)
    return {
        Shelf.HISTORIES: shelves.scored_items(exact),
        Shelf.OVERFLOWS: shelves.hashes(F.slice("items", exact + 1, 2**30)),
        Shelf.PEOPLE: F.to_json(
            F.struct("categories", "tags", "authors", "fallbacks", "follows", "blocks", "attributes", "times")
        ),
    }


def is_live(store: Store, version: str) -> bool:
    live = store.live()
    return live is not None and live.version == version and store.holds(version)
