"""The list builder on arrays."""

import pickle

import numpy as np
import pytest
from builders import NOW, builder_of, list_of, no_lists
from hypothesis import given, settings
from hypothesis import strategies as st

from freshfeed.builder.attractiveness import Clicks
from freshfeed.builder.copies import families
from freshfeed.builder.facts import places_within
from freshfeed.builder.features import Pairs
from freshfeed.builder.files import builder_file, read_builder
from freshfeed.builder.refresh import Refresher
from freshfeed.builder.teaching import teach
from freshfeed.config import Settings, load_settings
from freshfeed.config.lists import Building
from freshfeed.errors import FreshfeedError
from freshfeed.events import id_hash
from freshfeed.incremental.counters import COUNTER, FANS, LONG_TERM
from freshfeed.incremental.tables import COUNTS, Write
from freshfeed.lists.clicks import no_clicks
from freshfeed.live.copies import ring_of
from freshfeed.live.hashing import NO_KEYS, find
from freshfeed.store import SCORED_ITEM
from freshfeed.synthetic import planted_catalogue

WORLD = planted_catalogue(items=3000, topics=100, reuploads=150)
TAUGHT, HELD_OUT = np.arange(0, 3000, 2), np.arange(1, 3000, 2)
STORY = "The council voted on Tuesday to rebuild the old harbour bridge before winter."


def pairs_of(builder, anchors):
    lists = builder.build("content", anchors, no_lists, NOW)
    return lists.per_entry(anchors), lists.columns.astype(np.int64)


def taught(builder, labels=0, clicks=None):
    sample, random = builder.candidates("content", TAUGHT[:500], no_lists, NOW), np.random.default_rng(0)
    pairs = sample.pairs.take(random.permutation(len(sample.pairs))[:labels])
    answers = WORLD.topics[pairs.anchors] == WORLD.topics[pairs.others]
    return teach(builder, "content", sample, (pairs, answers), clicks or no_clicks(builder.library), Building())


def relevant_share(builder):
    anchors, items = pairs_of(builder, HELD_OUT)
    return (WORLD.topics[anchors] == WORLD.topics[items]).mean(), len(items) / len(HELD_OUT)


def shown(builder, chances):
    anchors, items = pairs_of(builder, TAUGHT)
    random = np.random.default_rng(1)
    order, depth = random.permutation(len(items)), np.log(places_within(anchors) + 1, dtype=np.float32)
    labels = random.random(len(items)) < chances(anchors, items) * np.exp(-0.3 * depth)
    biases = np.column_stack([depth, np.zeros_like(depth)])
    return Clicks(Pairs(builder.library, anchors, items, NOW).take(order), labels[order], biases[order])


@pytest.mark.parametrize(("share", "labels"), [(0.7, 1000), (0.85, 1000), (0.95, 4000)])
def test_the_share_of_relevant_items_holds_on_anchors_with_no_label(share, labels):
    builder = builder_of(WORLD.records, content={"k": 60, "relevant_share": share})
    assert relevant_share(builder)[0] < 0.6
    assert f"{labels:,} labelled pairs" in taught(builder, labels)
    found, length = relevant_share(builder)
    assert share <= found < share + 0.1
    assert length > 5


def test_without_labels_it_names_its_weak_signal():
    assert "weak signal" in taught(builder := builder_of(WORLD.records))
    assert builder.models["content"].relevance is None


def test_attractiveness_gets_more_clicks_than_relevance_and_survives_its_file():
    builder = builder_of(WORLD.records, content={"k": 10})
    taught(builder, 1000)
    before = WORLD.click_chances(*pairs_of(builder, HELD_OUT)).mean()
    assert "attractiveness ranks" in taught(builder, 1000, shown(builder, WORLD.click_chances))
    assert WORLD.click_chances(*pairs_of(builder, HELD_OUT)).mean() > 1.1 * before
    assert relevant_share(builder)[0] >= 0.85
    for copy in (read_builder(builder_file(builder)), pickle.loads(pickle.dumps(builder))):
        assert np.array_equal(pairs_of(copy, HELD_OUT), pairs_of(builder, HELD_OUT))


def test_clicks_that_only_follow_the_position_fail_the_gate():
    builder = builder_of(WORLD.records, content={"k": 10})
    assert "failed the gate" in taught(builder, 1000, shown(builder, lambda *_: 0.3))
    assert builder.models["content"].attractiveness is None


def test_planted_reuploads_are_found_and_a_list_has_one_copy_and_none_of_its_anchor():
    builder = builder_of(WORLD.records)
    assert builder.library.arrays["family"].tolist() == WORLD.originals.tolist()
    anchors, items = pairs_of(builder, np.arange(3150))
    assert not (WORLD.originals[anchors] == WORLD.originals[items]).any()
    assert len(np.unique(anchors * 4000 + WORLD.originals[items])) == len(items)


