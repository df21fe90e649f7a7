"""Every ranker on KuaiRand, with the time that it takes to score 200 candidates, as a Markdown table.

Accuracy is from one `freshfeed backtest` in a fresh home, with default settings and all networks trained. Time is the
median of the fine rank's scoring, from the matrix of features to the scores, on one thread, the scorers taking turns.
It hardly depends on what was learnt, so its model is from generated samples: two objectives, and every feature in use.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from freshfeed.config import Settings
from freshfeed.config.feed import NETWORKS
from freshfeed.feed.model import model_scores
from freshfeed.feed.plans import HOME, Plans
from freshfeed.models.online import Learner
from freshfeed.models.samples import FACT, Samples
from freshfeed.models.serving import Model
from freshfeed.training.fit import fit
from freshfeed.training.networks import with_networks

FRESHFEED = str(Path(sys.executable).parent / "freshfeed")
IMPORTS = [
    "events log.csv.gz --type impression --map scene=tab --flag click=is_click --flag watch=play_time_ms "
    "--flag like=is_like --flag follow=is_follow --flag comment=is_comment --flag share=is_forward "
    "--flag dislike=is_hate",
    "items video_features_basic_pure.csv --map duration_seconds=video_duration --unit duration_seconds=ms",
    "users user_features_pure.csv.gz",
]
BACKTEST = "backtest --from 2022-05-01 --to 2022-05-09 --lag 60s --json"
FIGURES = {"auc": "AUC", "log_loss": "Log loss", "mean_prediction": "Mean prediction"}
SAMPLES, CANDIDATES, ROUNDS = 10_000, 200, 1000


def accuracy(kuairand: Path) -> dict[str, Any]:
    environment = os.environ | {"FRESHFEED_TRAINING__NETWORKS": json.dumps(NETWORKS)}
    with tempfile.TemporaryDirectory() as home:
        try:
            for line in [*(f"import {each}" for each in IMPORTS), BACKTEST]:
                command = [FRESHFEED, "--home", home, *shlex.split(line)]
                printed = subprocess.check_output(command, cwd=kuairand, env=environment)
        finally:
            subprocess.run([FRESHFEED, "--home", home, "down"], check=False, capture_output=True)
    return dict(json.loads(printed)["feed"]["objectives"]["click"])


def microseconds() -> dict[str, float]:
    training = {"networks": NETWORKS, "network": {"epochs": 1}}
    settings, random = Settings(training=training), np.random.default_rng(0)
    columns, facts = Plans(settings).features.columns, np.zeros(SAMPLES, FACT)
    features = random.integers(100, size=(SAMPLES, len(columns))).astype(np.float32)
    labels = random.integers(100, size=(SAMPLES, 2)) < features[:, :2]
    samples = Samples(columns, ["click", "long_watch"], features, facts, labels, np.ones(labels.shape, np.float32))
    ranker = with_networks(fit(samples, "served", settings)[0], samples, settings.training).passing(NETWORKS)
    model = Model.of(ranker, Learner.starting(ranker, samples).served, columns)
    plans = {
        name: Plans(Settings(training=training, feed={"scorer": name})).plan(HOME, None) for name in ranker.scorers
    }
    times: dict[str, list[float]] = {name: [] for name in plans}
    for first in random.integers(SAMPLES - CANDIDATES, size=ROUNDS):
        candidates = features[first : first + CANDIDATES].copy()
        for name, plan in plans.items():
            start = time.perf_counter()
            model_scores(model, plan, candidates)
            times[name].append(time.perf_counter() - start)
    return {name: 1e6 * median(each) for name, each in times.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds kuairand/")
    parser.add_argument("--only-time", action="store_true", help="skip the backtest, and with it Spark and the data")
    args = parser.parse_args()
    scored, figures = ({}, {}) if args.only_time else (accuracy(args.data / "kuairand"), FIGURES)
    if scored:
        print(f"Clicks on {scored['impressions']:,} impressions, at a rate of {scored['trees']['rate']:.4f}.\n")
    header = ["Scorer", *figures.values(), f"{CANDIDATES} candidates, µs"]
    print(f"| {' | '.join(header)} |\n{'|---' * len(header)}|")
    for name, taken in microseconds().items():
        cells = [f"`{name}`", *(f"{scored[name][figure]:.4f}" for figure in figures), f"{taken:.0f}"]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
