import numpy as np
import pytest

from freshfeed.evaluation import user_metrics
from freshfeed.synthetic import planted_log


def test_metrics_by_hand():
    found = user_metrics(np.array([[True, True], [False, True], [False, False]]), np.array([3, 3, 1]))
    assert found["ndcg"] == pytest.approx([1, 0.3869, 0], abs=1e-4)
    assert found["recall"] == pytest.approx([2 / 3, 1 / 3, 0])
    assert (found["hit_rate"].tolist(), found["mrr"].tolist()) == ([1, 1, 0], [1, 0.5, 0])


def test_files_and_another_systems_recommendations(home, spark):
    """u1 gets a perfect list from the other system, u2 none, and u3 has no test item."""
    train = home.table("train.csv", "user_id,item_id", [("u1", "A"), ("u3", "A"), ("u3", "B"), ("u2", "C")])
    test = home.table("test.csv", "user_id,item_id", [("u1", "B"), ("u1", "A"), ("u2", "D")])
    file = home.table(
        "theirs.csv", "user,item,score", [("u1", "C", 0.1), ("u1", "B", 0.9), ("u1", "D", 0.05), ("u3", "D", 1)]
    )
    spark.createDataFrame(
        [("u1", "C", 20), ("u1", "B", 10)], "user_id string, item_id string, rank int"
    ).createOrReplaceTempView("theirs")
    for other in (file, "theirs"):
        scores = home.json("evaluate", "--train", train, "--test", test, "-k", 2, "--other", other)
        half = dict.fromkeys(["recall", "ndcg", "hit_rate", "mrr", "coverage"], 0.5)
        assert scores["other"] == half | {"users": 2, "skipped_users": 1}
    assert scores["popular"] == scores["other"] | {"coverage": 0.75}
    assert scores["feed"]["ndcg"] == 0.5
    assert not list(home.path.glob("lake/*/*"))


def test_a_time_cut_beats_popularity_and_sees_no_future(home):
    log = planted_log(events=8000, users=400, items=500, topics=10)
    days = np.random.default_rng(0).integers(1, 10, len(log.users))
    rows = [(user, item, f"2024-03-0{day}") for user, item, day in zip(log.users, log.items, days, strict=True)]
    home.run("import", "events", home.table("log.csv", "user_id,item_id,time", rows))
    scores = home.json("evaluate", "--cut", "2024-03-08", "--list", "itemcf")
    assert scores["feed"]["ndcg"] > 1.5 * scores["popular"]["ndcg"] > 0

    # Everybody takes to one new item on the last day. No honest recommender can know of it.
    craze = [(user, "craze", "2024-03-10") for user in range(400)]
    home.run("import", "events", home.table("craze.csv", "user_id,item_id,time", craze))
    assert [each["recall"] for each in home.json("evaluate", "--cut", "2024-03-10").values()] == [0, 0]
    assert "no test events" in home.run("evaluate", "--cut", "2024-04-01", code=1).err
