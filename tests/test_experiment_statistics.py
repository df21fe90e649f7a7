import json
import math
from collections import Counter

import numpy as np
import pytest
from audiences import audience, is_naively_significant, moments_of
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from freshfeed.config import Settings
from freshfeed.config.reports import Reading, given_reading
from freshfeed.errors import FreshfeedError
from freshfeed.experiments.report import METRICS, Report
from freshfeed.experiments.statistics import compare, estimate, sample_ratio_p
from freshfeed.experiments.summary import Measured, summarised
from freshfeed.experiments.text import report_lines


def arm_of(users):
    return {metric: moments_of(*pair) for metric, pair in users.items()}


def report_of(arms, reading=None, settings=None, **more):
    measured = Measured(arms={name: arm_of(users) for name, users in arms.items()}, **({"start": 0, "end": 1} | more))
    return summarised("test", measured, reading or Reading(), settings or Settings(), 2)


def yes_or_no(yes, users):
    return moments_of(np.arange(users) < yes, np.ones(users))


def test_the_variance_of_a_ratio_is_the_worked_example_and_the_jackknife():
    assert moments_of([1, 0, 3, 0], [10, 5, 10, 15]).variance == pytest.approx(0.005417, abs=1e-6)
    x, y = audience(np.random.default_rng(0), 20_000)["ctr"]
    jackknife = (len(x) - 1) * np.var((x.sum() - x) / (y.sum() - y))
    assert moments_of(x, y).variance == pytest.approx(jackknife, rel=0.03)


def test_a_mean_of_equal_arms_is_welchs_test_and_its_lift_is_near_the_delta_method():
    random = np.random.default_rng(1)
    mine, theirs = (audience(random, 20_000, lift)["watch_seconds"] for lift in (0.05, 0))
    result, welch = (
        compare(moments_of(*mine), moments_of(*theirs), False, 0.95),
        stats.ttest_ind(mine[0], theirs[0], equal_var=False),
    )
    assert result.p_value == pytest.approx(welch.pvalue)
    assert (result.difference.low, result.difference.high) == pytest.approx(tuple(welch.confidence_interval()))
    error = (1 + result.lift.value) * math.hypot(*(stats.sem(x) / x.mean() for x, _ in (mine, theirs)))
    assert result.lift.high - result.lift.low == pytest.approx(2 * 1.96 * error, rel=0.01)


@pytest.mark.parametrize("sizes", [(1000, 1000), (200, 1800)], ids=str)
def test_about_one_aa_run_in_twenty_is_significant_and_most_are_if_impressions_are_the_unit(sizes):
    random, runs, found = np.random.default_rng(2), 1000, Counter()
    for _ in range(runs):
        mine, theirs = (audience(random, size) for size in sizes)
        found["naive"] += is_naively_significant(mine["ctr"], theirs["ctr"])
        for name, metric in METRICS.items():
            result = compare(moments_of(*mine[name]), moments_of(*theirs[name]), metric.is_yes_or_no, 0.95)
            found[name] += result.significant
    assert found.pop("naive") / runs > 0.4
    assert {name: count / runs for name, count in found.items()} == pytest.approx(
        dict.fromkeys(METRICS, 0.05), abs=0.023
    )


def test_a_planted_lift_is_covered_and_found():
    random, runs, covered, found = np.random.default_rng(3), 300, Counter(), Counter()
    for _ in range(runs):
        mine, theirs = arm_of(audience(random, 2000, 0.2)), arm_of(audience(random, 2000))
        for name, metric in METRICS.items():
            result = compare(mine[name], theirs[name], metric.is_yes_or_no, 0.95)
            covered[name] += result.lift.low < 0.2 < result.lift.high
            found[name] += result.significant and result.lift.value > 0
    assert {name: count / runs for name, count in covered.items()} == pytest.approx(
        dict.fromkeys(METRICS, 0.95), abs=0.04
    )
    assert min(found["ctr"], found["next_day_return"]) > 0.9 * runs


def test_five_arms_together_raise_no_more_false_alarms_than_two():
    random, runs, alarms, uncorrected = np.random.default_rng(4), 400, 0, 0
    for _ in range(runs):
        control, *others = (moments_of(*audience(random, 500)["ctr"]) for _ in range(5))
        alarms += any(compare(each, control, False, 0.95, 4).significant for each in others)
        uncorrected += any(compare(each, control, False, 0.95).significant for each in others)
    assert alarms / runs < 0.08 < 0.12 < uncorrected / runs
    arms = {name: audience(random, 500) for name in "abc"}
    alone = report_of({name: arms[name] for name in "ab"}).arms["b"].metrics["ctr"]
    among = report_of(arms).arms["b"].metrics["ctr"]
    assert among.p_value == pytest.approx(min(2 * alone.p_value, 1))
    assert among.difference.low < alone.difference.low


def test_rare_conversions_raise_no_false_alarm_in_a_small_arm():
    result = compare(yes_or_no(0, 200), yes_or_no(20, 4000), True, 0.95)
    assert (result.value, result.low, result.significant) == (0, 0, False)
    assert result.high == pytest.approx(0.0188, abs=1e-4)
    assert compare(yes_or_no(0, 200), yes_or_no(400, 4000), True, 0.95).significant


def test_an_arm_that_has_all_but_stopped_is_significant():
    clicks = audience(np.random.default_rng(5), 300)["clicks"]
    for left in (0, 1):
        broken = yes_or_no(left, 3000)
        assert compare(broken, moments_of(*clicks), False, 0.95).significant
        assert compare(moments_of(*clicks), broken, False, 0.95).significant


