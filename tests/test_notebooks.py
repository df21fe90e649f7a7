"""Runs the notebooks in one kernel, so that they share a Spark session and the generated data."""

import hashlib
import os
from base64 import b64decode
from pathlib import Path

import nbformat
import pytest
from jupyter_client import KernelManager
from nbclient import NotebookClient

from freshfeed.errors import FreshfeedError
from freshfeed.notebook import open_workspace
from freshfeed.notebook.sample import CLICK_LIFT, sample_tables

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
CHARTS = (5, 1, 2, 2)
# What each must find in the generated data, checked among its own variables.
FINDINGS = (
    "assert rates.iloc[0] > 1.5 * rates.iloc[-1] and daily.sum()['impression'] == 30_000 and 0.1 < top_tenth < 1",
    "assert table.hit_rate['rp3beta'] > table.hit_rate['most popular'] and table.coverage[list(LISTS)].nunique() == 3",
    "assert table.hit_rate['live, 2 s stale'] > 1.2 * table.hit_rate[['live, 6 h stale', 'nightly only']].max()",
    f"assert 0 < lifts.low['CTR: new'] < {CLICK_LIFT} < lifts.high['CTR: new'] and not report.warnings",
)


@pytest.fixture(scope="module")
def kernel(tmp_path_factory):
    """Its environment names a home and a lake, as a user's may. They are not for generated data."""
    folder, manager = tmp_path_factory.mktemp("notebooks"), KernelManager()
    in_use = {"FRESHFEED_HOME": str(folder / "home"), "FRESHFEED_LAKE__URL": str(folder / "lake")}
    manager.start_kernel(cwd=folder, env=os.environ | in_use)
    yield manager
    manager.shutdown_kernel()
    assert not list(folder.iterdir())


def run(path, kernel, folder, source=None, check=""):
    """Returns its charts, which are also left in the folder to be looked at."""
    notebook = nbformat.read(path, 4)
    first = next(cell for cell in notebook.cells if cell.cell_type == "code")
    assert "\nSOURCE = None" in first.source
    first.source = "%reset -f\n" + first.source.replace("\nSOURCE = None", f"\nSOURCE = {source!r}")
    notebook.cells.append(nbformat.v4.new_code_cell(check))
    client = NotebookClient(notebook, km=kernel, timeout=900)
    try:
        client.execute()
    finally:
        client.kc.stop_channels()
        nbformat.write(notebook, folder / path.name)
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert not [each.text for each in outputs if each.get("name") == "stderr"]
    charts = [b64decode(each.data["image/png"]) for each in outputs if "image/png" in each.get("data", {})]
    for number, chart in enumerate(charts):
        (folder / f"{path.stem}-{number}.png").write_bytes(chart)
    return charts


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_it_is_committed_without_outputs_and_its_links_hold(path):
    for cell in nbformat.read(path, 4).cells:
        assert not cell.get("outputs")
        assert not cell.get("execution_count")
        for link in cell.source.split("](")[1:] if cell.cell_type == "markdown" else ():
            assert (path.parent / link.partition(")")[0]).exists()


@pytest.mark.parametrize("number", range(len(NOTEBOOKS)), ids=[path.stem for path in NOTEBOOKS])
def test_it_runs_on_generated_data(number, kernel, tmp_path):
    assert len(run(NOTEBOOKS[number], kernel, tmp_path, check=FINDINGS[number])) == CHARTS[number]


@pytest.mark.parametrize("source", [{"items": "items.csv"}, {"events": "log.csv", "labels": "labels.csv"}])
def test_files_of_other_kinds_are_refused(source):
    with pytest.raises(FreshfeedError, match="the file of `events`"):
        open_workspace(source)


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    """The least that a user may have: clicks, with no impression, position or catalogue; and who was in which arm."""
    folder, tables = tmp_path_factory.mktemp("files"), sample_tables(seed=1)
    clicks = tables["events"].to_pandas().query("type == 'click'")
    clicks[["user_id", "item_id", "time"]].to_csv(folder / "events.csv", index=False)
    tables["assignments"].to_pandas().replace({"new": "$_{new$"}).to_csv(folder / "assignments.csv", index=False)
    return {name: str(folder / f"{name}.csv") for name in ("events", "assignments")}


@pytest.mark.long
def test_they_run_on_a_bare_log(files, kernel, tmp_path):
    assert len(run(NOTEBOOKS[0], kernel, tmp_path, files["events"], "assert data.label == 'events.csv'")) == 4
    assert len(run(NOTEBOOKS[3], kernel, tmp_path, files, "assert len(lifts) == 2")) == 2


@pytest.mark.long
def test_they_run_on_a_home_and_change_nothing_in_it(files, kernel, home, tmp_path_factory):
    def contents():
        return {path: hashlib.md5(path.read_bytes()).digest() for path in home.path.rglob("*") if path.is_file()}

    for kind, file in files.items():
        home.run("import", kind, file)
    alone = home.json("evaluate", "--cut", "2024-03-05", "--list", "itemcf")["feed"]["ndcg"]
    checks = (
        "list(daily) == ['click']",
        f"abs(table.ndcg['itemcf'] - {alone}) < 1e-9",
        "len(runs) == 3",
        "len(lifts) == 2",
    )
    before, folder = contents(), tmp_path_factory.mktemp("charts")
    for path, check in zip(NOTEBOOKS, checks, strict=True):
        run(path, kernel, folder, str(home.path), f"assert data.events.count() < 10_000 and {check}")
    assert contents() == before
