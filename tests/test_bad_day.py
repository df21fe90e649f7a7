"""Exclusions, rollback, restore and compaction, on real Delta and Redis."""

from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest
from serving import Api, eventually

from freshfeed.batch import compaction
from freshfeed.batch.evaluate import split_lake
from freshfeed.batch.exclusions import Exclusion, read_log
from freshfeed.batch.filling import Filler
from freshfeed.batch.night import Night
from freshfeed.batch.nightly import run_nightly
from freshfeed.batch.publish import publish
from freshfeed.batch.restore import needs_restore, restore
from freshfeed.batch.versions import HeldError, record
from freshfeed.lake import LISTS, POOL, PROFILE_SUMS, PUBLISHED, Lake
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.redis_server import open_store
from freshfeed.store import Manifest

BAD_HOUR = ("--from", "2024-03-02T12:00:00Z", "--to", "2024-03-02T13:00:00Z")


def event(user, item, time="01T12", kind="click", **more):
    return {"user_id": user, "item_id": item, "type": kind, "time": f"2024-03-{time}:00:00Z", **more}


LOG = [
    *[event("fan", item) for item in "ABCD"],
    event("u", "A"),
    *[event(f"bot{n}", item, "02T12", context={"rate": "99"}) for n in range(3) for item in ("A", "spam")],
    event("odd", "B", "02T12", context={"rate": "fast"}),
    event("plain", "B", "02T12"),
    event("late", "B", "02T13", context={"rate": "99"}),
    event("u", None, "02T12", "block", author_id="troll", context={"rate": "99"}),
]


@pytest.fixture(scope="module")
def site(shared_home):
    shared_home.load("events", LOG)
    return shared_home


@pytest.mark.parametrize(
    ("condition", "cause"),
    [
        ("user = ", "Syntax error"),
        ("colour = 1", "`colour` cannot be resolved"),
        ("user_id", "of the type string"),
        ("count(*) > 1", "invalid expressions: count"),
        ("time < now()", "cannot use now"),
        ("user_id IN (SELECT 'a')", "cannot use SELECT"),
        ("time > 'noon'", "'noon'"),
    ],
)
def test_a_bad_condition_is_refused_with_its_cause(site, condition, cause):
    assert cause in site.run("exclude", *BAD_HOUR, "--where", condition, code=1).err
    assert site.json("exclude", "--list") == {"exclusions": []}


def test_bad_arguments_are_refused(site):
    assert "--to takes a time" in site.run("exclude", "--from", "2024-03-01", "--to", "noon", code=1).err
    assert "range is empty" in site.run("exclude", "--from", "2024-03-01", "--to", "2024-03-01", code=1).err
    assert "Give either" in site.run("exclude", "--where", "true", code=1).err
    assert "no exclusion 'x'" in site.run("exclude", "--remove", "x", code=1).err
    assert "Give either" in site.run("rollback", "v", "--release", code=1).err


def test_a_block_is_excluded_only_when_asked(site):
    span = datetime(2024, 3, 1, tzinfo=UTC), datetime(2024, 3, 3, tzinfo=UTC)
    left = [read_log(site.lake, None, [Exclusion(*span, blocks=blocks)]).collect() for blocks in (False, True)]
    assert [[row.type for row in rows] for rows in left] == [["block"], []]