def test_too_few_or_identical_users_get_a_value_and_no_interval():
    tenths = np.arange(1, 101)
    for mine, theirs in [(([5, 6], [9, 9]), ([1, 1], [9, 10])), ((tenths * 0.3, tenths * 3), (tenths, tenths * 10))]:
        result = compare(moments_of(*mine), moments_of(*theirs), False, 0.95)
        assert None not in (result.value, result.difference.value, result.lift.value)
        assert (result.low, result.difference.low, result.lift.low, result.p_value) == (None,) * 4
        assert not result.significant
    assert estimate(moments_of([3, 1], [0, 0]), False, 0.95).value is None


users = st.lists(st.tuples(st.integers(0, 3), st.sampled_from([0, 1, 4, 1000]), st.integers(1, 30)), min_size=1)


@given(st.dictionaries(st.text(max_size=3), users, max_size=3))
def test_any_users_give_a_report_that_is_consistent_json_and_printable(arms):
    def spread(rows):
        x, y, repeats = np.array(rows).T
        x, y = np.repeat(x, repeats), np.repeat(y, repeats)
        one = np.ones(len(x))
        pairs = (x, y), (x, one), (x * y, one), (x > 1, one), ((x > 0) & (y > 0), y > 0)
        return dict(zip(METRICS, pairs, strict=True))

    report = report_of({name: spread(rows) for name, rows in arms.items()})
    assert Report(**json.loads(json.dumps(report.model_dump(), allow_nan=False))) == report
    assert report_lines(report)
    for result in (result for arm in report.arms.values() for result in arm.metrics.values()):
        for each in (result, result.difference, result.lift):
            if each and each.low is not None:
                assert each.low - 1e-9 <= each.value <= each.high + 1e-9
        for each in (result.difference, result.lift):
            if each and each.low is not None:
                assert result.significant == (result.p_value < 0.05) == (not each.low <= 0 <= each.high)


def test_the_sample_ratio():
    assert sample_ratio_p([10_200, 9800], [0.1, 0.1]) == pytest.approx(0.00468, abs=1e-5)
    assert sample_ratio_p([900, 50, 50], [90, 5, 5]) == 1
    assert sample_ratio_p([18, 2], [0.99, 0.01]) == pytest.approx(0.0169, abs=1e-4)  # chi-squared says 0.00005
    assert sample_ratio_p([0, 0], [1, 1]) is sample_ratio_p([5], [1]) is None


def test_shares_come_from_the_options_then_the_config_and_are_else_taken_as_equal():
    random = np.random.default_rng(6)
    arms = {"new": audience(random, 100), "old": audience(random, 900)}
    settings = Settings(experiments={"test": {"arms": {"new": {"share": 0.01}, "old": {"share": 0.09}}}})
    assert not report_of(arms, settings=settings).sample_ratio.mismatch
    assumed = report_of(arms, settings=settings, imported={"old"})
    assert (assumed.sample_ratio.mismatch, assumed.sample_ratio.assumed_equal) == (True, True)
    assert "give their shares" in assumed.warnings[0]
    assert not report_of(arms, Reading(shares={"new": 10, "old": 90}), imported={"old"}).warnings
    empty = report_of(arms, Reading(shares={"new": 1, "old": 9, "lost": 1}))
    assert (empty.sample_ratio.mismatch, empty.arms["lost"].users) == (True, 0)
    assert "Sample ratio: MISMATCH" in "\n".join(report_lines(empty))


def test_the_control():
    users = audience(np.random.default_rng(7), 50)

    def control(*names, **more):
        report = report_of(dict.fromkeys(names, users), **more)
        assert next(iter(report.arms)) == report.control
        return report.control

    assert control("a", "Control", "legacy") == "Control"
    assert control("freshfeed", "ours", imported={"ours"}) == "ours"
    assert (
        control("a", "z", settings=Settings(experiments={"test": {"arms": {arm: {"share": 0.5} for arm in "za"}}}))
        == "z"
    )
    assert control("a", "control", reading=Reading(control="a")) == "a"
    assert report_of({"a": users, "b": users}, Reading(control="c")).warnings[0].startswith("There is no arm 'c'")


def test_an_arm_that_logs_less_is_pointed_out():
    random = np.random.default_rng(8)
    theirs, nothing = audience(random, 500), np.zeros(500)
    theirs |= {"ctr": (theirs["ctr"][0], nothing), "watch_seconds": (nothing, nothing + 1)}
    report = report_of({"legacy": theirs, "new": audience(random, 500)})
    assert [each.split(" at all")[0] for each in report.warnings] == [
        "The arm 'legacy' has no impression",
        "The arm 'legacy' has no watch",
    ]
    assert report.arms["legacy"].metrics["ctr"].value is report.arms["new"].metrics["ctr"].lift.value is None


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (("yesterday", None, None, []), "start: "),
        (("2024-02-01", "2024-01-01", None, []), "must come after its start"),
        ((None, None, None, ["a"]), "ARM=SHARE"),
        ((None, None, None, ["a=0.9"]), "each arm"),
        ((None, None, None, ["a=1", "b=nan"]), "shares.b"),
        ((None, None, None, ["a=1", "b=-1"]), "shares.b"),
    ],
)
def test_bad_options_are_named(options, cause):
    with pytest.raises(FreshfeedError, match=cause):
        given_reading(*options)


def test_options_are_laid_over_the_config():
    configured = Reading(start="2024-03-01", control="a", scenes=["home"])
    reading = configured.under(given_reading(None, "2024-03-05T02:00+02:00", "b=c", ["a=90%", "b=c=10%"]))
    assert (reading.start.isoformat(), reading.end.isoformat()) == (
        "2024-03-01T00:00:00+00:00",
        "2024-03-05T00:00:00+00:00",
    )
    assert (reading.control, reading.shares, reading.scenes) == ("b=c", {"a": 90, "b=c": 10}, ["home"])
