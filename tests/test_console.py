"""The console in a real browser, on a real server with a published night and a trained model."""

import asyncio
import os
import pty
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from urllib.parse import urlencode

import httpx
import numpy as np
import pytest
from browsing import Tab, chromium
from playwright.sync_api import expect
from serving import FRESHFEED, Api, eventually, ids
from test_watchdog import write_table
from worlds import planted

from freshfeed.batch import train
from freshfeed.batch.archive import catch_up
from freshfeed.console.item_page import refresh_of
from freshfeed.events import id_hash
from freshfeed.experiments import report as reports
from freshfeed.feed.plans import Plans
from freshfeed.incremental.refresh import put_on_agenda
from freshfeed.incremental.tables import REFRESHED, Write, table_names
from freshfeed.lake import EDITS
from freshfeed.lake_format import MONITORING, REPORTS
from freshfeed.monitoring.report import Feature, Report
from freshfeed.services.kafka_server import open_log
from freshfeed.services.redis_server import PrivateRedis, open_store
from freshfeed.state.journals import UserKeys
from freshfeed.state.link import RedisLink
from freshfeed.state.shards import RedisTables
from freshfeed.stream.learning import OnlineLearning
from freshfeed.supervision.notes import Note
from freshfeed.synthetic import planted_log

MARKUP = "<b id=\"bold\">Tom & 'Jerry'</b> #1?a=b%20 é漢"
LOG = planted_log(events=4000, users=150, items=200, topics=5)
CONFIG = {
    "serve": {"demo": "simulated"},
    "training": {"nightly": False, "every_minutes": None, "trees": 10},
    "online": {"bits": 10},
    "scenes": {"kids": {"filter": {"age": {"at_most": {"context": "age"}}}}},
    "experiments": {"order": {"arms": {"control": {"share": 0.5}, "new": {"share": 0.5}}}},
}


def prepare(home):
    """A night, a model that passes the gate and one that does not, and the first online weights."""
    clicks = [(f"u{user}", f"v{item}") for user, item in zip(LOG.users, LOG.items, strict=True)]
    clicks += [(user, item) for user in (MARKUP, "u1", "u2", "u3") for item in (MARKUP, "v0")]
    home.load("events", [{"user_id": user, "item_id": item, "type": "click", "time": 1.7e9} for user, item in clicks])
    items = [{"item_id": f"v{at}", "title": f"Video {at}", "categories": [f"topic {at % 5}"]} for at in range(200)]
    odd = {"item_id": MARKUP, "title": f"Title {MARKUP}", "categories": [MARKUP], "tags": [MARKUP], "author_id": "<i>"}
    home.load("items", [*items, odd])
    home.run("nightly")
    columns = Plans(home.settings).features.columns
    for start, goal in enumerate([lambda x: 5 * x["recall"] - 2 * x["popularity"] - 2, lambda x: 0 * x["recall"] - 1]):
        samples = planted({"click": goal}, columns, ["recall", "popularity"], 5000, seed=start)
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(train, "replayed_samples", lambda *_, samples=samples: (samples, "impressions"))
            home.run("train")
    OnlineLearning(home.spark, home.settings, pytest.fail).step()


@pytest.fixture(scope="module")
def api(shared_home):
    shared_home.configure(**CONFIG)
    prepare(shared_home)
    with Api(shared_home) as api:
        api.admin_key = (shared_home.path / "admin.key").read_text()
        api.feed("u9")  # so that Health has a page to show
        yield api


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def tab(api, browser):
    with Tab(browser, api.url) as tab:
        yield tab
        assert not tab.page.locator("#bold").count()


def look(api, user_id, **query):
    return api.call("GET", "/v1/console/user", params={"user_id": user_id, **query})


