"""Built lists from files to answers: labels, the night, the API, the near-line refresh and the backtest."""

import csv
import io
import json
import time
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from conftest import ALL_LISTS
from serving import Api, eventually, ids
from test_stream import MIDNIGHT, streaming

from freshfeed.backtest.run import backtest
from freshfeed.batch.list_job import last_builder
from freshfeed.batch.restore import restore
from freshfeed.feed import Published
from freshfeed.lake import EVENTS, FEEDBACK, ITEMS, LABELS, LISTS, RECOMMENDATIONS, SERVED
from freshfeed.lists.clicks import clicks_of
from freshfeed.services.redis_server import open_store
from freshfeed.synthetic import planted_catalogue, planted_log

WORLD = planted_catalogue(items=1200, topics=40, reuploads=40)
COPY, ORIGINAL, COLD = "v1200", f"v{WORLD.originals[1200]}", "v1199"
START = MIDNIGHT.timestamp() - 86_400
RECORDS = [each | {"published_at": START - 10**6} for each in WORLD.records]
CONFIG = {"lists": ALL_LISTS, "recommend": {"top_n": 50}, "feed": {"ranker": "formula"}}


def click(user_id, item_id, at, **more):
    return {"user_id": user_id, "item_id": item_id, "type": "click", "time": START + at} | more


def number(item_id):
    return int(item_id[1:])


def served_pages():
    """Lists of items on the anchor's topic, in no order, and the clicks that they got."""
    random, pages, events = np.random.default_rng(0), [], []
    for page, anchor in enumerate(random.integers(1190, size=1200).tolist()):
        items, at = anchor % 40 + 40 * random.permutation(29)[:8], 4000 + 60 * page
        entries = [(f"v{item}", place, 1.0, "content", f"v{anchor}", None) for place, item in enumerate(items, 1)]
        when = datetime.fromtimestamp(START + at, UTC)
        pages.append((f"r{page}", when, "similar", f"w{page}", "side", False, False, {}, {}, [], entries, when.date()))
        chosen = items[random.random(8) < WORLD.click_chances(np.full(8, anchor), items)]
        events += [click(f"w{page}", f"v{item}", at + 5, request_id=f"r{page}", scene="side") for item in chosen]
    return pages, events


@pytest.fixture(scope="module")
def site(shared_home):
    """After a night with no labels, and one with."""
    home, log = shared_home, planted_log(events=3000, users=400, items=800, topics=40)
    home.configure(**CONFIG)
    pages, events = served_pages()
    events += [click(f"u{user}", f"v{item}", at) for at, (user, item) in enumerate(zip(*log[:2], strict=True))]
    home.load("items", [*RECORDS, {"item_id": "=1+1", "title": "=cmd " + WORLD.records[0]["title"]}])
    home.load("events", [*events, click("saw", ORIGINAL, 9), click("saw", f"v{number(ORIGINAL) % 40}", 10)])
    home.first_night = home.run("nightly").err
    home.run("pairs", home.folder / "pairs.csv", "-n", 900)
    with (home.folder / "pairs.csv").open(encoding="utf-8-sig") as file:
        home.exported = list(csv.DictReader(file))
    rows = [each for each in home.exported if "=" not in each["item_id"] + each["other_id"]]
    # As a spreadsheet might save it: the ids mangled, and some rows left open.
    answers = [WORLD.topics[number(each["item_id"])] == WORLD.topics[number(each["other_id"])] for each in rows]
    saved = [
        ("Yes" if yes else "no" if at % 50 else "", 7, 7, each["pair"])
        for at, (yes, each) in enumerate(zip(answers, rows, strict=True))
    ]
    home.labelled = home.json("import", "labels", home.table("done.csv", "Relevant,item_id,other_id,pair", saved))
    assert home.labelled["stored"] == sum(bool(each[0]) for each in saved)
    home.lake.append(SERVED, home.spark.createDataFrame(pages, SERVED.schema))
    home.second_night = home.run("nightly").err
    return home


def test_a_night_says_what_its_models_rest_on(site):
    assert "weak signal" in site.first_night
    assert "weak signal" not in site.second_night
    assert "attractiveness ranks, by 9,600 shown items" in site.second_night


def test_the_lists_are_relevant_and_more_attractive_than_their_topic(site):
    rows = site.lake.read(LISTS).where("list = 'content' AND item_id != '=1+1'").collect()
    pairs = [
        (number(row.item_id), number(item), at)
        for row in rows
        for at, item in enumerate(row["items"])
        if item[0] == "v"
    ]
    anchors, items, places = np.array(pairs).T
    assert (WORLD.topics[anchors] == WORLD.topics[items]).mean() >= 0.85
    assert WORLD.appeal[items[places < 5]].mean() > 1.15 * WORLD.appeal.mean()


