"""The features that the funnel computes, beside sums by hand; and a model among features that change."""

import math
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from worlds import DAY, NOW, Site, comparable, planted

from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.feed import funnel, related
from freshfeed.feed.feature_set import OF_USER
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.query import Query
from freshfeed.live import user
from freshfeed.live.hashing import read_only
from freshfeed.live.person import Past, Person
from freshfeed.live.user import UserState, pack_entry
from freshfeed.models.columns import columns_of
from freshfeed.models.serving import CHAMPION, Model
from freshfeed.training.fit import fit

HOUR = 3600
HALF_LIVES = (0.5, 2, 24, 168)
STREAM = {"counters": {"half_lives_hours": HALF_LIVES}}
ITEMS = [
    {
        "item_id": f"v{at}",
        "categories": [f"c{at % 3}"],
        "author_id": f"a{at % 4}",
        "published_at": NOW - HOUR * at,
        "duration_seconds": 10 * at or None,
    }
    for at in range(24)
]
LISTS = {"v1": ["v2", "v10", "v11", "v12"], "v2": ["v13", "v1", "v10"], "v3": ["v4", "v5"]}


def ago(seconds):
    return {"time": datetime.fromtimestamp(NOW - seconds, UTC)}


def event(user_id, kind, item_id, seconds, **more):
    return {"user_id": user_id, "type": kind, "item_id": item_id} | ago(seconds) | more


EVENTS = [
    *[event(f"u{at}", "impression", "v5", HOUR * at, scene="shop" if at % 2 else HOME) for at in range(8)],
    event("u0", "click", "v5", 0, scene=HOME),
    event("u3", "click", "v5", 3 * HOUR, scene="shop"),
    event("u3", "purchase", "v5", 2 * HOUR),
    event("u4", "like", "v6", DAY),
    event("u5", "click", "v1", 700),
    event("u5", "like", "v6", 600),
]


def decayed(life, *hours):
    return sum(0.5 ** (each / HALF_LIVES[life]) for each in hours)


def smoothed(part, whole):
    return (part + 0.5) / (whole + 2)


def live_site(items=ITEMS, **config):
    site = Site(items, LISTS, **{"stream": STREAM, "scenes": {"shop": {}}} | config)
    site.stream(EVENTS, groups={"u3": "country=br"})
    return site


def features_of(site, person=None, **more):
    """By item; None where a value is missing."""
    return {item["item_id"]: item["features"] for item in comparable(site.page(person, n=50, **more))}


def assert_holds(features, **expected):
    close = {name: value and pytest.approx(value, rel=1e-5) for name, value in expected.items()}
    assert {name: features[name] for name in expected} == close


def from_country(country):
    return Person(("reader",), cells={"attributes.country": (0, country)})


@pytest.fixture(scope="module")
def site():
    return live_site()


