"""The top-k kernel against a dense reference, bit for bit."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from implicit.nearest_neighbours import CosineRecommender
from scipy.sparse import csr_matrix

from freshfeed.similarity.kernel import HEAVY_SHARE, top_k, transpose
from freshfeed.similarity.rows import Rows
from freshfeed.similarity.selection import pick_best
from freshfeed.synthetic import planted_log

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=150)


def sparse(dense):
    """Rows of a dense matrix, with each row's columns shuffled."""
    rows, columns = np.nonzero(dense)
    order = np.lexsort((np.random.default_rng(0).random(len(rows)), rows))
    return Rows.of(np.count_nonzero(dense, axis=1), columns[order], dense[rows, columns][order])


def as_lists(rows):
    entries = list(zip(rows.columns.tolist(), rows.values.tolist(), strict=True))
    assert len(entries) == rows.offsets[-1]
    return [entries[start:stop] for start, stop in pairwise(rows.offsets)]


def kernel_lists(a, b, anchor_norm, item_norm, **options):
    return as_lists(top_k(transpose(sparse(a), a.shape[1]), sparse(b), anchor_norm, item_norm, **options))


def reference_lists(a, b, anchor_norm, item_norm, *, k, shrink=0.0, minimum=False):
    lists = []
    for anchor in range(a.shape[1]):
        total = np.zeros(a.shape[1], np.float32)
        for user in np.flatnonzero(a[:, anchor]):
            total += (np.minimum if minimum else np.multiply)(a[user, anchor], b[user])
        total[anchor] = 0
        score = total / (anchor_norm[anchor] * item_norm + np.float32(shrink))
        others = np.flatnonzero(total)
        best = others[np.argsort(-score[others], kind="stable")][:k]
        lists.append(list(zip(best.tolist(), score[best].tolist(), strict=True)))
    return lists


@st.composite
def problems(draw):
    """Two user-by-item matrices and two norms, from few enough values that scores tie."""
    users, items = draw(st.integers(0, 8)), draw(st.integers(0, 16))
    weights = st.sampled_from(np.float32([0, 1, 0.1, 2.7]).tolist())
    matrix = arrays(np.float32, (users, items), elements=weights, fill=st.sampled_from([0, 0, 1]))
    norm = arrays(np.float32, items, elements=st.sampled_from(np.float32([1, 0.3, 7]).tolist()))
    return draw(matrix), draw(matrix), draw(norm), draw(norm)


OPTIONS = st.fixed_dictionaries(
    {"k": st.sampled_from([1, 2, 5, 2000]), "shrink": st.sampled_from([0.0, 0.1, 10.0]), "minimum": st.booleans()}
)


def planted_problem(*, binary):
    log = planted_log(events=24_000, users=600, items=3000, topics=5)
    seen = np.zeros((600, 3000), np.float32)
    seen[log.users, log.items] = 1
    a, b = (seen, seen) if binary else seen * np.random.default_rng(1).uniform(0.1, 3, (2, 600, 3000))
    a, b = a.astype(np.float32), b.astype(np.float32)
    return a, b, np.sqrt(a.sum(axis=0).clip(1)), np.sqrt(b.sum(axis=0).clip(1))


@seeded
@given(problems())
def test_transpose_orders_by_input_row_and_drops_zeros(problem):
    a, b, *_ = problem
    rows = sparse(a + b)
    masked = rows._replace(values=a[rows.per_entry(np.arange(len(a))), rows.columns])
    expected = [[(user, column[user]) for user in np.flatnonzero(column)] for column in a.T]
    assert as_lists(transpose(masked, a.shape[1])) == expected


@seeded
@given(problems(), OPTIONS)
def test_lists_equal_the_reference(problem, options):
    assert kernel_lists(*problem, **options) == reference_lists(*problem, **options)


@seeded
@given(problems(), OPTIONS, st.data())
def test_a_range_of_anchors_is_a_slice_of_the_whole(problem, options, data):
    whole = kernel_lists(*problem, **options)
    start = data.draw(st.integers(0, len(whole)))
    stop = data.draw(st.integers(start, len(whole)))
    assert kernel_lists(*problem, **options, start=start, stop=stop) == whole[start:stop]


@pytest.mark.parametrize(
    ("binary", "options"),
    [
        (True, {"k": 1}),
        (True, {"k": 100}),
        (False, {"k": 20, "shrink": 3.3}),
        (False, {"k": 400, "minimum": True}),
        (False, {"k": 2000}),
    ],
)
def test_light_and_heavy_anchors_equal_the_reference(binary, options):
    a, b, *norms = planted_problem(binary=binary)
    additions = np.count_nonzero(b, axis=1) @ (a > 0)
    assert 0.02 < np.mean(additions > HEAVY_SHARE * a.shape[1]) < 0.9
    assert kernel_lists(a, b, *norms, **options) == reference_lists(a, b, *norms, **options)


