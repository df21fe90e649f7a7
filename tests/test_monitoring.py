"""The monitoring check: its arithmetic, what alerts and what does not, and the way from the lake to those who ask."""

import math
import time
from collections import Counter
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families
from serving import eventually
from test_watchdog import HOURLY, Bench, Nights, write_table

from freshfeed.config import Settings
from freshfeed.config.supervision import Monitoring
from freshfeed.feed.plans import Plans
from freshfeed.lake import MONITORING, SAMPLES
from freshfeed.models.columns import layout_of
from freshfeed.models.files import model_file
from freshfeed.models.online import Learner
from freshfeed.models.samples import FACT, Samples
from freshfeed.monitoring import measures
from freshfeed.monitoring.distributions import outlier_share, psi, psi_of_shares
from freshfeed.monitoring.faults import faults
from freshfeed.monitoring.report import Clicks, EventType, Model, Report
from freshfeed.serve.gauges import Gauges
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.monitored import last_report
from freshfeed.services.redis_server import PrivateRedis, open_store
from freshfeed.state.snapshots import put_snapshot
from freshfeed.stream.monitor import Monitor
from freshfeed.supervision import status
from freshfeed.supervision.relay import relay_faults
from freshfeed.supervision.status_text import rows
from freshfeed.training.fit import fit

COLUMNS = Plans(Settings()).features.columns
AT = {column.name: at for at, column in enumerate(COLUMNS)}
CONFIG, DAY = Monitoring(), 86_400
SERVED_MODEL = Model(version=1, origin="served")


def window(days_ago, size=2000, rate=0.2, kept=1.0, **changed):
    """`fans` grows from day to day, `history` is a day old, and `popularity` has just had its first night."""
    rng = np.random.default_rng(days_ago)
    features = np.full((size, len(COLUMNS)), np.nan, np.float32)
    values = {
        "recall": rng.random(size),
        "duration": rng.lognormal(4, 1, size),
        "fans": rng.normal(1000 - 100 * days_ago, 60, size),
        "hour": 9 + rng.random(size) / (1 if days_ago else 4),
        "author": rng.integers(50, size=size) + 50 * days_ago,
        "popularity": 0 if days_ago else rng.random(size),
        "history": np.nan if days_ago > 1 else rng.random(size),
    }
    for name, each in (values | changed).items():
        features[:, AT[name]] = each
    facts = np.zeros(size, FACT)
    facts["closed"], facts["group"], facts["position"] = -days_ago, np.arange(size) // 10, 1
    labels = rng.random((size, 1)) < 2 * rate * values["recall"][:, None]
    samples = Samples(COLUMNS, ["click"], features, facts, labels, np.where(labels, 1, kept).astype(np.float32))
    return samples.take(labels[:, 0] | (rng.random(size) < kept))


@pytest.fixture(scope="module")
def ranker():
    return fit(window(9, 5000), "served", Settings(training={"trees": 20, "depth": 2}, online={"bits": 10}))[0]


def found(before=(), config=CONFIG, **figures):
    return faults(Report(**figures), dict.fromkeys(before, "As before."), config)


def of_features(recent, days=7, **more):
    features = measures.features(recent, [window(day) for day in range(1, days + 1)])
    return found(features=features, earlier_days=days, **more)


def test_psi_of_the_worked_example():
    assert psi_of_shares(np.array([0.5, 0.5]), np.array([0.6, 0.4])) == pytest.approx(0.0405, abs=5e-5)
    assert psi(np.repeat([0.0, 1], [50, 50]), np.repeat([0.0, 1], [60, 40])) == pytest.approx(0.0405, abs=5e-5)


VALUES = st.lists(st.floats(-50, 50) | st.sampled_from([0, 1, math.nan]), min_size=1, max_size=80)