def test_an_items_own_features(site):
    found = features_of(site)
    assert_holds(found["v6"], age_hours=6, duration=60, freshness=24 / 30, idle_seconds=600)
    assert_holds(found["v0"], age_hours=0, duration=None, idle_seconds=None, share_4=0, growth_1=None, click_rate=None)
    for name, kinds in (("item", 24), ("author", 4), ("topic", 3)):
        codes = [found[f"v{at}"][name] for at in range(24)]
        assert codes == codes[:kinds] * (24 // kinds)
        assert len(set(codes)) == kinds
    assert_holds(features_of(Site([{"item_id": "bare"}]))["bare"], age_hours=None, author=None, topic=None, fans=None)


def test_counters_and_rates_equal_sums_by_hand(site):
    shown, fans = range(8), (0, 3)
    shares = [decayed(life, *fans) / (1 + decayed(life, *fans, 24, 700 / HOUR, 600 / HOUR)) for life in range(4)]
    assert_holds(
        features_of(site, from_country("BR"), scene="shop")["v5"],
        impressions=decayed(3, *shown),
        fans=decayed(3, *fans),
        click_rate=smoothed(decayed(3, *fans), decayed(3, *shown)),
        click_rate_today=smoothed(decayed(2, *fans), decayed(2, *shown)),
        click_rate_now=smoothed(decayed(1, *fans), decayed(1, *shown)),
        conversion_rate=smoothed(decayed(3, 2), decayed(3, *fans)),
        scene_impressions=decayed(3, 1, 3, 5, 7),
        scene_click_rate=smoothed(decayed(3, 3), decayed(3, 1, 3, 5, 7)),
        group_fans=decayed(2, 3),
        **{f"share_{life + 1}": shares[life] for life in range(4)},
        **{f"growth_{life + 1}": shares[life] / shares[life + 1] for life in range(3)},
    )
    assert_holds(features_of(site, from_country("PT"))["v5"], group_fans=0, scene_impressions=decayed(3, 0, 2, 4, 6))


def test_the_live_lists_of_the_last_positive_score_what_followed_it(site):
    found = features_of(site, site.person(("click", "v1")))
    for name in ("next_chance", "after_last"):
        assert [item for item, features in found.items() if features[name] != 0] == ["v6"]
    assert_holds(features_of(site)["v6"], next_chance=None, after_last=None)


def test_a_users_habits(site):
    person = site.person(
        *[("impression", f"v{at}") for at in (1, 2, 3, 2)],
        ("click", "v9", ago(2 * DAY)),
        ("like", "v8", ago(2 * HOUR)),
        ("click", "v3", ago(1000)),
        ("search", None, {"query": "jazz"} | ago(500)),
        ("watch", "v7", {"watch_seconds": 1} | ago(60)),
    )
    weights = site.settings.feedback.weights
    assert_holds(
        features_of(site, person)["v20"],
        actions=4,
        actions_today=3,
        action_gap=60,
        visit_actions=2,
        visit_gap=2 * HOUR,
        user_strength=smoothed(2 * weights["click"] + weights["like"] - 0.5, 4),
        last_strength=-0.5,
        user_skip_rate=smoothed(1, 4),
        shown=3,
        user_click_rate=smoothed(1, 3),
        recent_click_rate=smoothed(0.7, 1 + 0.7 + 0.49),
        hour=22 + 13 / 60 + 20 / HOUR,
    )
    assert features_of(site, person, now=NOW + 5)["v20"]["impression_gap"] == 5
    assert_holds(features_of(site)["v20"], actions=0, shown=0, action_gap=None, user_click_rate=None, user=None)


KINDS = [user.IMPRESSION, user.CLICK, user.ACTION, user.APPROVAL, user.REJECTION, user.SKIP, user.SEARCH]


@settings(max_examples=30)
@given(
    st.integers(0, 1000), st.sampled_from([5, 50, 600]), st.sampled_from([0, 60, 3000]), st.sampled_from([7, 48, 999])
)
def test_folding_a_journal_changes_no_habit(site, seed, items, pause, fold_every):
    random, count = np.random.default_rng(seed), 600
    times = (NOW - random.integers(0, pause + 1, count).cumsum()[::-1]).astype(int)
    kinds = random.choice(KINDS, count)
    values = random.integers(1, 99, count) * np.select([kinds == user.REJECTION, kinds == user.SKIP], [-1, 0], 1)
    # An item comes again only soon: a snapshot has forgotten what was done to it hundreds of items ago.
    keys = np.arange(count) * items // count + random.integers(1, 20, count)
    entries = list(map(pack_entry, keys, times, kinds, values))
    folded = UserState()
    for at, entry in enumerate(entries):
        folded = folded.with_entries(entry)
        folded = folded.folded_up(float(times[at]), DAY) if at % fold_every == 0 else folded
    whole, *others = (
        features_of(site, Person(("reader",), state))["v20"]
        for state in (UserState().with_entries(b"".join(entries)), folded, folded.folded_up(NOW, DAY))
    )
    for features in others:
        assert_holds(features, **{name: whole[name] for name in OF_USER})


def test_a_counter_is_added_in_config_alone():
    features = {
        "likes": {"count": "like", "half_life_hours": 24},
        "bought": {"count": "purchase", "per": "clicks", "half_life_hours": 2},
        "clicks_here": {"count": "clicks", "by": "scene"},
    }
    found = features_of(live_site(features=features), scene="shop")
    assert_holds(found["v6"], likes=decayed(2, 24, 1 / 6), bought=None, clicks_here=0)
    assert_holds(found["v5"], likes=0, bought=smoothed(decayed(1, 2), decayed(1, 0, 3)), clicks_here=decayed(3, 3))


def test_attributes_are_added_in_config_alone():
    values = {"number": "9.5", "several": "3|4", "red": "red", "loud": " RED", "blue": "blue", "huge": "1e99"}
    items = [{"item_id": "none"}, *({"item_id": name, "attributes": {"Key": each}} for name, each in values.items())]
    site = Site(items, features={"own": {"item": "key"}, "age": {"user": "Age"}, "device": {"context": "device"}})
    person = Person(("reader",), cells={"attributes.age": (0, "31")})
    found = features_of(site, person, context={"Device": "Red"})
    own = {item: features["own"] for item, features in found.items()}
    assert (own["none"], own["number"], own["several"]) == (None, 9.5, 3)
    assert own["red"] == own["loud"] == found["none"]["device"] != own["blue"]
    assert math.isfinite(own["huge"])
    assert found["none"]["age"] == 31
    assert_holds(features_of(site)["red"], age=None, device=None)


def test_a_vectors_cosine_is_added_in_config_alone():
    vectors = {"liked": [3, 0], "clicked": [0, 0.5], "near": [6, 8], "far": [-1, 0], "longer": [1, 1, 1]}
    items = [{"item_id": "none"}, *({"item_id": name, "vectors": {"text": each}} for name, each in vectors.items())]
    site = Site(items, features={"cosine": {"vector": "text"}}, feed={"anchors": {"decay": 0.5}})
    weights = site.settings.feedback.weights
    taste = np.array([0.5 * weights["like"], weights["click"]])
    x, y = taste / np.linalg.norm(taste)
    found = features_of(site, site.person(("like", "liked"), ("click", "clicked")))
    cosines = {item: features["cosine"] for item, features in found.items()}
    assert_holds(cosines, near=0.6 * x + 0.8 * y, far=-x, longer=None, none=None)
    assert features_of(site)["near"]["cosine"] is None


def test_a_cross_is_added_in_config_alone():
    site = Site(ITEMS, features={"device": {"context": "device"}, "all": {"cross": ["device", "topic", "author"]}})
    phone, tv, unknown = (features_of(site, context=each) for each in ({"device": "phone"}, {"device": "tv"}, {}))
    assert all(phone[f"v{at}"]["all"] == phone[f"v{at + 12}"]["all"] for at in range(12))
    assert len({features["all"] for features in [*phone.values(), *tv.values()]}) == 2 * 12
    assert {features["all"] for features in unknown.values()} == {None}
    assert columns_of(site.plans.features.layout) == site.plans.features.columns


@pytest.mark.parametrize(
    ("features", "words"),
    [
        ({"x": {}}, "features.x.*exactly one of"),
        ({"x": {"item": "a", "user": "a"}}, "features.x.*exactly one of"),
        ({"x": {"item": "a", "per": "clicks"}}, "features.x.*belong to count"),
        ({"x": {"count": "like", "by": "scene"}}, "features.x.*counted by scene"),
        ({"x": {"count": "likes"}}, "features.x.*'likes' is not in feedback.weights"),
        ({"x": {"count": "clicks", "half_life_hours": 5.5}}, "features.x.half_life_hours must be one of"),
        ({"x": {"cross": ["item"]}}, "features.x.cross.*at least 2"),
        ({"x": {"cross": ["item", "y"]}, "y": {"item": "a"}}, "features.x. No feature before it is named 'y'"),
        ({"recall": {"item": "a"}}, "'recall' belongs to a built-in"),
        ({"a:b": {"item": "a"}}, "features.a:b.*pattern"),
    ],
)
def test_a_bad_declaration_is_named(tmp_path, features, words):
    (tmp_path / "config.yaml").write_text(yaml.safe_dump({"features": features}))
    with pytest.raises(FreshfeedError, match=words):
        Plans(load_settings(tmp_path / "config.yaml"))


def given_features(site, person, item_ids):
    query = Query(person, site.plans.plan(HOME, None), NOW, n=50)
    page = related.ordered(*funnel.prepare(query, site.world), item_ids, funnel.Trace())
    named = [dict(zip(site.plans.features.names, row, strict=True)) for row in page.features.tolist()]
    items = [item | {"features": features} for item, features in zip(page.items, named, strict=True)]
    return {item["item_id"]: item["features"] for item in comparable(items)}


def test_given_items_have_the_features_that_they_have_on_a_page(site):
    person = replace(from_country("BR"), past=Past.of(record=b'{"categories": {"c1": 1}}'))
    on_page = features_of(site, person)
    assert given_features(site, person, sorted(on_page)) == on_page


def test_given_items_have_the_features_of_a_page_for_a_user_who_has_seen_some(site):
    person = site.person(("dislike", "v3"), ("click", "v2"), ("click", "v1"))
    on_page = features_of(site, person)
    assert given_features(site, person, sorted(on_page)) == on_page


OWN = {"price": {"item": "price"}, "pair": {"cross": ["price", "topic"]}}
PRICED = [each | {"attributes": {"price": str(at * 7 % 24 / 24)}} for at, each in enumerate(ITEMS)]


def ranker_of(margins, *more_varying):
    training = {"trees": 30, "depth": 3, "learning_rate": 0.2, "min_positives": 20}
    config = Settings(features=OWN, stream=STREAM, training=training, online={"bits": 10})
    varying = ["price", "pair", "share_4", "from_similar", *more_varying]
    samples = planted(margins, Plans(config).features.columns, varying, 4000)
    return fit(samples, "served", config)[0]


def by_price(x):
    return 4 * x["price"] - 4


@pytest.fixture(scope="module")
def ranker():
    """It has met every source that is built in, and no dislike."""
    return ranker_of({"click": by_price}, *[f"from_{name}" for name in Settings().feed.sources])


def scores_of(ranker, *events, features=OWN, **config):
    site = live_site(PRICED, features=features, **config)
    online = np.random.default_rng(0).normal(0, 0.01, (len(ranker.goals), ranker.size)).astype(np.float32)
    model = Model.of(ranker, read_only({"": online})[""], site.plans.features.columns)
    site.world = replace(site.world, models={CHAMPION: model})
    return {item["item_id"]: item["score"] for item in site.page(site.person(*events), n=50)}


def picks(weight):
    """A new source, which brings v0: the cheapest item, and so the one that the model likes least."""
    return {
        "feed": {"sources": {"picks": {"kind": "pool", "weight": weight}}},
        "rules": [{"action": "pool", "item_id": "v0", "pool": "picks"}],
    }


def test_a_model_keeps_its_scores_when_a_feature_or_a_source_is_added(ranker):
    before = scores_of(ranker, ("click", "v1"))
    assert before["v17"] > 3 * before["v0"]
    assert scores_of(ranker, ("click", "v1"), features={"likes": {"count": "like"}} | OWN) == before
    after = scores_of(ranker, ("click", "v1"), **picks(0.5))
    assert [item for item in before if after[item] != before[item]] == ["v0"]


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"features": {}}, "price is gone"),
        ({"features": OWN | {"price": {"item": "cost"}}}, "price has changed"),
        ({"features": OWN | {"pair": {"cross": ["price", "author"]}}}, "pair has changed"),
        ({"stream": {"counters": {"half_lives_hours": (0.5, 2, 24, 99)}}}, "share_4 has changed"),
        ({"feed": {"sources": {"similar": {"kind": "all"}}}}, "from_similar has changed"),
    ],
)
def test_a_model_is_refused_when_one_of_its_features_is_gone_or_changed(ranker, config, words):
    with pytest.raises(FreshfeedError, match=words):
        scores_of(ranker, **config)


