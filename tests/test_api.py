"""The API over real HTTP, Redis and Kafka, on a published version. Tests keep apart by their users and categories."""

import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from serving import Api, eventually, ids

from freshfeed.lake import EDITS, EVENTS, ITEMS, QUARANTINE, SERVED
from freshfeed.services.redis_server import open_store
from freshfeed.synthetic import planted_log

LOG = planted_log(events=8000, users=300, items=400, topics=10)
ODD_IDS = ["c", "b:c", "news/1", "0", "7", "007", "9007199254740993", "{x}", "é 漢\n'\"<b>"]
CONFIG = {
    "pool": {"hot_lists_mb": 0.15},  # about a third of the lists
    "inputs": {
        "theirs": {
            "kind": "candidates",
            "query": "SELECT * FROM VALUES ('chosen', 'v399', 2), ('chosen', 'v398', 1) AS t(user_id, item_id, rank)",
        }
    },
    "feed": {"sources": {"theirs": {"kind": "candidates", "weight": 2}}},
    "scenes": {
        "regional": {"filter": {"territories": {"context": "country"}, "age_rating": {"at_most": {"user": "age"}}}},
        "quick": {"lapse_seconds": 2},
    },
    "experiments": {
        "order": {
            "arms": {"control": {"share": 0.5}, "new": {"share": 0.5, "feed": {"sources": {"tags": {"order": "new"}}}}}
        },
    },
}


def event(user, item, kind="click", **more):
    return {"user_id": user, "item_id": item, "type": kind, "time": "2024-03-01T12:00:00Z", **more}


def topic(item_id):
    return int(item_id[1:]) % 10


@pytest.fixture(scope="module")
def api(shared_home):
    home = shared_home
    home.configure(**CONFIG)
    events = [event(f"u{user}", f"v{item}") for user, item in zip(LOG.users, LOG.items, strict=True)]
    events += [event("bot", f"v{item}") for item in range(390)]
    events += [event("phone", "v1"), event("phone", None, "block", author_id="author1")]
    events += [event("fan", None, "follow", author_id="author7")]
    events += [event(f"f{n}", "v397") for n in range(3)]
    events += [event("glancer", "v0", "impression", time="2024-01-01"), event("glancer", "v1", "impression")]
    home.load("events", events)
    items = [
        {
            "item_id": f"v{item}",
            "title": f"Video {item}",
            "categories": [f"topic {item % 10}"],
            "author_id": f"author{item % 50}",
        }
        for item in range(400)
    ]
    items.append({"item_id": "from the phone", "author_id": "phone"})
    home.load("items", [*items, {"item_id": "barred", "hidden": True, "categories": ["sync"]}])
    users = [{"user_id": f"f{n}", "Gender": "F", "Age": 30} for n in range(4)]
    home.load("users", [*users, {"user_id": "owner", "aliases": ["phone"]}])
    home.run("nightly")
    with Api(home, "--workers", "2") as api:
        yield api


def stock(api, category, count, **more):
    names = [f"{category}{number}" for number in range(count)]
    api.post("items", [{"item_id": name, "categories": [category], **more} for name in names])
    return names


def test_a_known_user_gets_their_tastes_with_reasons(api):
    pages = {user: api.feed(f"u{user}", n=5, dry_run=True) for user in range(60)}
    on_taste = [topic(item) in LOG.tastes[user] for user, page in pages.items() for item in ids(page)]
    assert sum(on_taste) > 0.7 * len(on_taste)  # chance gives a fifth
    for user, page in pages.items():
        history = {f"v{item}" for item in LOG.items[LOG.users == user]}
        assert not history & set(ids(page))
        assert {item["because"] for item in page["items"] if item["source"] == "similar"} <= history
        assert (page["fallback"], page["degraded"]) == (False, False)
    memory, redis = (api.metric("list_look_ups_total", place=place) for place in ("memory", "redis"))
    assert memory > redis / 2 > 0  # a third of the lists, but those of the popular anchors


