import re
import subprocess
import sys
from pathlib import Path

import pytest

from freshfeed.config import load_settings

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
    assert load_settings(path).lists != load_settings().lists


def test_the_config_reference_is_current():
    printed = subprocess.check_output([sys.executable, ROOT / "scripts/config_reference.py"], text=True)
    assert printed == (ROOT / "docs/configuration.md").read_text()
