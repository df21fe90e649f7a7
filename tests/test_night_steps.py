"""The data check, the quality gate, and a night whose jobs run in separate sessions."""

import math
import random
from collections import Counter
from datetime import UTC, date, datetime, timedelta

import pandas as pd
import pytest
from pyspark.sql import functions as F

from freshfeed.batch import list_job
from freshfeed.batch.champion import record_standing, standing_of
from freshfeed.batch.data_check import check_day, intake, mix_faults, usual_count, volume_faults
from freshfeed.batch.file_parts import files_in
from freshfeed.batch.hourly import has_new_samples
from freshfeed.batch.night import Night, OvertakenError, RefusedError
from freshfeed.batch.nightly import JOBS, STEPS, run_nightly
from freshfeed.batch.publish import publish
from freshfeed.batch.quality_gate import HEAD, Figures, figures_of, gate_lists, list_faults
from freshfeed.batch.versions import record
from freshfeed.config.checks import DataCheck, QualityGate
from freshfeed.errors import FreshfeedError
from freshfeed.lake import EVENTS, FEEDBACK, FILES, LISTS, POPULAR, PROFILES, PUBLISHED, QUARANTINE, SAMPLES
from freshfeed.lists import every
from freshfeed.synthetic import planted_log


def march(day):
    return date(2024, 3, day)


def traffic(day, count=1200, hours=24, users=300, click_every=4):
    start = datetime(2024, 3, day, tzinfo=UTC)
    return [
        {
            "user_id": f"u{n % users}",
            "item_id": f"v{n % 211}",
            "type": "click" if click_every and n % click_every == 0 else "impression",
            "time": start + timedelta(hours=hours * n / count),
            "day": march(day),
        }
        for n in range(count)
    ]


def append(home, table, rows):
    home.lake.append(table, home.spark.createDataFrame(pd.DataFrame(rows)))


def make_live(home, day, **entry):
    stamp = {"version": "v1", "day": str(march(day)), "events": 10**6, "at": 2e9, "tables": {"lists": 0}} | entry
    record(home.lake, stamp)
    return stamp


def verdict(job, home, day=None):
    try:
        return job(Night(home.spark, home.settings, day and march(day)))
    except RefusedError as refusal:
        return f"REFUSED {refusal}"


def test_a_quiet_weekend_is_usual_and_a_lasting_fall_becomes_so():
    def is_refused(counts):
        *before, found = counts
        week = {march(day): count for day, count in enumerate(before[-7:], 1)}
        return any(volume_faults(found, usual_count(week, march(8)), max(week.values()), DataCheck()))

    office = [50_000] * 5 + [2000] * 2
    assert not any(is_refused((office * 2)[: 8 + day]) for day in range(7))
    assert [is_refused([50_000] * 7 + [2000] * days) for days in range(1, 6)] == [True] * 4 + [False]


def test_a_mix_is_odd_only_if_the_volume_does_not_explain_it():
    def faults(clicks, scale, usual=1000):
        return list(mix_faults({"clicks": clicks}, [{"clicks": usual}] * 3, scale, DataCheck()))

    assert [len(faults(*each)) for each in [(50, 1), (50, 0.3), (1000, 20), (20_000, 1), (20_000, 5)]] == [
        1,
        0,
        0,
        1,
        0,
    ]
    assert faults(0, 1, usual=20) == []


@pytest.mark.parametrize(
    ("new", "cause"),
    [
        (Figures(900, 40_000, 700, 60, 150), None),
        (Figures(5000, 60_000, 900, 60, 200), None),  # a long tail of new anchors
        (Figures(), "covers 0 anchors, down from 1,000"),
        (Figures(1000, 9000, 800, 50, 200), "mean length of 9.0, down from 50.0"),
        (Figures(1000, 50_000, 30, 50, 200), "30 different items"),
        (Figures(1000, 50_000, 800, 900, 200), "one item first for 90%"),
        (Figures(1000, 50_000, 800, 50, 20), "finds 20 of the next day's positives"),
    ],
)
def test_each_fault_of_a_list_is_named(new, cause):
    faults = list(list_faults(new, Figures(1000, 50_000, 800, 50, 200), QualityGate()))
    assert [cause in each for each in faults] == ([True] if cause else [])


def test_the_figures_equal_a_plain_count(spark):
    draw, ids = random.Random(0), [f"v{n}" for n in range(60)]
    rows = [
        (name, is_new, anchor, draw.sample(ids, draw.randrange(2 * HEAD)))
        for name in "ab"
        for is_new in (False, True)
        for anchor in draw.sample(ids, 40)
    ]
    steps = [(draw.choice(ids), draw.choice([*ids, None])) for _ in range(300)]
    found = figures_of(
        spark.createDataFrame(pd.DataFrame(rows), "list string, is_new boolean, item_id string, items array<string>"),
        spark.createDataFrame(pd.DataFrame(steps), "item_id string, next string"),
    )
    assert len(found) == 4
    for key, figures in found.items():
        lists = {anchor: items for *own, anchor, items in rows if tuple(own) == key and items}
        assert figures == Figures(
            anchors=len(lists),
            entries=sum(map(len, lists.values())),
            items=len({item for items in lists.values() for item in items[:HEAD]}),
            led=max(Counter(items[0] for items in lists.values()).values()),
            hits=sum(following in lists.get(item, [])[:HEAD] for item, following in steps),
        )


