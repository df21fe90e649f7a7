"""The publish job: write a whole new version, then move one pointer."""

import secrets
import time
from concurrent.futures import ThreadPoolExecutor

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch import shelves
from freshfeed.batch.candidates import candidate_lists
from freshfeed.batch.data_check import intake
from freshfeed.batch.filling import Filler
from freshfeed.batch.night import Night, OvertakenError
from freshfeed.batch.serving_tables import write_blocks, write_hot_lists, write_pool
from freshfeed.batch.turns import publishing_turn
from freshfeed.batch.versions import Stamp, pins, record, succeeding, unheld
from freshfeed.batch.view import newest_version
from freshfeed.errors import FreshfeedError
from freshfeed.lake import (
    APPENDED,
    DAY_SECONDS,
    FEEDBACK,
    FILES,
    HOT_LISTS,
    ITEM_STATS,
    LISTS,
    POPULAR,
    PROFILE_SUMS,
    PROFILES,
    RECOMMENDATIONS,
    Table,
)
from freshfeed.lists import top_n
from freshfeed.profiles import strongest_interests
from freshfeed.services.redis_server import open_store, save
from freshfeed.store import Manifest, queries_list


def publish(night: Night) -> str:
    warnings: list[str] = []
    with publishing_turn(night.settings, warnings.append):
        return ". ".join([_publish(night, unheld(night.lake)), *warnings])


def _publish(night: Night, before: Stamp) -> str:
    settings, lake = night.settings, night.lake
    if newest_version(before) != night.view.after and before["day"] > night.day.isoformat():
        raise OvertakenError(f"{before['day']} was published meanwhile, so {night.day} is not.")
    feedback, lists = night.read(FEEDBACK, "feedback"), night.read(LISTS, "lists")
    popular, sums = night.read(POPULAR, "popular"), night.read(PROFILE_SUMS, "profiles")
    if popular.isEmpty():
        raise FreshfeedError(f"No item has a positive up to {night.day}, so nothing was published.")
    manifest = _new_manifest(night)
    store = open_store(settings)
    store.live()  # fails now, and not after the work, if Redis is down or of another format
    night.write(PROFILES, strongest_interests(sums, night.users, night.owners, settings.profiles))
    filler = Filler(night, store, manifest, lists)
    people = filler.audience(feedback, lake.read(PROFILES), night.day)
    tables = [FEEDBACK, LISTS, ITEM_STATS, POPULAR, PROFILES, HOT_LISTS, *write_blocks(night, filler.standing)]
    write_pool(lake, settings)
    built = [name for name, _ in manifest.lists if settings.lists[name].is_built]
    hot = [name for name, weight in manifest.lists if weight and name not in built]
    write_hot_lists(night, lists, popular, [*hot, *map(queries_list, settings.vectors)], built)
    made = lake.stamp(LISTS)
    if files := made.get("files", []):
        tables.append(FILES)
    if n := settings.recommend.top_n:
        night.write(RECOMMENDATIONS, top_n(people, lists, popular, settings, n, _unservable(night.items)))
        tables.append(RECOMMENDATIONS)
    with filler.going_live(before):
        filler.fill_lists(popular, candidate_lists(night))
        filler.fill_people(people)
    with ThreadPoolExecutor(1) as background:
        saved = background.submit(save, store, settings)
        entry = {
            "version": manifest.version,
            "day": manifest.day,
            "at": time.time(),
            "previous": before.get("version"),
            "events": sum(night.counts.values()),
            "exclusions": night.exclusion_ids,
            "tables": pins(lake, tables),
            "lists": manifest.lists,
            "personal": manifest.personal,
            "popular": manifest.popular,
            "files": files,
            "recipes": made.get("recipes", {}),
            "intake": intake(night, before),
            "anchors": manifest.anchors,
            "min_rating": night.feedback_config.min_rating if "rating" in filler.types else None,
        }
        _record_and_sweep(night, succeeding(before, entry, changes=filler.changes), tables)
        collisions = _collisions(night)
    saved.result()
    return f"version {manifest.version} is live{collisions}"


def _new_manifest(night: Night) -> Manifest:
    configured, config = night.settings.lists, night.settings.recommend
    weights = [(name, configured[name].weight) for name in night.lake.stamp(LISTS)["lists"] if name in configured]
    personal = [each for each in weights if configured[each[0]].is_personal]
    if not (weights := [each for each in weights if each not in personal]):
        raise FreshfeedError("None of the configured lists per item is made. Run the lists job first.")
    version = f"{night.day:%Y%m%d}-{secrets.token_hex(4)}"
    return Manifest(version, night.day.isoformat(), weights, config.anchors, personal=personal, popular=config.popular)


def _record_and_sweep(night: Night, stamp: Stamp, pinned: list[Table]) -> None:
    """Vacuum every `keep_days`, at the one moment when the live version is sure to pin no replaced file."""
    swept = stamp["swept"] or stamp["at"]
    due = stamp["at"] - swept > night.settings.lake.keep_days * DAY_SECONDS
    record(night.lake, stamp | {"swept": stamp["at"] if due else swept})
    for table in (*pinned, *APPENDED) if due else ():
        night.lake.vacuum(table)


def _unservable(items: DataFrame) -> DataFrame:
    servable_from, servable_until = shelves.servable_span()
    now = time.time()
    return items.where((servable_from > now) | (servable_until <= now))


def _collisions(night: Night) -> str:
    """Redis knows an item by its 64-bit hash, so two ids with one hash would be mistaken for each other."""
    by_hash = (
        shelves.known_items(night.lake)
        .groupBy(F.xxhash64("item_id"))
        .agg(F.min("item_id"), F.max("item_id"), F.count("*").alias("ids"))
    )
    pairs = [f"{one!r} and {other!r}" for _, one, other, _ in by_hash.where(F.col("ids") > 1).limit(10).collect()]
    return f"; these ids share a hash, so rename one of each: {', '.join(pairs)}" if pairs else ""
