"""What `status` and `up` know of the learning loop, read without Spark."""

from typing import Any

from freshfeed.config import Settings
from freshfeed.monitoring.report import Report
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.monitored import last_report
from freshfeed.state.snapshots import snapshot_note
from freshfeed.store import Store


def model_facts(lake: LakeReader, store: Store | None) -> dict[str, Any]:
    standing = lake.standing()
    note = snapshot_note(store) if store and standing.version is not None else {}
    online = None
    if note.get("pair") == standing.pair:  # else it is of an earlier champion
        online = {"snapshot": note["name"] or None} | {name: note[name] for name in ("labelled", "passed", "held_back")}
    return {
        "version": standing.version,
        "promoted": standing.history[0].at if standing.history else None,
        "held": lake.is_training_held(),
        "last_run": standing.last_run or None,
        "online": online,
    }


def current_report(settings: Settings, lake: LakeReader) -> Report | None:
    """Without the faults that no longer count, and that a stream with nothing new would leave in it."""
    config = settings.monitoring
    if not config.every_minutes or not (report := last_report(lake)):
        return None
    kinds = set(config.alerts)
    if report.model and report.model.version != lake.standing().version:
        kinds -= {"refused"}
    faults = {key: text for key, text in report.faults.items() if key.partition(".")[0] in kinds}
    return report.model_copy(update={"faults": faults})
