"""One small log in which each experiment holds a few traps, all measured in one pass."""

import os
import re
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from audiences import aa_log
from serving import Api, eventually

from freshfeed.batch.exclusions import Exclusion, add_exclusion
from freshfeed.batch.experiments import experiment_reports, experiment_users
from freshfeed.config.reports import Reading
from freshfeed.errors import FreshfeedError
from freshfeed.events import ASSIGNMENTS as ASSIGNED
from freshfeed.experiments.report import Report
from freshfeed.frames import utc_day
from freshfeed.ingest.assignments import MAX_ARMS
from freshfeed.ingest.files import stage
from freshfeed.ingest.options import FileOptions
from freshfeed.lake import ASSIGNMENTS, ERASURES, EVENTS, QUARANTINE, SERVED, USERS, Table
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.reported import stored_reports
from freshfeed.state.tombstones import Tombstone
from freshfeed.stream.reporter import Reporter, followed

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs" / "experiments.md").read_text()
HALVES = {"arms": {"a": {"share": 0.5}, "b": {"share": 0.5}}}
CONFIG = {
    "experiments": {
        **dict.fromkeys(("basic", "watch", "back", "who", "mixed", "idle"), HALVES),
        "scened": HALVES | {"scenes": ["video"]},
    },
    "reports": {"experiments": {"period": {"start": "2024-03-02", "end": "2024-03-04", "control": "b"}}},
}


def at(day, hour=10, seconds=0):
    return datetime(2024, 3, day, hour, tzinfo=UTC) + timedelta(seconds=seconds)


def page(user, experiment, arm, time, **more):
    return {"request_id": f"{user}{time}", "user_id": user, "arms": {experiment: arm}, "time": time} | more


def did(user, kind, time, times=1, **more):
    return [{"user_id": user, "item_id": "i", "type": kind, "time": time} | more] * times


def beats(user, start, *seconds, **more):
    return [
        did(user, "watch", start + timedelta(seconds=each), watch_seconds=float(each), **more)[0] for each in seconds
    ]


