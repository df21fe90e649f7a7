"""The main job, from files to answers, on real Delta and Redis."""

import json
import subprocess
import sys
import threading
from collections import defaultdict
from datetime import UTC, datetime

import pytest
from filelock import FileLock

from freshfeed.errors import FreshfeedError
from freshfeed.feed import Published
from freshfeed.lake import ITEM_STATS, LISTS, PUBLISHED, RECOMMENDATIONS
from freshfeed.services.redis_server import PrivateRedis, open_store
from freshfeed.store import Shelf
from freshfeed.synthetic import planted_log

LOG = planted_log(events=6000, users=300, items=200, topics=10)
ODD_ITEMS = ["c", "b:c", "news/1", "0", "7", "007", "9007199254740993", "[b]\x1b[31m"]
NOW = datetime.now(UTC)


def click(user, item, day=1, kind="click", **more):
    return {"user_id": user, "item_id": item, "type": kind, "time": f"2024-03-0{day}T12:00:00Z", **more}


@pytest.fixture(scope="module")
def site(shared_home):
    """A planted log, with a few users and items that each have a story."""
    home = shared_home
    home.configure(blocks={"count": 3}, recommend={"top_n": 20}, redis={"prefix": "test:"})
    events = [click(f"u{user}", f"v{item}") for user, item in zip(LOG.users, LOG.items, strict=True)]
    events += [click("{x}", item) for item in ODD_ITEMS] + [click("a:b", "c"), click("a", "b:c")]
    events += [click("sharer", "v0", kind="share"), click("sharer", "v10", kind="like")]
    events += [click("sharer", "v20", kind="impression"), click("sharer", "v30", kind="dislike")]
    events += [click("phone", "v1"), click("owner", "v11"), click("writer", "v12"), click("blocker", "v12")]
    events += [click("blocker", None, kind="block", author_id="writer")]
    events += [click(f"f{n}", "niche") for n in range(3)]
    home.load("events", events)
    items = [
        {"item_id": f"v{item}", "title": f"Video {item}", "categories": [f"A/V {item % 10}"]} for item in range(200)
    ]
    items += [{"item_id": "v2", "author_id": "writer"}, {"item_id": "unwatched", "categories": ["A/V 4"]}]
    items += [{"item_id": "v13", "hidden": True}, {"item_id": "v23", "expires_at": "2024-06-01"}]
    home.load("items", items)
    users = [{"user_id": f"f{n}", "Gender": "F"} for n in range(4)]
    home.load(
        "users", [*users, {"user_id": "owner", "aliases": ["phone"]}, {"user_id": "guest", "interests": ["A/V 5"]}]
    )
    assert home.json("nightly")["day"] == "2024-03-01"
    return home


def test_lists_and_recommendations_find_the_planted_tastes(site):
    live = Published.live(open_store(site.settings))
    on_taste = [
        int(item["item_id"][1:]) % 10 in LOG.tastes[user]
        for user in range(100)
        for item in live.recommend(f"u{user}", 5, NOW)["items"]
    ]
    assert sum(on_taste) > 0.8 * 500  # chance gives a fifth
    for name in site.settings.lists:
        assert {int(item[1:]) % 10 for item in site.ids("similar", "v5", "--list", name, "-n", 5)} == {5}


def test_answers_have_titles_and_reasons(site):
    body = site.json("recommend", "writer", "-n", 3)
    assert [(item["source"], item["because"]) for item in body["items"]] == [("rp3beta", "v12")] * 3
    assert not body["fallback"]
    text = site.run("recommend", "writer").out
    assert body["items"][0]["title"] in text
    assert "goes with Video 12" in text


@pytest.mark.parametrize("n", [0, -1, 1001])
def test_a_count_out_of_range_is_refused(site, n):
    live = Published.live(open_store(site.settings))
    for answer in (live.similar, live.recommend):
        with pytest.raises(FreshfeedError, match="from 1 to 1,000"):
            answer("v1", n, NOW)


def test_the_table_and_the_command_agree(site):
    table = defaultdict(list)
    for row in site.lake.read(RECOMMENDATIONS).sort("rank").collect():
        table[row.user_id].append((row.item_id, pytest.approx(row.score, rel=1e-5), row.source, row.because))
    assert {"guest", "f3", "owner", "blocker", "{x}"} < set(table)
    live = Published.live(open_store(site.settings))
    for user, expected in table.items():
        items = live.recommend(user, 20, NOW)["items"]
        assert [(item["item_id"], item["score"], item["source"], item["because"]) for item in items] == expected
        assert [item["score"] for item in items] == sorted((item["score"] for item in items), reverse=True)


def test_ids_come_back_unchanged_and_share_no_state(site):
    assert sorted(site.ids("similar", "007")) == sorted(set(ODD_ITEMS) - {"007"})
    assert sorted(site.ids("recommend", "a:b", "-n", 7)) == sorted(set(ODD_ITEMS) - {"c"})
    assert sorted(site.ids("recommend", "a", "-n", 7)) == sorted(set(ODD_ITEMS) - {"b:c"})
    assert "[b] [31m" in site.run("similar", "007").out


