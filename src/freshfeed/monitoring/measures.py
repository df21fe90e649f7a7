"""The figures of a report. Each compares the recent window with the same hours of earlier days."""

from collections.abc import Mapping, Sequence
from statistics import median_low

import numpy as np

from freshfeed.models.columns import Use
from freshfeed.models.metrics import summary
from freshfeed.models.ranker import Ranker
from freshfeed.models.samples import Samples
from freshfeed.monitoring.distributions import Values, coverage, outlier_share, psi, usual_psi
from freshfeed.monitoring.report import Calibration, EventType, Feature

MIN_VISITORS = 50  # the samples of one visitor share most of their features
MIN_DAYS = 3  # to know how much a feature moves by nature
PAGES = ""  # counted beside the event types, so that it shows when all of them stop
Counts = Mapping[str, int]


def is_enough(samples: Samples, min_samples: int) -> bool:
    """Their groups are visitors."""
    return len(samples) >= min_samples and len(np.unique(samples.facts["group"])) >= MIN_VISITORS


def features(recent: Samples, earlier: Sequence[Samples]) -> dict[str, Feature]:
    return {
        column.name: _feature(column.use, recent.features[:, at], [day.features[:, at] for day in earlier])
        for at, column in enumerate(recent.columns if len(recent) else ())
    }


def _feature(use: Use, values: Values, days: list[Values]) -> Feature:
    usual_coverage = median_low(map(coverage, days)) if days else None
    days = [day for day in days if coverage(day)]  # it may be newer than the others
    if use == Use.ID or not days:
        return Feature(coverage=coverage(values), usual_coverage=usual_coverage)
    reference = np.concatenate(days)
    return Feature(
        coverage=coverage(values),
        usual_coverage=usual_coverage,
        psi=psi(reference, values),
        usual_psi=usual_psi(days) if len(days) >= MIN_DAYS else None,
        outliers=outlier_share(reference, values),
    )


def calibration(ranker: Ranker, samples: Samples) -> dict[str, Calibration]:
    """Of the trees, on samples that they have not learnt from. The online weights have already met them all."""
    samples, found = samples.take(samples.facts["closed"] > ranker.card.trained_until), {}
    for goal, margins in zip(ranker.goals, ranker.margins(samples.inputs(ranker), "trees"), strict=True):
        rows, labels, weights = samples.of(goal)
        if len(rows):
            level = summary(margins[rows], labels, weights)
            found[goal] = Calibration(
                predicted=level["mean_prediction"] or 0,
                observed=level["rate"] or 0,
                samples=len(rows),
                positives=int(labels.sum()),
            )
    return found


def event_types(
    recent: Counts, earlier: Sequence[Counts], before: Mapping[str, EventType], now: float
) -> dict[str, EventType]:
    """`before` is from the last check."""
    found = {}
    for name in sorted({name for counts in (recent, *earlier) for name in counts} - {PAGES}):
        count, seen = recent.get(name, 0), before[name].seen if name in before else None
        found[name] = EventType(count=count, expected=_expected(name, recent, earlier), seen=now if count else seen)
    return found


def _expected(name: str, recent: Counts, earlier: Sequence[Counts]) -> float | None:
    """A typical day's count, less as the other traffic is less. Never more, since a flood may be of robots."""

    def others(counts: Counts) -> int:
        return sum(counts.values()) - counts.get(name, 0)

    by_day = [day.get(name, 0) * min(others(recent) / others(day), 1) for day in earlier if others(day)]
    return median_low(by_day) if by_day else None