def test_the_data_check(home):
    odd = {8: {"count": 100}, 10: {"click_every": None}, 12: {"count": 13_000}, 14: {"users": 1}}
    odd |= {17: {"count": 100, "hours": 2}}  # the export ends here
    append(home, EVENTS, [event for day in range(1, 18) for event in traffic(day, **odd.get(day, {}))])
    assert "no live version" in verdict(check_day, home, 8)
    make_live(home, 1)
    causes = {
        8: "it has 100 events, and a usual day has 1,200 (data_check.min_volume). Version v1 stays live",
        10: "it has 0 events of the type click, and a usual day has 300",
        12: "it has 13,000 events, and no day of the week before has over 1,200",
        14: "it has 1 users",
        17: "it has 100 events",  # a schedule that names the day expects all of it
    }
    for day, cause in causes.items():
        assert f"REFUSED The data check stopped {march(day)}: {cause}" in verdict(check_day, home, day)
    assert verdict(check_day, home) == "100 events, and a usual day has 1,200"
    append(home, EVENTS, traffic(17, count=4)[1:])  # it trails off in late events, until the evening
    assert verdict(check_day, home) == "103 events, and a usual day has 1,200"

    rejects = [{"kind": "events", "reason": "old trouble"}] * 3000
    append(home, QUARANTINE, rejects)
    make_live(home, 8, intake=intake(Night(home.spark, home.settings), {}))
    assert "already published" in verdict(check_day, home, 8)
    append(home, QUARANTINE, [{"kind": "events", "reason": "no user_id"}] * 1200)
    cause = (
        "50% of the 2,400 events since the last publish are in quarantine, up from 9%, most often since 'no user_id'"
    )
    assert f"{march(16)}: {cause}" in verdict(check_day, home, 16)


def test_the_gate_sees_only_what_neither_version_has(home):
    """Each user goes from an item to the next. On the night's own day they went backwards, as the new lists do."""
    events = [
        {"user_id": f"u{n}", "item_id": f"v{n + step}", "type": "click", "day": march(day)}
        | {"time": datetime(2024, 3, day, 1 + at, tzinfo=UTC)}
        for day, way in {2: (0, -1), 3: (0, 1)}.items()
        for n in range(300)
        for at, step in enumerate(way)
    ]
    append(home, EVENTS, events)

    def make(table, step, score=1.0, **stamp):
        item, other = (F.concat(F.lit("v"), (F.col("id") + each).cast("string")) for each in (0, step))
        columns = {"list": F.lit("itemcf"), "item_id": item, "items": F.array(other), "scores": F.array(F.lit(score))}
        home.lake.replace(table, home.spark.range(300).withColumns(columns), {"day": str(march(2))} | stamp)

    make(LISTS, 1)
    make(POPULAR, 1)
    make(LISTS, -1, recipes={"itemcf": "same"})
    make_live(home, 1, recipes={"itemcf": "same"})
    assert "itemcf finds 0 of the next day's positives, and the live one finds 300" in verdict(gate_lists, home, 2)
    make(LISTS, -1, recipes={"itemcf": "changed"})
    assert "no live list is comparable" in verdict(gate_lists, home, 2)
    make(LISTS, 1, math.nan, recipes={"itemcf": "changed"})
    assert "itemcf has scores that are not finite, for 300 anchors" in verdict(gate_lists, home, 2)


def test_a_day_that_is_not_over_and_an_unknown_step_are_refused(home):
    today = datetime.now(UTC) + timedelta(minutes=1)
    for day, scheduled in ((today, True), (today + timedelta(days=1), False)):
        with pytest.raises(FreshfeedError, match="is not over"):
            run_nightly(home.spark, home.settings, day.date(), force=scheduled, scheduled=scheduled)
    with pytest.raises(FreshfeedError, match="no step 'list'"):
        run_nightly(home.spark, home.settings, steps=["list"])


def planted(day, events=3000):
    log = planted_log(events=events, users=300, items=300, topics=10)
    start = datetime(2024, 3, day, tzinfo=UTC)
    return [
        {"user_id": f"u{user}", "item_id": f"v{item}", "type": "click", "day": march(day)}
        | {"time": start + timedelta(seconds=at)}
        for at, (user, item) in enumerate(zip(log.users, log.items, strict=True))
    ]


def run(home, *steps, day=None, **options):
    return run_nightly(home.spark, home.settings, day and march(day), steps or STEPS, **options)


