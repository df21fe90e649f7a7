"""MovieTweetings from August 2013 on: our blend beside most-popular and implicit; the neighbours of unrated films."""

import argparse
import json
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from api_homes import FRESHFEED
from deltalake import DeltaTable
from implicit import als, bpr, nearest_neighbours
from implicit.utils import ParameterWarning
from scipy import sparse
from threadpoolctl import threadpool_limits

from freshfeed.evaluation import user_metrics

TUNED = Path(__file__).parents[1] / "conf" / "movietweetings.yaml"
VALIDATION, TEST, K = "2013-07-01", "2013-08-01", 10
RATINGS, FILMS = ["user_id", "item_id", "rating", "time"], ["item_id", "title", "genres"]
MODELS: dict[str, Callable] = {
    **{
        f"ALS, {size} factors, L2 {l2}": partial(als.AlternatingLeastSquares, size, l2, 10, random_state=0)
        for size, l2 in product((4, 16, 64), (1, 30, 200))
    },
    **{f"BPR, {size} factors": partial(bpr.BayesianPersonalizedRanking, size, random_state=0) for size in (16, 64)},
    **{
        f"{name}, {k} neighbours": partial(getattr(nearest_neighbours, f"{name}Recommender"), k)
        for name, k in product(("Cosine", "TFIDF", "BM25", "ItemItem"), (20, 200))
    },
}


def matrix(rows: pd.DataFrame) -> sparse.csr_matrix:
    users, items = rows.user_id.cat, rows.item_id.cat
    shape = len(users.categories), len(items.categories)
    return sparse.csr_matrix((np.ones(len(rows), np.float32), (users.codes, items.codes)), shape)


def peer(ratings: pd.DataFrame, model: str, days: int, cut: str, end: str) -> tuple[float, pd.DataFrame]:
    """It learns from the last days' positives. Those days' most popular films fill up, so that new users get some."""
    train, test = ratings[ratings.time < cut], ratings[(ratings.time >= cut) & (ratings.time < end)]
    liked = matrix(train[(train.rating >= 7) & (train.time >= pd.Timestamp(cut) - pd.Timedelta(days=days))])
    met, relevant = matrix(train), matrix(test[test.rating >= 7])
    users, fitted = np.flatnonzero(relevant.getnnz(axis=1)), MODELS[model]()
    fitted.fit(liked.astype(np.float64) if "neighbours" in model else liked, show_progress=False)
    known = users[liked.getnnz(axis=1)[users] > 0]
    found = dict(
        zip(known, zip(*fitted.recommend(known, liked[known].astype(np.float64), N=200), strict=True), strict=True)
    )
    popular, lists = np.argsort(-liked.getnnz(axis=0), kind="stable")[:400], []
    for user in users:
        items, scores = found.get(user, (popular[:0], popular[:0]))
        ranked = pd.unique(np.append(items[(items >= 0) & (scores > 0)], popular))
        lists.append(ranked[~np.isin(ranked, met[user].indices)][:K])
    hits = relevant[users[:, None], lists].toarray() > 0
    ids = {
        "user_id": ratings.user_id.cat.categories[users.repeat(K)],
        "item_id": ratings.item_id.cat.categories[np.ravel(lists)],
    }
    return user_metrics(hits, relevant.getnnz(axis=1)[users])["ndcg"].mean(), pd.DataFrame(ids)


def cold_films(ratings: pd.DataFrame, films: pd.DataFrame, home: Path) -> None:
    """Genres go into the vectors, so the second figure, which they do not, says more."""
    lists = (
        DeltaTable(home / "lake" / "lists")
        .to_pyarrow_dataset()
        .to_table()
        .to_pandas()
        .query("list == 'content'")
        .set_index("item_id")["items"]
    )
    cold, liked = films.index.difference(ratings.item_id[ratings.time < TEST]), ratings[ratings.rating >= 7]
    fans = liked.groupby("item_id", observed=True).user_id.agg(set).to_dict()
    genres = films.genres.fillna("").str.split("|").map(set).to_dict()
    pairs = pd.DataFrame([(film, other) for film in cold.intersection(lists.index) for other in lists[film][:K]])
    print(f"{pairs[0].nunique():,} of {len(cold):,} films with no rating yet have neighbours.")
    for title, others in {
        "Their first ten": pairs[1],
        "The same, shuffled": pairs[1].sample(frac=1, random_state=0),
    }.items():
        both = list(zip(pairs[0], others, strict=True))
        genre = np.mean([bool(genres[one] & genres[other]) for one, other in both])
        fan = np.mean([bool(fans.get(one, set()) & fans.get(other, set())) for one, other in both])
        print(f"{title}: {genre:.1%} share a genre, and {fan:.2%} a fan by the log's end")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("../shared/data"), help="holds movietweetings/")
    folder = parser.parse_args().data / "movietweetings"
    files = {"events": (folder / "ratings.dat.gz", RATINGS), "items": (folder / "movies.dat", FILMS)}
    ratings, films = (
        pd.read_csv(file, sep="::", names=names, dtype=str, engine="python") for file, names in files.values()
    )
    ratings = ratings.astype({"user_id": "category", "item_id": "category", "rating": int, "time": int})
    ratings["time"] = pd.to_datetime(ratings.time, unit="s")
    warnings.simplefilter("ignore", ParameterWarning)  # of conversions within implicit
    with threadpool_limits(1, "blas"):
        tried = {each: peer(ratings, *each, VALIDATION, TEST)[0] for each in product(MODELS, (1000, 30, 7))}
        whole, recent = (
            max((each for each in tried if (each[1] == 1000) == is_all), key=tried.get) for is_all in (True, False)
        )
        peers = {each: peer(ratings, *each, TEST, "2014")[1] for each in (whole, recent)}
    with tempfile.TemporaryDirectory() as home:

        def run(*arguments: object) -> str:
            command = [FRESHFEED, "--home", home, *map(str, arguments)]
            return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout

        for kind, (file, names) in files.items():
            run("import", kind, file, "--separator", "::", "--columns", ",".join(names))
        for (title, options), (model, rows) in zip(
            {"default": [], "tuned": ["--config", TUNED]}.items(), peers.items(), strict=True
        ):
            rows.to_csv(other := Path(home, "other.csv"), index=False)
            scores = json.loads(run("evaluate", "--cut", TEST, "--other", other, "--json", *options))
            names = {
                "popular": "Most popular",
                "other": f"implicit's {model[0]}, on {model[1]} days",
                "feed": f"Freshfeed, {title}",
            }
            for key, name in names.items():
                print(
                    f"| {name} | {scores[key]['ndcg']:.4f} | {scores[key]['recall']:.4f} | {scores[key]['users']} |",
                    flush=True,
                )
        Path(home, "config.yaml").write_text("training: {nightly: false}")
        try:
            run("nightly", "--date", "2013-07-31", "--config", Path(home, "config.yaml"))
        finally:
            run("down")
        cold_films(ratings, films.set_index("item_id"), Path(home))


if __name__ == "__main__":
    main()
