from collections import defaultdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshfeed.lists.recommendations import _compiled_blend
from freshfeed.similarity.blend import OVERALL_WEIGHT, RANK_OFFSET, Sources, blend
from freshfeed.similarity.rows import Rows

ITEMS = 8
scored_items = st.dictionaries(st.integers(0, ITEMS - 1), st.sampled_from([0.25, 0.5, 1, 2]), max_size=4)


def rows(dicts):
    return Rows.of(
        [len(each) for each in dicts], [k for each in dicts for k in each], [v for each in dicts for v in each.values()]
    )


def naive(history, lists, servable, anchors, n, own_weight):
    personal = defaultdict(float)
    for anchor, strength in list(history.items())[:anchors]:
        for item, score in lists[anchor].items():
            personal[item] += strength * score
    for item, score in lists[0].items() if own_weight and history else ():
        personal[item] += own_weight * sum(list(history.values())[:anchors]) * score
    popular = {item: OVERALL_WEIGHT / (place + RANK_OFFSET) for place, item in enumerate(lists[-1])}
    ranked = dict.fromkeys([*sorted(personal, key=lambda item: -personal[item]), *popular])
    return [item for item in ranked if servable[item] and item not in history][:n], personal


@pytest.mark.parametrize("function", [blend, _compiled_blend], ids=["as it is", "compiled"])
@settings(max_examples=150)
@given(
    st.lists(scored_items, min_size=1, max_size=4),
    st.lists(scored_items, min_size=ITEMS + 1, max_size=ITEMS + 1),
    st.lists(st.sampled_from([True, True, False]), min_size=ITEMS, max_size=ITEMS),
    st.integers(1, 4),
    st.integers(1, 6),
    st.sampled_from([0, 0.5]),
)
def test_equals_a_naive_blend(function, histories, lists, servable, anchors, n, own_weight):
    sources = Sources(rows(lists), np.arange(ITEMS).reshape(-1, 1), np.ones(1), ITEMS, np.array(servable))
    own = rows([{0: own_weight}] * len(histories))
    items, scores, _ = function(rows(histories), own, rows([{}] * len(histories)), sources, anchors, n)
    for user, history in enumerate(histories):
        expected, personal = naive(history, lists, servable, anchors, n, own_weight)
        assert items[user].tolist() == expected + [-1] * (n - len(expected))
        assert all(
            score == personal[item] for item, score in zip(items[user], scores[user], strict=True) if item in personal
        )
        assert (np.diff(scores[user]) <= 0).all()