def test_the_root_is_html_only_for_those_who_ask_and_bad_input_is_refused(api):
    assert api.call("GET", "/")["name"] == "Freshfeed"
    page = api.client.get("/", headers={"Accept": "text/html", "Sec-Fetch-Site": "cross-site"})  # a link in a chat
    assert "<title>Freshfeed" in page.text
    assert page.headers["content-security-policy"].startswith("default-src 'none'; script-src 'self';")
    for headers in ({"Sec-Fetch-Site": "cross-site"}, {"Host": "example.org"}):
        api.call("GET", "/v1/console/status", 403, headers=headers)
    for path in ("/console/missing.js", "/console/%2e%2e/pages.py", "/v1/console/item?item_id=missing"):
        api.call("GET", path, 404)
    api.call("GET", "/v1/admin/editor", 401)
    for name, value in {"n": 101, "scene": "x", "arm": "x", "context": "[", "item_id": "x" * 513}.items():
        assert name in api.call("GET", "/v1/console/user", 422, params={"user_id": "u1", name: value})["detail"]
    assert not [path for path in api.call("GET", "/openapi.json")["paths"] if "console" in path]


def test_looking_changes_nothing_in_redis_or_kafka(api, tab):
    store, log = open_store(api.home.settings), open_log(api.home.settings)
    api.act("u5", "click", "v7")
    api.act("loser", "click", "v7")
    api.feed("u5"), api.feed("loser")
    eventually(
        lambda: all(sum(log.ends(30)[topic].offsets) == api.metric("pages_total") for topic in ("served", "features"))
    )
    # The worker's copy could give this user back, and a request for a page would.
    assert store.client.delete(UserKeys.of(store.prefix, "loser").journal)

    def state():
        return {key: store.client.dump(key) for key in store.client.scan_iter() if b"changes" not in key}, log.ends(30)

    known, coming = state(), api.feed("u5", dry_run=True)
    for user_id in ("u5", "loser", "never seen"):
        tab.open(f"/user?{urlencode({'id': user_id, 'item': 'v9'})}")
        expect(tab.card("Feed").get_by_role("link")).to_have_count(10)
    assert [(each["item_id"], each["score"]) for each in look(api, "u5")["feed"]] == [
        (each["item_id"], pytest.approx(each["score"])) for each in coming["items"]
    ]
    expect(tab.main).to_contain_text("Nothing is known of this id")
    assert state() == known
    assert ids(api.feed("u5")) == ids(coming)


def test_a_user_and_any_item_by_the_keyboard_alone(api, tab):
    api.act(MARKUP, "like", MARKUP)
    keyboard, why = tab.page.keyboard, tab.card("Why, or why not")
    tab.open("/health")
    tab.tab_to(tab.page.get_by_role("link", name="One user"))
    keyboard.press("Enter")
    expect(tab.page.get_by_label("User id")).to_be_focused()
    expect(tab.main.get_by_role("link")).to_have_count(8)  # users to try
    keyboard.type(MARKUP + "\n")
    for window in ("Long term", "Today", "Recent"):
        expect(tab.card(window)).to_contain_text(MARKUP)
    expect(tab.main).to_contain_text("Ranked by model 1 (online)")

    first, [expected, *_] = tab.card("Feed").get_by_role("link").first, look(api, MARKUP)["feed"]
    tab.tab_to(first)
    keyboard.press("Enter")
    expect(why).to_contain_text("It is shown at place 1.")
    expect(first).to_be_focused()
    expect(why.locator("dl")).to_contain_text(expected["because_title"])
    *parts, total = [
        float(each.replace("\N{MINUS SIGN}", "-")) for each in why.locator(".bars .figure").all_inner_texts()
    ]
    assert (sum(parts), total) == pytest.approx([expected["score"]] * 2, abs=0.005)

    tab.tab_to(why.get_by_role("combobox"))
    keyboard.type("jerry tom\n")
    expect(why).to_contain_text("The user acted on it.")
    tab.open(tab.page.url.partition("#")[2])
    expect(why.get_by_role("heading", level=3).first).to_have_text(f"Title {MARKUP}not shown")
    tab.open("/user?id=u1&scene=kids&item=v199&context=age%3D7")
    expect(why).to_contain_text("Its attribute age fails")
    expect(tab.card("Feed")).to_contain_text("The feed is empty")


