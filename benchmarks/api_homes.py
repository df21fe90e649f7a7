"""The two homes that the API is measured on, built with the commands that users run."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from globo import CLICKS

from freshfeed.synthetic import planted_log

FRESHFEED = str(Path(sys.executable).parent / "freshfeed")
ITEMS, CATEGORIES, TAGS, AUTHORS, WORDS = 1_000_000, 200, 50_000, 100_000, 30_000


def build(name: str, home: Path, data: Path) -> None:
    if (home / "lake" / "published").exists():
        return
    home.mkdir(parents=True, exist_ok=True)
    if name == "globo":
        imports = [["events", data / "globo" / "clicks", *CLICKS], ["items", data / "globo" / "articles.csv"]]
    else:
        imports = _generate(home)
    for command in [*(["import", *each] for each in imports), ["nightly"]]:
        subprocess.run([FRESHFEED, "--home", home, *command], check=True, stdout=sys.stderr)


def _generate(folder: Path) -> list[list]:
    """A million items with a title, a category, four tags, an author and two attributes; three million clicks."""
    random, now = np.random.default_rng(0), int(time.time())
    log = planted_log(events=3_000_000, users=200_000, items=ITEMS, topics=CATEGORIES)

    def names(prefix: str, numbers: np.ndarray) -> pa.Array:
        return pc.binary_join_element_wise(prefix, pa.array(numbers).cast(pa.string()), "")

    def skewed(prefix: str, distinct: int, each: int) -> pa.Array:
        numbers = (distinct * random.random(ITEMS * each) ** 3).astype(int)
        return pa.ListArray.from_arrays(np.arange(ITEMS + 1, dtype=np.int32) * each, names(prefix, numbers))

    tables = {
        "events": {
            "user_id": names("u", log.users),
            "item_id": names("v", log.items),
            "type": pa.repeat("click", len(log.users)),
            "time": now - 86_400 - random.integers(14 * 86_400, size=len(log.users)),
        },
        "items": {
            "item_id": names("v", np.arange(ITEMS)),
            "title": pc.binary_join(skewed("word", WORDS, 6), " "),
            "categories": names("category ", np.arange(ITEMS) % CATEGORIES),
            "tags": pc.binary_join(skewed("tag", TAGS, 4), "|"),
            "author_id": names("author", random.integers(AUTHORS, size=ITEMS)),
            "published_at": now - random.integers(365 * 86_400, size=ITEMS),
            "language": names("l", random.integers(10, size=ITEMS)),
            "age_rating": random.choice([0, 12, 16, 18], size=ITEMS),
        },
    }
    for kind, columns in tables.items():
        pq.write_table(pa.table(columns), folder / f"{kind}.parquet")
    return [[kind, folder / f"{kind}.parquet"] for kind in tables]
