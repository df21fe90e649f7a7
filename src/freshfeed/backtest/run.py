"""A backtest from start to end, and the shorter replay that gives a log its first samples."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, timedelta
from typing import Any, BinaryIO

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.backtest.history import Day, History, midnight_of
from freshfeed.backtest.judge import Judge, OnRequest
from freshfeed.backtest.lessons import Lesson, lessons
from freshfeed.backtest.player import Pace, Player
from freshfeed.backtest.site import Site
from freshfeed.batch.night import last_real_day
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say, TooFewSamplesError
from freshfeed.feed.plans import Plans
from freshfeed.models.ranker import Origin
from freshfeed.models.samples import Samples
from freshfeed.models.serving import CHAMPION
from freshfeed.training.networks import check_trainable

USUAL_SAMPLE, SHORT_LOG = 0.03, 20_000
LAG_SECONDS, STEP_SECONDS = 2, 60
# A replay for a first ranker plays about this many events at most, on this many items, in this many steps.
MAX_EVENTS, MAX_ITEMS, STEPS = 2_000_000, 1_000_000, 2000
_DAY = timedelta(days=1)


def backtest(
    spark: SparkSession,
    settings: Settings,
    start: datetime | None = None,
    end: datetime | None = None,
    *,
    sample: float | None = None,
    lag_seconds: float = LAG_SECONDS,
    k: int = 10,
    dump: BinaryIO | None = None,
    on_request: OnRequest | None = None,
    say: Say = print,
) -> dict[str, dict[str, Any]]:
    """Metrics at k for `feed`, and for `formula`, `nightly`, `trending` and `popular`. Times need a zone."""
    check_trainable(settings.training)
    plans, history = Plans(settings), History(spark, settings)
    if not (counts := history.counts):
        raise FreshfeedError("The log has no events. Import some with `freshfeed import events FILE`.")
    end = (end or midnight_of(last_real_day(counts) + _DAY)).astimezone(UTC)
    start = (start or end - _DAY).astimezone(UTC)
    if start >= end:
        raise FreshfeedError(f"The backtest must start before it ends, at {end:%Y-%m-%d %H:%M:%S}.")
    scored = [day for day in counts if start.date() <= day and midnight_of(day) < end]
    if sample is None:
        sample = 1 if sum(counts[day] for day in scored) <= SHORT_LOG else USUAL_SAMPLE
    taught = lessons(history.traffic, start.date(), settings) if CHAMPION in plans.rankers else {}
    taught = {day: lesson for day, lesson in taught.items() if midnight_of(day) < end}
    log = history.asked(start, end, sample, taught)
    nothing = FreshfeedError(
        f"No positive event from {start:%Y-%m-%d %H:%M} to {end:%Y-%m-%d %H:%M} is in a sample of {sample:g}. "
        f"The log runs from {min(counts)} to {max(counts)}. Change --from and --to, or raise --sample."
    )
    if log.where("is_asked").isEmpty():
        raise nothing
    first_times = history.first_times(log)
    judge = Judge(k, first_times | history.published_times, dump, on_request)
    player, days = _replay(history, log, taught, Pace(lag_seconds, STEP_SECONDS, start.timestamp()), judge)
    for day in days:
        if day.date >= start.date() and taught and (verdict := player.teacher.train(day.midnight)):
            say(f"Trained a ranker for {day.date}. {verdict}")
        player.play_day(day)
        say(f"Played {day.date}: {len(day.events):,} events; {len(judge.scores['feed']):,} requests so far")
    if not len(judge.scores["feed"]):
        raise nothing
    report = {name: scores.summary(list(first_times)) for name, scores in judge.scores.items()}
    report["feed"]["sources"] = judge.scores["feed"].sources(plans.source_names)
    if objectives := player.teacher.report():
        report["feed"] |= next(iter(objectives.values())).get(settings.feed.scorer, {}) | {"objectives": objectives}
    return report


def replayed_samples(
    spark: SparkSession, settings: Settings, last: date | None = None, say: Say = print
) -> tuple[Samples, Origin]:
    """From the log's last days, up to `last`. Raises a TooFewSamplesError if they cannot train a model."""
    history = History(spark, settings)
    if not history.counts:
        raise TooFewSamplesError("The log has no events.")
    end = midnight_of((last or last_real_day(history.counts)) + _DAY)
    taught = {day: each for day, each in lessons(history.traffic, end.date(), settings).items() if day < end.date()}
    if not taught:
        raise TooFewSamplesError(f"The log has fewer than {settings.training.min_positives:,} positives.")
    if not history.has_times:
        raise TooFewSamplesError("All events have one time, so none comes after another.")
    played = sum(count for day, count in history.counts.items() if _warm(taught, settings) <= day < end.date())
    share = min(1, MAX_EVENTS / played)
    taught = {day: each._replace(share=min(1, each.share / share)) for day, each in taught.items()}
    history.thin(share, MAX_ITEMS)
    pace = Pace(LAG_SECONDS, max(len(taught) * _DAY.total_seconds() / STEPS, STEP_SECONDS), end.timestamp())
    player, days = _replay(history, history.asked(end, end, 0, taught), taught, pace, None)
    say(f"Replaying the log from {min(taught)} on for samples")
    for day in days:
        player.play_day(day)
        say(f"Played {day.date}: {len(day.events):,} events")
    return player.teacher.samples(end.timestamp())


def _replay(
    history: History, log: DataFrame, taught: Mapping[date, Lesson], pace: Pace, judge: Judge | None
) -> tuple[Player, Iterator[Day]]:
    """Spark prepares each day while the one before it is played."""
    settings, first_scored = history.settings, datetime.fromtimestamp(pace.scored_from, UTC).date()
    wanted = log.where(F.col("is_asked") | F.col("is_taught")).groupBy("day").agg(F.collect_set("user_id"))
    people = dict(zip(*(column.to_pylist() for column in wanted.toArrow().columns), strict=True))
    leading = sorted(day for day in people if day < first_scored)
    # A night takes longer than a day of samples, so the days before the scored ones share two.
    nights = sorted({*leading[:1], *leading[len(leading) // 2 :][: len(leading) > 2], *people.keys() - leading})
    last_days = dict(zip(nights, [*(day - _DAY for day in nights[1:]), max(people, default=None)], strict=False))
    warm = _warm(dict.fromkeys([first_scored, *leading]), settings)
    dates = [day for day in sorted(history.counts) if people and warm <= day <= max(people)]

    def prepare(day: date) -> Day:
        return history.day(log, day, last_days.get(day), day in taught and taught[day].has_impressions)

    def days() -> Iterator[Day]:
        with ThreadPoolExecutor(1) as background:
            coming = [background.submit(prepare, day) for day in dates[:1]]
            for following in [*dates[1:], None] if dates else ():
                day = coming.pop().result()
                coming += [background.submit(prepare, following)] if following else []
                yield day

    site = Site(settings, history.catalogue, history.groups(), history.feedback(min([first_scored, *leading])))
    return Player(settings, site, set().union(*people.values()), pace, judge), days()


def _warm(days: Mapping[date, object], settings: Settings) -> date:
    """The live state is as a rebuild on the first of these days would leave it."""
    return min(days) - timedelta(days=settings.stream.replay_days)
