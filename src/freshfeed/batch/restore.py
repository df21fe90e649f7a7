"""Refilling Redis with a version that was published before, from the Delta versions that it pins."""

from py4j.protocol import Py4JError
from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.batch.archive import catch_up
from freshfeed.batch.candidates import candidate_lists
from freshfeed.batch.filling import Filler, is_live
from freshfeed.batch.night import Present
from freshfeed.batch.turns import publishing_turn
from freshfeed.batch.versions import Stamp, record
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.lake import FEEDBACK, HOT_LISTS, ITEM_STATS, ITEMS, LISTS, POPULAR, PROFILES, PUBLISHED, Lake, Table
from freshfeed.services.redis_server import open_store, save
from freshfeed.store import Manifest, Store


def needs_restore(store: Store, published_stamp: Stamp) -> bool:
    """Whether Redis serves anything but the lake's version. It does for a moment in each publish: `restore` knows."""
    return bool(published_stamp) and not is_live(store, published_stamp["version"])


def restore(spark: SparkSession, settings: Settings, say: Say = print, force: bool = False) -> bool:
    """Refill Redis with the lake's live version, if it needs that. Waits for a publish that is under way."""
    lake = Lake(spark, settings)
    if not lake.exists(PUBLISHED):
        return False
    store = open_store(settings)
    with publishing_turn(settings, say):
        stamp = lake.stamp(PUBLISHED)
        if not (force or needs_restore(store, stamp)):
            return False
        tables = pinned_tables(lake, stamp, "Run `freshfeed nightly`.")
        refill(caught_up(spark, settings, say), store, stamp, tables, stamp, say)
        record(lake, stamp)  # at each commit, the API copies to Redis the takedowns that are not archived yet
    save(store, settings)
    say(f"Redis holds version {stamp['version']} again.")
    return True


def caught_up(spark: SparkSession, settings: Settings, say: Say) -> Present:
    """The lake with the takedowns and blocks that were still in Kafka."""
    try:
        catch_up(spark, settings, say)
    except FreshfeedError as error:
        say(f"Going on without the changes that are not archived, which the API applies by itself. {error}")
    return Present(spark, settings)


def pinned_tables(lake: Lake, entry: Stamp, advice: str) -> dict[Table, DataFrame]:
    """The tables as a version pins them. Each file is opened, so that a missing one is found before any change."""
    tables = {}
    for table in (FEEDBACK, LISTS, ITEM_STATS, POPULAR, PROFILES, HOT_LISTS):
        gone = f"Version {entry['version']} cannot be brought back, since its table {table.name}"
        if table.name not in entry.get("tables", {}) or not lake.exists(table):
            raise FreshfeedError(f"{gone} is missing. Nothing was changed. {advice}")
        try:
            rows = tables[table] = lake.read(table, entry["tables"][table.name])
            rows.agg(F.count(rows.columns[0])).collect()
        except (PySparkException, Py4JError) as error:
            raise FreshfeedError(
                f"{gone} cannot be read as it was (see lake.keep_days). Nothing was changed. {advice}"
            ) from error
    return tables


def refill(
    present: Present, store: Store, entry: Stamp, tables: dict[Table, DataFrame], seen: Stamp, say: Say
) -> Filler:
    """Make a version live in Redis with its own lists and histories, and today's items, blocks and users."""
    lists = [(name, weight) for name, weight in entry["lists"]]
    anchors = entry.get("anchors", present.settings.recommend.anchors)
    blended = {name: entry[name] for name in ("personal", "popular") if name in entry}
    filler = Filler(present, store, Manifest(entry["version"], entry["day"], lists, anchors, **blended), tables[LISTS])
    try:
        candidates = list(candidate_lists(present))
    except FreshfeedError as error:  # another system's table must not keep the rest from coming back
        say(f"Going on without the inputs of candidates. {error}")
        candidates = []
    item_ids = tables[ITEM_STATS].select("item_id").union(present.lake.read(ITEMS).select("item_id"))
    with filler.going_live(seen, item_ids):
        filler.fill_lists(tables[POPULAR], candidates)
        filler.fill_people(filler.audience(tables[FEEDBACK], tables[PROFILES]))
    return filler