def test_counts_are_those_from_before_an_item_was_served(site):
    lake, library, day = site.lake, last_builder(site.lake).library, (MIDNIGHT - timedelta(days=1)).date()
    events, feedback = lake.read(EVENTS), lake.read(FEEDBACK)
    clicks = clicks_of(lake.read(SERVED), events, lake.read(ITEMS), feedback, library, site.settings, day)
    fans = np.array(
        [(number(row[0]), row[1]) for row in feedback.selectExpr("item_id", "unix_seconds(time)").collect()]
    )
    for at in range(0, 9600, 97):
        served = START + 4000 + 60 * (at // 8)
        times = fans[
            (fans[:, 0] == number(library.ids[clicks.pairs.others[at]])) & (fans[:, 1] < served // 3600 * 3600), 1
        ]
        assert clicks.pairs["fans"][at] == pytest.approx(np.exp2((times - served) / 3600 / 168).sum(), rel=1e-4)


def test_exported_pairs_stay_text_and_a_later_answer_replaces_an_earlier(site):
    assert len({each["pair"] for each in site.exported}) == 900
    assert not any(cell.startswith("=") for each in site.exported for cell in each.values())
    assert "exists" in site.run("pairs", site.folder / "pairs.csv", code=1).err
    before = site.lake.read(LABELS).count()
    site.run("import", "labels", site.write("own.csv", "anchor;candidate;label\n007;7;1\n7;007;0\n"))
    assert [row.relevant for row in site.lake.read(LABELS).where("other_id = '007'").collect()] == [False]
    assert site.lake.read(LABELS).count() == before + 1
    assert "relevant" in site.run("import", "labels", site.write("bad.csv", "item_id,other_id\na,b\n"), code=1).err


def test_the_commands_know_content_and_copies_after_redis_is_refilled(site):
    open_store(site.settings).client.flushall()
    assert restore(site.spark, site.settings, say=len)
    assert len(Published.live(open_store(site.settings))._originals) >= 75
    cold = site.json("similar", COLD)
    assert (cold["fallback"], {item["source"] for item in cold["items"]}) == (False, {"content"})
    assert ORIGINAL not in site.ids("similar", COPY, "-n", 100)
    assert COPY not in site.ids("recommend", "saw", "-n", 1000)
    table = site.lake.read(RECOMMENDATIONS).where("user_id = 'saw'").sort("rank").collect()
    assert [row.item_id for row in table] == site.ids("recommend", "saw", "-n", 50)


def test_the_api_hides_copies_and_the_stream_takes_in_new_items(site):
    def content(item_id):
        return [
            item["item_id"]
            for item in api.similar(item_id, list="content", n=30)["items"]
            if item["source"] == "content"
        ]

    def everything(user_id):
        return set(api.peek(user_id, n=200, categories=WORLD.records[number(ORIGINAL)]["categories"]))

    other = WORLD.records[number(ORIGINAL) % 40 + 1160]
    halves = [" ".join(each["text"].split()[:12]) for each in (WORLD.records[1199], WORLD.records[1159])]
    new = WORLD.records[1199] | {"item_id": "new", "title": WORLD.records[1119]["title"][:40], "text": " ".join(halves)}
    with streaming(site):
        with Api(site) as api:
            assert len(everything("stranger") & {ORIGINAL, COPY}) == 1
            assert not everything("saw") & {ORIGINAL, COPY}
            api.act("live", "impression", COPY)
            assert not everything("live") & {ORIGINAL, COPY}
            api.act("cold", "click", COLD)
            assert "by_content" in {item["source"] for item in api.feed("cold", n=40)["items"]}

            api.act("early", "click", other["item_id"])
            api.post("items", [new, other | {"item_id": "again", "author_id": "thief"}])
            neighbours = eventually(lambda: site_has(api, "new") and content("new"), 60)
            assert np.mean([number(each) % 40 == 39 for each in neighbours[:10]]) >= 0.8
            eventually(lambda: "new" in ids(api.similar(COLD, list="fresh", n=1)))
            eventually(lambda: "again" not in everything("early"))
            assert site.ids("similar", "new", "--list", "content", "-n", 3) == content("new")[:3]
        site.load("items", [new | {"item_id": "imported", "title": "From a file", "published_at": time.time()}])
        with Api(site) as api:
            assert eventually(lambda: site_has(api, "imported") and content("imported"))
            assert eventually(lambda: site_has(api, "new") and content("new"))[:3] == site.ids(
                "similar", "new", "-n", 3
            )
            assert "again" not in everything("early")


def site_has(api, item_id):
    return api.client.get("/v1/similar", params={"item_id": item_id}).status_code == 200


def test_the_backtest_lists_an_item_from_its_publication_and_hides_its_copies(site):
    day = 86_400
    later = [
        RECORDS[at] | {"item_id": name, "published_at": START + day + 600} for name, at in (("late", 3), ("twin", 5))
    ]
    later[0] |= {"title": WORLD.records[43]["title"], "author_id": "someone"}
    site.load("items", later)
    events = [click("early", "v3", day + 300), click("early", "v9", day + 400), click("other", "v7", day + 700)]
    events += [click("after", "v3", day + 800), click("after", "late", day + 900)]
    site.load("events", [*events, click("twice", "v5", day + 1000), click("twice", "twin", day + 1100)])
    dump = io.BytesIO()
    report = backtest(site.spark, site.settings, MIDNIGHT, MIDNIGHT + timedelta(hours=1), k=50, dump=dump, say=len)
    pages = {
        (each["user_id"], each["item_id"]): each["items"] for each in map(json.loads, dump.getvalue().splitlines())
    }
    assert "late" not in pages["early", "v9"]
    assert "late" in pages["after", "late"]
    assert "twin" not in pages["twice", "twin"]
    assert report["feed"]["sources"]["new_by_content"]["hits"] >= 1