def test_a_new_user_gets_a_fallback_and_then_the_neighbours_of_their_click(api):
    assert api.feed(None)["fallback"]
    first = api.feed("newcomer")
    assert first["fallback"]
    assert len(first["items"]) == 10
    api.act("newcomer", "click", "v53")
    second = api.feed("newcomer")
    assert not second["fallback"]
    assert not {"v53", *ids(first)} & set(ids(second))
    assert (second["items"][0]["source"], second["items"][0]["because"]) == ("similar", "v53")


def test_the_nightly_state_reaches_each_source(api):
    def sources(user):
        return {item["item_id"]: (item["source"], item["because"]) for item in api.feed(user, dry_run=True)["items"]}

    assert list(sources("chosen").items())[:2] == [("v398", ("theirs", None)), ("v399", ("theirs", None))]
    assert sources("f3")["v397"] == ("group", "gender=f")
    assert ("followed", "author7") in sources("fan").values()
    api.post("users", {"user_id": "her", "attributes": {"gender": "f"}})
    assert sources("her")["v397"] == ("group", "gender=f")
    api.post("users", {"user_id": "guest", "interests": ["topic 8"]})
    assert next(iter(sources("guest").values())) == ("categories", "topic 8")


def test_a_long_history_is_excluded_and_an_old_impression_is_not(api):
    everything = [f"topic {number}" for number in range(10)]
    assert set(api.peek("bot", n=50, categories=everything)) == {f"v{item}" for item in range(390, 400)}
    assert set(api.home.ids("recommend", "bot", "-n", 50)) <= {f"v{item}" for item in range(390, 400)}
    assert {"v0", "v1"} & set(api.peek("glancer", n=400)) == {"v0"}


def test_an_alias_shares_its_owners_state(api):
    api.act("phone", "click", "v22")
    for user in ("owner", "phone"):
        assert not {"v1", "v22", "v51", "v101"} & set(api.peek(user, n=400))  # the last two are the blocked author's
    assert ids(api.post("rank", {"user_id": "owner", "item_ids": ["from the phone"]})) == []
    api.post("items", {"item_id": "teens", "attributes": {"territories": "ar", "age_rating": 16}})
    api.post("users", [{"user_id": "phone", "attributes": {"age": 7}}, {"user_id": "owner", "attributes": {"age": 40}}])
    assert [api.peek(user, scene="regional", context={"country": "ar"}) for user in ("owner", "phone")] == [
        ["teens"],
        [],
    ]
    api.act("tablet", "click", "v33")
    api.post("users", [{"user_id": each, "aliases": ["tablet"]} for each in ("first", "second")])
    assert "v33" not in api.peek("first", n=400)
    assert "v33" in api.peek("second", n=400)


@pytest.mark.parametrize("with_cursor", [False, True])
def test_pages_hold_each_item_once_and_then_end(api, with_cursor):
    user, names = f"pager{with_cursor}", stock(api, "paged", 25)
    pages = [api.feed(user, categories=["paged"])]
    for _ in range(2):
        api.act(user, "impression", *ids(pages[-1]))
        pages.append(api.feed(user, **{"cursor": pages[-1]["cursor"]} if with_cursor else {"categories": ["paged"]}))
    assert [len(page["items"]) for page in pages] == [10, 10, 5]
    assert sorted(item for page in pages for item in ids(page)) == sorted(names)
    assert pages[-1]["cursor"] is None
    assert api.feed(user, categories=["paged"])["items"] == []


def test_a_cursor_reuses_scores_until_the_user_acts(api):
    def rankings():
        return api.metric("stage_seconds_count", stage="fine")

    first, before = api.feed("u1"), rankings()
    second = api.feed("u1", cursor=first["cursor"])
    assert rankings() == before
    api.act("u1", "like", "v77")
    third = api.feed("u1", cursor=second["cursor"])
    assert rankings() == before + 1
    assert third["items"][0]["because"] == "v77"
    assert "another user" in api.post("feed", {"user_id": "u2", "cursor": third["cursor"]}, 422)["detail"]


def test_an_anonymous_cursor_keeps_its_request_and_never_repeats(api):
    names = stock(api, "anon", 30, attributes={"language": "pt"})
    api.post("items", {"item_id": "anon29", "attributes": {"language": "en"}})
    page = api.feed(None, n=7, categories=["anon"], filter={"language": "pt"}, exclude=["anon28"])
    shown = ids(page)
    while page["cursor"]:
        page = api.post("feed", {"cursor": page["cursor"], "n": None, "filter": {"language": ["pt", "de"]}})
        shown += ids(page)
    assert sorted(shown) == sorted(names[:28])


