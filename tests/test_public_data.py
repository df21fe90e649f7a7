"""Each public set loads as it is, by the options that docs/importing.md gives."""

import shlex
from pathlib import Path

import pytest

COMMANDS = [
    shlex.split(line)[1:]
    for line in (Path(__file__).parents[1] / "docs/importing.md").read_text().replace("\\\n", "").splitlines()
    if line.startswith("freshfeed import") and " data/" in line
]
ROWS = {
    "globo/clicks": 2_430_485,
    "globo/articles.csv": 7_732,
    "kuairand/log.csv.gz": 228_329,
    "kuairand/video_features_basic_pure.csv": 7_583,
    "kuairand/user_features_pure.csv.gz": 27_285,
    "movietweetings/ratings.dat.gz": 100_000,
    "movietweetings/movies.dat": 10_506,
    "gowalla/train.csv.gz": 810_128,
}


@pytest.mark.parametrize(("file", "rows"), ROWS.items())
def test_loads_with_no_rejects(home, data, file, rows):
    [(command, kind, _, *options)] = [each for each in COMMANDS if each[2] == f"data/{file}"]
    summary = home.json(command, kind, data / file, *options, "--dry-run")
    assert (summary["rows"], summary["rejected"]) == (rows, 0)
