"""The demo's parts that need no server: the audience, its driver, the popular arm, and the settings."""

import os
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import yaml
from worlds import NOW, Site

from freshfeed.config import load_settings
from freshfeed.config.feed import BUILT_IN_SOURCES
from freshfeed.demo import audience as model
from freshfeed.demo.audience import Audience
from freshfeed.demo.catalogue import DAY, REUPLOAD_SHARE
from freshfeed.demo.driver import PACE, PAGES_PER_UPLOAD, RUSH_PACE, RUSH_PAGES, SCENE, Driver, UnavailableError
from freshfeed.demo.home import config_of, config_values, fresh_home
from freshfeed.errors import FreshfeedError
from freshfeed.feed.plans import HOME, Plans

ROOT = Path(__file__).parents[1]


def clicks(audience, viewer, videos, now=NOW + 2 * DAY):
    """Of a viewer who has watched nothing."""
    viewer.watched.clear()
    return [each for each in audience.react(viewer, [v.item_id for v in videos], now) if each["type"] == "click"]


def originals(audience):
    return [video for video in audience.catalogue.videos.values() if video.original == video.item_id]


def test_the_same_videos_get_fewer_clicks_further_down():
    audience, random, counts = Audience(NOW), np.random.default_rng(0), Counter()
    videos = originals(audience)
    for _ in range(30_000):
        page = [videos[at] for at in random.integers(len(videos), size=10)]
        counts.update(each["position"] for each in clicks(audience, audience.next_viewer(), page))
    for position in (2, 5, 10):
        assert counts[position] / counts[1] == pytest.approx(position**-model.POSITION_POWER, abs=0.06)
    assert counts[10] < counts[1] / 3


