import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from serving import Api

from freshfeed.config import Settings, load_settings
from freshfeed.feed.plans import Plans

ROOT = Path(__file__).parents[1]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


def test_the_python_examples_run(home, monkeypatch):
    monkeypatch.setenv("FRESHFEED_HOME", str(home.path))
    examples = blocks("python.md", "python")
    assert len(examples) == 3
    exec("\n".join(examples), {})


def test_the_input_example_reads_its_tables(home, spark):
    home.config.write_text(blocks("importing.md", "yaml")[0])
    tables = {
        "analytics.player_events": """named_struct('id', 1, 'device', 'tv') AS user, '2024-03-01' AS dt,
            named_struct('video', named_struct('id', 2), 'position_ms', 9000, 'liked', true) AS payload,
            '2024-03-01 10:00:00' AS happened_at, false AS is_bot""",
        "cms.videos": "2 AS id, 'Two' AS title, array('Drama') AS genres, false AS deleted",
    }
    for name, columns in tables.items():
        spark.sql(f"CREATE DATABASE {name.split('.')[0]}")
        spark.sql(f"SELECT {columns}").write.saveAsTable(name)
    assert home.json("import", "events", "--input", "plays")["stored"] == 2
    assert home.json("import", "items", "--input", "catalogue")["stored"] == 1


@pytest.mark.parametrize("path", sorted((ROOT / "conf").glob("*.yaml")), ids=lambda path: path.name)
def test_a_shipped_config_loads(path):
    settings = load_settings(path)
    assert settings != load_settings()
    assert Plans(settings).source_names


def test_the_config_reference_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"], text=True)
    assert printed == (ROOT / "docs/configuration.md").read_text()


@pytest.mark.parametrize("example", blocks("feed.md", "yaml"), ids=["sources", "filters", "experiments"])
def test_the_feed_examples_pass_the_checks_at_start(example, tmp_path):
    (tmp_path / "config.yaml").write_text(example)
    settings = load_settings(tmp_path / "config.yaml")
    scene = next(iter(settings.scenes), "home")
    assert Plans(settings).plan(scene, None, "rising" if settings.experiments else None) != Plans(Settings()).plan(
        scene, None
    )


@pytest.mark.parametrize("example", [*blocks("features.md", "yaml"), *blocks("learning.md", "yaml")], ids=range(4))
def test_the_learning_examples_pass_the_checks_at_start(example, tmp_path):
    (tmp_path / "config.yaml").write_text(example)
    plans = Plans(settings := load_settings(tmp_path / "config.yaml"))
    assert set(settings.features) <= set(plans.features.names)
    assert plans.rankers == ({"champion", "formula", 12} if settings.experiments else {"champion"})


@pytest.mark.parametrize("example", [*blocks("lists.md", "yaml"), *blocks("vectors.md", "yaml")], ids=range(2))
def test_the_list_examples_pass_the_checks_at_start(example, tmp_path):
    (tmp_path / "config.yaml").write_text(example)
    assert Plans(load_settings(tmp_path / "config.yaml")).names("lists") - Plans(Settings()).names("lists")


def test_the_table_of_features_is_current():
    table = (ROOT / "docs/features.md").read_text().split("| Of |")[1]
    listed = {name for line in table.splitlines()[2:] for name in re.findall(r"`(\w+)`", "".join(line.split("|")[2:3]))}
    names = {name for name in Plans(Settings()).features.names if not name.startswith("from_")}
    assert listed | {"share_2", "share_3", "growth_2"} == names | {"from_SOURCE"}


def test_the_table_of_sources_is_current():
    rows = re.findall(
        r"^\| (`.*`) \| .* \| ([\d, ]+) \| ", (ROOT / "docs/feed.md").read_text().split("### ")[0], re.MULTILINE
    )
    listed = [
        pair
        for names, quotas in rows
        for pair in zip(re.findall(r"\w+", names), map(int, quotas.split(",")), strict=True)
    ]
    assert listed == [(name, source.quota) for name, source in Settings().feed.sources.items()]


def run_against(api, script):
    script = script.replace("localhost:8000", api.url)
    return subprocess.check_output(["bash", "-ec", script], text=True, env=os.environ | {"no_proxy": "*"})


def test_the_quick_start_ends_in_a_feed_that_follows_a_click(home, monkeypatch):
    log, items = blocks("quick-start.md", "csv")
    # Odd and even users keep to their own half of the items.
    clicks = [(user, 2 * ((user + 3 * day) % 10) + user % 2, day) for user in range(2, 60) for day in range(22, 28)]
    home.write("log.csv", log + "".join(f"u{user},v{item},click,2024-03-{day}\n" for user, item, day in clicks))
    home.write("items.csv", items)
    monkeypatch.chdir(home.folder)
    *commands, requests = blocks("quick-start.md", "sh")
    printed = {line.split()[1]: home.run(*shlex.split(line)[1:]).out for line in "".join(commands).splitlines()}
    assert "Sourdough in a day" in printed["recommend"]  # as the reason
    assert "popular" in printed["evaluate"]
    with Api(home) as api:
        first, receipt, second = map(json.loads, run_against(api, requests).splitlines())
    assert (first["fallback"], receipt["accepted"], second["fallback"]) == (True, 1, False)
    assert "v17" in {item["because"] for item in second["items"]}


def test_the_api_example_gives_its_answer_and_the_reference_is_current(home):
    with Api(home) as api:
        printed = run_against(api, blocks("api.md", "sh")[0])
        description = api.client.get("/openapi.json").text
    script = [sys.executable, ROOT / "scripts/api_reference.py"]
    assert subprocess.check_output(script, input=description, text=True) == (ROOT / "docs/api-reference.md").read_text()
    answer, shown = json.loads(printed[printed.index('{"request_id"') :]), json.loads(blocks("api.md", "json")[0])
    assert answer.keys() == shown.keys()
    assert answer["items"] == [shown["items"][0] | {"score": pytest.approx(shown["items"][0]["score"], abs=0.05)}]