PAGES = [
    page("b1", "basic", "a", at(2), request_id="first"),
    page("b1", "basic", "a", at(3)),
    page("b2", "basic", "a", at(2, seconds=0.7)),
    page("b3", "basic", "b", at(2)),
    page("b4", "basic", "b", at(2)),
    page(None, "basic", "b", at(2), forced=["basic"]),
    page("w1", "watch", "a", at(2)),
    page("w2", "watch", "b", at(2)),
    *[page(user, "back", "a", at(2)) for user in ("next", "same", "later", "silent")],
    page("in_gap", "back", "a", at(6)),
    page("too_new", "back", "b", at(9)),
    page("tester", "who", "a", at(2)),
    page("tester", "who", "b", at(3), forced=["who"]),
    page("forced_elsewhere", "who", "a", at(2), forced=["basic"]),
    page("phone", "who", "b", at(2)),
    page("owner", "who", "a", at(3)),
    page("s1", "scened", "a", at(2), scene="video"),
    {"request_id": "elsewhere", "user_id": "s1", "arms": {}, "time": at(2, 11), "scene": "home"},
    *[page(user, "mixed", "a", at(2)) for user in ("m1", "m_silent")],
    page("t2", "theirs", "full", at(4), forced=["theirs"]),
    page("e1", "ended", "a", at(2)),
    *[page("p1", "period", "a", at(day)) for day in (1, 3)],
    page("p2", "period", "b", at(2)),
    *[page(f"p_out{day}", "period", "b", at(day)) for day in (1, 4)],
]
LOG = [
    *did("b1", "click", at(2, 9), 5),  # before the first page
    *did("b1", "purchase", at(1)),
    *did("b1", "impression", at(2, seconds=-3), 4, request_id="first"),  # a slow clock
    *did("b1", "click", at(2, 11)),
    *did("b1", "click", at(2, 12), 50, session_id="bot"),
    *did("b2", "impression", at(2), 6),  # a clock of whole seconds
    *did("b2", "click", at(2, 11), 2),
    *did("b3", "impression", at(2, 11), 5),
    *did("b3", "click", at(2, 11), 3),
    *did("b3", "purchase", at(4), 2),
    *beats("w1", at(2, seconds=-20), 10, 30, item_id="begun before"),
    *beats("w1", at(2, 11), 5, 10, 15),
    *beats("w1", at(2, 23, 3590), 5, 20, item_id="over midnight"),
    *beats("w1", at(4), 5, 7),
    *did("w1", "impression", at(2, 11), 3),
    *did("w2", "watch", at(2, 11), watch_seconds=1e300),
    *did("w2", "watch", at(2, 12), item_id="of no length"),
    *did("next", "like", at(3, 0)),
    *did("same", "click", at(2, 23)),
    *did("later", "click", at(4, 0)),
    *did("too_new", "click", at(10, 9)),  # the log's last
    *did("tester", "click", at(4), 9),
    *did("phone", "click", at(2, 11)),
    *did("owner", "click", at(3, 11)),
    *did("s1", "click", at(2, 11), scene="video"),
    *did("s1", "click", at(2, 11)),
    *did("s1", "click", at(2, 11), 10, scene="home"),
    *did("s1", "click", at(2, 11), 100, request_id="elsewhere"),
    *did("s1", "purchase", at(2, 11), scene="cart"),
    *[event for user in ("m1", "m2") for day in (1, 4, 5) for event in did(user, "click", at(day))],
    *[event for user in ("007", "t2", "u1") for day in (1, 4, 5) for event in did(user, "click", at(day))],
    *did("7", "click", at(4), 9),
    *did("e1", "click", at(2, seconds=60)),
    *did("e1", "click", at(3), 9),
    *[event for day in (2, 3, 4) for event in did("p1", "click", at(day, 11)) + did("p2", "click", at(day, 11))],
]
ASSIGNED_CSV = """Assigned At;Test Name;Variant;Customer ID
02.03.2024 10:00;theirs;Legacy;007
02.03.2024 10:00;theirs;Legacy;007
14.03.2024 10:00;late;Legacy;after_the_log
02.03.2024 10:00;theirs;"New; ${x}";t2
02.03.2024 10:00;theirs;Legacy;twice
02.03.2024 10:00;theirs;"New; ${x}";twice
;mixed;old;m2
;mixed;old;m_never
;undated;x;u1
;theirs;;no_arm
soon;theirs;Legacy;bad_time
"""


def store(lake, table, records):
    frame = lake.spark.createDataFrame(records, table.schema)
    lake.append(table, frame.withColumn("day", utc_day(frame["time"])) if table.partition else frame)


@pytest.fixture(scope="module")
def site(shared_home):
    lake = shared_home.lake
    before_forced = Table(SERVED.name, SERVED.schema.replace("forced array<string>, ", ""), "day")
    store(lake, before_forced, PAGES[:1])
    store(lake, SERVED, PAGES[1:])
    store(lake, EVENTS, LOG)
    store(lake, USERS, [{"user_id": "owner", "aliases": ["phone"]}])
    add_exclusion(lake, Exclusion(at(1), at(5), "session_id = 'bot'"))
    add_exclusion(lake, Exclusion(at(7, 3), at(7, 4)))
    shared_home.imported = shared_home.json("import", "assignments", shared_home.write("arms.csv", ASSIGNED_CSV))
    shared_home.configure(**CONFIG)
    return shared_home


@pytest.fixture(scope="module")
def reports(site):
    return {each["experiment"]: Report(**each) for each in site.json("experiment")}


def values(report, metric):
    return {name: arm.metrics[metric].value for name, arm in report.arms.items()}


def sizes(report):
    return {name: arm.users for name, arm in report.arms.items()}


def test_only_what_follows_the_first_page_counts(reports):
    report = reports["basic"]
    assert sizes(report) == {"a": 2, "b": 2}
    assert values(report, "ctr") == pytest.approx({"a": 3 / 10, "b": 3 / 5})
    assert values(report, "clicks") == {"a": 1.5, "b": 1.5}
    assert values(report, "conversion") == {"a": 0, "b": 0.5}
    assert values(report, "watch_seconds") == {"a": None, "b": None}
    assert report.arms["b"].metrics["ctr"].lift.value == pytest.approx(1)
    assert (report.start, report.end) == pytest.approx((at(2).timestamp(), at(10, 9).timestamp()), abs=1e-3)