def test_a_source_that_the_model_never_met_lifts_its_items_by_its_weight(ranker):
    before = scores_of(ranker)
    top = scores_of(ranker, **picks(1))["v0"]
    assert top > max(before.values())
    assert scores_of(ranker, **picks(0.5))["v0"] == pytest.approx(math.sqrt(before["v0"] * top), rel=1e-5)
    assert scores_of(ranker, **picks(-1))["v0"] < min(before.values())


def test_a_dislike_counts_until_the_model_has_learnt_what_it_means(ranker):
    before, after = scores_of(ranker), scores_of(ranker, ("dislike", "v3"))
    assert after["v4"] < min(before.values()), "its nearest neighbour"
    assert after["v6"] < 0.8 * before["v6"], "of its category"
    assert after["v17"] == pytest.approx(before["v17"], rel=0.1), "unrelated"
    taught = ranker_of({"click": lambda x: by_price(x) + 2 * x["disliked"]}, "disliked", "disliked_labels")
    assert scores_of(taught, ("dislike", "v3"))["v4"] > scores_of(taught)["v4"]


def test_a_lift_keeps_the_models_order_however_small_the_scores():
    """A conversion rate of 1 in 2,000 to the power of 10 is as small."""
    ranker = ranker_of({"conversion": by_price})
    scores = scores_of(ranker, feed={"combine": "product", "goals": {"conversion": 100}})
    assert scores["v17"] > 1e6 * scores["v0"], "the dearest and the cheapest"