def test_an_items_lists_are_those_that_similar_serves(api, tab):
    tab.open("/item")
    tab.page.keyboard.insert_text(MARKUP)
    tab.page.get_by_role("option").first.click()
    expect(tab.card("Record")).to_contain_text(MARKUP)
    for name in ("rp3beta", "itemcf"):
        titles = [each["title"] for each in api.similar(MARKUP, list=name, n=3)["items"]]
        assert tab.card(name).get_by_role("link").all_inner_texts()[:3] == titles
    night = api.call("GET", "/v1/console/item", params={"item_id": "v0"})["night"]
    assert (night["priority"] > 10, time.time() - night["time"] < 3600) == (True, True)
    tab.card("itemcf").get_by_role("link").first.click()
    expect(tab.main.locator("h2.title")).to_contain_text(titles[0])
    tab.page.go_back()
    expect(tab.main.locator("h2.title")).to_contain_text(MARKUP)


def test_an_items_last_refresh_and_its_wait_for_the_next(api):
    store, done, due = open_store(api.home.settings), np.array([id_hash("v1")]), np.array([id_hash("v2")])
    live = RedisTables(store, "of this test", 4)
    live.create(table_names({}))
    live.commit([Write(REFRESHED, done, [np.float64(123).tobytes()]), put_on_agenda(live, due)], range(4), 0, 1)

    async def read():
        link = RedisLink(store.url, 30)
        found = [await refresh_of(link, live, each.item()) for each in (done, due)]
        await link.close()
        return found

    with ThreadPoolExecutor(1) as thread:  # Playwright has this thread's event loop
        found = thread.submit(asyncio.run, read()).result()
    assert found == [{"time": 123, "is_waiting": False}, {"time": None, "is_waiting": True}]


def test_models_and_experiments(api, tab):
    features = {"recall": Feature(coverage=1, psi=0.02), "duration": Feature(coverage=0.5, psi=3.5, usual_psi=0.1)}
    checked = Report(time=time.time(), earlier_days=7, features=features, faults={"drift": "It has drifted."})
    write_table(api.home.settings, MONITORING, {"time": [0]}, checked.model_dump())
    lift = {"difference": {"value": 0.01}, "lift": {"value": 0.25, "low": 0.1, "high": 0.4}, "significant": True}
    arms = {
        "2": {"users": 700, "expected_share": 0.5, "metrics": {"ctr": {"value": 0.04, "low": 0.035, "high": 0.045}}},
        "1": {"users": 300, "expected_share": 0.5, "metrics": {"ctr": {"value": 0.05, "p_value": 0.004} | lift}},
        MARKUP: {"users": 0, "imported": True, "metrics": {"ctr": {}}},
    }
    ratio = {"p_value": 1e-9, "mismatch": True}
    report = reports.Report(experiment=MARKUP, time=0, control="2", arms=arms, sample_ratio=ratio, warnings=["Uneven."])
    write_table(api.home.settings, REPORTS, {"time": [0]}, {MARKUP: report.model_dump()})

    tab.open("/models")
    runs = tab.card("Gate decisions").get_by_role("listitem")
    expect(runs).to_contain_text(["Model 2refused", "Model 1promoted"])
    expect(runs.last.locator(".dot")).to_have_count(2)
    expect(tab.card("History")).to_contain_text("Model 1")
    expect(tab.card("Feature drift").locator(".bar-row")).to_contain_text(["duration3.5", "recall0.02"])
    expect(tab.page.get_by_role("alert")).to_have_text("It has drifted.")
    tab.card("FTRL weights over time").get_by_label("Feature").select_option("recall")
    expect(tab.card("FTRL weights over time").locator("path.line")).to_have_count(1)

    tab.open("/experiments")
    expect(tab.main).to_contain_text("No result yet")
    tab.page.get_by_role("link", name=MARKUP).click()
    expect(tab.page.get_by_role("alert")).to_have_text("Uneven.")
    expect(tab.card("Users per arm")).to_contain_text("mismatch")
    rows = ["24%3.5% to 4.5%", "15%", f"{MARKUP}–", "1+25%+10% to +40%"]  # noqa: RUF001
    expect(tab.card("CTR").locator(".bar-row")).to_have_text(rows)
    expect(tab.card("CTR")).to_contain_text("1: higher, p = 0.004")
    whisker, zero = (tab.card("CTR").locator(name).last.bounding_box() for name in (".whisker", ".zero"))
    assert whisker["width"] / (whisker["x"] - zero["x"]) == pytest.approx(3, abs=0.1)