def test_viewers_click_by_taste_appeal_and_novelty():
    audience = Audience(NOW, viewers=1)
    [viewer], videos = audience.viewers, originals(audience)

    def rate(videos, age=2 * DAY):
        shown = videos * (10_000 // len(videos))
        return sum(len(clicks(audience, viewer, [each], each.published + age)) for each in shown) / len(shown)

    own = [each for each in videos if each.topic in viewer.topics]
    favourite = rate([each for each in own if each.subject in viewer.subjects])
    rest = rate([each for each in own if each.subject not in viewer.subjects])
    assert favourite > 1.5 * rest > 6 * rate([each for each in videos if each not in own]) > 0
    own.sort(key=lambda each: each.appeal)
    assert rate(own[-50:]) > 3 * rate(own[:50])
    assert rate(own, age=60) / rate(own) == pytest.approx(model.NOVELTY, abs=0.15)


def test_a_reupload_appeals_only_to_those_who_have_not_watched_the_original():
    audience = Audience(NOW, viewers=1)
    [viewer], videos = audience.viewers, audience.catalogue.videos
    copies = [each for each in videos.values() if each.original != each.item_id]
    assert len(copies) / len(videos) == pytest.approx(REUPLOAD_SHARE, abs=0.025)
    for copy in copies:
        original = videos[copy.original]
        assert copy.title.startswith(original.title)
        assert (copy.text, copy.seconds) == (original.text, original.seconds)
        assert copy.channel != original.channel
        assert copy.published >= original.published
    copy = copies[0]
    assert any(clicks(audience, viewer, [copy]) for _ in range(1000))
    while not clicks(audience, viewer, [videos[copy.original]]):
        pass
    assert {each["type"] for _ in range(1000) for each in audience.react(viewer, [copy.item_id], NOW)} == {"impression"}


def test_titles_never_repeat_and_records_keep_the_secrets():
    audience = Audience(NOW, viewers=1, videos=4000)
    assert len({each.title for each in originals(audience)}) == len(originals(audience))
    new = audience.catalogue.upload(NOW + 5).record()
    assert (new["item_id"], new["published_at"]) == ("v4001", NOW + 5)
    assert not {"appeal", "original"} & new.keys()


def test_the_history_is_seeded_and_over_before_the_start():
    audience = Audience(NOW, viewers=300)
    history, videos = list(audience.history()), audience.catalogue.videos
    assert history == list(Audience(NOW, viewers=300).history())
    assert history != list(Audience(NOW, viewers=300, seed=1).history())
    assert all(videos[each["item_id"]].published <= each["time"] < NOW - NOW % DAY for each in history)
    assert all(each.get("watch_seconds", 0) <= videos[each["item_id"]].seconds for each in history)
    counts = Counter(each["type"] for each in history)
    assert counts["click"] == counts["watch"] > counts["like"] > counts["purchase"] > 0
    newcomers = {each.user_id for each in audience.viewers if each.is_newcomer}
    assert newcomers
    assert not newcomers & {each["user_id"] for each in history}


class FakeApi:
    def __init__(self, arm="full"):
        self.arm, self.taken, self.is_down, self.rejected = arm, {"feed": [], "events": [], "items": []}, False, []

    def post(self, route, body):
        if route != "feed" and self.is_down:
            raise UnavailableError("503")
        self.taken[route] += [body] if route == "feed" else body
        number = len(self.taken["feed"])
        items = [{"item_id": item_id} for item_id in (f"v{number % 1500 + 1}", "v7", "a visitor's")]
        page = {"request_id": f"r{number}", "items": items, "versions": {}, "arms": {"popular_or_full": self.arm}}
        return page | {"rejected": self.rejected}


def drive(api, pages):
    driver, paces = Driver(Audience(NOW, viewers=500), api, pages), []
    while not driver.has_left:
        before = driver.pages
        driver.step()
        paces.append(driver.pages - before)
    return driver, paces


def test_the_audience_slows_down_leaves_and_knows_nothing_of_arms():
    apis, pages = [FakeApi("full"), FakeApi("popular")], RUSH_PAGES + 103
    (driver, paces), _ = (drive(api, pages) for api in apis)
    assert (max(paces), max(paces[-10:]), sum(paces)) == (RUSH_PACE, PACE, pages)
    assert len(apis[0].taken["items"]) == driver.uploads == pages // PAGES_PER_UPLOAD
    assert all(body.keys() == {"user_id", "scene"} for body in apis[0].taken["feed"])
    one, other = ([event | {"time": 0} for event in api.taken["events"]] for api in apis)
    assert one == other
    assert Counter(event["type"] for event in one) == driver.events
    assert driver.events["impression"] == 3 * pages > driver.events["click"] > 0
    askers = {f"r{number}": body["user_id"] for number, body in enumerate(apis[0].taken["feed"], 1)}
    assert all((event["user_id"], event["scene"]) == (askers[event["request_id"]], SCENE) for event in one)


def test_the_driver_loses_nothing_in_an_outage_and_hides_no_rejection():
    api = FakeApi()
    driver, api.is_down = Driver(Audience(NOW, viewers=50), api), True
    with pytest.raises(UnavailableError):
        driver.step()
    pages = driver.pages
    with pytest.raises(UnavailableError):
        driver.step()
    assert driver.pages == pages > 0
    api.is_down = False
    driver.step()
    assert len(api.taken["events"]) == driver.events.total()
    api.rejected = [{"index": 0, "reason": "time is in the future"}]
    with pytest.raises(FreshfeedError, match="in the future"):
        driver.step()


def test_the_popular_arm_is_the_same_for_everyone_and_follows_the_crowd():
    audience = Audience(NOW, viewers=400, videos=500)
    videos = list(audience.catalogue.videos.values())
    lists = {each.item_id: [other.item_id for other in videos if other.topic == each.topic][:20] for each in videos}
    site = Site([each.record() for each in videos], lists, **config_values(load_settings(), is_simulated=True))
    assert [name for name in BUILT_IN_SOURCES if site.plans.plan(SCENE, None, "popular").feed.sources[name].quota] == [
        "trending"
    ]
    crowd = [
        {"type": "click", "user_id": f"u{user}", "item_id": video.item_id, "time": datetime.fromtimestamp(NOW, UTC)}
        for rank, video in enumerate(videos[100:300])
        for user in range(rank, rank + 2000 // (rank + 10))
    ]
    site.stream(crowd)
    chess, jazz = ([each.item_id for each in videos[300:] if each.topic == topic][:5] for topic in ("Chess", "Jazz"))
    people = [
        site.person(*[("like", each) for each in liked], *[("dislike", each) for each in disliked])
        for liked, disliked in ((chess, jazz), (jazz, chess))
    ]
    popular, full = ([site.ids(each, arm=arm, scene=SCENE) for each in people] for arm in ("popular", "full"))
    assert popular[0] == popular[1] == site.ids(arm="popular", scene=SCENE)
    assert popular[0][0] == videos[100].item_id
    assert set(popular[0]) <= {each.item_id for each in videos[100:130]}
    assert full[0] != full[1]
    assert not any(site.plans.plan(HOME, f"visitor-{number}").arms for number in range(20))


@pytest.mark.parametrize("is_simulated", [True, False])
def test_no_setting_of_the_demo_leads_out_of_its_home(tmp_path, monkeypatch, is_simulated):
    theirs = {
        "lake": {"url": "s3://theirs/lake", "storage": {"key": "theirs"}},
        "kafka": {"servers": "theirs:9092"},
        "mlflow": {"artifacts": "s3://theirs/models"},
        "inputs": {"tower": {"kind": "candidates", "table": "theirs.candidates"}},
        "feed": {"sources": {"tower": {"kind": "candidates"}}, "filter": {"region": "NO"}},
        "scenes": {"mail": {"sources": {"tower": {"quota": 5}}, "ranker": 12}, "video": {"scorer": "fm"}},
        "training": {"networks": ["fm"]},
        "spark": {"master": "spark://theirs:7077", "conf": {"spark.eventLog.dir": "s3://theirs"}, "memory": "5g"},
        "serve": {"host": "theirs", "admin_key": "a secret"},
        "feedback": {"weights": {"cart": 4}},
    }
    (tmp_path / "theirs.yaml").write_text(yaml.safe_dump(theirs))
    monkeypatch.setenv("FRESHFEED_CONFIG", str(tmp_path / "theirs.yaml"))
    for name in ("FRESHFEED_REDIS__URL", "freshfeed_alerts__webhook", "FRESHFEED_MLFLOW__URL", "MLFLOW_REGISTRY_URI"):
        monkeypatch.setenv(name, "https://theirs/")
    monkeypatch.setenv("FRESHFEED_JARS__MIRROR", "https://me:secret@mirror/")
    before, base = dict(os.environ), load_settings(home=tmp_path)
    with fresh_home(base, is_simulated) as settings:
        assert settings == load_settings(config_of(settings.home), settings.home)  # as a child reads them
        assert not [name for name, value in os.environ.items() if "theirs" in value]
    assert os.environ == before
    assert "theirs" not in settings.model_dump_json()
    assert not any([settings.redis.url, settings.alerts.webhook, settings.mlflow.url, settings.inputs])
    assert (settings.jars, settings.serve.admin_key) == (base.jars, base.serve.admin_key)
    assert "secret" not in config_of(settings.home).read_text()
    assert 12 not in Plans(settings).rankers
    kept = (settings.feedback, settings.feed.filter, settings.spark.memory)
    assert (kept == (base.feedback, base.feed.filter, "5g")) != is_simulated
    assert bool(settings.experiments) == is_simulated


@pytest.mark.parametrize("name", ["all-sources", "example", "gowalla", "movietweetings"])
def test_a_users_log_is_ranked_by_their_own_settings(tmp_path, name):
    base = load_settings(ROOT / "conf" / f"{name}.yaml", tmp_path)
    with fresh_home(base, is_simulated=False) as settings:
        for section in ("feedback", "lists", "vectors", "blocks", "recommend", "features", "objectives", "stream"):
            assert getattr(settings, section) == getattr(base, section)
        assert list(settings.lists) == list(base.lists)
        kept = [(name, each) for name, each in base.feed.sources.items() if each.kind != "candidates"]
        assert list(settings.feed.sources.items()) == kept