@pytest.mark.parametrize(
    ("one", "other", "is_copy"),
    [
        ({}, {}, True),
        ({}, {"title": "HARBOUR bridge to be rebuilt, council says!"}, True),
        ({"text": STORY}, {"text": STORY, "title": "Harbour bridge to be rebuilt, council says (HD)"}, True),
        ({"text": STORY, "author_id": "x"}, {"text": STORY, "author_id": "x"}, True),
        ({"author_id": "x"}, {"author_id": "x"}, False),
        ({"duration_seconds": 600}, {"duration_seconds": 30}, False),
        ({"text": STORY}, {"text": "Quite another tale, of ferries that never sailed from this quay."}, False),
        ({"text": STORY}, {"text": STORY, "title": "Harbour bridge to be rebuilt, council says 2"}, False),
        ({"text": STORY}, {"text": STORY, "title": "Harbour bridge to be rebuilt, mayor says"}, False),
        ({"text": STORY, "title": "Bridges, part I"}, {"text": STORY, "title": "Bridges, part II"}, False),
        ({"text": STORY, "title": "Season 1 episode 2"}, {"text": STORY, "title": "Season 2 episode 1"}, False),
        ({"text": STORY, "title": "Bridges"}, {"text": STORY, "title": "Bridges S01E02"}, False),
        ({"text": STORY, "title": None}, {"text": STORY, "title": "Three short words"}, False),
        ({"title": "Untitled"}, {"title": "Untitled"}, False),
        ({"title": None, "tags": ["a"]}, {"title": None, "tags": ["a"]}, False),
    ],
)
def test_what_counts_as_a_copy(one, other, is_copy):
    base = {"title": "Harbour bridge to be rebuilt, council says"}
    builder = builder_of([base | one | {"item_id": "a"}, base | other | {"item_id": "b"}, *WORLD.records[:20]])
    assert len(families(builder.library)) == is_copy


def test_a_given_vector_tells_copies_only_if_it_is_configured_to():
    records = [{"item_id": name, "vectors": {"image": each}} for name, each in {"a": [1, 0], "b": [1, 0.01]}.items()]
    assert [len(families(builder_of(records, limits).library)) for limits in ({}, {"image": 0.99})] == [0, 1]


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({}, "bcde"),
        ({"among": {"max_age_hours": 24}}, "b"),
        ({"among": {"categories": ["NEWS"]}}, "c"),
        ({"among": {"attributes": {"Lang": ["de"]}}}, "bd"),
        ({"among": {"min_seconds": 50}}, "c"),
        ({"among": {"max_seconds": 50}}, "b"),
        ({"same": ["lang"]}, "cd"),
        ({"same": ["author"]}, "b"),
        ({"other": ["author", "category"]}, "de"),
    ],
)
def test_the_candidate_set_and_the_filters_are_config(config, expected):
    fields = {
        "a": {"author_id": "x", "attributes": {"lang": "en"}, "categories": ["news"]},
        "b": {"author_id": "x", "attributes": {"lang": "de"}, "born": NOW - 60, "duration_seconds": 10},
        "c": {"attributes": {"LANG": "EN"}, "born": NOW - 10**6, "categories": ["news"], "duration_seconds": 99},
        "d": {"author_id": "y", "attributes": {"lang": "en|de"}},
        "e": {},
        "gone": {"until": NOW - 1},
    }
    builder = builder_of([{"item_id": name, "tags": ["t", "u"]} | own for name, own in fields.items()], content=config)
    assert "".join(sorted(list_of(builder, "a"))) == expected


def test_other_lists_are_sources_too():
    def lookup(name, anchors):
        entries = [(id_hash(item), score) for item, score in (("c", 4), ("unknown", 3), ("b", 1))]
        return np.array(entries, SCORED_ITEM), np.array([0, 3])

    builder = builder_of([{"item_id": name} for name in "abc"], content={"candidates": ["rp3beta"]})
    assert list_of(builder, "a", lookup=lookup) == ["c", "b"]


@settings(max_examples=25)
@given(st.lists(st.tuples(st.sets(st.sampled_from("abcdef")), st.tuples(*[st.integers(-9, 9)] * 5)), min_size=1))
def test_the_kernels_equal_naive_cosines(items):
    records = [
        {"item_id": str(at), "tags": sorted(tags), "vectors": {"v": own}} for at, (tags, own) in enumerate(items)
    ]
    mine, theirs = np.divmod(np.arange(len(items) ** 2), len(items))
    pairs = Pairs(builder_of(records).library, mine, theirs, NOW)
    for name, values in {
        "tags": [[tag in tags for tag in "abcdef"] for tags, _ in items],
        "v": [v for _, v in items],
    }.items():
        lengths = np.linalg.norm(np.array(values, float), axis=1, keepdims=True)
        unit = values / np.where(lengths, lengths, np.nan)
        assert np.allclose(pairs[name], (unit @ unit.T).ravel(), atol=0.01, equal_nan=True)


