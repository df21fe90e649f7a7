"""FM, Wide & Deep and DeepFM: one run of the train job on planted samples, and a real API that serves its model."""

import sys
import time
from dataclasses import replace
from itertools import combinations

import numpy as np
import psutil
import pytest
from serving import Api, eventually
from worlds import planted

from freshfeed.batch import train
from freshfeed.batch.champion import crowned, load_model, record_standing, standing_of, store_model
from freshfeed.config import Settings
from freshfeed.config.feed import NETWORKS
from freshfeed.errors import FreshfeedError
from freshfeed.feed.model import model_scores
from freshfeed.feed.plans import HOME, Plans
from freshfeed.models.files import model_file, read_learner, read_served
from freshfeed.models.packing import packed, unpacked
from freshfeed.models.ranker import Ranker, chances, inputs_of
from freshfeed.models.serving import Model
from freshfeed.serve.sessions import Sessions
from freshfeed.training import gate
from freshfeed.training.networks import lesson
from freshfeed.training.registry import Registry
from freshfeed.training.torch_process import call_in_child

ARMS = {name: {"share": 0, "feed": {"scorer": name}} for name in NETWORKS}
CONFIG = {
    "training": {"networks": list(NETWORKS), "trees": 20, "depth": 1, "learning_rate": 0.5, "holdout": 0.2},
    "online": {"bits": 10},
    "experiments": {"networks": {"arms": ARMS}},
}
COLUMNS = Plans(Settings()).features.columns
NAMES = [column.name for column in COLUMNS]
VARYING = ["popularity", "duration", "age_hours", "hour"]


def click(x):
    """Stumps cannot learn a product, and so every network can beat the trees."""
    return 12 * (x["duration"] - 0.5) * (x["age_hours"] - 0.5) + x["duration"] - 1 - 0.7 * np.log(x["position"])


def conversion(x):
    return 2 * x["hour"] - 3


def log(count, seed=0):
    """Popular items were shown first, which is all that brought them clicks. Negatives are downsampled."""
    samples = planted({"click": click, "conversion": conversion}, COLUMNS, VARYING, count, seed)
    samples.features[:, NAMES.index("popularity")] += 1 - samples.facts["position"] / 5
    rates = np.where(samples.labels, 1, [0.5, 0.25]).astype(np.float32)
    rates[np.random.default_rng(seed + 100).random(rates.shape) >= rates] = 0
    return replace(samples, rates=rates).take(rates.any(axis=1))


SAMPLES, LATER = log(50_000), log(5000, seed=1)


@pytest.fixture(scope="module")
def report(shared_home):
    shared_home.configure(**CONFIG)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(train, "replayed_samples", lambda *_: (SAMPLES, "impressions"))
        return shared_home.json("train")


@pytest.fixture(scope="module")
def learner(shared_home, report):
    return load_model(shared_home.lake, report["version"])


@pytest.fixture(scope="module")
def references(shared_home, learner):
    ranker, settings = learner.ranker, shared_home.settings
    earlier, factors = gate.split(SAMPLES, settings)[0], np.random.default_rng(0).normal(size=(5, 7, 3))
    options, arrays = lesson(ranker, ranker.arrays["vocabulary"], earlier, settings.training)
    return call_in_child("torch_children", "references", options, arrays | {"factors": factors}) | {"factors": factors}


def test_the_fm_term_is_the_sum_over_all_pairs(references):
    naive = [sum(one * other for one, other in combinations(fields, 2)) for fields in references["factors"]]
    assert references["pairs"] == pytest.approx(np.array(naive))


@pytest.mark.parametrize("name", NETWORKS)
def test_onnx_runtime_scores_as_a_second_training_does_in_pytorch(learner, references, name):
    slots = learner.ranker.encode(SAMPLES.take(slice(500)).inputs(learner.ranker))[0]
    assert references[name].std(axis=0)[0] > 0.3
    for count in (0, 1, 500):
        found = learner.ranker.networks[name].margins(slots[:count]).T
        assert found == pytest.approx(references[name][:count], abs=1e-5)


@pytest.mark.parametrize("name", NETWORKS)
def test_chances_are_those_at_the_top_without_downsampling(learner, name):
    found = chances(learner.ranker.margins(inputs_of(LATER.features, learner.ranker.places_in(COLUMNS)), name))
    at_top = dict(zip(NAMES, LATER.features.T, strict=True)) | {"position": 1}
    for own, true in zip(found, chances(np.stack([click(at_top), conversion(at_top)])), strict=True):
        assert np.corrcoef(own, true)[0, 1] > 0.8
        assert own.mean() == pytest.approx(true.mean(), rel=0.15)


