"""Experiment reports: how often they are wrong on generated users, and how long one takes."""

import argparse
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np

from freshfeed.batch.experiments import experiment_reports
from freshfeed.batch.session import start_spark
from freshfeed.config import Settings
from freshfeed.experiments.report import METRICS
from freshfeed.experiments.statistics import compare
from freshfeed.lake import EVENTS, Lake

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from audiences import aa_log, audience, is_naively_significant, moments_of

SIZES = [(30, 30), (200, 200), (2000, 2000), (200, 1800), (2000, 18_000)]
PLANTED = [(2000, 2000, 0.1), (10_000, 10_000, 0.1), (500, 4500, 0.2)]


def show(label, counts, runs):
    print(label, *(f"{name} {count / runs:.1%}" for name, count in counts.items()), sep="  ", flush=True)


def errors(runs):
    random = np.random.default_rng(0)
    for mine, theirs, lift in [*((*sizes, 0) for sizes in SIZES), *PLANTED]:
        significant, covered = Counter(), Counter()
        for _ in range(runs):
            arm, control = audience(random, mine, lift), audience(random, theirs)
            for name, metric in METRICS.items():
                result = compare(moments_of(*arm[name]), moments_of(*control[name]), metric.is_yes_or_no, 0.95)
                significant[name] += result.significant
                covered[name] += result.lift.low is not None and result.lift.low < lift < result.lift.high
            significant["ctr per impression"] += is_naively_significant(arm["ctr"], control["ctr"])
        show(f"{mine} against {theirs}, lift {lift:.0%}, significant:", significant, runs)
        if lift:
            show("  covered:", covered, runs)


def through_spark(users, experiments, repeats):
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=home)
        lake = Lake(start_spark(settings), settings)
        names = aa_log(lake, users, experiments)
        print(f"{lake.read(EVENTS).count():,} events of {users:,} users, in {experiments:,} experiments")
        for _ in range(repeats):
            start = time.monotonic()
            reports = experiment_reports(lake, settings, names).values()
            print(f"{time.monotonic() - start:.1f} s", flush=True)
    found = {name: sum(each.arms["b"].metrics[name].significant for each in reports) for name in METRICS}
    show("significant:", found | {"sample ratio": sum(each.sample_ratio.mismatch for each in reports)}, experiments)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=["errors", "spark"])
    parser.add_argument("--runs", type=int, default=4000, help="of `errors`")
    parser.add_argument("--users", type=int, default=400_000)
    parser.add_argument("--experiments", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    errors(given.runs) if given.what == "errors" else through_spark(given.users, given.experiments, given.repeats)
