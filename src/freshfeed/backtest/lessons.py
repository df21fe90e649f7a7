"""Which of the log's days a backtest learns from, and how much of each."""

from collections.abc import Mapping
from datetime import date, timedelta
from typing import NamedTuple

from freshfeed.config import Settings

# Days of which two in a row are the least, so that the model learns no single day's news.
_FEWEST_DAYS = 2
# An impression is one sample, and a request about twenty.
IMPRESSIONS_PER_REQUEST = 10
# With fewer impressions among its events, a day's are a stray few.
_IMPRESSION_SHARE = 0.1


class Traffic(NamedTuple):
    impressions: int
    positives: int  # events of a type that can be one


class Lesson(NamedTuple):
    has_impressions: bool
    share: float  # of the users whose impressions are samples; or else of the positives that are requests


def lessons(traffic: Mapping[date, Traffic], first_scored: date, settings: Settings) -> dict[date, Lesson]:
    """For the days that lead up to `first_scored`, and all from it on. A scored day's depends on earlier ones only."""
    config = settings.training
    if sum(each.positives for each in traffic.values()) < config.min_positives:
        return {}
    found: dict[date, Lesson] = {}
    requests = 0.0
    days = sorted(day for day in traffic if day >= first_scored - timedelta(days=config.days))
    for day in reversed([day for day in days if day < first_scored]):
        if requests >= config.replayed and len(found) >= _FEWEST_DAYS:
            break
        found[day] = lesson = _lesson(traffic[day], settings)
        own = traffic[day].impressions / IMPRESSIONS_PER_REQUEST if lesson.has_impressions else traffic[day].positives
        requests += lesson.share * own
    for day in [day for day in days if day >= first_scored]:
        week = [each for other, each in traffic.items() if day - timedelta(days=7) <= other < day]
        found[day] = _lesson(max(week or [traffic[day]], key=sum), settings)
    return found


def _lesson(traffic: Traffic, settings: Settings) -> Lesson:
    quota = settings.training.replayed / _FEWEST_DAYS
    if traffic.impressions > _IMPRESSION_SHARE * sum(traffic):
        return Lesson(True, min(1, quota * IMPRESSIONS_PER_REQUEST / traffic.impressions))
    return Lesson(False, min(1, quota / max(traffic.positives, 1)))