@given(VALUES, VALUES)
def test_psi_equals_a_plain_reading(reference, current):
    known = sorted(each for each in reference if not math.isnan(each))
    deciles = Counter(known[step * (len(known) - 1) // 10] for step in range(1, 10) if known)

    def shares(values):
        bins = [None if math.isnan(x) else (sum(edge < x for edge in deciles), deciles[x] > 1) for x in values]
        return {key: count / len(values) for key, count in Counter(bins).items()}

    before, now = shares(reference), shares(current)
    pairs = [(max(before.get(key, 0), 1e-4), max(now.get(key, 0), 1e-4)) for key in before | now]
    expected = sum((a - e) * math.log(a / e) for e, a in pairs)
    assert psi(np.array(reference, float), np.array(current, float)) == pytest.approx(expected)


def test_outliers_lie_a_whole_range_outside_and_a_constant_that_changes_has_drifted():
    current = np.array([-98, -97, 50, 197, 198, np.nan])
    assert outlier_share(np.arange(101.0), current) == 2 / 5
    assert outlier_share(np.array([np.nan]), current) is None
    assert min(psi(np.ones(100), np.full(100, other)) for other in (0.0, 2.0)) > 10


def test_features_that_move_by_nature_are_shown_and_raise_nothing():
    features = measures.features(window(0), [window(day) for day in range(1, 8)])
    assert features["fans"].psi > 1 > 0.05 > features["recall"].psi
    assert (features["author"].coverage, features["author"].psi) == (1, None)
    assert [of_features(window(0), days) for days in range(8)] == [{}] * 8


def test_a_change_of_units_and_a_lost_feature_are_each_told_once():
    broken = window(0, duration=1000 * window(0).features[:, AT["duration"]], author=np.nan, recall=np.nan)
    told = of_features(broken)
    assert {key: [name for name in AT if f" {name} " in text] for key, text in told.items()} == {
        "coverage": ["recall", "author"],
        "drift": ["duration"],
    }
    assert list(of_features(broken, days=2)) == ["coverage"]
    assert list(of_features(broken, config=Monitoring(alerts=["drift"]))) == ["drift"]
    assert of_features(window(0), days=0, before=told) == dict.fromkeys(told, "As before.")
    assert of_features(window(0), before=told) == {}


def test_few_samples_or_few_visitors_are_not_enough():
    crowd = window(0)
    regulars = replace(crowd, facts=crowd.facts.copy())
    regulars.facts["group"] %= 20
    assert [measures.is_enough(each, 1000) for each in (crowd, window(0, 999), regulars)] == [True, False, False]


def test_calibration_undoes_the_downsampling_and_judges_only_a_model_of_served_pages(ranker):
    def level(samples):
        return measures.calibration(ranker, samples)

    click = level(window(0, 20_000, kept=0.25))["click"]
    assert (click.predicted, click.observed) == pytest.approx((0.2, 0.2), abs=0.03)
    assert level(window(9)) == {}
    assert found(model=SERVED_MODEL, calibration={"click": click}) == {}
    for rate in (0, 0.05, 0.5):
        assert list(found(model=SERVED_MODEL, calibration=level(window(0, rate=rate)))) == ["calibration"]
    assert found(model=SERVED_MODEL, calibration=level(window(0, 100, rate=0))) == {}
    assert found(model=Model(version=1, origin="candidates"), calibration=level(window(0, rate=0.05))) == {}


@pytest.mark.parametrize(
    ("recent", "is_open", "stopped"),
    [
        ({"": 1000, "impression": 9000, "purchase": 4}, False, ["click"]),
        ({"": 1000}, False, ["click", "impression"]),  # pages are served, and nothing comes back
        ({"": 10**5, "impression": 10**6, "click": 1}, False, []),  # robots buy nothing
        ({"": 20, "impression": 200}, False, []),  # a quiet night
        ({"": 20, "impression": 200}, True, ["click"]),  # which is no recovery either
        ({"": 20, "impression": 200, "click": 1}, True, []),
    ],
)
def test_an_event_type_has_stopped_only_if_many_were_expected(recent, is_open, stopped):
    usual = {"": 1000, "impression": 9000, "click": 900, "purchase": 5, "imported": 900}
    before = {name: EventType(count=1, seen=1) for name in ("impression", "click", "purchase")}
    events = measures.event_types(recent, [usual, usual | {"purchase": 500}], before, 2)
    assert list(found(["stopped.click"] * is_open, events=events)) == [f"stopped.{name}" for name in stopped]


def test_orphans_alert_from_a_half_and_do_not_flap():
    def is_told(orphans, named=100, pages=1, before=()):
        return bool(found(before, pages=pages, clicks=Clicks(named=named, orphans=orphans)))

    assert [is_told(51), is_told(49), is_told(49, named=49), is_told(100, pages=0)] == [True, False, False, False]
    assert [is_told(orphans, before=["orphans"]) for orphans in (49, 30)] == [True, False]


def timed(columns, times, name="time"):
    instants = [datetime.fromtimestamp(each, UTC) for each in times]
    return columns | {name: instants, "day": [each.date() for each in instants]}


def store_samples(home, windows):
    """By the end of the hour over which each is spread. Ten more rows have a longer window, and no features."""
    tables = []
    for minutes, end, samples in [(30, *each) for each in windows.items()] + [(1440, max(windows), window(0, 10))]:
        count, logged = len(samples), np.where(minutes == 30, samples.features, np.float32("nan"))
        columns = {
            "request_id": [f"{end}/{row}" for row in range(count)],
            "window_minutes": [minutes] * count,
            "position": [1] * count,
            "objectives": pa.array(
                [
                    {"click": {"label": label, "rate": 1}} if minutes == 30 else {}
                    for [label] in samples.labels.tolist()
                ],
                pa.map_(pa.string(), pa.struct({"label": pa.bool_(), "rate": pa.float32()})),
            ),
            "layout": [layout_of(COLUMNS)] * count,
            "features": [row.tobytes() for row in logged],
        }
        tables.append(pa.table(timed(columns, end - np.linspace(60, 3500, count), "closed")))
    home.lake.append(SAMPLES, home.spark.createDataFrame(pa.concat_tables(tables)))


def store_traffic(settings, events, pages):
    """Each event is a time, a type and a request."""
    times, kinds, requests = zip(*events, strict=True)
    write_table(settings, "events", timed({"type": kinds, "request_id": requests}, times), partition_by=["day"])
    write_table(settings, "served", timed({"request_id": list(pages)}, pages.values()), partition_by=["day"])


def crown(settings, ranker):
    file = model_file(Learner.starting(ranker, window(9, 10)))
    write_table(settings, "models", {"model": [file], "version": [1]})
    run = {"version": 2, "promoted": False, "reason": "It lost.", "time": time.time()}
    standing = {"history": [{"version": 1, "at": time.time() - 600}], "pair": "p", "last_run": run}
    write_table(settings, "champion", {"version": [1]}, standing)


def test_the_check_draws_from_the_lake_and_rests_while_nothing_is_new(home, ranker):
    monitoring = {"every_minutes": 1e-9, "days": 3, "min_samples": 100, "max_samples": 400}
    home.configure(monitoring=monitoring, samples={"grace_seconds": 0})
    now, said = time.time(), []
    earlier = {now - day * DAY: window(day, 600) for day in (1, 2, 3)}
    other_hours = {now - DAY - 7200: window(1, 600, duration=np.nan)}
    store_samples(home, earlier | other_hours | {now: window(0, 6000, rate=0.05, author=np.nan)})
    events = [(now - DAY - 100, kind, None) for kind in ("click", "like") for _ in range(90)]
    events += [(now - 100, "click", request) for request in ["old", "new", None] * 10 + ["unknown"] * 60]
    events += [(now - 4000, "like", None), (now + 4000, "like", None)]
    store_traffic(home.settings, events, {"old": now - 7200, "new": now - 200})
    crown(home.settings, ranker)
    before = Report(events={"like": EventType(count=1, seen=now - 4000)})
    write_table(home.settings, "monitoring", timed({}, [now]), before.model_dump())

    monitor = Monitor(home.spark, home.settings, said.append)
    monitor.step()
    report = last_report(reader := LakeReader(home.settings))
    assert sorted(report.faults) == ["calibration", "coverage", "orphans", "stopped.like"], said
    assert (report.earlier_days, report.pages, report.clicks) == (3, 1, Clicks(named=80, orphans=60))
    assert {name: (each.count, each.expected) for name, each in report.events.items()} == {
        "click": (90, 1),
        "like": (0, 90),
    }
    assert 340 < report.samples < 460
    duration = report.features["duration"]
    assert (duration.coverage, duration.usual_coverage, duration.psi < 0.1) == (1, 1, True)
    written = reader.open(MONITORING.name).name
    monitor.step()
    assert (reader.open(MONITORING.name).name, len(said)) == (written, 4)

    with Bench(home.path) as bench:  # the trainer counts rows by the log that Spark wrote
        assert Nights(bench).train(30) == HOURLY


def test_a_champion_that_the_config_refuses_is_told_at_once_and_a_failed_check_ends_nothing(home, ranker):
    home.configure(stream={"counters": {"half_lives_hours": [0.2, 2, 20, 200]}})
    crown(home.settings, ranker)
    monitor = Monitor(home.spark, home.settings, (said := []).append)
    monitor.step()
    assert "Its feature fans has changed." in last_report(LakeReader(home.settings)).faults["refused"]
    write_table(home.settings, "champion", {"version": [7]}, {"history": [{"version": 7, "at": 0}]})
    assert not [each for each in status.report(home.settings)["problems"] if "Model" in each]
    for _ in range(2):
        monitor.step()
    assert ["check failed, and will run again. The lake has no model 7" in text for text in said] == [False, True]


def test_a_report_reaches_status_the_gauges_and_the_alerts(tmp_path, ranker):
    def store(**more):
        features = measures.features(window(0), [window(1)])
        report = Report(time=time.time(), features=features, clicks=Clicks(named=80, orphans=60), **more)
        write_table(bench.settings, "monitoring", {"time": [0]}, report.model_dump())

    with Bench(tmp_path) as bench:
        crown(bench.settings, ranker)
        store(faults={"orphans": "Lost."}, calibration=measures.calibration(ranker, window(0, rate=0)))
        bench.callback(PrivateRedis(tmp_path).stop)
        note = {"pair": "p", "name": "20240301T10", "labelled": 0, "passed": 3, "held_back": 1}
        put_snapshot(open_store(bench.settings), note, None)
        body = status.report(bench.settings)
        shown = dict(rows(body))
        assert "Lost." in body["problems"]
        assert shown["ranker"] == "version 1, promoted 10 min ago"
        assert shown["last trained"].endswith("version 2 was not promoted. It lost.")
        assert shown["online weights"] == "snapshot 20240301T10; 3 passed, 1 held back"
        assert shown["most drift (PSI)"].split()[::2] == ["popularity", "hour", "fans"]
        assert shown["calibration"].endswith("0.00% observed")
        assert shown["orphan clicks"] == "60 of 80 with a request_id"

        families = text_string_to_metric_families(eventually(Gauges(bench.settings, tmp_path).exposition).decode())
        gauges = {(each.name[10:], *each.labels.values()): each.value for one in families for each in one.samples}
        assert gauges["orphan_clicks",] == 0.75
        assert gauges["feature_coverage", "author"] == gauges["monitoring_fault", "orphans"] == 1
        assert ("feature_psi", "author") not in gauges

        bench.context.incidents.open("api", "Gone.")
        bench.run(lambda: relay_faults(bench.settings, bench.context))
        eventually(lambda: bench.heard("Alert: Lost."))
        assert not bench.heard("Recovered")
        store()
        eventually(lambda: bench.heard("Recovered"))
        assert list(bench.context.incidents.open_now()) == ["api"]
