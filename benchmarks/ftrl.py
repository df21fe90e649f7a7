"""Time one pass of our FTRL against Vowpal Wabbit's `--ftrl`, and print a Markdown table.

Both learn from the same slots and values in the same order, with the same alpha, beta, L1, L2 and bits. Features are
hashed beforehand, so neither side's time has any hashing. The loss is progressive: a row is scored before it is learnt.

Ours: the wall time of allocating the weights and one call of `ftrl.learn` on arrays in memory, once it is compiled.
VW: its native driver reading its binary cache, with no Python per row. Start-up, the allocation of its weights and the
writing of the cache are not timed. It decodes the cache in a second thread, so it has two times: the wall time, and the
CPU time of its learning thread alone, which is shorter. The last column compares our wall time with that shorter one.
"""

# mypy: disable-error-code="import-untyped"

import argparse
import math
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

import duckdb
import numpy as np
import pylibvw
from vowpalwabbit import Workspace

from freshfeed.models import ftrl
from freshfeed.models.forest import Floats, Slots
from freshfeed.models.metrics import total_loss
from freshfeed.models.ranker import chances

BITS, RATES = 20, ftrl.Rates(alpha=0.1, beta=1, l1=0.1, l2=1)
KUAIRAND = Path("kuairand/log.csv.gz")
KUAIRAND_FIELDS = ["'bias'", "user_id", "video_id", "tab", "user_id, tab", "video_id, tab"]
SETS = ["kuairand", "generated"]


class Log(NamedTuple):
    values: Floats  # per field
    examples: ftrl.Examples

    @classmethod
    def of(cls, values: Floats, slots: Slots, labels: np.ndarray) -> "Log":
        ones = np.ones(len(labels), np.float32)
        return cls(values, ftrl.Examples(np.ascontiguousarray(slots, np.uint32), 0 * ones, labels * ones, ones))


class Run(NamedTuple):
    loss: float
    wall_seconds: float
    thread_seconds: float


def kuairand(file: Path) -> Log:
    """Of the rows that repeat a key, one is kept, with a click if any has one."""
    keys = "time_ms, user_id, video_id"
    rows = duckdb.read_csv(str(file)).aggregate(f"{keys}, min(tab) AS tab, max(is_click) AS is_click", keys).order(keys)
    fields = [f"hash(concat_ws(':', {at}, {each})) % {2**BITS}" for at, each in enumerate(KUAIRAND_FIELDS)]
    labels, *slots = rows.select(", ".join(["is_click", *fields])).fetchnumpy().values()
    return Log.of(np.ones(len(slots), np.float32), np.column_stack(slots), np.asarray(labels) > 0)


def generated(rows: int = 100_000, trees: int = 200, leaves: int = 64, ids: int = 12) -> Log:
    """A ranker's fields: a leaf of each tree, a bias, and ids with a long tail. Labels follow planted weights."""
    random, bias = np.random.default_rng(0), trees * leaves
    of_trees = np.arange(trees) * leaves + (leaves * random.random((rows, trees)) ** 2).astype(int)
    ranks = (10**6) ** random.random((rows, ids))
    of_ids = random.integers(bias + 1, 2**BITS, (10**6, ids))[ranks.astype(int), np.arange(ids)]
    slots = np.column_stack([of_trees, np.full(rows, bias), of_ids])
    values = np.repeat([1 / math.sqrt(trees), 1], [trees, 1 + ids]).astype(np.float32)
    margins = random.normal(0, 0.5, 2**BITS)[slots] @ values - 2
    return Log.of(values, slots, random.random(rows) < chances(margins))


def ours(log: Log) -> Run:
    wall, thread = time.perf_counter(), time.thread_time()
    margins = ftrl.learn(np.zeros(2**BITS, ftrl.STATE), log.values, log.examples, RATES)
    seconds = time.perf_counter() - wall, time.thread_time() - thread
    return Run(total_loss(margins, log.examples.labels, log.examples.weights) / len(margins), *seconds)


def workspace(cache: Path, *more: str) -> Workspace:
    options = f"--ftrl --ftrl_alpha {RATES.alpha} --ftrl_beta {RATES.beta} --l1 {RATES.l1} --l2 {RATES.l2} -b {BITS}"
    options += " --loss_function logistic --noconstant --no_stdin --quiet"
    return Workspace(arg_list=[*options.split(), "--cache_file", str(cache), *more])


def write_cache(log: Log, cache: Path) -> None:
    """VW takes a feature whose name is a number as that slot."""
    text, line = cache.with_suffix(".txt"), " ".join(["%d |", *[f"%d:{value:.8g}" for value in log.values]]) + "\n"
    with text.open("w") as file:
        for label, slots in zip(log.examples.labels, log.examples.slots, strict=True):
            file.write(line % (1 if label else -1, *slots.tolist()))
    workspace(cache, "--data", str(text)).finish()


def with_vw(log: Log, cache: Path) -> Run:
    with workspace(cache) as learner:
        wall, thread = time.perf_counter(), time.thread_time()
        pylibvw.vw.run_parser(learner)
        seconds = time.perf_counter() - wall, time.thread_time() - thread
        assert learner.get_weighted_examples() == len(log.examples.labels)
        return Run(learner.get_sum_loss() / len(log.examples.labels), *seconds)


def median_runs(log: Log, runs: int) -> list[Run]:
    """Ours and VW's. They take turns, after one turn each that warms the code and the file."""
    with TemporaryDirectory() as folder:
        write_cache(log, cache := Path(folder) / "log.cache")
        turns = [(ours(log), with_vw(log, cache)) for _ in range(1 + runs)][1:]
    return [Run(*map(median, zip(*own, strict=True))) for own in zip(*turns, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds kuairand/")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--runs", type=int, default=7, help="the table shows the median")
    args = parser.parse_args()
    header = ["Set", "Rows", "Fields", "Our log loss", "VW's", "Our rows/s", "VW's", "VW's learning thread", "Lead"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name in args.sets:
        if name == "kuairand" and not (args.data / KUAIRAND).is_file():
            print(f"Skipping {name}: {args.data / KUAIRAND} is not a file; see --data.", file=sys.stderr)
            continue
        log = kuairand(args.data / KUAIRAND) if name == "kuairand" else generated()
        (own, peer), (rows, fields) = median_runs(log, args.runs), log.examples.slots.shape
        rates = " | ".join(f"{rows / each:,.0f}" for each in (own.wall_seconds, peer.wall_seconds, peer.thread_seconds))
        lead = peer.thread_seconds / own.wall_seconds
        print(
            f"| {name} | {rows:,} | {fields} | {own.loss:.6f} | {peer.loss:.6f} | {rates} | {lead:.1f}x |", flush=True
        )


if __name__ == "__main__":
    main()
