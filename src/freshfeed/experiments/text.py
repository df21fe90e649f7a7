"""A report as plain text."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime

from freshfeed.experiments.report import METRICS, Estimate, Report, Result

_NONE = "-"


def report_lines(report: Report) -> list[str]:
    """Names are users' text: pass each line through `printable` on its way to a terminal."""
    start, end = _instant(report.start) or "the start of the log", _instant(report.end)
    lines = [f"Experiment {report.experiment}" + (f", from {start} to {end}" if end and report.arms else "")]
    lines += [f"Warning: {warning}" for warning in report.warnings]
    if report.arms:
        lines += ["", *_aligned(_arm_rows(report)), _sample_ratio(report), "", *_aligned(_metric_rows(report)), ""]
        lines.append(f"In brackets, {report.confidence:.0%} intervals with the user as the unit. * is significant.")
    return lines + report.notes


def _arm_rows(report: Report) -> list[Sequence[str]]:
    total = sum(arm.users for arm in report.arms.values())
    rows: list[Sequence[str]] = [("arm", "users", "share", "expected", "")]
    for name, arm in report.arms.items():
        share = f"{arm.users / total:.1%}" if total else _NONE
        expected = _NONE if arm.expected_share is None else f"{arm.expected_share:.1%}"
        marks = ["control"] * (name == report.control) + ["imported"] * arm.imported
        rows.append((name, f"{arm.users:,}", share, expected, ", ".join(marks)))
    return rows


def _sample_ratio(report: Report) -> str:
    check = report.sample_ratio
    if check.p_value is None:
        return "Sample ratio: not checked"
    return f"Sample ratio: {'MISMATCH' if check.mismatch else 'as expected'} (p = {check.p_value:.2g})"


def _metric_rows(report: Report) -> list[Sequence[str]]:
    rows: list[Sequence[str]] = [("metric", "arm", "value", "difference", "lift", "p")]
    for name, metric in METRICS.items():
        results = {arm: each.metrics[name] for arm, each in report.arms.items()}
        if all(result.value is None for result in results.values()):
            rows.append((metric.title, "", "no data", "", "", ""))
            continue
        for place, (arm, result) in enumerate(results.items()):
            rows.append(("" if place else metric.title, arm, *_cells(result, metric.is_percentage)))
    return rows


def _cells(result: Result, is_percentage: bool) -> list[str]:
    value, difference = ("{:.2%}", "{:+.2%}") if is_percentage else ("{:,.2f}", "{:+,.2f}")
    p = "" if result.p_value is None else "<0.001" if result.p_value < 0.001 else f"{result.p_value:.3f}"
    return [
        _estimate(result, value.format),
        _estimate(result.difference, difference.format),
        _estimate(result.lift, "{:+.1%}".format),
        p + " *" * result.significant,
    ]


def _estimate(estimate: Estimate | None, spell: Callable[[float], str]) -> str:
    if estimate is None:
        return ""
    if estimate.value is None:
        return _NONE
    if estimate.low is None or estimate.high is None:
        return spell(estimate.value)
    return f"{spell(estimate.value)} [{spell(estimate.low)}, {spell(estimate.high)}]"


def _aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]


def _instant(seconds: float | None) -> str | None:
    return None if seconds is None else f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%d %H:%M:%S} UTC"
