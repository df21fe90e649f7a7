"""`tune`: the lists' settings by `evaluate`'s measure, then the feed's source weights by the backtest's."""

from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from functools import reduce
from typing import Any

from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from freshfeed.backtest.run import backtest
from freshfeed.backtest.weights import Requests
from freshfeed.batch.evaluate import Prepared, split_lake
from freshfeed.batch.tuning import ListTrials, Search, Values, search
from freshfeed.config import ItemList, Popular, Recommend, Settings
from freshfeed.config.feed import overlaid
from freshfeed.errors import FreshfeedError, Say

_HELD_OUT, _LEAST_CASES = 0.1, 20
_REQUESTS, _FEED_DAYS = 6000, 3
_NEVER = datetime(9000, 1, 1, tzinfo=UTC)


def tune(
    spark: SparkSession,
    settings: Settings,
    *,
    train: DataFrame | None = None,
    cut: datetime | None = None,
    until: datetime | None = None,
    k: int = 10,
    trials: int = 60,
    with_feed: bool = True,
    say: Say = print,
) -> dict[str, Any]:
    """Returns the `config` that won, as keys to lay over the present one, and a report on the `lists` and the `feed`.

    It reads `train`, or else the imported log, and nothing from `until` on.
    """
    given = {"train": train} if train is not None else split_lake(spark, settings, until or _NEVER)
    events = given.pop("train").where(F.col("time") < until if until else F.lit(True))
    given.pop("test", None)
    cut = cut or _late_cut(events)
    if cut:
        is_held_out = F.col("time") >= cut
    else:
        is_held_out = F.pmod(F.xxhash64(F.lit("tune"), "user_id", "item_id"), F.lit(1000)) < 1000 * _HELD_OUT
    say(f"Validating on {f'the events from {cut:%Y-%m-%d %H:%M} on' if cut else 'a random tenth of the pairs'}")
    later = events.where(is_held_out)
    lists = ListTrials(Prepared.of(events.where(~is_held_out), later, settings, **given), k)
    if lists.users < _LEAST_CASES:
        raise FreshfeedError(f"Only {lists.users} users have a new positive to validate on. Give an earlier --cut.")
    say(f"Trying {trials} settings of the lists on {lists.users:,} users")
    found = search(lists.start, lists.ranges, lists.ndcg, trials)
    found = found._replace(values=lists.scored(found.values))
    report = {"lists": _told(found, lists.alone(lists.start | found.values))}
    # A config's `lists` replaces the default ones, so all are written.
    whole = {
        name: each.model_dump(exclude_defaults=True) | {"method": each.method} for name, each in settings.lists.items()
    }
    config = overlaid({"lists": whole}, nested(found.values))
    if with_feed and cut and train is None:
        end = min(cut + timedelta(days=_FEED_DAYS), until or _NEVER)
        positives = later.where((F.col("time") < end) & (F.col("type") != "impression")).count()
        tuned = _with_formula(settings, config)
        requests = Requests(tuned, k)
        share = min(1, _REQUESTS / max(positives, 1))
        scores = backtest(spark, tuned, cut, end, sample=share, k=k, on_request=requests.add, say=say)
        if (start := requests.weights) and scores["feed"]["requests"] >= _LEAST_CASES:
            found = search(start, dict.fromkeys(start, (-0.2, 2.0)), requests.ndcg, 4 * trials)
            report["feed"], config = _told(found, scores["feed"]["sources"]), overlaid(config, nested(found.values))
    return {"config": config, **report}


def nested(values: Values) -> dict[str, Any]:
    trees = [
        reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), value) for path, value in values.items()
    ]
    return reduce(overlaid, trees, {})


def _with_formula(settings: Settings, config: Mapping[str, Any]) -> Settings:
    """With `config` laid over; and with no scene or arm, since each would rank by weights of its own."""
    values = overlaid(settings.model_dump(include={"lists", "recommend", "popular"}), dict(config))
    sections = {
        "lists": {name: ItemList(**each) for name, each in values["lists"].items()},
        "recommend": Recommend(**values["recommend"]),
        "popular": Popular(**values["popular"]),
        "feed": settings.feed.model_copy(update={"ranker": "formula"}),
    }
    return settings.model_copy(update=sections | {"scenes": {}, "experiments": {}})


def _late_cut(events: DataFrame) -> datetime | None:
    """Before the last tenth of the events. None if the log has no times."""
    seconds = events.select(F.unix_seconds("time").alias("seconds"))
    if not (found := seconds.approxQuantile("seconds", [0.0, 1 - _HELD_OUT], 0.001)):
        raise FreshfeedError("There are no events. Import some with `freshfeed import events FILE`, or give --train.")
    return datetime.fromtimestamp(found[1], UTC) if found[0] < found[1] else None


def _told(found: Search, sources: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "ndcg_before": found.before,
        "ndcg": found.after,
        "cases": found.cases,
        "changed": found.values,
        "sources": sources,
    }
