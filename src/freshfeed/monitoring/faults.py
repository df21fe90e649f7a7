"""Which figures of a report deserve an alert."""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from freshfeed.config.supervision import Monitoring
from freshfeed.monitoring.report import Report

MIN_EVENTS = 50  # chance alone neither empties nor halves such a count
MIN_COVERAGE = 0.2  # a rarer feature comes and goes with a few items or users
UNUSUAL = 3  # times the usual PSI
RECOVERED = 0.7  # of a limit, so that a figure which hovers around it alerts once
MAX_NAMED = 5


class _Sign(NamedTuple):
    key: str
    excess: float | None  # 1 is at the limit; None if there is too little data to tell
    text: str = ""


def faults(report: Report, before: Mapping[str, str], config: Monitoring) -> dict[str, str]:
    """A fault of `before` stays until there is data to clear it, so a quiet night is no recovery."""
    signs: dict[str, list[_Sign]] = {}
    for rule in (_coverage, _drift, _calibration, _orphans, _stopped, _refused):
        for sign in rule(report, config):
            if sign.key.partition(".")[0] in config.alerts:
                signs.setdefault(sign.key, []).append(sign)
    found = {}
    for key, own in signs.items():
        limit = RECOVERED if key in before else 1
        if texts := [
            each.text for each in sorted(own, key=lambda each: -(each.excess or 0)) if (each.excess or 0) > limit
        ]:
            more = [f"So it is with {len(texts) - MAX_NAMED} more."] * (len(texts) > MAX_NAMED)
            found[key] = " ".join(texts[:MAX_NAMED] + more)
        elif key in before and any(each.excess is None for each in own):
            found[key] = before[key]
    return found


def _coverage(report: Report, config: Monitoring) -> Iterator[_Sign]:
    if not report.earlier_days:
        yield _Sign("coverage", None)
    for name, each in report.features.items():
        if (usual := each.usual_coverage or 0) >= MIN_COVERAGE:
            text = f"The feature {name} is known for {each.coverage:.0%} of the samples, and usually for {usual:.0%}."
            yield _Sign("coverage", (1 - each.coverage / usual) / config.max_coverage_loss, text)


def _drift(report: Report, config: Monitoring) -> Iterator[_Sign]:
    if not report.earlier_days:
        yield _Sign("drift", None)
    for name, each in report.features.items():
        is_lost = each.coverage < (each.usual_coverage or 0) * (1 - config.max_coverage_loss)  # told as coverage
        # One that never varied is in no model, and `hour` only tells when within the window the traffic came.
        if each.psi and each.usual_psi and not is_lost and name != "hour":
            text = (
                f"The feature {name} has drifted: its PSI is {each.psi:.2f}, and usually at most {each.usual_psi:.2f}."
            )
            yield _Sign("drift", each.psi / max(config.max_psi, UNUSUAL * each.usual_psi), text)


def _calibration(report: Report, config: Monitoring) -> Iterator[_Sign]:
    """A model from a replay has learnt the rates of other pages than these, or no rates at all."""
    if not (model := report.model) or model.origin != "served" or model.refused:
        return
    telling = {
        name: each
        for name, each in report.calibration.items()
        if max(each.positives, each.predicted * each.samples) >= MIN_EVENTS
    }
    if not telling:
        yield _Sign("calibration", None)
    for name, each in telling.items():
        error = abs(math.log(each.predicted / each.observed)) if each.observed and each.predicted else math.inf
        text = f"Model {model.version} predicts {name} at {each.predicted:.2%}, and it happens at {each.observed:.2%}."
        yield _Sign("calibration", error / math.log(config.max_miscalibration), text)


def _orphans(report: Report, config: Monitoring) -> Iterator[_Sign]:
    """While nothing is served, the clicks are of another recommender's pages."""
    if report.clicks.named < MIN_EVENTS or not report.pages:
        yield _Sign("orphans", None)
    else:
        share = report.clicks.orphan_share or 0
        text = f"Of the clicks with a request_id, {share:.0%} name no served page, so no model learns from them."
        yield _Sign("orphans", share / config.max_orphan_share, text)


def _stopped(report: Report, _: Monitoring) -> Iterator[_Sign]:
    """A type that no check has ever found recent comes by a later import, and is always missing at first."""
    for name, each in report.events.items():
        if each.seen and not each.count:
            expected = each.expected or 0
            text = f"Events of the type {name} have stopped: none came, and about {expected:,.0f} were expected."
            yield _Sign(f"stopped.{name}", math.inf if expected >= MIN_EVENTS else None, text)


def _refused(report: Report, _: Monitoring) -> Iterator[_Sign]:
    if (model := report.model) and model.refused:
        text = f"Model {model.version} cannot serve with this config. {model.refused} `freshfeed train` makes another."
        yield _Sign("refused", math.inf, text)