@pytest.mark.long
def test_jobs_in_separate_sessions_give_the_same_night_whatever_is_appended(home, monkeypatch):
    lists = {
        "itemcf": {},
        "for_you": {"method": "taste", "vector": "als", "k": 5},
        "near": {"method": "built", "candidates": ["als"], "ranker": "sources", "relevant_share": None, "k": 5},
    }
    home.configure(lists=lists, vectors={"als": {"method": "als", "size": 8}})
    append(home, EVENTS, planted(1))
    home.load("items", [{"item_id": f"v{n}", "title": f"Video {n}", "tags": [f"t{n % 10}"]} for n in range(300)])

    def result():
        tables = {table.name: sorted(home.lake.read(table).collect()) for table in (FEEDBACK, LISTS, POPULAR)}
        profiles = {row.user_id: row.tags.keys() for row in home.lake.read(PROFILES).collect()}
        return tables, profiles, files_in(home.lake.read(FILES)).keys(), home.lake.stamp(PUBLISHED)["events"]

    assert run(home)["vectors"] == "als, for 300 items"
    whole, learnt, learn = result(), [], every.learn
    assert {row.list for row in whole[0]["lists"]} >= lists.keys()
    monkeypatch.setattr(every, "learn", lambda *given: learnt.append(1) or learn(*given))
    for at, step in enumerate(JOBS):
        assert run(home, step).keys() == {"day", step}
        # Late events of the day, and enough of the next to move the default day on.
        late = [each | {"user_id": f"late{at}"} for day in (1, 2) for each in planted(day)[:200]]
        append(home, EVENTS, late)
        if step == "check":
            home.load("items", [{"item_id": "v1", "tags": ["other"]}])
            home.load("users", [{"user_id": "u1", "aliases": ["u2"]}])
    assert (result(), len(learnt)) == (whole, 1)

    run(home, "lists", day=1)  # alone, it learns them itself
    assert (len(learnt), home.lake.read(LISTS).where("list = 'for_you'").isEmpty()) == (2, False)


@pytest.mark.long
def test_overlapping_runs_and_refused_nights(home, monkeypatch):
    """One story, since each part needs a night before it."""
    home.configure(lists={"itemcf": {}})
    append(home, EVENTS, [event for day in range(1, 7) for event in planted(day)] + planted(7)[:90])
    for step in ("inputs", "profiles", "feedback", "lists", "popular", "publish"):  # with no check and no gate
        run(home, step, day=4)

    # Day 5 is under way when day 6 begins, and one of its jobs is on a machine that shares no lock.
    run(home, "check", "feedback", day=5)
    lockless = Night(home.spark, home.settings, march(5), ["popular"])
    run(home, "check", "feedback", day=6)
    built = home.lake.version(FEEDBACK)
    for step in ("feedback", "publish"):
        assert "are those of 2024-03-06" in run(home, step, day=5, force=True, scheduled=True)["skipped"]
    with pytest.raises(OvertakenError):
        lockless.write(POPULAR, POPULAR.empty(home.spark))
    assert "itemcf held up" in run(home, *STEPS[3:], day=6)["gate"]
    with pytest.raises(OvertakenError):
        publish(lockless)
    live = home.lake.stamp(PUBLISHED)
    assert (live["day"], live["tables"]["feedback"]) == ("2024-03-06", built)

    assert "it has 90 events" in home.run("nightly", "--date", "2024-03-07", code=1).err
    with pytest.raises(RefusedError, match="data check"):
        run(home, "feedback", day=7)
    assert home.lake.version(FEEDBACK) == built
    assert run(home, "check", day=7, force=True)["check"].startswith("overridden by --force")

    def cut_short(*given, every_list=list_job.every_list, **options):
        made = every_list(*given, **options)
        made.rows = made.rows.withColumns({name: F.slice(name, 1, 2) for name in ("items", "scores")})
        return made

    with monkeypatch.context() as patch:
        patch.setattr(list_job, "every_list", cut_short)
        with pytest.raises(RefusedError, match=r"itemcf has a mean length of 2\.0"):
            run(home, *STEPS[2:], day=7)
    with pytest.raises(RefusedError, match="quality gate"):
        run(home, "publish", day=7)
    assert home.lake.stamp(PUBLISHED) == live

    home.configure(lists={"itemcf": {"k": 2}})  # the same lists, on purpose
    run(home, "lists", "gate", "publish", day=7)
    assert home.lake.stamp(PUBLISHED)["day"] == "2024-03-07"

    append(home, EVENTS, planted(8))
    home.run("exclude", "--from", "2024-03-01", "--to", "2024-03-09", "--where", "user_id <> 'u1'")
    report = run(home, day=8)
    assert ("exclusions have changed" in report["check"], "publish" in report) == (True, True)


def test_an_hourly_training_is_due_only_with_samples_from_after_the_last(home):
    now = datetime.now(UTC)
    append(home, SAMPLES, [{"request_id": "r", "user_id": "u", "labelled": now, "day": now.date()}])
    assert has_new_samples(home.spark, home.settings)
    record_standing(home.lake, standing_of(home.lake).changed(last_run={"time": now.timestamp() + 1}))
    assert not has_new_samples(home.spark, home.settings)