def test_concurrent_requests_of_one_user_share_no_item(api):
    with ThreadPoolExecutor(8) as pool:
        pages = list(pool.map(lambda _: ids(api.feed("eager")), range(32)))
    assert len({item for page in pages for item in page}) == 320


def test_served_items_that_were_never_shown_come_back(api):
    names = stock(api, "lapsing", 6)
    for user in ("reporter", "silent"):
        assert len(api.feed(user, scene="quick", categories=["lapsing"])["items"]) == 6
    api.act("reporter", "impression", *names[:2])
    assert api.peek("reporter", categories=["lapsing"]) == []
    assert sorted(eventually(lambda: api.peek("reporter", categories=["lapsing"]))) == names[2:]
    assert api.peek("silent", categories=["lapsing"]) == []  # its client sends no impressions, so nothing is known


def test_a_dry_run_changes_nothing(api):
    redis = open_store(api.home.settings).client
    before = set(redis.keys("*u{*"))
    page = api.feed("looker", dry_run=True, explain=True)
    assert page["request_id"] is None
    assert page["explain"]["recalled"]["trending"] == 60
    assert set(page["items"][0]["features"]) >= {"recall", "recent"}
    assert set(redis.keys("*u{*")) == before
    assert ids(api.feed("looker"))[:4] == ids(page)[:4]


def test_hidden_and_expired_items_leave_every_route_at_once(api):
    first = api.feed("u5", dry_run=True, n=3)
    a, b = ids(api.feed("u5", cursor=first["cursor"]))[:2]
    anchor = next(f"v{item}" for item in range(400) if {a, b} <= set(ids(api.similar(f"v{item}", n=30))))
    rule = api.admin("POST", json={"action": "pin", "item_id": a, "position": 1})

    def everywhere():
        pages = [api.feed("u5", cursor=first["cursor"]), api.feed(None), api.similar(anchor, n=30)]
        assert [len(page["items"]) for page in pages] == [3, 10, 30]
        return [ids(page) for page in [*pages, api.post("rank", {"user_id": "u5", "item_ids": [a, b, anchor]})]]

    api.post("items", [{"item_id": a, "hidden": True}, {"item_id": b, "expires_at": time.time() - 1}])
    assert not {a, b} & {item for page in everywhere() for item in page}
    eventually(lambda: not {a, b} & set(api.home.ids("similar", anchor, "-n", 30)))
    api.post("items", [{"item_id": a, "hidden": False}, {"item_id": b, "expires_at": "2999-01-01"}])
    assert all(a in page for page in everywhere())
    api.admin("DELETE", params={"rule_id": rule["rule_id"]})


def test_item_writes_merge_by_field_and_time(api):
    def title(item_id):
        return [item["title"] for item in api.post("rank", {"item_ids": [item_id]})["items"]]

    writes = [{"item_id": "merged", "title": f"t{day}", "updated_at": f"2024-03-0{day}"} for day in (3, 2, 1)]
    api.post("items", writes)
    for write in writes:
        api.post("items", write | {"item_id": "merged apart"})
    assert title("merged") == title("merged apart") == ["t3"]
    api.post("items", {"item_id": "barred", "title": "from a sync"})
    assert title("barred") == []
    ahead = {"item_id": "merged", "hidden": False, "updated_at": time.time() + 8 * 3600}
    for write in (ahead, {"item_id": "merged", "hidden": True}, ahead):
        api.post("items", write)
    api.post("items", {"item_id": "merged", "hidden": False, "updated_at": "2024-04-01"})
    assert title("merged") == []


def test_own_items_and_blocked_authors_are_left_out(api):
    api.post(
        "items", [{"item_id": f"by {name}", "author_id": name, "categories": ["authored"]} for name in ("ann", "bob")]
    )
    assert api.peek("ann", categories=["authored"]) == ["by bob"]
    api.act("ann", "block", author_id="bob")
    assert api.peek("ann", categories=["authored"]) == []
    assert ids(api.post("rank", {"user_id": "ann", "item_ids": ["by ann", "by bob", "unknown"]})) == ["unknown"]
    assert len(api.peek("cat", categories=["authored"])) == 2
    api.act("ann", "follow", author_id="bob")
    assert api.peek("ann", categories=["authored"]) == ["by bob"]