def test_health_shows_the_traffic_and_the_alerts(api, tab):
    Note(api.home.path, "alerts").write(open={"stream": {"text": MARKUP, "since": time.time()}})
    eventually(lambda: (api.call("GET", "/v1/console/traffic") or {}).get("stages"), 60)
    tab.open("/health")
    expect(tab.page.get_by_role("alert")).to_contain_text(MARKUP)
    for stage in ("recall", "coarse", "fine", "display"):
        expect(tab.card("Latency per stage")).to_contain_text(stage)
    expect(tab.card("Throughput").locator("path.line")).to_have_count(3)
    expect(tab.card("List ages")).to_contain_text(api.call("GET", "/readyz")["versions"]["lists"])

    def counted():
        points = api.call("GET", "/v1/console/traffic")["points"]
        pages = sum(each["pages"] * (each["time"] - last["time"]) for last, each in pairwise(points))
        return pages + 5 * points[0]["pages"] == pytest.approx(api.metric("pages_total"), abs=0.5)

    eventually(counted, 60)


def test_a_visitor_clicks_and_the_feed_follows(api, tab):
    tab.open()
    expect(tab.page.locator("#demo")).to_contain_text("Simulated")
    titles, visitor = tab.page.locator(".tile b"), tab.main.get_by_role("link").inner_text()
    first = titles.all_inner_texts()
    titles.first.click()
    expect(tab.card("What changed")).to_contain_text(f"You clicked {first[0]}.")
    assert (titles.count(), set(titles.all_inner_texts()) & set(first)) == (12, set())
    assert tab.page.locator(".tile.caused").count() >= 6
    assert [each["item"]["title"] for each in look(api, visitor)["actions"]] == first[:1]
    assert "was shown" in look(api, visitor, item_id=f"v{first[1].split()[1]}")["why"]["text"]
    tab.press("Start as someone new")
    expect(tab.card("Click anything")).to_contain_text("knows nothing of you")
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for fragment in ("/health", "/user?id=u1&item=v0", "/item?id=v0", "/models", "/experiments", "/nowhere"):
        tab.open(fragment)
        assert tab.page.evaluate("document.documentElement.scrollWidth") == 390, fragment


def test_the_editor_pins_boosts_bans_and_switches(api, browser):
    def peek():
        return api.feed("u8", dry_run=True)["items"]

    before = peek()
    with Tab(browser, api.url, refusals=[401, 422]) as tab:
        tab.open("/editor")
        tab.page.keyboard.type("wrong\n")
        expect(tab.page.get_by_role("alert")).to_contain_text("refused")
        tab.open(f"key={api.admin_key}")
        assert api.admin_key not in tab.page.url
        tab.open(f"/editor?{urlencode({'item': MARKUP})}")
        form, rows = tab.card("New rule"), tab.card("Standing rules").locator("tbody tr")
        tab.page.get_by_label("Your name").fill(MARKUP)
        form.get_by_label("Position").fill("2")
        tab.press("Add rule")
        expect(rows).to_contain_text([f"Pin at 2 Title {MARKUP}"])
        assert peek()[1]["item_id"] == MARKUP

        form.locator("[name=action]").select_option("boost")
        form.locator("[name=item_id]").fill(before[-1]["item_id"])
        form.get_by_label("Factor").fill("900")
        form.get_by_label("From").fill("2020-01-02T00:00")
        form.get_by_label("Until").fill("2020-01-01T00:00")
        tab.press("Add rule")
        expect(tab.page.locator("#toast")).to_contain_text("ends_at must come after starts_at")
        form.get_by_label("Until").fill("")
        tab.press("Add rule")
        expect(rows).to_have_count(2)
        assert peek()[0]["item_id"] == before[-1]["item_id"]

        form.locator("[name=action]").select_option("ban")
        form.locator("select").nth(1).select_option("tag")
        form.locator("[name=tag]").fill(MARKUP)
        form.locator("[name=tag]").press("Enter")
        expect(rows).to_have_count(3)
        assert MARKUP not in [each["item_id"] for each in peek()]

        switch = tab.page.get_by_role("switch", name="similar")
        switch.press("Space")
        expect(rows.first).to_contain_text("Off source similar")
        expect(switch).to_be_focused()
        assert "similar" in {each["source"] for each in before} - {each["source"] for each in peek()}
        switch.press("Space")
        for left in (3, 2, 1):
            expect(rows).to_have_count(left)
            rows.first.get_by_role("button").click()
        expect(tab.card("Standing rules")).to_contain_text("There are no rules")
        expect(tab.card("Latest changes").locator("tbody tr").first).to_contain_text("RemovedPin at 2")
    assert [each["item_id"] for each in peek()] == [each["item_id"] for each in before]
    assert {each["editor"] for each in api.admin("GET", "edits")} == {MARKUP}
    assert "No source is named" in api.admin("POST", status=422, json={"action": "off", "source": "x"})["detail"]


