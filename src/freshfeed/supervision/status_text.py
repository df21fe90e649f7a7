"""The status report as rows for a terminal."""

import time
from collections.abc import Iterator

from freshfeed.supervision.status import Json

MAX_REASONS, MAX_FEATURES = 10, 3


def rows(report: Json) -> Iterator[tuple[str, str]]:
    yield "status", "healthy" if report["healthy"] else "UNHEALTHY"
    for name, part in report["parts"].items():
        facts = [
            part.get("url"),
            part["pid"] and f"pid {part['pid']}",
            part["restarts"] and f"restarts: {part['restarts']}",
        ]
        yield name, ", ".join(filter(None, [part["detail"].rstrip(".") or "running", *facts]))
    if published := report["published"]:
        held = "; a rollback holds publishing" if published["held"] else ""
        age = _span(published["age_seconds"])
        yield "nightly lists", f"version {published['version']} of {published['day']}, published {age} ago{held}"
    else:
        yield "nightly lists", "none"
    if lists := report["live_lists"]:
        text = f"{lists['waiting']:,} wait for a refresh"
        if lists["waiting"] and lists["oldest_waiting_seconds"] is not None:
            text += f", the oldest is {_span(lists['oldest_waiting_seconds'])} old"
        if lists["swept_seconds"] is not None:
            text += f"; all were refreshed within {_span(lists['swept_seconds'])}"
        yield "live lists", text
    for name, lag in report["lag"].items():
        yield f"{name} lag", f"{lag['records']:,} records, {_span(lag['seconds'])}" if lag else "unknown"
    for name, records in report["inputs"].items():
        yield f"input {name} lag", "unknown" if records is None else f"{records:,} records"
    rejected = report["rejected"] or []
    for each in rejected[:MAX_REASONS]:
        yield "rejected", f"{each['rows']:,} of {each['kind']}: {each['reason']}"
    if rest := rejected[MAX_REASONS:]:
        yield "rejected", f"{sum(each['rows'] for each in rest):,} for other reasons"
    if night := report["last_night"]:
        yield "last night", f"{night['day']}: {night['detail']}"
    if report["model"]:
        yield from _model(report["model"])
    if (training := report["last_training"]) and training["outcome"] != "trained":
        yield "training", f"{_ago(training['time'])}: {training['detail']}"
    if report["monitoring"]:
        yield from _monitoring(report["monitoring"])
    alerts = [alert["text"] for alert in report["alerts"]]
    yield from (("alert", alert) for alert in alerts)
    yield from (("problem", problem) for problem in report["problems"] if problem not in alerts)


def _model(model: Json) -> Iterator[tuple[str, str]]:
    champion = f"version {model['version']}, promoted {_ago(model['promoted'])}" if model["version"] else "the formula"
    yield "ranker", champion + ("; a rollback holds training" if model["held"] else "")
    if run := model["last_run"]:
        verdict = "promoted" if run["promoted"] else "not promoted"
        yield "last trained", f"{_ago(run['time'])}: version {run['version']} was {verdict}. {run['reason']}"
    if online := model["online"]:
        snapshot = f"snapshot {online['snapshot']}" if online["snapshot"] else "no snapshot yet"
        yield "online weights", f"{snapshot}; {online['passed']:,} passed, {online['held_back']:,} held back"


def _monitoring(found: Json) -> Iterator[tuple[str, str]]:
    compared = f"against {found['earlier_days']} earlier days" if found["earlier_days"] else "with nothing to compare"
    yield "monitoring", f"{found['samples']:,} samples up to {_ago(found['time'])}, {compared}"
    if features := found["features"]:
        known = sum(each["coverage"] > 0 for each in features.values())
        yield "coverage", f"{known} of {len(features)} features have values"
    for title, key, form in (("most drift (PSI)", "psi", ".2f"), ("most outliers", "outliers", ".1%")):
        if most := sorted(((each[key], name) for name, each in features.items() if each[key]), reverse=True):
            yield title, ", ".join(f"{name} {value:{form}}" for value, name in most[:MAX_FEATURES])
    for name, each in found["calibration"].items():
        yield "calibration", f"{name}: {each['predicted']:.2%} predicted, {each['observed']:.2%} observed"
    if events := found["events"]:
        yield "recent events", ", ".join(f"{name} {each['count']:,}" for name, each in events.items())
    if (clicks := found["clicks"])["named"]:
        yield "orphan clicks", f"{clicks['orphans']:,} of {clicks['named']:,} with a request_id"


def _ago(unix_time: float) -> str:
    return f"{_span(max(time.time() - unix_time, 0))} ago"


def _span(seconds: float | None) -> str:
    if seconds is None:
        return "an unknown time"
    for unit, size in {"days": 86_400, "h": 3600, "min": 60}.items():
        if seconds >= 2 * size:
            return f"{seconds / size:.0f} {unit}"
    return f"{seconds:.0f} s"
