"""Time exact cosine top-100 item lists against implicit, similaripy and sparse_dot_topn, and print a Markdown table.

Everyone starts from the same binary user-by-item CSR matrix, and pays for their own norms and transposition. The peers
return the anchor among its neighbours, so they are asked for one more. Only ours must also sort each list.
"""

# mypy: disable-error-code="import-untyped"

import argparse
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import duckdb
import numpy as np
import similaripy
from implicit.nearest_neighbours import all_pairs_knn
from numpy.typing import NDArray
from scipy.sparse import csr_matrix
from sparse_dot_topn import sp_matmul_topn

from freshfeed.similarity.kernel import top_k, transpose
from freshfeed.similarity.rows import Floats, Rows
from freshfeed.synthetic import planted_log

K = 100
RANGES_PER_THREAD = 4  # anchors differ widely in cost, so spare ranges keep every thread busy
FILES = {
    "gowalla": ("train.csv.gz", "user_id", "item_id"),
    "globo": ("clicks/*.csv.gz", "user_id", "click_article_id"),
}
SETS = [*FILES, "generated"]


def ours(seen: csr_matrix, threads: int) -> list[Rows]:
    items = seen.shape[1]
    items_of = Rows(seen.indptr.astype(np.int64), seen.indices.view(np.uint32), seen.data)
    users_of = transpose(items_of, items)
    norm = np.sqrt(users_of.lengths.clip(1), dtype=np.float32)
    lists = partial(top_k, users_of, items_of, norm, norm, k=K)
    shares = np.linspace(0, seen.nnz, threads * RANGES_PER_THREAD, endpoint=False)
    cuts = [*np.searchsorted(users_of.offsets, shares).tolist(), items]
    with ThreadPoolExecutor(threads) as pool:
        return list(pool.map(lambda start, stop: lists(start=start, stop=stop), cuts, cuts[1:]))


def unit_columns(seen: csr_matrix, dtype: type[np.floating]) -> csr_matrix:
    scale = np.bincount(seen.indices).clip(1).astype(dtype) ** -0.5
    return csr_matrix((scale[seen.indices], seen.indices, seen.indptr), shape=seen.shape)


def with_implicit(seen: csr_matrix, threads: int) -> Any:
    """What `CosineRecommender.fit` computes, without its format conversions. It takes only float64."""
    return all_pairs_knn(unit_columns(seen, np.float64), K + 1, num_threads=threads, show_progress=False)


def with_similaripy(seen: csr_matrix, threads: int) -> Any:
    unit = unit_columns(seen, np.float32)
    return similaripy.dot_product(unit.T, unit, k=K + 1, num_threads=threads, verbose=False)


def with_sparse_dot_topn(seen: csr_matrix, threads: int) -> Any:
    unit = unit_columns(seen, np.float32)
    return sp_matmul_topn(unit.T.tocsr(), unit, top_n=K + 1, n_threads=threads)


PEERS = {"implicit": with_implicit, "similaripy": with_similaripy, "sparse_dot_topn": with_sparse_dot_topn}
RUNNERS: dict[str, Callable[[csr_matrix, int], Any]] = {"Freshfeed": ours, **PEERS}


def score_table(lengths: NDArray[np.integer], scores: Floats) -> Floats:
    """Each anchor's best K scores in order, padded with zeros. Ids are left out, as libraries break ties their way."""
    table = np.zeros((len(lengths), K + 1), np.float32)
    table[np.arange(K + 1) < lengths[:, None]] = scores
    return np.sort(table)[:, 1:]


def check_scores(seen: csr_matrix, threads: int) -> None:
    """Raise unless every peer finds our scores. This also warms the compiled code."""
    expected = np.vstack([score_table(part.lengths, part.values) for part in ours(seen, threads)])
    for name, peer in PEERS.items():
        found = peer(seen, threads).tocsr()
        found.setdiag(0)
        found.eliminate_zeros()
        # The peers add up rounded fractions where we add whole numbers, so long sums differ in the last digits.
        np.testing.assert_allclose(score_table(np.diff(found.indptr), found.data), expected, rtol=1e-3, err_msg=name)


def median_seconds(seen: csr_matrix, threads: int, runs: int) -> dict[str, float]:
    seconds = defaultdict(list)
    for _ in range(runs):
        for name, runner in RUNNERS.items():
            copy = seen.copy()
            began = time.perf_counter()
            runner(copy, threads)
            seconds[name].append(time.perf_counter() - began)
    return {name: median(times) for name, times in seconds.items()}


def load(name: str, data: Path) -> csr_matrix:
    """The distinct pairs of a set, with users and items numbered in the order of their ids."""
    if name in FILES:
        pattern, user, item = FILES[name]
        log = duckdb.read_csv(str(data / name / pattern)).select(user, item).fetchnumpy()
        users, items = np.asarray(log[user]), np.asarray(log[item])
    else:
        users, items, _ = planted_log(events=10_600_000, users=500_000, items=200_000, topics=200)
    rows, columns = (np.unique(ids, return_inverse=True)[1] for ids in (users, items))
    return csr_matrix((np.ones(len(rows), bool), (rows, columns))).astype(np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds gowalla/ and globo/")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=SETS)
    parser.add_argument("--threads", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--runs", type=int, default=3, help="the table shows the median")
    args = parser.parse_args()
    header = ["Set", "Pairs", "Threads", *RUNNERS, "Fastest peer / ours"]
    print("|", " | ".join(header), "|\n" + "|---" * len(header) + "|")
    for name in args.sets:
        if name in FILES and not (args.data / name).is_dir():
            print(f"Skipping {name}: {args.data / name} is not a folder; see --data.", file=sys.stderr)
            continue
        seen = load(name, args.data)
        check_scores(seen, max(args.threads))
        for threads in args.threads:
            seconds = median_seconds(seen, threads, args.runs)
            lead = min(seconds[peer] for peer in PEERS) / seconds["Freshfeed"]
            times = " | ".join(f"{taken:.3f} s" for taken in seconds.values())
            print(f"| {name} | {seen.nnz:,} | {threads} | {times} | {lead:.1f}x |", flush=True)


if __name__ == "__main__":
    main()