def test_a_scene_checks_items_against_the_user_and_the_context(api):
    attributes = {
        "kids": {"territories": ["BR", "PT"], "age_rating": 0},
        "adults": {"territories": "br", "age_rating": 18},
        "unrated": {"territories": "br"},
    }
    api.post("items", [{"item_id": name, "attributes": each, "tags": ["rated"]} for name, each in attributes.items()])
    api.post("users", {"user_id": "child", "attributes": {"age": 9}})
    scene = {"scene": "regional", "context": {"country": "br"}}
    assert api.peek("child", **scene) == ["kids"]
    assert sorted(api.peek("f0", **scene)) == ["adults", "kids"]
    assert api.peek("ageless", **scene) == api.peek("f0", scene="regional") == []
    assert api.peek("child", **scene, filter={"age_rating": {"at_most": 99}}) == ["kids"]
    assert ids(api.post("rank", {"user_id": "child", "item_ids": [*attributes, "unknown"], **scene})) == ["kids"]
    assert ids(api.similar("unrated", user_id="child", scene="regional", context='{"country": "pt"}')) == ["kids"]
    assert "There are: home, regional" in api.post("feed", {"scene": "regionl"}, 422)["detail"]


def test_a_new_item_is_served_at_once_and_is_similar_by_its_tags(api):
    api.post("items", [{"item_id": item, "tags": ["otters", "rivers"]} for item in ("v4", "v14")])
    api.act("naturalist", "like", "v4")
    api.post("items", {"item_id": "N", "title": "Sea otters", "tags": ["otters", "rivers"]})
    assert "N" in api.peek("naturalist")
    page = api.similar("N")
    assert (sorted(ids(page)), page["fallback"]) == (["v14", "v4"], True)
    assert ids(api.similar("N", user_id="naturalist")) == ["v14"]
    api.act("seeker", "search", query="SEA lions")
    first = api.feed("seeker")["items"][0]
    assert (first["item_id"], first["source"], first["because"]) == ("N", "searches", "sea")


def test_similar_gives_the_published_lists(api):
    for name in ("rp3beta", "itemcf"):
        for item in ("v5", "v395"):  # from memory, and from Redis
            assert ids(api.similar(item, list=name, n=5)) == api.home.ids("similar", item, "--list", name, "-n", 5)
    assert "There are: rp3beta" in api.call("GET", "/v1/similar?item_id=v5&list=x", 422)["detail"]
    assert "not in the catalogue" in api.call("GET", "/v1/similar?item_id=nothing", 404)["detail"]


def test_rank_orders_the_callers_items_and_keeps_seen_ones(api):
    api.act("sorter", "click", "v6", "v16")
    ranked = ids(api.post("rank", {"user_id": "sorter", "item_ids": ["v201", "unknown", "v206", "v6", "v206"]}))
    assert (sorted(ranked[:2]), ranked[2:]) == (["v206", "v6"], ["v201", "unknown"])


def test_ids_come_back_unchanged_and_users_share_no_state(api):
    api.post("items", [{"item_id": item, "categories": ["A/V"]} for item in ODD_IDS])
    assert sorted(api.peek("{x}", n=20, categories=["A/V"])) == sorted(ODD_IDS)
    assert sorted(ids(api.post("rank", {"item_ids": ODD_IDS}))) == sorted(ODD_IDS)
    assert sorted([*ids(api.similar(ODD_IDS[-1])), ODD_IDS[-1]]) == sorted(ODD_IDS)
    for user, item in (("a:b", "c"), ("a", "b:c"), (7, 7), ("007", 9007199254740993)):
        api.act(user, "share", item)
        assert set(ODD_IDS) - set(api.peek(str(user), n=20, categories=["A/V"])) == {str(item)}


