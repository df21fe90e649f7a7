import math
from collections import Counter, defaultdict
from datetime import UTC, datetime

import numpy as np
import pytest
import scipy.sparse
from chispa import assert_approx_df_equality, assert_df_equality
from hypothesis import given, settings
from hypothesis import strategies as st
from implicit.nearest_neighbours import BM25Recommender, CosineRecommender
from pyspark.sql import functions as F

from freshfeed.backtest.history import History
from freshfeed.config import Blocks, ItemList
from freshfeed.events import id_hash
from freshfeed.frames import exact_sum
from freshfeed.lake import POOL
from freshfeed.lists import item_lists
from freshfeed.lists.item_to_item import _fewest_blocks
from freshfeed.lists.priority import within_budget
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.pool_table import pool_table
from freshfeed.synthetic import planted_log

LISTS = {
    "cosine": ItemList(method="cosine", shrink=2),
    "min": ItemList(method="min"),
    "bm25": ItemList(method="bm25"),
    "rp3beta": ItemList(method="rp3beta", alpha=0.8, beta=0.4),
    "shares": ItemList(method="rp3beta", alpha=1, beta=0.6, binary=True, normalize=True),
}
PAIRS = "list string, item_id string, other string, score float"


def frame(spark, ratings):
    return spark.createDataFrame(
        [(*pair, float(r)) for pair, r in ratings.items()], "user_id string, item_id string, strength float"
    )


def pairs(lists):
    return lists.select("list", "item_id", F.inline(F.arrays_zip("items", "scores")).alias("other", "score"))


def scores(spark, ratings, config, **blocks):
    rows = pairs(item_lists(frame(spark, ratings), {"x": config}, Blocks(**blocks))).collect()
    return {(row.item_id, row.other): row.score for row in rows}


def naive(ratings, config):
    """Every pair, straight from the formulas."""
    users, history = defaultdict(dict), defaultdict(dict)
    for (user, item), r in ratings.items():
        users[item][user] = history[user][item] = 1 if config.binary else r
    total = {item: sum(column.values()) for item, column in users.items()}

    def bm25(user, item):
        r, size = users[item][user], 1 - config.b + config.b * total[item] * len(users) / sum(total.values())
        return max(math.log(len(users) / (1 + len(history[user]))), 0) * r * (config.k1 + 1) / (config.k1 * size + r)

    def score(i, j):
        both = users[i].keys() & users[j].keys()
        if config.method == "cosine":
            norms = math.hypot(*users[i].values()) * math.hypot(*users[j].values())
            return sum(users[i][u] * users[j][u] for u in both) / (norms + config.shrink)
        if config.method == "min":
            return sum(min(users[i][u], users[j][u]) for u in both) / math.sqrt(total[i] * total[j])
        if config.method == "bm25":
            return sum(bm25(u, i) * bm25(u, j) for u in both)
        walks = sum((users[j][u] / sum(history[u].values()) / len(users[i])) ** config.alpha for u in both)
        return walks / len(users[j]) ** config.beta

    rows = {i: {j: score(i, j) for j in users if j != i and score(i, j) > 0} for i in users}
    return {
        (i, j): s / (sum(row.values()) if config.normalize else 1) for i, row in rows.items() for j, s in row.items()
    }


@settings(max_examples=12)
@given(
    st.dictionaries(
        st.tuples(
            st.sampled_from(["a", "a:b", "7", "007", "{x}"]),
            st.sampled_from(["c", "b:c", "news/1", "0", "é", "7", "07"]),
        ),
        st.sampled_from([0.015625, 0.5, 1, 3, 5]),
        min_size=4,
    ),
    st.integers(1, 3),
)
def test_scores_equal_the_formulas(spark, ratings, blocks):
    expected = [
        (name, *pair, score) for name, config in LISTS.items() for pair, score in naive(ratings, config).items()
    ]
    found = pairs(item_lists(frame(spark, ratings), LISTS, Blocks(count=blocks))).collect()
    found, expected = (spark.createDataFrame(sorted(rows), PAIRS) for rows in (found, expected))
    assert_approx_df_equality(found, expected, 1e-5)


def test_worked_examples(spark):
    ratings = {("1", "p"): 1, ("1", "q"): 1, ("2", "p"): 5, ("2", "q"): 2}
    assert scores(spark, ratings, ItemList(method="min"))["p", "q"] == pytest.approx(0.7071, abs=1e-4)
    walks = {(user, item): 1 for user, items in {"1": "ab", "2": "abc", "3": "b"}.items() for item in items}
    found = scores(spark, walks, ItemList(method="rp3beta", alpha=1, beta=0.6))
    assert (found["a", "b"], found["b", "a"]) == pytest.approx((0.2155, 0.1833), abs=1e-4)


@pytest.fixture(scope="module")
def planted():
    log = planted_log(events=20_000, users=1500, items=300, topics=10)
    strengths = np.random.default_rng(0).choice([0.3, 1, 1, 1, 2.7], len(log.users))
    return {(str(user), str(item)): r for user, item, r in zip(log.users, log.items, strengths, strict=True)}


@pytest.mark.filterwarnings("ignore::implicit.utils.ParameterWarning")
@pytest.mark.parametrize(("method", "model"), [("cosine", CosineRecommender), ("bm25", BM25Recommender)])
def test_scores_equal_implicit(spark, planted, method, model):
    users, items = np.array(list(planted), int).T
    peer = model(K=21)  # its lists hold the item itself
    peer.fit(scipy.sparse.csr_matrix((list(planted.values()), (users, items))), show_progress=False)
    rows = item_lists(frame(spark, planted), {"x": ItemList(method=method, k=20)}, Blocks()).collect()
    assert len(rows) == 300
    for row in rows:
        theirs = peer.similarity[int(row.item_id)]
        assert row.scores == pytest.approx(sorted(theirs.data[theirs.indices != int(row.item_id)])[::-1][:20], rel=1e-5)


