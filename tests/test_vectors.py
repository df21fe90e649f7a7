import faiss
import numpy as np
import pytest
import torch
from builders import builder_of, described, list_of

from freshfeed.builder import content
from freshfeed.builder.content import Encoder
from freshfeed.builder.library import Library, reusable
from freshfeed.config.lists import Vector
from freshfeed.errors import FreshfeedError
from freshfeed.synthetic import planted_log
from freshfeed.vectors.gru import states_of, windows_of
from freshfeed.vectors.index import Index, Layout, fit_layout, index_of
from freshfeed.vectors.learnt import Trails, als, word2vec
from freshfeed.vectors.sentence import sentence_vectors

TITLES = {
    "english": ("Baking sourdough breads at home", "SOURDOUGH bread for bakers"),
    "russian": ("Приготовление домашнего борща", "Как приготовить домашний борщ"),
    "chinese": ("世界杯足球决赛精彩进球", "昨晚足球决赛的进球"),
    "hindi": ("क्रिकेट विश्व कप फाइनल", "विश्व कप क्रिकेट समाचार"),
    "thai": ("สูตรต้มยำกุ้งน้ำข้น", "วิธีทำต้มยำกุ้ง"),
    "wide": ("ＴＯＫＹＯ ｍａｒａｔｈｏｎ", "tokyo marathon results"),  # noqa: RUF001
}


@pytest.mark.parametrize("language", TITLES)
def test_a_title_finds_its_like_in_any_script(language):
    records = [{"item_id": f"{name}{at}", "title": pair[at]} for name, pair in TITLES.items() for at in (0, 1)]
    assert list_of(builder_of(records), f"{language}0")[0] == f"{language}1"


def test_hashed_words_keep_the_cosines_of_tf_idf():
    random = np.random.default_rng(0)
    has = random.random((200, 60)) < np.linspace(0.02, 0.3, 60)
    has[:, -1] = True
    items = described([{"item_id": str(at), "tags": list(map(str, np.flatnonzero(own)))} for at, own in enumerate(has)])
    exact, hashed = has * np.log1p(200 / (has.sum(axis=0) + 1)), Encoder.fit(items, {}).encode(items)["words"]
    exact, hashed = (each / np.linalg.norm(each, axis=1, keepdims=True) for each in (exact, hashed))
    assert np.abs(exact @ exact.T - hashed @ hashed.T).mean() < 0.06


def test_given_vectors_need_no_config_and_bad_ones_count_as_missing():
    vectors = {"a": [1, 0.1], "b": [5, 0], "c": [0, 1], "long": [1, 0, 0], "nan": [float("nan"), 1], "zero": [0, 0]}
    builder = builder_of([{"item_id": name, "vectors": {" Image": each}} for name, each in vectors.items()])
    assert list_of(builder, "a") == ["b", "c"]
    assert [list_of(builder, name) for name in ("long", "nan", "zero")] == [[], [], []]


@pytest.mark.parametrize(("spread", "is_exact"), [(0.5, False), (50, True)], ids=["clusters", "noise"])
def test_a_search_finds_95_percent_of_the_exact_top_100_with_items_added_later(spread, is_exact):
    random = np.random.default_rng(0)
    vectors = random.normal(size=(40, 32))[random.integers(40, size=16_000)] + random.normal(0, spread, (16_000, 32))
    vectors = (vectors / np.linalg.norm(vectors, axis=1, keepdims=True)).astype(np.float32)
    layout = fit_layout(vectors[:12_000], 0.97)
    index = index_of(vectors[:12_000], layout)
    index.add(vectors[12_000:], np.arange(12_000, 16_000))
    exact = np.argsort(-vectors[-200:] @ vectors.T)[:, :100]
    found = index.search(vectors[-200:], 100)[1]
    assert (layout.probes == 0) == is_exact
    assert np.mean([np.isin(*each).mean() for each in zip(exact, found, strict=True)]) >= 0.95


def test_an_empty_index_finds_nothing():
    assert Index(Layout.exact(2)).search(np.ones((1, 2), np.float32), 5)[1].tolist() == [[-1]]


@pytest.mark.parametrize("fit", [als, word2vec])
def test_learnt_vectors_find_planted_topics_and_repeat(fit):
    log = planted_log(events=20_000, users=1500, items=200, topics=10)
    trails = Trails(log.users, log.items, np.zeros(20_000, np.int64), np.ones(20_000, np.float32))
    config = Vector(method=fit.__name__, size=12, epochs=5)
    vectors, again = (fit(trails, 1500, 200, config).items for _ in range(2))
    assert np.array_equal(vectors, again)
    faiss.normalize_L2(vectors)
    assert (np.argsort(-vectors @ vectors.T)[:, 1:6] % 10 == np.arange(200)[:, None] % 10).mean() > 0.8


def test_the_gru_equals_pytorchs():
    torch.manual_seed(0)
    cell, items = torch.nn.GRU(4, 4, batch_first=True), np.random.default_rng(0).normal(size=(9, 5)).astype(np.float32)
    values = [each.detach().numpy() for each in cell.parameters()]
    weights = dict(zip(("input", "hidden", "input_bias", "hidden_bias"), values, strict=True), items=items)
    windows = windows_of(np.array([0, 0, 0, 0, 1, 1]), np.array([3, 1, 4, 8, 5, 2]), np.array([4, 6]), 3)
    assert windows.tolist() == [[1, 4, 8], [-1, 5, 2]]
    expected = [cell(torch.tensor(items[rows[rows >= 0], :4]))[1][0].tolist() + [1] for rows in windows]  # noqa: RUF005
    assert np.allclose(states_of(windows, weights), expected, atol=1e-6)


def test_a_sentence_model_matches_meanings_and_encodes_each_text_once(monkeypatch):
    model = "sentence-transformers/all-MiniLM-L6-v2"
    try:
        sentence_vectors(["a"], model)
    except FreshfeedError as error:
        pytest.skip(str(error))
    titles = ["A puppy chases a ball", "Dogs playing fetch", "Interest rates rise", "The central bank tightens", None]
    items = described([{"item_id": str(at), "title": title} for at, title in enumerate(titles)])
    encoder = Encoder.fit(items, {"meaning": Vector(method="sentence", model=model)})
    library = Library.of(items, {}, encoder, encoder.encode(items))
    vectors = library.vectors("meaning", np.arange(5))
    assert np.argsort(-vectors[:4] @ vectors.T)[:, 1].tolist() == [1, 0, 3, 2]
    assert not vectors[4].any()

    asked = []
    monkeypatch.setattr(content, "sentence_vectors", lambda texts, _: asked.extend(texts) or vectors[:1])
    later = described([{"item_id": "2", "title": titles[2]}, {"item_id": "0", "title": "Edited"}])
    assert np.allclose(encoder.encode(later, reusable(library, later, encoder))["meaning"][0], vectors[2])
    assert asked == ["Edited"]


def test_a_folder_that_is_no_sentence_model_is_named(tmp_path):
    with pytest.raises(FreshfeedError, match="Cannot load the sentence model"):
        sentence_vectors(["a"], str(tmp_path))