@pytest.mark.parametrize("name", NETWORKS)
def test_the_mean_prediction_is_the_rate_of_later_samples(report, name):
    for goal in report["objectives"]:
        found, rate = (report["metrics"][f"{goal}.{name}.{each}"] for each in ("mean_prediction", "rate"))
        assert found == pytest.approx(rate, rel=0.08)


@pytest.mark.parametrize("name", NETWORKS)
def test_a_position_moves_every_items_margin_alike(learner, name):
    inputs, margins = LATER.inputs(learner.ranker), []
    for position in (1, 10):
        inputs[:, -1] = position
        margins.append(learner.ranker.margins(inputs, name)[0])
    lost = margins[0] - margins[1]
    assert (lost.min() > 0.3, np.ptp(lost) < 1e-4) == (True, True)


@pytest.mark.parametrize("name", NETWORKS)
def test_what_was_shown_first_gets_no_credit_for_its_position(learner, name):
    margins = learner.ranker.margins(inputs_of(LATER.features, learner.ranker.places_in(COLUMNS)), name)[0]
    assert abs(np.polyfit(LATER.features[:, NAMES.index("popularity")], margins, 1)[0]) < 0.15  # 0.5 if it is ignored


def test_networks_that_beat_the_trees_pass_and_are_in_mlflow(shared_home, report, learner):
    assert (report["promoted"], report["networks"]) == (True, dict.fromkeys(NETWORKS, True))
    client = Registry(shared_home.settings)._client
    run = client.get_model_version_by_alias("freshfeed", "champion").run_id
    metrics, folder = client.get_run(run).data.metrics, shared_home.path / f"mlflow/artifacts/{run}/artifacts/model"
    for name in NETWORKS:
        assert metrics[f"{name}.gate"] > metrics[f"{name}.gate_trees"] + 0.02
        assert (folder / f"{name}.onnx").read_bytes() == learner.ranker.arrays[name].tobytes()


def test_a_network_that_loses_to_the_trees_ranks_only_if_it_is_forced(shared_home, learner, monkeypatch):
    """On these samples the product is gone, so the networks that have learnt it are worse."""
    plain = {"click": lambda x: 4 * x["duration"] - 3, "conversion": conversion}
    samples, settings = planted(plain, COLUMNS, VARYING, 10_000), shared_home.settings
    monkeypatch.setattr(gate, "with_networks", lambda *_: learner.ranker)
    for force in (False, True):
        outcome = gate.contest(samples, "served", settings, None, force=force)
        assert (outcome.has_won, outcome.learner.ranker.card.networks["fm"]) == (True, force)
        assert outcome.metrics["fm.gate"] > outcome.metrics["fm.gate_formula"] + 0.05
        model, plan = Model.of(outcome.learner.ranker, learner.served, COLUMNS), Plans(settings).plan(HOME, None, "fm")
        scores = [model_scores(model, each, LATER.features) for each in (plan, plan.cheaper)]
        assert np.array_equal(*scores) != force


def test_a_file_from_before_networks_loads(learner):
    about, arrays = unpacked(model_file(learner))
    del about["card"]["networks"]
    plain = {name: each for name, each in arrays.items() if name not in (*NETWORKS, "vocabulary")}
    ranker = read_served(packed(about, plain))[0]
    assert (ranker.scorers, ranker.serving("fm")) == (["linear", "trees", "online"], "online")


def test_a_worker_opens_a_wanted_network_once_for_all_snapshots(learner, caplog):
    caplog.set_level("WARNING", "freshfeed")  # the command line has silenced the log
    file, sessions = model_file(learner), Sessions(["fm", "deepfm"])
    first, second = (Model.of(*read_served(file), COLUMNS, model="1") for _ in range(2))
    damaged = Ranker(learner.ranker.card, learner.ranker.arrays | {"fm": np.ones(9, np.uint8)})
    sessions.adopt([first, second, Model.of(damaged, learner.served, COLUMNS, model="2")])
    sessions.settle()
    assert second.ranker.networks["fm"] is first.ranker.networks["fm"]
    assert [each.is_open for each in second.ranker.networks.values()] == [True, False, True]
    assert [each.is_open for each in damaged.networks.values()] == [False, False, True]
    assert "Cannot open the fm of model 2" in caplog.text


