"""The learning loop from end to end: a first ranker from the log, then models from what the API served."""

import json
import math
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import xgboost
from serving import Api, eventually, ids

from freshfeed.backtest import lessons, run
from freshfeed.batch.champion import load_model, standing_of
from freshfeed.batch.labelling import label_closed, read_samples
from freshfeed.config import Settings
from freshfeed.feed.plans import Plans
from freshfeed.lake import ONLINE
from freshfeed.models.columns import columns_of
from freshfeed.models.files import read_learner
from freshfeed.models.online import Learner
from freshfeed.models.ranker import inputs_of, numbers_of
from freshfeed.services.redis_server import open_store
from freshfeed.state.snapshots import snapshot_note, snapshot_of
from freshfeed.stream.learning import OnlineLearning
from freshfeed.training.registry import Registry

MIDNIGHT = datetime.now(UTC).replace(hour=0, minute=0, second=0, microsecond=0) - timedelta(days=1)
WINDOW_SECONDS = 1.5
# People first like what is red. Once the API serves them, they like what is round; and at last a few favourites.
ITEMS = {f"v{at}": {"red": at % 2, "round": at // 2 % 2} for at in range(40)}
FAVOURITES = {item for at, item in enumerate(ITEMS) if at % 5 == 0}
CONFIG = {
    "features": {"red": {"item": "red"}, "round": {"item": "round"}},
    "objectives": {
        "click": {"window_minutes": WINDOW_SECONDS / 60},
        **{name: {"trained": False} for name in ("positive", "long_watch", "conversion")},
    },
    "samples": {"grace_seconds": 0},
    "training": {"min_positives": 50, "trees": 20, "depth": 3, "learning_rate": 0.2, "holdout": 0.3},
    "online": {"pull_seconds": 0.1, "bits": 14, "alpha": 0.3},
    "feed": {"display": {"fresh_slots": []}},
}


def old_log(days=3, users=120):
    """Red items are shown less, so they are no more popular, and the formula cannot find them."""
    rng, events, (plain, red) = random.Random(0), [], (list(ITEMS)[::2], list(ITEMS)[1::2])
    for day in range(days):
        for user in range(users):
            at = (MIDNIGHT - timedelta(days=day)).timestamp() + rng.randrange(80_000)
            for item in rng.sample(rng.sample(red, 2) + rng.sample(plain, 8), 10):
                shown = {"user_id": f"old{day}-{user}", "item_id": item, "type": "impression", "time": (at := at + 5)}
                is_clicked = rng.random() < (0.7 if ITEMS[item]["red"] else 0.2)
                events += [shown, shown | {"type": "click"}][: 1 + is_clicked]
    return events


def visit(api, users, likes, **body):
    """Each sees all items, and clicks most that they like. Returns the pages, once their windows have closed."""
    rng, pages = random.Random(users[0]), []
    for user in users:
        pages.append(page := api.feed(user, n=len(ITEMS), **body))
        same = {"user_id": user, "request_id": page["request_id"], "time": time.time()}
        events = [same | {"item_id": item, "type": "impression"} for item in ids(page)]
        clicked = [each for each in events if rng.random() < (0.7 if likes(each["item_id"]) else 0.1)]
        api.post("events", events + [each | {"type": "click"} for each in clicked])
    time.sleep(WINDOW_SECONDS + 0.5)
    return pages


def named(prefix, count):
    return [f"{prefix}{at}" for at in range(count)]


def share_of(attribute, api, **body):
    return np.mean([ITEMS[item][attribute] for item in api.peek("newcomer", **body)])


def versions(api, **body):
    return api.feed("newcomer", dry_run=True, **body)["versions"]


@pytest.fixture(scope="module")
def first(shared_home):
    shared_home.configure(**CONFIG)
    shared_home.load("items", [{"item_id": item, "attributes": each} for item, each in ITEMS.items()])
    shared_home.load("events", old_log())
    return shared_home, shared_home.json("nightly")


@pytest.fixture(scope="module")
def api(first):
    home, _ = first
    feeds = {"pinned": {"ranker": 1}, "untrained": {"ranker": "formula"}, "trees": {"scorer": "trees"}}
    arms = {name: {"share": 0, "feed": feed} for name, feed in feeds.items()}
    home.configure(**CONFIG, experiments={"rankers": {"arms": arms}})
    with Api(home) as api:
        yield api


@pytest.fixture(scope="module")
def second(api):
    """Training on what was served, while a client keeps asking."""
    pages = visit(api, named("a", 100), lambda item: ITEMS[item]["round"], explain=True)
    seen, stopping = [], threading.Event()

    def ask():
        while not stopping.wait(0.02):
            seen.append(versions(api)["model"])

    with ThreadPoolExecutor(1) as thread:
        asking = thread.submit(ask)
        try:
            report = api.home.json("train")
            eventually(lambda: "2" in seen or asking.done())
        finally:
            stopping.set()
        asking.result()
    return pages, report, seen


def test_the_first_night_gives_a_ranked_feed_from_the_log(first, api):
    home, night = first
    assert night["train"].startswith("Model 1 (click) is the champion.")
    assert load_model(home.lake, 1).ranker.card.origin == "impressions"
    assert (versions(api)["model"], share_of("red", api)) == ("1", 1)
    assert "model" not in versions(api, arm="untrained")
    ranked = api.post("rank", {"user_id": "newcomer", "item_ids": ["v0", "v1"], "dry_run": True})
    assert (ids(ranked), ranked["versions"]["model"]) == (["v1", "v0"], "1")
    assert [item["score"] for item in ranked["items"]] == pytest.approx([0.7, 0.2], abs=0.12)


@pytest.mark.long
def test_the_backtest_trains_on_earlier_days_and_scores_the_impressions(first, monkeypatch):
    home, _ = first
    monkeypatch.setenv("FRESHFEED_TRAINING__NETWORKS", '["wide_deep"]')
    scores = home.json("backtest", "--lag", "60s")
    click = scores["feed"]["objectives"]["click"]
    assert click["impressions"] == 1200
    for scorer in ("linear", "trees", "online", "wide_deep"):
        assert 0.65 < click[scorer]["auc"] < 0.74  # the truth gives 0.69
    assert scores["feed"]["mean_prediction"] == pytest.approx(scores["feed"]["rate"], rel=0.1)


def test_a_replay_of_positives_keeps_to_its_bounds(first, monkeypatch):
    home, _ = first
    monkeypatch.setattr(run, "MAX_EVENTS", 2000)
    monkeypatch.setattr(run, "MAX_ITEMS", 30)
    monkeypatch.setattr(lessons, "_IMPRESSION_SHARE", 1)  # as if it had no impressions
    settings = Settings(home=home.path, training=CONFIG["training"])
    samples, origin = run.replayed_samples(home.spark, settings, MIDNIGHT.date(), say=lambda _: None)
    _, labels, _ = samples.of("positive")
    assert (origin, labels.sum()) == ("candidates", len(np.unique(samples.facts["group"])))
    distinct = {
        column.name: len(np.unique(values)) for column, values in zip(samples.columns, samples.features.T, strict=True)
    }
    assert (100 < distinct["user"] < 200, 24 < distinct["item"] < 36) == (True, True)  # of 360 and 40


def test_a_model_from_served_pages_takes_over_with_no_failed_request(api, second):
    _, report, seen = second
    assert (report["version"], report["promoted"], report["origin"]) == (2, True, "served")
    assert report["metrics"]["gate"] > report["metrics"]["gate_champion"] + 0.1
    assert (seen[0], seen[-1], sorted(seen)) == ("1", "2", seen)
    assert share_of("round", api) == 1
    assert (versions(api, arm="pinned")["model"], share_of("red", api, arm="pinned")) == ("1", 1)


def test_logged_features_equal_the_served_ones_bit_for_bit(api, second):
    served = {(page["request_id"], item["item_id"]): item["features"] for page in second[0] for item in page["items"]}
    rows = read_samples(api.home.lake).where("user_id LIKE 'a%'").collect()
    assert {(row.request_id, row.item_id) for row in rows} == served.keys()
    for row in rows:
        shown = served[row.request_id, row.item_id]
        assert [column.name for column in columns_of(row.layout)] == list(shown)
        values = np.array([math.nan if value is None else value for value in shown.values()], "<f4")
        assert bytes(row.features) == values.tobytes()


def test_mlflow_has_the_run_the_alias_and_trees_that_xgboost_scores_alike(api, second):
    home = api.home
    client = Registry(home.settings)._client
    version = client.get_model_version_by_alias("freshfeed", "champion")
    assert (int(version.version), client.get_run(version.run_id).data.metrics) == (2, second[1]["metrics"])
    [folder] = home.path.glob(f"mlflow/artifacts/{version.run_id}/artifacts/model")
    assert {file.name for file in folder.iterdir()} == {"card.json", "click.ubj", "model.npz"}
    ranker, items = load_model(home.lake, 2).ranker, api.feed("other", dry_run=True, explain=True)["items"]
    features = np.array([list(item["features"].values()) for item in items], np.float32)
    inputs = inputs_of(features, ranker.places_in(Plans(home.settings).features.columns))
    theirs = xgboost.Booster(model_file=folder / "click.ubj").inplace_predict(
        inputs[:, numbers_of(ranker.card.features)], predict_type="margin"
    )
    assert ranker.margins(inputs, "trees")[0] == pytest.approx(theirs, abs=1e-5)


def test_online_weights_reach_the_api_and_resume_after_a_crash(api, second):
    home, store = api.home, open_store(api.home.settings)
    learning = OnlineLearning(home.spark, home.settings, pytest.fail)
    for prefix in "bc":  # the second slice shows that the first one's snapshot is better
        visit(api, named(prefix, 30), FAVOURITES.__contains__)
        assert label_closed(home.spark, home.settings) == 30 * len(ITEMS)
        learning.step()
    note, file = snapshot_note(store), snapshot_of(store)
    assert (note["passed"], note["held_back"]) == (1, 0)
    eventually(lambda: versions(api).get("online") == note["name"])
    assert len(FAVOURITES.intersection(api.peek("newcomer"))) >= 6

    assert home.lake.stamp(ONLINE)["labelled"] < note["labelled"] * 1e6  # so it has a slice to learn again
    store.client.delete(store.prefix + "online")
    resumed, feed = OnlineLearning(home.spark, home.settings, (said := []).append), Learner.feed
    with pytest.MonkeyPatch.context() as patch:  # and a failure in the middle of a slice must not count it twice
        patch.setattr(Learner, "feed", lambda *given: feed(*given) / 0)
        resumed.step()
    with pytest.MonkeyPatch.context() as patch:  # nor may a failure to read the saved state stall it
        patch.setattr("freshfeed.stream.learning.read_learner", lambda _: read_learner(b""))
        resumed.step()
    resumed.step()
    assert (snapshot_note(store), snapshot_of(store), len(said)) == (note, file, 2)


def test_xgboost_spark_grows_the_trees_in_two_tasks(api, second, monkeypatch):
    monkeypatch.setenv("FRESHFEED_TRAINING__WORKERS", "2")
    monkeypatch.setenv("FRESHFEED_TRAINING__HOLDOUT", "0.5")
    report = api.home.json("train", "--no-replay", "--force")
    assert (report["version"], report["champion"]) == (3, 3)
    assert report["metrics"]["click.trees.auc"] == pytest.approx(report["metrics"]["click.linear.auc"], abs=0.05)
    eventually(lambda: versions(api)["model"] == "3")
    assert (share_of("round", api, arm="trees"), "online" in versions(api)) == (1, False)


def test_a_rollback_moves_the_api_and_the_alias_and_holds_learning(api, second):
    home, store = api.home, open_store(api.home.settings)
    assert home.json("rollback", "--model", "previous") == {"model": 2, "held": True}
    eventually(lambda: versions(api)["model"] == "2")
    assert "online" not in versions(api)  # though Redis still has a snapshot for these trees
    home.run("rollback", versions(api)["lists"])  # whose night made the first model
    eventually(lambda: versions(api)["model"] == "1")
    assert Registry(home.settings).state()[1] == 1
    assert "held by a rollback" in home.run("train", code=1).err
    note = snapshot_note(store)
    OnlineLearning(home.spark, home.settings, pytest.fail).step()
    assert snapshot_note(store) == note
    assert "There is no model 9" in home.run("rollback", "--model", "9", code=1).err
    assert home.json("rollback", "--release") == {"released": True}
    assert not standing_of(home.lake).held


def test_an_alias_that_is_moved_by_hand_moves_the_champion(api, second, monkeypatch):
    monkeypatch.setenv("FRESHFEED_TRAINING__MIN_POSITIVES", "1000000")
    Registry(api.home.settings).set_champion(2)
    assert "too few samples" in api.home.run("train", "--no-replay", code=1).err
    eventually(lambda: versions(api)["model"] == "2")


def test_a_server_refuses_a_model_whose_feature_has_changed(first, api):
    home, _ = first
    changed = json.dumps({"red": {"item": "round"}, "round": {"item": "red"}})
    refusal = Api(home, FRESHFEED_FEATURES=changed)
    assert refusal.process.wait(60) == 1  # since an arm pins it
    assert "Model 1 is refused. Its feature red has changed." in refusal.log.read_text()
    home.configure(**CONFIG)
    with Api(home, FRESHFEED_FEATURES=changed) as other:
        assert "model" not in versions(other)
        assert "has changed. The formula ranks" in other.log.read_text()
