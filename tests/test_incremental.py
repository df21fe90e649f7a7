"""The stream's sums against naive references, on tables in memory."""

import math
from collections import Counter, defaultdict
from datetime import UTC, datetime
from itertools import combinations, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from freshfeed.backtest.site import Site
from freshfeed.config import Settings
from freshfeed.errors import GapError
from freshfeed.events import id_hash
from freshfeed.incremental import tables as names
from freshfeed.incremental.counters import COUNTER, KINDS, OVERALL, rates_of, slice_of, sums_at
from freshfeed.incremental.refresh import Cycle, lists_of, run_cycle
from freshfeed.incremental.signal_writer import SignalWriter
from freshfeed.incremental.signals import shares_of, viewed
from freshfeed.incremental.steps import Activity, UserStep, item_step
from freshfeed.incremental.tables import MemoryTables, one_each
from freshfeed.incremental.trail import Stamp
from freshfeed.live.hashing import find, within
from freshfeed.live.hot_lists import salt_of
from freshfeed.live.pool import POOL_SCHEMA
from freshfeed.store import SCORED_ITEM
from freshfeed.stream.rebuild import layout_of

NOW = 1_700_000_000.0
EXACT = {"half_life_hours": None, "link_hours": None, "span": 1000, "min_count": 0, "shrink": 0}


class NoFacts:
    def duration(self, item_id):
        return 0


def event(user_id, kind, item_id, seconds=0, **more):
    return {
        "user_id": user_id,
        "type": kind,
        "item_id": item_id,
        "time": datetime.fromtimestamp(NOW + seconds, UTC),
    } | more


def hashes(*item_ids):
    return np.array(list(map(id_hash, item_ids)), np.int64)


class Sums:
    """What Redis would hold, driven as the live query drives it."""

    def __init__(self, pool=None, features=None, **stream):
        self.settings = Settings(stream=stream, pool=pool or {}, features=features or {})
        self.tables, self.marks, self.likes, self.batch, self.clock, self.ids = MemoryTables(), {}, {}, 0, 0.0, {}

    def categories_of(self, items):
        return np.zeros_like(items)

    def users_step(self, events, pages=(), arrival=NOW + 10**6, group=""):
        activity = defaultdict(lambda: Activity([], []))
        for each in events:
            activity[each["user_id"]].events.append((each, arrival))
        for each in pages:
            activity[each["user_id"]].pages.append((each, arrival))
        config, stamp = self.settings, Stamp(1, self.batch + 1)
        step = UserStep(config.stream, config.feedback, NoFacts(), stamp, config.counted_types)
        for user_id, own in activity.items():
            self.marks[user_id] = step.add(user_id, own, self.marks.get(user_id), group) or self.marks[user_id]
        changes, likes = step.finish(
            [self.likes.get(user_id) for user_id in step.judges], self.tables, self.categories_of
        )
        self.likes |= likes
        return changes

    def take(self, events, **more):
        changes = self.users_step(events, **more)
        self.batch, self.clock, self.ids = self.batch + 1, max(self.clock, changes.clock), self.ids | changes.names
        writes = item_step(self.tables, changes._replace(clock=self.clock), self.settings.stream)
        self.tables.commit(writes)
        return writes

    def cycle(self, now, seconds=1, born=0.0):
        writes, outcome = run_cycle(
            self.tables,
            Cycle([0], now, self.clock, seconds),
            self.settings,
            lambda items: np.zeros(len(items)) + (born(items) if born else 0),
        )
        self.tables.commit(writes)
        [refreshed] = [write.keys for write in writes if write.table == names.REFRESHED and all(write.values)]
        return [self.ids[item] for item in refreshed.tolist()], outcome

    def scores(self, name):
        anchors = np.array(list(self.ids), np.int64)
        write = lists_of(self.tables, name, self.settings.stream.lists[name], anchors, self.clock)
        return {
            (self.ids[anchor], self.ids[other]): score
            for anchor, value in zip(write.keys.tolist(), write.values, strict=True)
            for other, score in np.frombuffer(value, SCORED_ITEM).tolist()
        }

    def counter(self, item_id, slice_=OVERALL):
        counters = one_each(self.tables.get(names.COUNTS, hashes(item_id) ^ (slice_ << 32)), COUNTER)
        return dict(zip(KINDS, sums_at(counters, self.clock, rates_of(self.settings.stream.counters))[0], strict=True))