def test_a_scorer_must_be_trained_unless_a_version_is_pinned():
    with pytest.raises(FreshfeedError, match=r"scenes\.video\. scorer: add deepfm to training\.networks"):
        Plans(Settings(training={"networks": ["fm"]}, scenes={"video": {"scorer": "deepfm"}}))
    assert Plans(Settings(feed={"scorer": "deepfm", "ranker": 3})).networks == {"deepfm"}


@pytest.mark.parametrize(("command", "lacking"), [("train", "torch"), ("backtest", "onnx"), ("serve", "onnxruntime")])
def test_a_missing_extra_is_named_at_the_start(home, monkeypatch, command, lacking):
    home.configure(**CONFIG)
    monkeypatch.setitem(sys.modules, lacking, None)
    assert f"needs {lacking}. Install the extra: `pip install 'freshfeed[deep]'`" in home.run(command, code=1).err


@pytest.fixture(scope="module")
def api(shared_home, report):
    with Api(shared_home) as api:
        api.post("items", [{"item_id": f"v{at}", "duration_seconds": (at + 1) / 20} for at in range(20)])
        eventually(lambda: len(api.peek("reader", n=20)) == 20)
        yield api


def page_by(scorer, api, arm, model="1"):
    """A busy machine may make the worker fall back for a moment."""

    def page():
        found = api.feed("reader", n=20, arm=arm, dry_run=True, explain=True)
        return (found["versions"]["scorer"], found["versions"]["model"]) == (scorer, model) and found

    return eventually(page)


def has_the_scores_of(scorer, page, learner, settings):
    features = np.array([list(item["features"].values()) for item in page["items"]], np.float32)
    plan = Plans(settings).plan(HOME, None, None if scorer == "online" else scorer)
    expected = model_scores(Model.of(learner.ranker, learner.served, COLUMNS), plan, features)
    return [item["score"] for item in page["items"]] == pytest.approx(expected, rel=1e-5)


def test_each_arm_gets_its_networks_scores_from_a_server_without_torch(api, learner):
    for name in NETWORKS:
        page = page_by(name, api, name)
        matches = [each for each in ("online", *NETWORKS) if has_the_scores_of(each, page, learner, api.home.settings)]
        assert matches == [name]
    loader = psutil.Process(api.process.pid)
    of_loader, *of_children = (str(each.memory_maps()) for each in (loader, *loader.children()))
    assert ("onnxruntime" in of_loader, "onnxruntime" in str(of_children)) == (False, True)
    assert "libtorch" not in of_loader + str(of_children)


def test_the_consoles_contributions_add_up_to_a_networks_score(api):
    def look():
        found = api.call("GET", "/v1/console/user", params={"user_id": "reader", "arm": "deepfm"})
        return found["ranker"]["scorer"] == "deepfm" and found["why"]

    why = eventually(look)
    [served] = [each for each in page_by("deepfm", api, "deepfm")["items"] if each["item_id"] == why["item"]["item_id"]]
    score = why["score"]
    parts = [score["usual"], score["lift"], *(each["contribution"] for each in score["features"])]
    assert sum(parts) == pytest.approx(served["score"], rel=1e-4)


def test_a_worker_that_is_behind_ranks_with_the_cheaper_scorer_until_it_has_caught_up(api, learner):
    [worker] = [psutil.Process(int(each.name.removeprefix("ready-"))) for each in api.home.path.rglob("ready-*")]
    for _ in range(6):  # so that its timers are late
        worker.suspend()
        time.sleep(0.2)
        worker.resume()
        time.sleep(0.03)
    ranked = api.post("rank", {"user_id": "reader", "item_ids": ["v1", "v2"], "arm": "deepfm", "dry_run": True})
    page = page_by("online", api, "deepfm")
    assert (ranked["versions"]["scorer"], page["explain"]["width"] < 1) == ("online", True)
    assert has_the_scores_of("online", page, learner, api.home.settings)
    assert api.metric("network_fallbacks_total", network="deepfm", reason="load") >= 2
    assert page_by("deepfm", api, "deepfm")["explain"]["width"] == 1


def test_after_a_switch_only_the_networks_that_passed_serve(api, learner):
    lake, following = api.home.lake, read_learner(model_file(learner))
    following.ranker = following.ranker.passing(["deepfm"])
    store_model(lake, 2, model_file(following))
    record_standing(lake, crowned(standing_of(lake).changed(versions=[1, 2]), 2))
    assert has_the_scores_of("deepfm", page_by("deepfm", api, "deepfm", "2"), learner, api.home.settings)
    assert has_the_scores_of("online", page_by("online", api, "fm", "2"), learner, api.home.settings)
    assert api.metric("network_fallbacks_total", network="fm", reason="gate") == 1
