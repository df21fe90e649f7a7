"""A user's live state: the Bloom filters, and folding the journal."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import settings as hypothesis_settings
from hypothesis import strategies as st
from worlds import DAY, NOW, Site, comparable

from freshfeed import bloom
from freshfeed.errors import FreshfeedError
from freshfeed.live import seen, user
from freshfeed.live.entries import served_entries
from freshfeed.live.person import Person
from freshfeed.live.user import UserState, pack_entry

MONTH = 30 * DAY
EMPTY = np.zeros(0, np.int64)


def keys(count, seed):
    return np.random.default_rng(seed).integers(-(2**63), 2**63 - 1, count)


def share_held(filters, items, now):
    return np.mean([seen.holds(filters, item, now) for item in items.tolist()])


@pytest.mark.parametrize(("per_day", "days"), [(3, 90), (100, 90), (2500, 40), (1_000_000, 1)])
def test_nothing_seen_is_missed_and_at_most_one_in_a_hundred_is_mistaken(per_day, days):
    filters, strangers = EMPTY, keys(50_000, 10**6)
    for day in range(days):
        now = NOW + day * DAY
        filters = seen.added(filters, keys(per_day, day), now, MONTH)
        if day % 10 == 0:
            assert share_held(filters, strangers, now) < 0.009  # the nightly filter adds 0.001
    assert all(share_held(filters, keys(per_day, day)[-500:], now) == 1 for day in range(max(days - 30, 0), days))


def test_items_age_out_and_the_filter_stops_growing():
    filters, sizes = EMPTY, []
    for day in range(150):
        filters = seen.added(filters, keys(100, day), NOW + day * DAY, MONTH)
        sizes.append(filters.nbytes)
    assert share_held(filters, np.concatenate([keys(100, day) for day in range(110)]), NOW + 149 * DAY) < 0.01
    assert max(sizes) < 8192
    assert not len(seen.added(filters, EMPTY, NOW + 180 * DAY, MONTH))


def test_the_nightly_filter_reads_the_same_compiled_and_not():
    members, others = keys(5000, 1), keys(50_000, 2)
    packed = bloom.filter_of(members)
    assert bloom.holds_each(packed, members).all()
    words, mistaken = np.frombuffer(packed, np.int64), bloom.holds_each(packed, others)
    assert 0 < mistaken.mean() < 0.002
    assert [seen.has_bits(words, 0, len(words), bloom.NIGHTLY_PROBES, each) for each in others.tolist()] == list(
        mistaken
    )


@pytest.fixture(scope="module")
def site():
    items = [{"item_id": f"v{at}", "tags": [f"t{at % 7}"], "duration_seconds": 100} for at in range(60)]
    return Site(items, {f"v{at}": [f"v{(at + step) % 60}" for step in range(1, 9)] for at in range(60)})


EVENT = st.tuples(
    st.sampled_from(["impression", "click", "like", "dislike", "watch"]),
    st.integers(0, 20).map("v{}".format),
    st.fixed_dictionaries({"watch_seconds": st.sampled_from([1, 20, 100])}),
)


@hypothesis_settings(max_examples=60)
@given(st.lists(st.tuples(EVENT, st.sampled_from(["once", "twice", "fold"])), max_size=30))
def test_folding_and_resending_change_no_page(site, steps):
    plain, state = site.person(*[event for event, _ in steps]), UserState()
    news = plain.state.news
    of_events = np.split(news, np.flatnonzero(news["kind"] != user.CLICK))[1:]  # a click's mark follows its action
    for entries, (_, step) in zip(of_events, steps, strict=True):
        state = state.with_entries(entries.tobytes() * (2 if step == "twice" else 1))
        state = state.folded_up(NOW, MONTH) if step == "fold" else state
    assert comparable(site.page(Person(plain.ids, state), n=60)) == comparable(site.page(plain, n=60))


def test_a_snapshot_keeps_the_latest_actions_and_all_follows():
    old = [pack_entry(key, int(NOW) - 2 * DAY + key, user.ACTION, 32) for key in range(1, 1001)]
    follow = pack_entry(5000, int(NOW) - 9 * DAY, user.FOLLOW, 96)
    state = UserState().with_entries(b"".join([*old, follow])).folded_up(NOW, MONTH)
    assert state.entries["key"].tolist() == [5000, *range(801, 1001)]
    today = [pack_entry(key, int(NOW) - 3000 + key, user.ACTION, 32) for key in range(2001, 2701)]
    assert len(state.with_entries(b"".join(today)).folded_up(NOW, MONTH).entries) == 1 + user.TODAY_ACTIONS


def test_a_flood_of_served_items_stays_excluded_for_a_day_in_bounded_room():
    site, state = Site([{"item_id": f"v{at}"} for at in range(3000)]), UserState()
    hashes = site.items.hashes[1:3001].tolist()
    for at in range(0, 3000, 50):
        state = state.with_entries(served_entries(hashes[at : at + 50], NOW, 600)).folded_up(NOW, MONTH)
    assert len(state.entries) <= user.MAX_SERVED
    assert site.ids(Person(("reader",), state), NOW + DAY - 1) == []
    assert site.ids(Person(("reader",), state), NOW + DAY + 1, n=3) == ["v0", "v1", "v2"]


def test_a_newer_format_is_refused():
    with pytest.raises(FreshfeedError, match="format 2"):
        _ = UserState(b"\x02" + bytes(15)).entries


def test_a_fold_is_not_mistaken_for_a_loss(site):
    events = [("click", "v1"), ("impression", "v2"), ("click", "v1"), ("watch", "v3", {"watch_seconds": 1})]
    state = site.person(*events).state.with_entries(served_entries([1], NOW - 900, 600) + served_entries([2], NOW, 600))
    assert state.folded_up(NOW, MONTH).lacks(state.news, NOW) == b""
    assert UserState().lacks(state.news, NOW) == state.news.tobytes()


def test_an_action_that_is_taken_back_leaves_the_profile_and_no_copy_brings_it_back():
    wrong, right = (user.pack_entry(item, 1000, user.REJECTION, -96) for item in (1, 2))
    folded = user.UserState().with_entries(wrong + right).folded_up(1000, user.DAY)
    state = folded.with_entries(user.retractions(wrong) + wrong)
    for each in (state, state.folded_up(1000, user.DAY)):
        assert each.entries.tobytes() == right
        assert each.lacks(state.news, 1000) == b""