@pytest.mark.parametrize(
    ("user", "barred"),
    [("sharer", {"v0", "v10", "v20", "v30"}), ("writer", {"v2"}), ("blocker", {"v2"}), ("phone", {"v1", "v11"})],
)
def test_what_a_user_must_not_get(site, user, barred):
    everything = set(site.ids("recommend", "stranger", "-n", 1000))
    assert barred < everything
    assert set(site.ids("recommend", user, "-n", 1000)) == everything - barred - ({"v12"} if "v2" in barred else set())


def test_thin_histories_fall_back(site):
    firsts = {user: site.json("recommend", user) for user in ("stranger", "guest", "f3")}
    assert all(body["fallback"] and len(body["items"]) == 10 for body in firsts.values())
    assert [(body["items"][0]["source"], body["items"][0]["because"]) for body in firsts.values()] == [
        ("popular", None),
        ("popular_category", "A/V 5"),
        ("popular_group", "gender=f"),
    ]
    assert (
        firsts["stranger"]["items"][0]["item_id"]
        == site.lake.read(ITEM_STATS).sort("fans", ascending=False).first().item_id
    )
    body = site.json("similar", "unwatched")
    assert body["fallback"]
    assert {int(item["item_id"][1:]) % 10 for item in body["items"]} == {4}
    assert "neither the log nor the catalogue" in site.run("similar", "nothing", code=1).err
    assert "rp3beta, itemcf" in site.run("similar", "v1", "--list", "nope", code=1).err


def test_profiles_are_published_per_person(site):
    store = open_store(site.settings)
    owner, phone = store.get(store.live().version, Shelf.PEOPLE, ["owner", "phone"])
    assert (json.loads(owner)["categories"], phone) == ({"A/V 1": 1}, None)
    assert all(key.startswith(b"test:") for key in store.client.scan_iter(count=10_000))


def test_hiding_and_unhiding_need_no_rebuild(site):
    before = site.ids("similar", "v3")
    assert len(before) == 10
    assert not {"v13", "v23"} & {*before, *site.ids("recommend", "stranger", "-n", 1000)}
    site.load("items", [{"item_id": "v13", "hidden": False}, {"item_id": before[0], "hidden": True}])
    after = site.ids("similar", "v3")
    site.load("items", [{"item_id": "v13", "hidden": True}, {"item_id": before[0], "hidden": False}])
    assert (len(after), "v13" in after, before[0] in after) == (10, True, False)


def test_answers_survive_a_restart_and_need_neither_spark_nor_numba(site):
    expected = site.ids("recommend", "u1")
    assert "Stopped" in site.run("down").out
    assert not PrivateRedis(site.path).running()
    code = (
        "import sys; sys.modules.update(pyspark=None, numba=None, pyarrow=None); from freshfeed.cli import main; main()"
    )
    command = [sys.executable, "-c", code, "--home", site.path, "--config", site.config, "recommend", "u1", "--json"]
    assert [item["item_id"] for item in json.loads(subprocess.check_output(command))["items"]] == expected


def test_versions(home):
    """One story, since each step needs a nightly run before it."""
    assert "Nothing is published" in home.run("recommend", "u", code=1).err
    assert "no events" in home.run("nightly", code=1).err
    home.load("events", [click("u", "A", kind="dislike"), click("u", "B", kind="impression")])
    assert "is a positive" in home.run("nightly", code=1).err

    home.load("events", [click("bot", item) for item in "12345"] + [click("u", item) for item in "123"])
    home.run("nightly")
    assert (home.ids("recommend", "bot"), sorted(home.ids("recommend", "u"))) == ([], ["4", "5"])
    store = open_store(home.settings)
    first = store.live().version

    assert "stays live" in home.run("nightly", "--date", "2024-03-09", code=1).err
    with FileLock(home.path / "nightly.lock"):
        assert "Another `nightly`" in home.run("nightly", code=1).err

    home.load("events", [click("bot", item, day=2) for item in "67"])
    store.client.config_set("maxmemory", store.client.info("memory")["used_memory"] - 200_000)
    assert "maxmemory" in home.run("nightly", code=1).err
    store.client.config_set("maxmemory", 0)
    assert (store.live().version, sorted(home.ids("recommend", "u"))) == (first, ["4", "5"])

    answers, done = set(), threading.Event()

    def read_meanwhile():
        while not done.wait(0.02):
            items = Published.live(store).recommend("u", 10, NOW)["items"]
            answers.add("".join(sorted(item["item_id"] for item in items)))

    reader = threading.Thread(target=read_meanwhile)
    reader.start()
    try:
        home.run("nightly")
        lists, second = sorted(home.lake.read(LISTS).collect()), store.live().version
        home.run("nightly")
    finally:
        done.set()
        reader.join()
    assert answers == {"45", "4567"}
    assert sorted(home.lake.read(LISTS).collect()) == lists
    [published] = home.lake.read(PUBLISHED).collect()
    assert (published.version, published.tables["lists"]) == (store.live().version, home.lake.version(LISTS))
    keys = list(store.client.scan_iter("freshfeed:2024*", count=10_000))
    assert {key.split(b":")[1].decode() for key in keys} == {second, published.version}
    assert {store.client.ttl(key) for key in keys} == {-1}

    assert "already published" in home.run("nightly", "--date", "2024-03-01").err
    assert store.live().version == published.version
