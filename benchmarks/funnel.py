"""Two stages alone, on the million-item pool with new inputs each time; and what a user takes in a real Redis."""

import argparse
import asyncio
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from api_homes import TAGS, build

from freshfeed.config import Settings, load_settings
from freshfeed.feed.gate import gate_for
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.profile import profile_of
from freshfeed.feed.query import Query, World
from freshfeed.feed.ranking import coarse_rank
from freshfeed.feed.recall import CANDIDATE, Recall
from freshfeed.feed.rules import Rulebook
from freshfeed.live import user
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.entries import entries_of, served_entries
from freshfeed.live.hot_lists import HotLists, write_hot_lists
from freshfeed.live.labels import Label, text_key
from freshfeed.live.person import NO_PAST, Past, Person
from freshfeed.live.pool import Pool
from freshfeed.serve.keepers import ItemKeeper
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.people import People
from freshfeed.serve.pool_table import pool_table
from freshfeed.serve.shared import Sharer
from freshfeed.services.redis_server import PrivateRedis, open_store
from freshfeed.state.link import RedisLink

INTERESTS, QUOTA, CANDIDATES, RUNS = 300, 3000, 100_000, 300
random = np.random.default_rng(0)


def stages(world: World) -> None:
    items, plan, now = world.items, Plans(world.settings).plan(HOME, None), time.time()
    seconds = {"index": [], "coarse": []}
    for _ in range(RUNS):
        # The user has seen 3,000 of the 20,000 items of highest priority, and likes 300 tags, mostly common ones.
        shown = items.hashes[random.integers(1, 20_000, 3000)].tolist()
        entries = b"".join(user.pack_entry(item, int(now), user.IMPRESSION, 0) for item in shown)
        state = user.UserState().with_entries(entries).folded_up(now, 30 * user.DAY)
        tags = list(dict.fromkeys((TAGS * random.random(2 * INTERESTS) ** 3).astype(int)))[:INTERESTS]
        keys = np.array([text_key(f"tag{tag}", Label.TAG) for tag in tags])
        past = Past(NO_PAST.history, NO_PAST.overflow, keys, random.random(INTERESTS), NO_PAST.follows, {})
        query = Query(Person(("reader",), state, past), plan, now)
        gate, profile = gate_for(query, world, state.entries), profile_of(query, world, state.entries)
        assert len(profile.liked[Label.TAG].keys) == INTERESTS
        candidates = np.zeros(CANDIDATES, CANDIDATE)
        candidates["row"], candidates["recall"] = random.integers(1, len(items), CANDIDATES), random.random(CANDIDATES)

        start = time.perf_counter()
        found = Recall(items, gate, QUOTA).from_chains(profile.liked[Label.TAG], "hot", 0, QUOTA, 1.0)
        middle = time.perf_counter()
        coarse_rank(items.arrays, gate, profile.interests, candidates, plan.feed.formula, 200, now - user.DAY)
        seconds["coarse"].append(time.perf_counter() - middle)
        seconds["index"].append(middle - start)
        assert found > 0.95 * QUOTA
    names = {"index": f"{QUOTA:,} unseen items from {INTERESTS} chains", "coarse": f"Coarse rank of {CANDIDATES:,}"}
    for stage, name in names.items():
        print("| {} | p50 {:.2f} ms, p99 {:.2f} ms |".format(name, *1000 * np.percentile(seconds[stage][1:], [50, 99])))


async def memory(items: Items, settings: Settings) -> None:
    """Through the API's own writes, on a simulated clock. Each page of ten is served, then shown."""
    store = open_store(settings)
    link = RedisLink(store.url, 5)
    people = People(link, store, settings)

    async def usage(user_id: str, pages: int, per_day: int, clicks: int, last: int = 1) -> int:
        sizes = []
        for page in range(pages):
            now, rows = time.time() + page / per_day * user.DAY, random.integers(1, len(items), 10)
            await people.add({user_id: served_entries(items.hashes[rows].tolist(), now, 600)}, now)
            acts = [("impression", row) for row in rows] + [("click", row) for row in rows[:clicks]]
            when = datetime.fromtimestamp(now, UTC)
            events = [{"type": kind, "item_id": items.name(row)[0], "time": when} for kind, row in acts]
            await people.add(
                {user_id: b"".join(entries_of(each, items, settings.feedback, now) for each in events)}, now
            )
            sizes.append(sum(store.client.memory_usage(key) or 0 for key in people.keys(user_id)))
        return max(sizes[-last:])

    print(f"| 10 impressions | {await usage('a', 1, 1, 0):,} bytes |")
    for days, clicks in ((30, 0), (30, 1), (120, 0), (120, 1)):
        most = await usage(f"{days}/{clicks}", 10 * days, 10, clicks, last=10 * days)
        print(f"| 100 impressions and {10 * clicks} clicks a day, the most in {days} days | {most:,} bytes |")
    await link.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--home", type=Path, required=True, help="of `api.py million`; built if it is missing")
    home = parser.parse_args().home.absolute()
    build("million", home, Path())
    PrivateRedis(home).stop()
    settings = load_settings(home=home)
    with tempfile.TemporaryDirectory() as scratch:
        pool = Pool(pool_table(LakeReader(settings).open("pool")), settings.vector_names)
        items = ItemKeeper(pool, "", settings, Sharer(Path(scratch)).draft).items  # in mapped files, as a server has it
        stages(World(settings, items, HotLists(**write_hot_lists((), 0, 0)), {}, BlockWriter(0).table, Rulebook()))
        try:
            asyncio.run(memory(items, load_settings(home=scratch)))
        finally:
            PrivateRedis(Path(scratch)).stop()


if __name__ == "__main__":
    main()