def test_a_view_counts_once_and_an_autoplay_log_has_no_ctr(reports):
    assert values(reports["watch"], "watch_seconds") == {"a": 15 + 20 + 7, "b": 86_400}
    assert values(reports["watch"], "ctr") == values(reports["watch"], "conversion") == {"a": None, "b": None}


def test_a_return_needs_all_of_the_next_day(reports):
    assert values(reports["back"], "next_day_return") == {"a": 1 / 4, "b": None}
    assert (reports["back"].arms["a"].users, reports["back"].arms["a"].metrics["next_day_return"].users) == (5, 4)


def test_a_person_counts_once_in_their_first_arm_and_a_tester_never(reports):
    report = reports["who"]
    assert (sizes(report), values(report, "clicks")) == ({"a": 1, "b": 1}, {"a": 0, "b": 2})
    assert (report.crossed, report.left_out.forced) == (1, 1)


def test_clicks_of_other_scenes_do_not_count_and_purchases_do(reports):
    assert (values(reports["scened"], "clicks")["a"], values(reports["scened"], "conversion")["a"]) == (2, 1)


def test_a_period_and_a_control_from_the_config(reports):
    report = reports["period"]
    assert (report.control, sizes(report), values(report, "clicks")) == ("b", {"a": 1, "b": 1}, {"a": 1, "b": 2})
    assert values(report, "next_day_return") == {"a": None, "b": 1}


def test_imported_arms_are_measured_from_events_whatever_the_requests_named(reports):
    report, new = reports["theirs"], "New; ${x}"
    assert (report.control, sizes(report)) == ("Legacy", {"Legacy": 1, new: 1})
    assert values(report, "clicks") == {"Legacy": 2, new: 2}
    assert values(report, "next_day_return") == {"Legacy": 1, new: 1}
    assert values(report, "ctr") == {"Legacy": None, new: None}
    assert (report.left_out.ambiguous, report.left_out.forced) == (1, 0)


def test_a_served_and_an_imported_arm_that_behave_alike_measure_alike(reports):
    report = reports["mixed"]
    assert report.arms["a"].metrics["clicks"].value == report.arms["old"].metrics["clicks"].value == 2
    assert values(report, "next_day_return") == {"old": 1, "a": 1}
    assert (sizes(report), report.left_out.inactive) == ({"old": 1, "a": 1}, 2)


def test_what_is_doubtful_is_said(reports):
    assert values(reports["undated"], "clicks") == {"x": 3}
    assert ["one arm" in reports["undated"].warnings[0], "no time" in reports["undated"].warnings[1]] == [True] * 2
    assert "Are events missing?" in reports["late"].warnings[1]
    assert (sizes(reports["idle"]), reports["idle"].warnings[0][:7]) == ({"a": 0, "b": 0}, "No user")


def test_the_api_reads_the_same_reports(site, reports):
    assert stored_reports(LakeReader(site.settings)) == reports


def test_bad_assignments_are_set_aside_and_a_second_import_changes_nothing(site):
    assert (site.imported["stored"], site.imported["rejected"]) == (8, 2)
    assert set(site.imported["reasons"]) == {"no arm", "time is not a date or a Unix time"}
    assert site.json("import", "assignments", site.folder / "arms.csv")["stored"] == 0
    assert (site.lake.read(ASSIGNMENTS).count(), site.lake.read(QUARANTINE).count()) == (8, 2)


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("userId,group\nu,A\n", {}, "--experiment NAME"),
        ("userId,experiment\nu,e\n", {}, "No column is known as arm"),
        ("user,arm,exp,joined\nu,A,e,2024-03-01\n", {}, "--map time=joined"),
        ("user,arm,exp,joined\nu,A,e,2024-03-01\n", {"mapping": {"time": ""}}, ("u", "e", "A", None)),
        ("userId,group\nu,A\n", {"experiment": "it's", "time": "2024-03-01"}, ("u", "it's", "A", "2024-03-01")),
        ('{"user_id": 7, "experiment_id": 12, "variation_id": 0}\n', {}, ("7", "12", "0", None)),
    ],
)
def test_files_of_assignments(tmp_path, text, options, expected):
    (tmp_path / "file").write_text(text)
    arguments = [tmp_path / "file"], ASSIGNED, FileOptions(**options), [], tmp_path
    if isinstance(expected, str):
        with pytest.raises(FreshfeedError, match=expected):
            stage(*arguments)
    else:
        [row] = pd.read_parquet(stage(*arguments).files[0]).to_dict("records")
        assert tuple(map(row.get, ASSIGNED.forms)) == expected