def test_a_bad_day(site, monkeypatch):
    """One story, since each step needs a nightly run before it."""
    lake, store = site.lake, open_store(site.settings)
    assert not restore(site.spark, site.settings, force=True)
    assert "Nothing is published" in site.run("rollback", code=1).err
    site.load("items", [{"item_id": "D", "author_id": "troll"}, {"item_id": "spam", "categories": ["junk"]}])
    site.run("nightly", "--date", "2024-03-01")
    # As a release without rollback stamped it, and before the block was made.
    stamp = lake.stamp(PUBLISHED)
    del stamp["tables"]["blocks"]
    record(lake, {key: stamp[key] for key in ("version", "day", "events", "tables", "lists", "changes")})
    good = stamp["version"]

    # A restore neither clears a publish that is under way, nor undoes one whose stamp is yet to come.
    restoring = []

    def fill_people_and_restore(filler, people, fill=Filler.fill_people):
        fill(filler, people)
        restoring.append(pool.submit(restore, site.spark, site.settings))

    store.client.flushall()
    with ThreadPoolExecutor(1) as pool, monkeypatch.context() as patch:
        patch.setattr(Filler, "fill_people", fill_people_and_restore)
        site.run("nightly")
    assert [each.result() for each in restoring] == [False]
    bad = store.live().version
    assert site.ids("recommend", "u")[0] == "spam"
    under_way = Night(site.spark, site.settings)

    with Api(site) as api:
        site.load("items", [{"item_id": "C", "hidden": True}])
        assert site.json("rollback") == {"version": good, "day": "2024-03-01", "held": True}
        assert site.ids("recommend", "u") == ["B"]
        assert site.ids("similar", "B") == ["D", "A"]
        eventually(lambda: api.feed("u", dry_run=True)["versions"]["lists"] == good)
        assert "D" in api.peek("stranger")
        assert not {"C", "D"} & set(api.peek("u"))
        assert lake.read(POOL).where("item_id = 'spam' AND popularity > 0").isEmpty()

        store.client.flushall()
        assert needs_restore(store, lake.stamp(PUBLISHED))
        assert api.feed("new")["degraded"]
        api.post("items", {"item_id": "A", "hidden": True})  # which only Kafka has
        assert restore(site.spark, site.settings)
        assert not needs_restore(store, lake.stamp(PUBLISHED))
        assert not api.feed("new")["degraded"]
        assert (site.ids("recommend", "u"), site.ids("similar", "B")) == (["B"], ["D"])

    with pytest.raises(HeldError):
        publish(under_way)
    # So is one on a machine that shares no lock, at its last step.
    filler = Filler(under_way, store, Manifest("v", "2024-03-02", [], 1), under_way.lake.read(LISTS))
    with pytest.raises(HeldError), filler.going_live(stamp):
        pass
    assert not store.holds("v")
    monkeypatch.setattr(compaction, "CROWDED", 2)
    site.load("events", [event("more", "B", "02T14")])
    site.configure(lake={"keep_days": 40})
    held = site.run("nightly", "--force")
    assert "Publishing is held" in held.err
    assert "Merged 2 small files of events" in held.err
    kept = LakeReader(site.settings).open("events").table.metadata().configuration
    assert kept["delta.deletedFileRetentionDuration"] == "interval 40 days"
    listed = site.json("rollback", "--list")
    assert [(each["version"], each["live"]) for each in listed["versions"]] == [(bad, False), (good, True)]
    assert (listed["held"], store.live().version) == (True, good)

    # The cast throws for one event, twice over, and is null for another.
    rate = "CAST(context.rate AS int)"
    added = site.json("exclude", *BAD_HOUR, "--where", f"{rate} > 50 AND {rate} < 1000", "--note", "bots")
    assert (added["matched"], added["undecided"], "'fast'" in added["failure"]) == (6, 2, True)
    [listed] = site.json("exclude", "--list")["exclusions"]
    assert (listed["start"], listed["note"]) == ("2024-03-02T12:00:00+00:00", "bots")
    later = split_lake(site.spark, site.settings, datetime(2024, 3, 2, tzinfo=UTC))["test"]
    assert sorted(row.user_id for row in later.collect()) == ["late", "more", "odd", "plain", "u"]
    assert site.json("rollback", "--release") == {"released": True}
    site.configure(lake={"keep_days": 0})
    vacuumed = set()

    def vacuum_only_feedback(lake, table, vacuum=Lake.vacuum):  # each takes seconds
        vacuumed.add(table.name)
        if table.name == "feedback":
            vacuum(lake, table)

    monkeypatch.setattr(Lake, "vacuum", vacuum_only_feedback)
    assert "Day 2024-03-02: 10 events" in site.run("nightly").err
    assert site.ids("recommend", "u") == ["B"]
    assert lake.read(PROFILE_SUMS).where("key = 'junk'").isEmpty()
    assert lake.stamp(PUBLISHED)["previous"] == good
    assert {"events", "items", "lists", "hot_lists"} < vacuumed
    site.run("exclude", "--remove", added["id"])
    assert read_log(lake).count() == len(LOG) + 1
    # With the live day's traffic gone, the default day may go back.
    site.run("exclude", "--from", "2024-03-02", "--to", "2024-03-03", "--blocks")
    assert run_nightly(site.spark, site.settings, steps=["feedback"]).keys() == {"day", "feedback"}

    stamp = lake.stamp(PUBLISHED)
    assert "its table feedback cannot be read" in site.run("rollback", bad, code=1).err
    assert "no version 'v'" in site.run("rollback", "v", code=1).err
    assert (lake.stamp(PUBLISHED), store.live().version) == (stamp, stamp["version"])
