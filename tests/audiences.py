"""Users as a site has them: a few see far more than the rest, and each has a click rate of their own."""

from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from pyspark.sql import functions as F
from scipy import stats

from freshfeed.experiments.statistics import Moments
from freshfeed.frames import utc_day
from freshfeed.lake import ASSIGNMENTS, EVENTS

START = 1_709_251_200  # 2024-03-01


def audience(random, users, lift=0.0):
    """Per metric, each user's numerator and denominator. `lift` raises the true value of every metric by that share."""
    keenness = random.normal(size=users)
    impressions = np.ceil(random.lognormal(2, 1.2, users) * np.exp(0.3 * keenness))
    rate = 0.5 / (1 + np.exp(1.6 - keenness))
    clicks = random.binomial(impressions.astype(int), rate * (1 + lift))
    one = np.ones(users)
    return {
        "ctr": (clicks, impressions),
        "clicks": (clicks, one),
        "watch_seconds": (clicks * random.lognormal(3, 0.7, users), one),
        "conversion": (random.random(users) < 0.4 * rate * (1 + lift), one),
        "next_day_return": (random.random(users) < (0.2 + rate) * (1 + lift), one),
    }


def moments_of(x, y):
    x, y = np.asarray(x, float), np.asarray(y, float)
    (variance_x, covariance), (_, variance_y) = np.cov(x, y) if len(x) > 1 else np.zeros((2, 2))
    counts = len(x), int((x > 0).sum()), int((y > 0).sum())
    return Moments(*counts, *map(float, (x.mean(), y.mean(), variance_x, variance_y, covariance)))


def is_naively_significant(mine, theirs):
    """With each impression as a unit of its own."""
    table = [[clicks.sum(), impressions.sum() - clicks.sum()] for clicks, impressions in (mine, theirs)]
    return stats.chi2_contingency(table).pvalue < 0.05


def event_log(lake, users, seed=0):
    """Store an audience's events: a first visit on one of three days, and for some another on the next."""
    random = np.random.default_rng(seed)
    made, first_day = audience(random, users), random.integers(3, size=users)
    clicks, impressions = made["ctr"]
    kinds = {
        "impression": (impressions, 0),
        "click": (clicks, 0),
        "watch": (clicks, 0),
        "purchase": (made["conversion"][0], 0),
        "search": (made["next_day_return"][0], 1),
    }
    tables = []
    for kind, (counts, days_later) in kinds.items():
        user = np.repeat(np.arange(users), counts.astype(int))
        seconds = START + (first_day[user] + days_later) * 86_400 + random.integers(86_400, size=len(user))
        watched = made["watch_seconds"][0][user] / clicks[user] if kind == "watch" else np.nan
        columns = {"user_id": user, "item_id": np.arange(len(user)), "type": kind, "watch_seconds": watched}
        tables.append(pd.DataFrame(columns | {"time": pd.to_datetime(seconds, unit="s", utc=True)}))
    with TemporaryDirectory() as folder:
        pd.concat(tables).to_parquet(f"{folder}/log.parquet", coerce_timestamps="us", row_group_size=100_000)
        events = lake.spark.read.parquet(f"{folder}/log.parquet")
        return lake.append(EVENTS, events.withColumn("day", utc_day(events["time"])))


def aa_log(lake, users, experiments):
    """Store a log, and imported experiments that each split its users anew and change nothing. Returns their names."""
    event_log(lake, users)
    pairs = lake.spark.range(users).toDF("user_id").crossJoin(lake.spark.range(experiments).toDF("experiment"))
    arm = F.when(F.xxhash64("user_id", "experiment") > 0, "a").otherwise("b")
    lake.append(ASSIGNMENTS, pairs.withColumns({"arm": arm, "time": F.timestamp_seconds(F.lit(START))}))
    return list(map(str, range(experiments)))