ODD_TEXT = st.none() | st.text(max_size=12) | st.sampled_from(["!!!", " ", "a", "\0", "İ ß ǅ", "1 " * 2000])


@settings(max_examples=40)
@given(st.lists(st.fixed_dictionaries({"title": ODD_TEXT, "text": ODD_TEXT}), min_size=2, max_size=6))
def test_any_text_is_taken_at_night_and_near_line(items):
    *records, last = [each | {"item_id": str(at)} for at, each in enumerate(items)]
    builder = builder_of(records)
    nothing = no_clicks(builder.library)
    sample = builder.candidates("content", np.arange(len(records)), no_lists, NOW)
    teach(builder, "content", sample, nothing[:2], nothing, Building())
    refresher = Refresher(read_builder(builder_file(builder)), Settings())
    refresher.add([last | {"updated_at": NOW}], NOW)
    lists = rebuilt(refresher, NOW)
    assert (last["item_id"] in lists) == bool(last["title"] or last["text"])
    assert not any(anchor in own for anchor, own in lists.items())


def rebuilt(refresher, now, seconds=100):
    names = {id_hash(each): each for each in refresher.builder.library.ids}
    return {
        names[anchor]: [names[item] for item in np.frombuffer(value, SCORED_ITEM)["item"].tolist()]
        for _, anchors, values in refresher.cycle(no_lists, now, seconds)
        for anchor, value in zip(anchors.tolist(), values, strict=True)
    }


def test_a_new_item_gets_its_list_first_and_enters_its_neighbours_lists():
    refresher = Refresher(builder_of(WORLD.records[1:3000], content={"k": 30}), Settings())
    assert rebuilt(refresher, NOW) == {}
    write = WORLD.records[0] | {"updated_at": NOW}
    refresher.add([{"item_id": "v0", "title": write["title"], "updated_at": NOW}], NOW)
    refresher.add([write | {"title": None}, {"item_id": "v7", "title": "An edit", "updated_at": NOW}], NOW)
    [(anchor, own)] = rebuilt(refresher, NOW, seconds=1e-9).items()
    assert anchor == "v0"
    assert int(own[0][1:]) % 100 == 0
    assert rebuilt(refresher, NOW)[own[0]].count("v0") == 1
    refresher.add([write], NOW)
    assert rebuilt(refresher, NOW) == {}
    assert not len(refresher.families)

    refresher.add([WORLD.records[5] | {"item_id": name, "updated_at": NOW} for name in ("x", "y")], NOW)
    ring, copies = ring_of(refresher.families), list(map(id_hash, ("v5", "x", "y")))
    assert [find(ring, each) for each in copies] == [*copies[1:], copies[0]]


def test_old_items_that_the_night_had_no_room_for_leave_the_room_to_new_ones():
    refresher = Refresher(builder_of(WORLD.records[:20]), Settings(building={"max_items": 20}))
    refresher.add([each | {"published_at": NOW - 10**6, "updated_at": NOW} for each in WORLD.records[20:99]], NOW)
    refresher.add([each | {"updated_at": NOW} for each in WORLD.records[100:200]], NOW)
    assert refresher.builder.library.ids[20:] == [f"v{at}" for at in range(100, 120)]


def test_new_counts_rebuild_an_anchor_once_per_rest():
    refresher, counter = Refresher(builder_of(WORLD.records[:50]), Settings()), np.zeros(1, COUNTER)
    counter["item"], counter["sums"][0, FANS, LONG_TERM] = id_hash("v3"), 9
    found = []
    for now in (NOW, NOW + 10, NOW + 400):
        refresher.count([Write(COUNTS, NO_KEYS, [counter.tobytes()])], now)
        found.append(list(rebuilt(refresher, now)))
    assert found == [["v3"], [], ["v3"]]
    assert refresher.builder.library.facts["fans"][3] == 9


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lists: {a: {method: built, candidates: [als]}}", "lists.a.candidates: 'als' is none of: words, topics"),
        ("lists: {a: {method: built, features: [colour]}}", "lists.a.features: 'colour'"),
        ("lists: {a: {same: [author]}}", "need `method: built`"),
        ("lists: {a: {method: taste}}", "go together"),
        ("vectors: {w: {method: word2vec}}\nlists: {a: {method: taste, vector: w}}", "lists.a.vector"),
        ("vectors: {words: {method: als}}", "has that name"),
    ],
)
def test_a_bad_config_names_its_fault(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(FreshfeedError, match=message):
        load_settings(tmp_path / "config.yaml")