def test_the_stream_follows_running_experiments_only(site):
    stopped = {"arms": {"a": {"share": 0}}}
    settings = type(site.settings)(experiments={"on": HALVES, "off": stopped}, reports={"experiments": {"theirs": {}}})
    assert followed(settings) == ["on", "theirs"]
    assert followed(type(settings)()) == followed(type(settings)(**CONFIG | {"reports": {"every_minutes": None}})) == []


def test_the_stream_outlasts_a_failure_and_reports_only_what_is_new(site, reports, monkeypatch):
    site.configure(experiments={"ended": HALVES}, reports={"every_minutes": 0.001})
    said, stopping, reader, runs = [], threading.Event(), LakeReader(site.settings), []

    def failing_once(*arguments, **more):
        runs.append(arguments)
        if len(runs) == 1:
            raise OSError("the disk is away")
        return experiment_reports(*arguments, **more)

    monkeypatch.setattr("freshfeed.stream.reporter.experiment_reports", failing_once)
    reporter = Reporter(site.spark, site.settings, said.append)
    thread = threading.Thread(target=reporter.follow, args=[stopping])
    thread.start()
    try:
        eventually(lambda: "ended" in stored_reports(reader), 180)
    finally:
        stopping.set()
        thread.join()
        site.configure(**CONFIG)
    reporter.refresh()
    assert (len(runs), said) == (2, ["The experiment reports failed, and will run again. the disk is away"])
    stored = stored_reports(reader)
    assert (values(stored.pop("ended"), "clicks")["a"], stored) == (10, reports)


@pytest.mark.long
def test_the_command_with_options_and_without_a_config(site, reports):
    before = stored_reports(LakeReader(site.settings))
    options = "--from", "2024-03-05", "--control", "New; ${x}", "--share", "Legacy=9", "--share", "New; ${x}=1"
    result = site.run("experiment", "theirs", *options)
    assert re.search(r"^Clicks per user +New; \$\{x\} +1\.00$", result.out, re.MULTILINE)
    assert re.search(r"^Legacy +1 +50\.0% +90\.0% +imported$", result.out, re.MULTILINE)
    assert "not stored" in result.err
    assert stored_reports(LakeReader(site.settings)) == before
    ended = experiment_reports(site.lake, site.settings, ["ended"])["ended"]
    assert (values(ended, "clicks"), "ended with its last page" in ended.notes[0]) == ({"a": 1}, True)
    assert "There are: basic, watch" in site.run("experiment", "basci", code=1).err
    assert "There are: a, b." in site.run("experiment", "basic", "--control", "c", code=1).err


@pytest.mark.long
def test_a_day_ends_in_the_configured_zone_and_a_period_may_be_empty(site):
    settings = type(site.settings)(home=site.path, **CONFIG | {"reports": {"timezone": "Europe/Berlin"}})
    users = experiment_users(site.lake, settings, "back").collect()
    assert {row.user_id for row in users if row.returned} == {"next", "same"}
    report = experiment_reports(site.lake, settings, ["back"], Reading(start="2024-04-01"))["back"]
    assert sizes(report) == {"a": 0, "b": 0}


@pytest.mark.long
def test_a_real_api_marks_forced_requests(home):
    home.configure(experiments={"real": HALVES})
    with Api(home) as api:
        api.post("items", [{"item_id": f"i{n}"} for n in range(5)])
        arms = {user: api.feed(user)["arms"]["real"] for user in map(str, range(20))}
        for user in [*arms, "tester"]:
            api.feed(user, arm="b") if user == "tester" else api.peek(user, arm="b")
            api.act(user, "click", "i0")
        api.feed(None, arm="a")
    report = Report(**home.json("experiment", "real"))
    assert sizes(report) == {arm: list(arms.values()).count(arm) for arm in "ab"}
    assert (values(report, "clicks"), report.left_out.forced) == ({"a": 1, "b": 1}, 1)