def test_an_editors_rules_apply_at_once_and_are_recorded(api):
    names = stock(api, "edited", 12)
    api.post("items", {"item_id": "edited0", "tags": ["spam"]})
    rules = [
        {"action": "pin", "item_id": "edited1", "position": 3, "editor": "desk", "note": "launch"},
        {"action": "boost", "item_id": "edited2", "factor": 50},
        {"action": "ban", "tag": "spam "},
        {"action": "pool", "item_id": "v388", "pool": "editors"},
    ]
    made = [api.admin("POST", json=rule) for rule in [*rules, rules[0]]]
    page = api.feed(None, n=20, categories=["edited"])
    assert (ids(page)[0], ids(page)[2], page["items"][2]["source"]) == ("edited2", "edited1", "pin")
    assert sorted(ids(page)) == sorted(names[1:])
    assert {item["item_id"]: item["source"] for item in api.feed(None)["items"]}["v388"] == "editors"
    assert len(api.admin("GET")) == 4
    for edit in made[:4]:
        api.admin("DELETE", params={"rule_id": edit["rule_id"], "editor": "night desk"})
    assert sorted(api.peek(None, n=20, categories=["edited"])) == sorted(names)
    assert [edit["editor"] for edit in api.admin("GET", "edits")[-5:]] == ["desk"] + ["night desk"] * 4
    assert "No source reads" in api.admin("POST", status=422, json=rules[3] | {"pool": "editor"})["detail"]
    assert "needs position" in api.admin("POST", status=422, json={"action": "pin", "item_id": "x"})["detail"]


def test_arms_are_stable_and_can_be_named(api):
    arms = {user: api.feed(f"u{user}", dry_run=True)["arms"]["order"] for user in range(40)}
    assert set(arms.values()) == {"control", "new"}
    assert arms == {user: api.similar("v1", user_id=f"u{user}")["arms"]["order"] for user in arms}
    assert {api.feed(f"u{user}", arm="new", dry_run=True)["arms"]["order"] for user in arms} == {"new"}
    assert "unknown" in api.post("feed", {"arm": "old"}, 422)["detail"]