def test_another_host_knows_the_switch_and_with_an_api_key_nothing_leaks(api, browser):
    api.admin("POST", json={"action": "off", "source": "tags", "scene": "kids"})
    keys = {"FRESHFEED_SERVE__API_KEY": "for the backend", "FRESHFEED_SERVE__DEMO": "own_log"}
    with Api(api.home, key="for the backend", **keys) as other, Tab(browser, other.url, refusals=[404]) as tab:
        routes = ["status", "traffic", "models", "experiments", "choices", "user", "item", "search", "cards", "users"]
        for path in (*(f"/v1/console/{route}" for route in routes), "/v1/admin/users", "/v1/admin/editor"):
            other.call("GET", path, 401)
            assert httpx.get(other.url + path, trust_env=False).status_code == 401
        assert httpx.get(other.url, trust_env=False).status_code == 401
        tab.open("/editor?scene=kids")
        assert not [each for each in tab.requests if "/v1/" in each]
        tab.page.keyboard.type(api.admin_key + "\n")
        expect(tab.page.get_by_role("switch", name="tags")).not_to_be_checked()
        tab.open("/visit")
        tab.page.get_by_label("API key").fill("for the backend")
        tab.press("Sign in")
        expect(tab.page.locator(".tile")).to_have_count(12)
        tab.open("/item?id=missing")
        expect(tab.page.get_by_role("alert")).to_contain_text("is not in the catalogue")
        tab.press("Sign out")
        expect(tab.page.get_by_label("Admin key")).to_be_focused()
        assert not [each for each in tab.requests if api.admin_key in each]
    assert api.admin_key not in other.log.read_text()


def test_the_address_has_the_key_only_on_a_terminal(api):
    command = [FRESHFEED, "console", "--home", api.home.path]
    assert subprocess.check_output(command, text=True) == "http://127.0.0.1:8000/\n"
    screen, terminal = pty.openpty()
    for environment, fragment in (({}, f"#key={api.admin_key}"), ({"FRESHFEED_SERVE__ADMIN_KEY": "mine"}, "")):
        subprocess.run(command, stdout=terminal, env=os.environ | environment, check=True)
        assert os.read(screen, 999).decode().strip() == f"http://127.0.0.1:8000/{fragment}"
    os.close(screen), os.close(terminal)


@pytest.mark.long
def test_a_switch_reaches_the_table_of_edits(api):
    edit = api.admin("POST", json={"action": "off", "source": "authors"})
    catch_up(api.home.spark, api.home.settings)
    [row] = api.home.lake.read(EDITS).where(f"edit_id = '{edit['edit_id']}'").collect()
    assert '"source":"authors"' in row.record


def test_the_pages_work_without_redis(api, tab):
    PrivateRedis(api.home.path).stop()
    tab.open("/user?id=u1&item=v0")
    expect(tab.main).to_contain_text("Redis is down")
    tab.open("/item?id=v0")
    expect(tab.card("rp3beta").get_by_role("link")).to_have_count(10)
    expect(tab.card("itemcf")).to_contain_text("It is in Redis, which did not answer")
    eventually(lambda: api.call("GET", "/v1/console/models")["weights"] is None, 60)
    tab.open("/models")
    expect(tab.card("FTRL weights over time")).to_contain_text("does not answer")
    tab.open("/health")
    expect(tab.card("Parts")).to_contain_text("Redisfailing")