def test_any_blocks_and_partitions_give_the_same_bits(spark, planted):
    """With both caps biting, and with ties at the cut."""
    lists = {name: each.model_copy(update={"k": 15}) for name, each in LISTS.items()}
    lists["ties"] = ItemList(binary=True, k=60, max_inbound=70)
    results = [
        item_lists(frame(spark, planted).repartition(parts), lists, Blocks(count=count, max_history=20, max_users=50))
        for count, parts in [(1, 1), (2, 5), (7, 3)]
    ]
    assert results[0].where(F.size(F.array_distinct("scores")) < F.size("scores")).count() > 100
    for other in results[1:]:
        assert_df_equality(results[0], other, ignore_row_order=True, ignore_nullable=True)


def test_a_bot_is_capped_by_the_seed(spark, monkeypatch):
    ratings = {("bot", str(item)): 1 for item in range(200)}
    kept = [{item for item, _ in scores(spark, ratings, ItemList(), max_history=10, seed=seed)} for seed in (0, 0, 1)]
    assert [len(each) for each in kept] == [10, 10, 10]
    assert kept[0] == kept[1] != kept[2]
    monkeypatch.setattr("freshfeed.lists.item_to_item._LONGEST_IN_MEMORY", 100)
    assert {item for item, _ in scores(spark, ratings, ItemList(), max_history=10)} == kept[0]


def test_a_capped_anchor_keeps_its_scale(spark):
    ratings = {(str(user), item): 1 for user in range(2000) for item in ["hit", "half" if user % 2 else "other"]}
    found = scores(spark, ratings, ItemList(), max_users=400)
    assert found["hit", "half"] == pytest.approx(0.5**0.5, rel=0.15)
    assert found["hit", "half"] != pytest.approx(0.5**0.5, rel=1e-4)


def test_max_inbound_keeps_an_item_where_it_scores_highest(spark, planted):
    whole, cut = (scores(spark, planted, ItemList(k=20, max_inbound=limit)) for limit in (None, 5))
    inbound = defaultdict(list)
    for (item, other), score in whole.items():
        inbound[other].append((-score, item))
    assert cut == {(item, other): -minus for other, each in inbound.items() for minus, item in sorted(each)[:5]}


def test_no_positives_give_no_lists(spark):
    assert item_lists(frame(spark, {("u", "a"): 0, ("u", "b"): -3}), LISTS, Blocks()).count() == 0


def test_blocks_fit_their_budget(planted):
    blocks = _fewest_blocks(Counter(Counter(user for user, _ in planted).values()), Blocks(max_entries=5000), 2)
    history = defaultdict(list)
    for user, item in planted:
        history[user].append(id_hash(item) % blocks)
    sent = sum(len(each) * len(set(each)) for each in history.values())
    assert 3500 < sent / blocks < 5500


def test_python_and_spark_hash_alike(spark):
    ids = ["", "007", "news/1", "é" * 40]
    assert [row[0] for row in spark.createDataFrame(ids, "string").select(F.xxhash64("value")).collect()] == list(
        map(id_hash, ids)
    )


def test_exact_sum_ignores_order(spark):
    values = [2.0**40, *[1e-7] * 5000]
    sums = [
        spark.createDataFrame(each, "double").coalesce(1).agg(exact_sum(F.col("value"))).first()[0]
        for each in (values, values[::-1])
    ]
    assert sums == [math.fsum(values)] * 2
    assert sum(values) != sum(values[::-1])


def test_the_budget_takes_the_rows_of_highest_priority(spark):
    rows = spark.range(2000).selectExpr("id", "if(id < 1000, 0, id - 999d) AS priority", "1 + id % 3 AS cost")
    for budget in (0, 500, 3000, 4000):
        kept = rows.where(within_budget(rows, F.xxhash64("id"), F.col("cost"), budget)).collect()
        assert budget - 40 <= sum(row.cost for row in kept) <= budget
        left_out = set(range(2000)) - {row.id for row in kept}
        # Within a band, a factor of 1.09, a hash decides.
        assert max(max(left_out, default=0) - 999, 0) <= 1.1 * min((row.priority for row in kept), default=2000)


def test_the_pool_keeps_new_items_before_old_and_hidden_ones(home):
    home.configure(pool={"size": 2}, features={"looks": {"vector": "image"}})
    now = datetime.now(UTC).isoformat()
    home.load(
        "items",
        [
            {"item_id": "hidden", "hidden": True, "published_at": now},
            {"item_id": "old"},
            {"item_id": "new", "published_at": now, "vectors": {"Image": [3.0, 4.0], "sound": [1.0]}},
        ],
    )
    rows = home.lake.read(POOL).sort(F.desc("priority")).collect()
    assert [(row.item_id, row.hash) for row in rows] == [
        ("new", id_hash("new")),
        ("old", id_hash("old")),
        (None, id_hash("hidden")),
    ]
    loaded = pool_table(LakeReader(home.settings).open(POOL.name))
    for table in (loaded, History(home.spark, home.settings).catalogue):
        assert list(filter(None, table["vectors"].to_pylist())) == [[("Image", [3, 4])]]