@pytest.mark.parametrize(
    ("path", "body", "status", "words"),
    [
        ("feed", b'{"n": 0}', 422, "n: Input"),
        ("feed", b'{"userid": "u"}', 422, "userid"),
        ("feed", b'{"user_id": 1.5}', 422, "user_id"),
        ("feed", b'{"user_id": "\\ud800"}', 422, "JSON"),
        ("feed", b'{"context": {"a": "\\ud800"}, "filter": {"a": {"context": "a"}}}', 422, "JSON"),
        ("feed", b'{"cursor": "e30=.."}', 422, "cursor"),
        ("feed", b'{"filter": {"age": {"below": 3}}}', 422, "below"),
        ("feed", b'{"filter": {"age": {"at_most": NaN}}}', 422, "filter.age.at_most: Input should be a finite"),
        ("feed", b"{", 422, "JSON"),
        ("feed", b"[" * 100_000, 422, "recursion"),
        ("feed", b" " * (2**20 + 1), 413, "1 MiB"),
        ("rank", json.dumps({"item_ids": ["a"] * 1001}).encode(), 422, "1000"),
        ("events", b"[" * 100_000, 422, "not JSON"),
        ("events", b"[" + b"{}," * 10_000 + b"{}]", 413, "10,000"),
        ("events", b" " * (10 * 2**20 + 1), 413, "10 MiB"),
        ("events", b'{"user_id": "u", "item_id": "i", "type": "click"}', 422, "no time"),
        ("events", b'{"user_id": 1, "item_id": 1, "type": "rating", "value": 101, "time": 1e9}', 422, "min_rating"),
        ("items", b'{"item_id": "i", "expires_at": "20240301120000"}', 422, "not a date"),
        ("items", b'{"item_id": "i", "hiden": true}', 422, "'hiden' is unknown"),
        ("users", json.dumps({"user_id": "u", "attributes": {"a": "x" * 300_000}}).encode(), 422, "longer than"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_refused_with_their_cause(api, path, body, status, words):
    for content in (body, iter([body])):  # with a length, and in chunks
        refusal = api.call("POST", f"/v1/{path}", status, content=content, headers={"Content-Type": "application/json"})
        assert words in refusal["detail"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://example.org"}, 403),
        ({"Origin": "null"}, 403),
        ({"Sec-Fetch-Site": "cross-site"}, 403),
        ({"Host": "example.org", "Origin": "http://example.org"}, 403),
        ({"Content-Type": "text/plain"}, 415),
        ({"Host": "localhost:1", "Origin": "http://localhost:1", "Sec-Fetch-Site": "same-origin"}, 200),
    ],
)
def test_a_web_page_of_another_origin_cannot_call(api, headers, status):
    api.call("POST", "/v1/feed", status, content=b"{}", headers={"Content-Type": "application/json"} | headers)


def test_admin_calls_need_their_key_and_the_description_is_whole(api):
    assert "admin_key" in api.call("GET", "/v1/admin/rules", 401)["detail"]
    assert (api.home.path / "admin.key").stat().st_mode & 0o077 == 0
    routes = {"feed", "rank", "similar", "events", "items", "users"}
    assert {f"/v1/{route}" for route in routes} < set(api.call("GET", "/openapi.json")["paths"])


def test_every_user_key_expires(api):
    api.act("mortal", "impression", *[f"x{number}" for number in range(100)])
    api.post("users", {"user_id": "mortal", "aliases": ["watch"]})
    redis = open_store(api.home.settings).client
    keys = redis.keys("freshfeed:u{*")
    assert {key[-1:] for key in keys} == {b"j", b"s", b"f", b"o", b"d"}
    assert all(0 < redis.ttl(key) <= 30 * 86_400 for key in keys)


def test_a_night_archives_the_intake_and_the_server_switches_without_a_failure(api):
    home, now = api.home, datetime.now(UTC).replace(microsecond=0)
    spellings = [
        now.isoformat(),
        now.astimezone(datetime.strptime("+0800", "%z").tzinfo).isoformat(),
        now.timestamp() * 1000,
    ]
    batch = [event("archived", "v9", time=each) for each in spellings] + [event("archived", "v8", time="2099-01-01")]
    for _ in range(2):
        receipt = api.post("events", batch)
        assert receipt == {
            "accepted": 3,
            "rejected": [{"index": 3, "reason": "time is in the future"}],
            "degraded": False,
        }
    stock(api, "overnight", 3, author_id="night owl")
    api.post("items", {"item_id": "overnight0", "hidden": True})
    api.act("lark", "block", author_id="night owl")
    ban = api.admin("POST", json={"action": "ban", "item_id": "overnight1"})
    page = api.feed("archived", categories=["overnight"])
    time.sleep(0.5)  # the page's record is on its way

    def ask_until_the_switch():
        assert api.peek(None, categories=["overnight"]) == ["overnight2"]
        answer = api.feed("u7", dry_run=True)
        assert len(answer["items"]) == 10
        return answer["versions"]["lists"] != page["versions"]["lists"]

    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(eventually, ask_until_the_switch, 240)
        home.run("nightly", "--date", now.date())
        asking.result()
    assert api.peek(None, categories=["overnight"]) == ["overnight2"]
    assert api.peek("lark", categories=["overnight"]) == []

    assert home.lake.read(EVENTS).where("user_id = 'archived'").count() == 1
    assert home.load("events", batch[:1])["stored"] == 0
    assert home.lake.read(QUARANTINE).where("reason = 'time is in the future'").count() >= 1
    assert home.lake.read(EDITS).where(f"edit_id = '{ban['edit_id']}'").count() == 1
    [logged] = home.lake.read(SERVED).where(f"request_id = '{page['request_id']}'").collect()
    assert (logged.user_id, logged.arms, logged.versions) == ("archived", page["arms"], page["versions"])
    assert [(item.item_id, item.position, item.source) for item in logged["items"]] == [("overnight2", 1, "trending")]
    hidden = {row.item_id for row in home.lake.read(ITEMS).where("hidden").collect()}
    assert {"overnight0", "barred"} <= hidden
    assert ids(api.post("rank", {"item_ids": list(hidden)})) == []

    home.load("items", [{"item_id": "overnight2", "hidden": True}, {"item_id": "overnight0", "hidden": False}])
    eventually(lambda: api.peek(None, categories=["overnight"]) == ["overnight0"])