@pytest.mark.parametrize("minimum", [False, True])
def test_unrelated_items_and_users_change_no_bit(minimum):
    """Spreading the items over a far larger catalogue also turns every heavy anchor into a light one."""
    a, b, anchor_norm, item_norm = planted_problem(binary=False)
    options = {"k": 30, "shrink": 0.7, "minimum": minimum}
    stride = 50

    def spread(dense):
        rows = sparse(dense)
        lengths = np.column_stack([rows.lengths, np.ones_like(rows.lengths)]).ravel()  # each user, then a stranger
        ends = rows.offsets[1:]
        return Rows.of(lengths, np.insert(rows.columns * stride, ends, 1), np.insert(rows.values, ends, 1))

    users_of = transpose(spread(a), stride * a.shape[1])
    wide = as_lists(top_k(users_of, spread(b), anchor_norm.repeat(stride), item_norm.repeat(stride), **options))
    renumbered = [[(item // stride, score) for item, score in row] for row in wide[::stride]]
    assert renumbered == kernel_lists(a, b, anchor_norm, item_norm, **options)


@pytest.mark.parametrize("items", [3, 100])
def test_products_that_underflow_neither_appear_nor_repeat_an_item(items):
    a = np.zeros((3, items), np.float32)
    a[:, :3] = [[1e-30, 1e-30, 1e-30], [1e-30, 1e-30, 1e-30], [1, 1, 0]]
    ones = np.ones(items, np.float32)
    assert kernel_lists(a, a, ones, ones, k=5)[:3] == [[(1, 1.0)], [(0, 1.0)], []]


@pytest.mark.filterwarnings("ignore:Method expects CSR input")  # implicit warns about its own conversion
def test_scores_equal_the_cosine_of_implicit():
    seen, _, norm, _ = planted_problem(binary=True)
    model = CosineRecommender(K=21)  # its lists include the anchor
    model.fit(csr_matrix(seen), show_progress=False)
    theirs = model.similarity.toarray()
    np.fill_diagonal(theirs, 0)
    for row, expected in zip(kernel_lists(seen, seen, norm, norm, k=20), theirs, strict=True):
        expected = np.sort(expected[expected > 0])[::-1][:20]
        np.testing.assert_allclose([score for _, score in row], expected, rtol=1e-5)


@seeded
@given(st.integers(0, 3000), st.sampled_from([0, 1, 7, 100, 500]), st.sampled_from([2, 30, 10**6]), st.integers(0, 99))
def test_pick_best_sorts_by_score_then_column(size, n, levels, seed):
    random = np.random.default_rng(seed)
    scores = (random.integers(-levels // 2, levels, size) / 7).astype(np.float32)
    columns = random.choice(2**32, size, replace=False).astype(np.uint32)
    best_scores, best_columns = np.empty(n, np.float32), np.empty(n, np.uint32)
    count = pick_best(scores, columns, np.empty(size, np.int64), best_scores, best_columns)
    expected = [at for at in np.lexsort((columns, -scores)) if scores[at] >= 0][:n]
    assert best_columns[:count].tolist() == columns[expected].tolist()
    assert best_scores[:count].tolist() == scores[expected].tolist()


@pytest.mark.parametrize(
    ("norms", "options", "message"),
    [
        (3, {"k": 0}, "k must be"),
        (3, {"k": 1, "shrink": -1}, "shrink"),
        (3, {"k": 1, "stop": 4}, "not within"),
        (3, {"k": 1, "start": 2, "stop": 1}, "not within"),
        (2, {"k": 1}, "both norms"),
    ],
)
def test_bad_arguments_are_refused(norms, options, message):
    seen, norm = np.ones((2, 3), np.float32), np.ones(norms, np.float32)
    with pytest.raises(ValueError, match=message):
        kernel_lists(seen, seen, norm, norm, **options)


def test_a_column_beyond_the_width_is_refused():
    inside, beyond, norm = Rows.of([1], [0], [1]), Rows.of([1], [1], [1]), np.ones(1, np.float32)
    with pytest.raises(ValueError, match="does not fit"):
        transpose(beyond, 1)
    with pytest.raises(ValueError, match="does not fit"):
        top_k(beyond, inside, norm, norm, k=1)
    with pytest.raises(ValueError, match="does not fit"):
        top_k(inside, beyond, norm, norm, k=1)