def naive_likes(events, weights):
    """Per user, in order of time: each standing item with the time of its first positive and its largest weight."""
    by_pair = defaultdict(list)
    for each in events:
        by_pair[each["user_id"], each["item_id"]].append((each["time"].timestamp(), each["type"]))
    likes = defaultdict(list)
    for (user_id, item_id), own in by_pair.items():
        positives = [(time, weights[kind]) for time, kind in own if weights[kind] > 0]
        verdicts = [(time, kind == "dislike") for time, kind in own if kind in ("like", "dislike")]
        if positives and not (verdicts and max(verdicts)[1]):
            likes[user_id].append(
                (min(positives)[0], id_hash(item_id), item_id, max(weight for _, weight in positives))
            )
    return {user_id: sorted(own) for user_id, own in likes.items()}


logs = st.lists(
    st.builds(
        event,
        st.sampled_from("uvw"),
        st.sampled_from(["impression", "click", "click", "like", "purchase", "dislike"]),
        st.sampled_from("ABCDEF"),
        st.integers(0, 40).map(lambda step: 300 * step),
    ),
    min_size=1,
    max_size=40,
)


@settings(max_examples=150)
@given(logs, st.randoms(), st.integers(1, 4), st.sampled_from([None, 2.0]), st.sampled_from([None, 1.0]))
def test_the_sums_equal_a_naive_count_whatever_the_order_the_copies_and_the_batches(log, random, span, life, link):
    rules = EXACT | {"span": span, "half_life_hours": life, "link_hours": link, "shrink": 0.5}
    sums = Sums(lists={"live": rules, "next": rules})
    sent = [*log, *random.sample(log, len(log) // 2)]
    random.shuffle(sent)
    for first, last in pairwise(sorted([0, len(sent), *random.choices(range(len(sent)), k=4)])):
        if random.random() < 0.5:  # a run that died before the items' step
            sums.users_step(sent[first:last])
        sums.take(sent[first:last])

    once = list({tuple(each.values()): each for each in log}.values())
    likes, clock = naive_likes(once, sums.settings.feedback.weights), max(each["time"].timestamp() for each in log)

    def left(time, hours):
        return 0.5 ** ((clock - time) / 3600 / np.asarray(hours)) if hours else 1

    lives = sums.settings.stream.counters.half_lives_hours
    for item_id in {each["item_id"] for each in log}:
        times = {
            counter: [each["time"].timestamp() for each in once if (each["item_id"], each["type"]) == (item_id, kind)]
            for counter, kind in zip(KINDS, ("impression", "click", "purchase"), strict=False)
        } | {"fans": [like[0] for own in likes.values() for like in own if like[2] == item_id]}
        for kind, found in sums.counter(item_id).items():
            assert found == pytest.approx(sum((left(time, lives) for time in times[kind]), np.zeros(4)), abs=1e-9)

    totals, pairs, leaving, following = Counter(), Counter(), Counter(), Counter()
    for own in likes.values():
        for time, _, item_id, weight in own:
            totals[item_id] += weight * left(time, life)
        for (at, (early, _, one, weight)), (later_at, (late, _, other, other_weight)) in combinations(
            enumerate(own), 2
        ):
            if later_at - at <= span and late - early <= 3600 * (link or math.inf):
                co_rating = min(weight * left(early, life), other_weight * left(late, life))
                pairs.update({(one, other): co_rating, (other, one): co_rating})
                if later_at - at == 1 and late > early:
                    leaving[one] += left(late, life)
                    following[one, other] += left(late, life)
    similar = {(p, q): count / (math.sqrt(totals[p] * totals[q]) + 0.5) for (p, q), count in pairs.items()}
    assert sums.scores("live") == pytest.approx(similar, rel=1e-4)
    assert sums.scores("next") == pytest.approx(
        {pair: n / (leaving[pair[0]] + 0.5) for pair, n in following.items()}, rel=1e-4
    )


def test_tencentrecs_worked_example():
    sums = Sums(lists={"live": EXACT})
    sums.settings = sums.settings.model_copy(
        update={"feedback": type(sums.settings.feedback)(weights={"two": 2, "four": 4})}
    )
    sums.take(
        [event("u1", "click", "p"), event("u1", "click", "q"), event("u2", "purchase", "p"), event("u2", "two", "q")]
    )
    assert sums.scores("live")["p", "q"] == pytest.approx(0.7071, abs=1e-4)
    sums.take([event("u2", "four", "q", 1)])
    assert sums.scores("live")["p", "q"] == pytest.approx(0.9129, abs=1e-4)


def test_without_decay_and_caps_the_live_list_is_the_nightly_one(spark):
    from freshfeed.lists import item_lists
    from freshfeed.profiles import implicit_feedback

    random = np.random.default_rng(0)
    kinds = random.choice(["click", "watch", "like", "dislike", "purchase"], 3000).tolist()
    log = [
        event(
            f"u{random.integers(150)}",
            kind,
            f"v{int(60 * random.random() ** 2)}",
            int(random.integers(50_000)),
            watch_seconds=float(random.integers(90)),
        )
        for kind in kinds
    ]
    sums = Sums(lists={"live": EXACT})
    for first in range(0, len(log), 170):
        sums.take(log[first : first + 170])
    config = Settings(lists={"min": {"method": "min"}}, feedback={"half_life_days": None})
    feedback = implicit_feedback(
        spark.createDataFrame(log), None, config.feedback, max(each["time"] for each in log).date()
    )
    nightly = {
        (row.item_id, other): score
        for row in item_lists(feedback, config.lists, config.blocks).collect()
        for other, score in zip(row["items"], row.scores, strict=True)
    }
    assert len(nightly) > 2000
    assert sums.scores("live") == pytest.approx(nightly, rel=1e-4)


def test_an_anchor_keeps_its_largest_counts_and_prunes_what_has_decayed():
    sums = Sums(lists={"live": {"max_pairs": 4, "half_life_hours": 1, "min_count": 0.1}})
    sums.take([event(f"{n}/{m}", "click", item) for n in range(1, 7) for m in range(n) for item in ("A", f"B{n}")])
    [*largest, _] = [other for anchor, other in sums.scores("live") if anchor == "A"]
    assert largest == ["B6", "B5", "B4"]
    sums.take(
        [event("late", "click", item, 3600 * 5.5) for item in "AC"]
    )  # 4 / 2^5.5 is below 0.1, and 5 / 2^5.5 above
    [row] = sums.tables.get(names.PAIRS + "live", hashes("A"))
    assert set(np.frombuffer(row, SCORED_ITEM)["item"][1:]) == set(hashes("B6", "B5", "C"))


def test_a_full_anchor_lets_a_new_neighbour_grow():
    sums = Sums(lists={"live": {"max_pairs": 64}})
    sums.take([event(f"{n}/{m}", "click", item) for n in range(64) for m in range(5) for item in ("A", f"old{n}")])
    for at in range(120):  # one user a batch, every other one with an item that never comes again
        sums.take([event(f"u{at}", "click", item, at) for item in ("A", "new" if at % 2 else f"stray{at}")])
    assert next(other for anchor, other in sums.scores("live") if anchor == "A") == "new"


def test_a_crawler_costs_a_bounded_state_and_counts_as_one_fan():
    sums = Sums()
    sums.take([event("bot", "click", "A", at) for at in range(20_000)])
    sums.take([event("bot", "click", f"v{at}", 20_000 + at) for at in range(20_000)])
    assert sums.counter("A")["fans"][-1] == pytest.approx(1, abs=0.05)
    assert len(sums.likes["bot"]) + len(sums.marks["bot"]) < 170_000


def test_counters_are_kept_per_scene_source_and_group_and_a_fast_clock_gains_nothing():
    sums = Sums()
    page = {"user_id": "u", "request_id": "r", "items": [{"item_id": "A", "source": "tags"}]}
    sums.take([], pages=[page], arrival=NOW)
    sums.take(
        [event("u", "click", "A", 80_000, scene="kids", request_id="r"), event("v", "click", "A")],
        arrival=NOW - 60,
        group="g",
    )
    slices = [
        OVERALL,
        slice_of("scene", "kids"),
        slice_of("source", "tags"),
        slice_of("group", "g"),
        slice_of("scene", "tags"),
    ]
    assert [sums.counter("A", each)["clicks"].tolist() for each in slices] == [[n] * 4 for n in (2, 1, 1, 2, 0)]
    assert sums.clock == NOW


def test_a_type_that_a_feature_counts_has_a_slice_and_changes_nothing_else():
    features = {"shared": {"count": "share", "per": "impressions"}, "disliked": {"count": "dislike", "per": "click"}}
    kinds = {"share": 3, "dislike": 1, "click": 2, "like": 4, "impression": 5}
    log = [event(f"u{at}", kind, "A", scene="s") for kind, count in kinds.items() for at in range(count)]
    plain, sums = Sums(), Sums(features=features)
    for each in (plain, sums):
        each.take(log[:4] * 2)
        each.take(log)
    slices = {slice_of("type", kind): kinds[kind] for kind in ("share", "dislike", "click")}
    for slice_, count in slices.items():
        found = {kind: each.tolist() for kind, each in sums.counter("A", slice_).items() if each.any()}
        assert found == {"clicks": [count] * 4}
        assert sums.tables._tables[names.COUNTS].pop(id_hash("A") ^ slice_ << 32)
    assert sums.tables._tables == plain.tables._tables
    assert layout_of(sums.settings) != layout_of(plain.settings)

    site = Site(sums.settings, POOL_SCHEMA.empty_table(), {}, sums.settings.feedback)
    site.wake(None, NOW)
    site.step([each | {"device": each["user_id"]} for each in log], NOW)
    assert {each: site.world.signals.counters(hashes("A"), each)["clicks"][0, 0] for each in slices} == slices
    charts = site._signals.arrays["span_of"]
    assert {each for each in (OVERALL, *slices) if find(charts, each ^ salt_of("trending"))} == {OVERALL}


def test_a_copy_counts_again_only_beyond_the_horizon():
    sums = Sums(duplicate_hours=1)
    for arrival, expected in ((0, 1), (3590, 1), (3700, 2)):
        sums.take([event("u", "click", "A", event_id="e")], arrival=NOW + arrival)
        assert sums.counter("A")["clicks"][0] == expected


def test_a_user_who_is_ahead_of_the_batch_is_a_gap():
    sums = Sums()
    sums.take([event("u", "click", "A")])
    sums.take([event("u", "click", "B")])
    sums.batch = 0
    with pytest.raises(GapError):
        sums.users_step([event("u", "click", "C")])


def test_rebuild_frequency_follows_priority_and_the_sweep_starves_no_anchor():
    pool = {"popularity": 0, "impressions": 1, "freshness": 4}
    sums = Sums(pool, refresh={"per_second": 20, "cap_seconds": 60, "sweep_hours": 1e-6})
    shown = {f"v{at}": (1, 2, 8)[at % 3] for at in range(120)} | {f"cold{at}": 0 for at in range(80)}
    sums.take([event(f"s{n}", "impression", item_id) for item_id, count in shown.items() for n in range(count)])
    born = {id_hash(item_id): NOW + 10**6 for item_id, count in shown.items() if count == 2}  # so their priority is 6
    times = defaultdict(list)
    for second in range(400):
        sums.take([event(f"{second}/{item_id}", "click", item_id) for item_id in shown])
        refreshed, outcome = sums.cycle(NOW + second, born=lambda items: [born.get(item, 0) for item in items.tolist()])
        assert len(refreshed) <= 20
        for item_id in refreshed:
            times[item_id].append(second)
    # The sweep takes 2 a second, so it comes by every 100 s; the cold anchors have nothing else.
    assert max(max(np.diff([0, *times[item_id], 400])) for item_id in shown) <= 101
    assert NOW + 400 - outcome.swept <= 202
    rate = {n: np.mean([len(times[item_id]) for item_id in shown if shown[item_id] == n]) for n in (0, 1, 2, 8)}
    assert rate[0] == pytest.approx(4, abs=0.1)
    assert (rate[2] / rate[1], rate[8] / rate[1]) == pytest.approx((6, 8), rel=0.25)


def test_a_cycle_reads_its_agenda_and_not_the_catalogue():
    sums = Sums(refresh={"agenda": 50})
    sums.take([event(f"u{at}", "click", f"v{at}") for at in range(5000)])
    assert sums.cycle(NOW, seconds=0.1)[1][:2] == (200, 50)
    read, get = [], sums.tables.get
    sums.tables.get = lambda table, keys: read.append(len(keys)) or get(table, keys)
    assert sums.cycle(NOW + 1)[1][:2] == (50, 0)
    assert sum(read) < 150


def test_the_sweep_drops_an_item_that_has_long_had_no_event():
    sums = Sums(refresh={"sweep_hours": 1e-6})
    sums.take([event("u", "click", item, scene="s") for item in "AB"])
    sums.cycle(NOW)
    sums.take([event("v", "click", "C", 29 * 86_400)], arrival=NOW + 10**7)
    sums.cycle(NOW + 1)
    kept = {key for table in sums.tables._tables.values() for key in table}
    assert kept == {0, id_hash("C")}


def trending(writer):
    signals, lists = viewed(writer.arrays, writer.whole)
    chart = within(lists.entries, find(lists.span_of, salt_of("trending")))
    assert [shares_of(signals, item)[0] for item in chart["item"].tolist()] == pytest.approx(chart["score"], rel=1e-5)
    return chart["item"].tolist()


@pytest.mark.parametrize(("traffic", "best"), [(1, "AB"), (100, "BA")])
def test_trending_follows_the_last_minutes_only_where_there_is_traffic_for_it(traffic, best):
    sums = Sums()
    writer = SignalWriter(sums.settings)
    writer.put(sums.take([event(f"u{at}", "click", "A", -7200) for at in range(100 * traffic)]))
    writer.put(sums.take([event(f"u{at}", "click", "B") for at in range(10 * traffic)]))
    assert trending(writer) == hashes(*best).tolist()
    assert trending(SignalWriter.load(sums.tables, sums.settings, NOW, np.zeros_like)) == hashes(*best).tolist()


def test_the_lists_in_memory_are_those_of_the_highest_priority():
    sums = Sums({"live_lists_mb": 0.5})
    sums.take([event(f"u{at}", "click", item) for at in range(6000) for item in (f"v{at}", f"w{at}")])
    sums.take([event(f"fan{n}", "click", f"v{at}", 10**5) for at in range(5900, 6000) for n in range(3)])
    sums.cycle(NOW, seconds=100)
    writer = SignalWriter.load(sums.tables, sums.settings, NOW, np.zeros_like)
    held = [at for at in range(6000) if find(writer.arrays["span_of"], id_hash(f"v{at}") ^ salt_of("live"))]
    assert set(range(5900, 6000)) <= set(held)
    assert (len(held) < 4000, writer.whole) == (True, ["trending"])