@pytest.mark.long
def test_forgotten_users_leave_and_an_experiment_long_over_is_reported_once(home):
    home.configure(experiments={"on": HALVES}, reports={"experiments": {"over": {"end": "2024-03-09"}}})
    store(home.lake, SERVED, [page(user, "on", "a", at(2)) for user in ("stays", "goes")])
    store(home.lake, ASSIGNMENTS, [{"user_id": user, "experiment": "over", "arm": "a"} for user in ("stays", "goes")])
    store(home.lake, EVENTS, did("stays", "click", at(3)) + did("goes", "click", at(3), 5))
    reporter, reader = Reporter(home.spark, home.settings, print), LakeReader(home.settings)
    reporter.refresh()
    before = stored_reports(reader)
    store(home.lake, ERASURES, [Tombstone.of("goes")])
    reporter.refresh()
    after = stored_reports(reader)
    assert (values(before["on"], "clicks")["a"], values(after["on"], "clicks")["a"]) == (3, 1)
    assert after["over"] == before["over"]
    assert sizes(experiment_reports(home.lake, home.settings, ["over"])["over"]) == {"a": 1}


@pytest.mark.long
def test_a_file_needs_no_time_but_a_column_of_ids_is_not_taken_for_arms(home):
    file = home.table("arms.csv", "user,group", [(n, n) for n in range(MAX_ARMS + 1)])
    assert "over 1,000 arms" in home.run("import", "assignments", file, "--experiment", "e", code=1).err
    assert not home.lake.exists(ASSIGNMENTS)
    file = home.write("arms.csv", "user,group\nu,a\n")
    assert [home.json("import", "assignments", file, "--experiment", "e")["stored"] for _ in range(2)] == [1, 0]


@pytest.mark.long
def test_the_launcher_gives_the_commands_report(site, reports):
    command = [
        Path(sys.executable).parent / "spark-submit",
        "--master",
        "local[2]",
        "--jars",
        site.run("jars").out.strip(),
    ]
    command += ["--conf", "spark.sql.shuffle.partitions=2", "--conf", "spark.databricks.delta.snapshotPartitions=1"]
    command += ["--conf", "spark.driver.host=127.0.0.1", "--conf", "spark.ui.enabled=false"]
    command += [ROOT / "jobs" / "experiment.py", "basic", "--home", site.path, "--config", site.config]
    printed = subprocess.check_output(
        command, text=True, cwd=site.folder, env=os.environ | {"PYSPARK_PYTHON": sys.executable}
    )
    [report] = [Report.model_validate_json(line) for line in printed.splitlines() if line.startswith('{"experiment"')]
    assert values(report, "ctr") == pytest.approx(values(reports["basic"], "ctr"))
    assert report == stored_reports(LakeReader(site.settings))["basic"] != reports["basic"]


@pytest.mark.long
def test_aa_runs_through_spark(home):
    names = aa_log(home.lake, users=2000, experiments=200)
    reports = experiment_reports(home.lake, home.settings, names).values()
    found = [[each.significant for each in report.arms["b"].metrics.values()] for report in reports]
    assert 0.025 < np.mean(found) < 0.075
    assert np.mean(found, axis=0).max() < 0.11
    assert sum(report.sample_ratio.mismatch for report in reports) <= 1


def test_the_config_of_the_docs_loads(site):
    [example] = re.findall(r"```yaml\n(.*?)```", PAGE, re.DOTALL)
    assert followed(type(site.settings)(**yaml.safe_load(example))) == ["diversity", "against_ours"]


@pytest.mark.long
def test_the_examples_of_the_docs_run(home, monkeypatch):
    monkeypatch.chdir(home.folder)
    monkeypatch.setenv("FRESHFEED_HOME", str(home.path))
    home.write("arms.csv", "user_id,variant\n" + "".join(f"u{n},{'legacy' if n else 'freshfeed'}\n" for n in range(10)))
    store(home.lake, EVENTS, [event for n in range(10) for event in did(f"u{n}", "click", at(5))])
    for line in "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines():
        if line.startswith("freshfeed"):
            printed = home.run(*line.split()[1:]).out
    assert "Sample ratio: as expected" in printed
    exec("".join(re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)), {})
