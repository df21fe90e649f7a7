"""The learnt vectors and the lists per user, from the night to the API; and `tune` over them."""

from collections import defaultdict
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import yaml
from serving import Api

from freshfeed.batch.evaluate import Prepared, evaluate, split_lake
from freshfeed.batch.tune import nested
from freshfeed.batch.tuning import ListTrials, search
from freshfeed.config import ItemList, Settings, load_settings
from freshfeed.config.feed import overlaid
from freshfeed.lake import RECOMMENDATIONS
from freshfeed.lists.personal import user_cf
from freshfeed.synthetic import planted_log

START, DAY = datetime(2024, 3, 1, tzinfo=UTC).timestamp(), 86_400
LOG = planted_log(events=8000, users=600, items=200, topics=10)
CONFIG = yaml.safe_load((Path(__file__).parents[1] / "conf/all-sources.yaml").read_text())
for vector in CONFIG["vectors"].values():
    vector |= {"size": 12, "session_minutes": 10**4}
for name in ("usercf", "als_taste", "als"):
    CONFIG["lists"][name]["weight"] = 0.5
CONFIG["lists"]["together"] = {"method": "built", "candidates": ["rp3beta", "als", "live"], "weight": 0}
CONFIG["recommend"] = {"top_n": 10, "popular": 1}


def topics(items):
    return [int(item["item_id"]) % 10 for item in items]


@pytest.fixture(scope="module")
def site(shared_home):
    shared_home.configure(**CONFIG)
    times = START + np.random.default_rng(0).uniform(0, 2 * DAY, len(LOG.users))
    clicks = [(f"u{user}", item, "click", round(time), "") for user, item, time in zip(*LOG[:2], times, strict=True)]
    searches = [(user, "", "search", time - 1, f"Word{item % 10}") for user, item, _, time, _ in clicks[::4]]
    shared_home.run(
        "import", "events", shared_home.table("log.csv", "user_id,item_id,type,time,query", clicks + searches)
    )
    return shared_home


def test_user_cf_equals_a_naive_one(spark):
    liked = {"a": "xyz", "b": "xyw", "c": "zv", "x": "wq", "alone": "n"}
    rows = [(user, item, 1.0) for user, items in liked.items() for item in items] + [("a", "v", -3.0)]
    feedback = spark.createDataFrame(rows, "user_id string, item_id string, strength float")
    found = user_cf("u", feedback, ItemList(method="usercf", alpha=1, beta=0), Settings()).collect()
    expected = defaultdict(lambda: defaultdict(float))
    for user, other in [(user, other) for user in liked for other in liked if user != other]:
        likeness = sum(1 / sum(item in each for each in liked.values()) for item in {*liked[user]} & {*liked[other]})
        for item in {*liked[other]} - {item for who, item, _ in rows if who == user} if likeness else ():
            expected[user][item] += likeness
    assert {row.item_id: dict(zip(row["items"], row.scores, strict=True)) for row in found} == {
        user: pytest.approx({item: score / sum(own.values()) for item, score in own.items()})
        for user, own in expected.items()
    }


@pytest.mark.long
def test_every_source_finds_a_users_topics(site):
    site.run("nightly")
    user = int(np.argsort(np.bincount(LOG.users))[-100])
    for name in ("als", "word2vec", "together"):
        assert topics(site.json("similar", 3, "--list", name, "-n", 5)["items"]).count(3) >= 4, name
    table = site.lake.read(RECOMMENDATIONS).where(f"user_id = 'u{user}'").sort("rank").collect()
    answer = site.json("recommend", f"u{user}")["items"]
    assert [(row.item_id, row.source, row.because) for row in table] == [
        (item["item_id"], item["source"], item["because"]) for item in answer
    ]
    with Api(site) as api:
        page = api.feed(f"u{user}", n=200, explain=True, dry_run=True)
        assert not page["degraded"]
        for name in ("als", "word2vec", "usercf", "als_taste", "gru"):
            best = sorted(page["items"], key=lambda item: -item["features"][f"from_{name}"])[:10]
            assert np.isin(topics(best), LOG.tastes[user]).mean() >= 0.6, name
        api.act("asker", "search", query="word7")
        assert topics([item for item in api.feed("asker")["items"] if item["source"] == "queries"][:3]) == [7] * 3


def test_a_trial_scores_what_evaluate_does(site):
    lists = {name: CONFIG["lists"][name] for name in ("rp3beta", "als", "als_taste")}
    site.configure(**CONFIG | {"lists": lists, "feed": {}})
    tables = split_lake(site.spark, site.settings, datetime.fromtimestamp(START + 1.8 * DAY, UTC))
    trials = ListTrials(Prepared.of(settings=site.settings, **tables), 10)
    changes = {"lists.rp3beta.beta": 0.6, "lists.als.power": 2.0, "lists.als_taste.weight": 2.0, "recommend.popular": 5}
    changes |= {"popular.half_life_days": 0.25}
    site.configure(**overlaid(CONFIG | {"lists": lists, "feed": {}}, nested(changes)))
    expected = evaluate(settings=site.settings, k=10, **tables)["feed"]["ndcg"]
    assert trials.ndcg(trials.start | changes).mean() == pytest.approx(expected, abs=1e-4)
    off = {"lists.als.weight": 0.0, "lists.rp3beta.beta": 0.6}
    assert trials.scored(off | {"lists.als.power": 2.0}) == off
    assert trials.ndcg(trials.start).mean() != pytest.approx(expected, abs=1e-4)


def test_tune_mends_a_bad_config_and_keeps_the_rest(site):
    lists = {"rp3beta": {"method": "rp3beta", "k": 2, "beta": 2}, "spare": {"weight": 0}}
    lists["empty"] = {"method": "built", "weight": 0}
    site.configure(lists=lists, seen={"days": 9}, feed={"sources": {"similar": {"weight": -1}}})
    out, options = site.folder / "tuned.yaml", ("--cut", "2024-03-02", "--until", "2024-03-02T08:00:00", "--trials", 15)
    report, tuned = site.json("tune", "--out", out, *options), load_settings(out)
    assert report["lists"]["ndcg"] > 1.3 * report["lists"]["ndcg_before"]
    assert report["feed"]["ndcg"] > report["feed"]["ndcg_before"]
    assert 0 < report["lists"]["sources"]["spare"]["unique_hits"] < report["lists"]["sources"]["spare"]["hits"]
    assert (list(tuned.lists), tuned.seen.days) == (list(lists), 9)
    assert tuned.lists["empty"] == site.settings.lists["empty"]
    assert tuned.lists["rp3beta"].k == report["lists"]["changed"]["lists.rp3beta.k"]
    assert tuned.feed.sources["similar"].weight >= 0
    assert "exists" in site.run("tune", "--out", out, code=1).err


def test_a_gain_that_the_other_half_does_not_confirm_is_dropped():
    found = search({"x": 0.0}, {"x": (0.0, 1.0)}, lambda values: np.array([1, -1] * 5) * values["x"], 5)
    assert found.values == {}
