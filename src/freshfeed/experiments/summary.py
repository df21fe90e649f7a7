"""From an experiment's moments to its report, with all that a reader should be told."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from freshfeed.config import Settings
from freshfeed.config.reports import Reading
from freshfeed.experiments.report import METRICS, Arm, LeftOut, Report, Result, SampleRatio
from freshfeed.experiments.statistics import Moments, compare, estimate, is_expected, sample_ratio_p

MISMATCH_P = 0.001
FEW_USERS = 200
_USUAL_CONTROLS = ("control", "baseline", "legacy", "current", "old", "holdout")
_NO_USERS = dict.fromkeys(METRICS, Moments())


@dataclass
class Measured:
    """What the log holds of one experiment."""

    imported: set[str] = field(default_factory=set)  # arms
    undated: int = 0  # assignments
    has_ended: bool = False  # with its last page
    outlasts_log: bool = False
    start: float | None = None
    end: float | None = None
    arms: dict[str, Mapping[str, Moments]] = field(default_factory=dict)  # by arm, then by metric
    crossed: int = 0
    left_out: Counter[str] = field(default_factory=Counter)


def summarised(name: str, measured: Measured, reading: Reading, settings: Settings, now: float) -> Report:
    planned = settings.experiments[name].shares if name in settings.experiments else {}
    # The config's shares are of Freshfeed's own users, which says nothing of another system's.
    shares = reading.shares or ({} if measured.imported else planned)
    found = sorted({*measured.arms, *measured.imported})
    arms = list(dict.fromkeys([*(arm for arm in planned if arm in shares or arm in found), *shares, *found]))
    control, confidence = _control(arms, measured, reading), settings.reports.confidence
    moments = {arm: measured.arms.get(arm, _NO_USERS) for arm in sorted(arms, key=lambda arm: arm != control)}
    users = {arm: each["clicks"].users for arm, each in moments.items()}
    expected = shares or dict.fromkeys(arms, 1.0)
    p_value = sample_ratio_p([users[arm] for arm in expected], list(expected.values()))
    by_metric = {metric: {arm: each[metric] for arm, each in moments.items()} for metric in METRICS}
    results = {metric: _results(metric, each, confidence) for metric, each in by_metric.items()}
    report = Report(
        experiment=name,
        time=now,
        start=measured.start,
        end=measured.end,
        day_seconds=settings.reports.day_seconds,
        confidence=confidence,
        control=control,
        arms={
            arm: Arm(
                users=count,
                imported=arm in measured.imported,
                expected_share=expected[arm] / sum(expected.values()) if arm in expected else None,
                metrics={metric: each[arm] for metric, each in results.items()},
            )
            for arm, count in users.items()
        },
        sample_ratio=SampleRatio(
            p_value=p_value, mismatch=p_value is not None and p_value < MISMATCH_P, assumed_equal=not shares
        ),
        crossed=measured.crossed,
        left_out=LeftOut(**measured.left_out),
    )
    warnings = [*_doubts(report, measured, reading), *_tracking_doubts(by_metric)]
    return report.model_copy(update={"warnings": warnings, "notes": _notes(report, measured)})


def _control(arms: list[str], measured: Measured, reading: Reading) -> str | None:
    usual = [arm for word in _USUAL_CONTROLS for arm in arms if arm.lower() == word]
    candidates = [reading.control, *usual, *sorted(measured.imported), *arms]
    return next((arm for arm in candidates if arm in arms), None)


def _results(metric: str, arms: Mapping[str, Moments], confidence: float) -> dict[str, Result]:
    """The first arm is the control."""
    # A log with no click at all is one that has none to give, as an autoplay feed's. Nobody returning is a finding.
    if not arms or (metric != "next_day_return" and not any(each.with_x for each in arms.values())):
        return dict.fromkeys(arms, Result())
    (control, theirs), *others = arms.items()
    is_yes_or_no, comparisons = METRICS[metric].is_yes_or_no, sum(each.with_y > 0 for _, each in others)
    compared = {arm: compare(each, theirs, is_yes_or_no, confidence, comparisons) for arm, each in others}
    return {control: estimate(theirs, is_yes_or_no, confidence)} | compared


def _doubts(report: Report, measured: Measured, reading: Reading) -> list[str]:
    users, doubts = [arm.users for arm in report.arms.values()], []
    if not any(users):
        doubts.append("No user has entered the experiment in this period.")
    elif len(users) == 1:
        doubts.append("There is only one arm, so nothing is compared. Import the assignments of the other.")
    if users and reading.control not in (None, report.control):
        doubts.append(f"There is no arm {reading.control!r}, so {report.control!r} stands in as the control.")
    if measured.outlasts_log:
        doubts.append("The experiment goes on for over a day after the log's last event. Are events missing?")
    if report.sample_ratio.mismatch:
        doubts.append(
            "The arms are not of equal size. If they were not meant to be, give their shares; else trust no difference."
            if report.sample_ratio.assumed_equal
            else "The users are not split as planned, so the arms may differ in who is in them. Trust no difference."
        )
    if measured.undated and report.start is None:
        doubts.append(
            "The assignments have no time, so all of the log counts, and whatever came before the test hides its "
            "effect. Give the period's start."
        )
    if report.crossed > 0.05 * sum(users):
        doubts.append(f"{report.crossed / sum(users):.0%} of the users met a second arm, which shrinks any effect.")
    if report.left_out.forced > sum(users):
        doubts.append("Most users' requests named an arm. If your own tool assigns users, import its assignments.")
    return doubts


def _tracking_doubts(by_metric: Mapping[str, Mapping[str, Moments]]) -> list[str]:
    """Two systems seldom log alike, and a missing type of event would pass for a large effect."""
    doubts, rates = [], by_metric["ctr"]
    impressions = {arm: each._replace(with_x=each.with_y) for arm, each in rates.items()}
    types = {"impression": impressions, "click": rates, "watch": by_metric["watch_seconds"]}
    for kind, arms in (types | {"conversion": by_metric["conversion"]}).items():
        doubts += [
            f"The arm {arm!r} has no {kind} at all. Check that it logs them as the others do."
            for arm, each in arms.items()
            if not each.with_x and any(is_expected(each, other) for other in arms.values())
        ]
    odd = [arm for arm, each in rates.items() if each.with_y and each.ratio > 1]
    return doubts + [f"The arm {arm!r} has more clicks than impressions, so its CTR means little." for arm in odd]


def _notes(report: Report, measured: Measured) -> list[str]:
    counts = {
        "Users who met a second arm, and count in their first": report.crossed,
        "Users left out since a request of theirs named an arm": report.left_out.forced,
        "Users left out since they are in two arms, and neither came first": report.left_out.ambiguous,
        "Users left out since they have no event": report.left_out.inactive,
    }
    notes = [f"{text}: {count:,}." for text, count in counts.items() if count]
    if measured.undated and report.start is not None:
        notes.append("Assignments with no time hold from the start of the period.")
    if measured.has_ended:
        notes.append("The config does not run this experiment, so it is taken to have ended with its last page.")
    arms = report.arms.values()
    if any(arm.users for arm in arms) and not any(arm.metrics["next_day_return"].users for arm in arms):
        notes.append("Next-day return needs users whose whole next day is in the period, and there are none.")
    results = [result for arm in arms for result in arm.metrics.values()]
    if any(each.difference and each.difference.value is not None and each.p_value is None for each in results):
        notes.append("A difference with no interval rests on too few users, or on users who are all alike.")
    if any(0 < arm.users < FEW_USERS for arm in arms):
        notes.append(f"With under {FEW_USERS} users in an arm, a few heavy users can make its intervals too narrow.")
    if len(report.arms) > 2:
        notes.append("The intervals and p-values of differences and lifts allow for the number of arms.")
    if report.day_seconds != 86_400:
        notes.append(f"A day lasts {report.day_seconds:g} seconds here.")
    if any(each.significant for each in results):
        notes.append("The intervals hold for one look, at a time set in advance. Do not stop at the first good result.")
    return notes
