"""What holds for every page of the docs, and needs no server."""

import re
import shlex
from pathlib import Path

import pytest
import typer

from freshfeed.cli import app
from freshfeed.config import load_settings
from freshfeed.feed.plans import Plans

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
pytestmark = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"
    assert page.name == "README.md" or f"(docs/{page.name})" in PAGES[0].read_text()


def test_commands_and_their_options_exist(page):
    commands = typer.main.get_command(app).commands
    scripts = "\n".join(blocks(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"^freshfeed (.*)", scripts, re.MULTILINE) + re.findall(r"`freshfeed (.*?)`", prose(page)):
        name, *words = shlex.split(re.sub(r"--(home|config) \S+", "", line), comments=True)
        known = {option for each in commands[name].params for option in (*each.opts, *each.secondary_opts)}
        assert set(re.findall(r"(?<![^ \[])--?[a-z][a-z-]*", " ".join(words))) <= known, line


def test_named_files_exist(page):
    folders = "jobs|streaming|conf|scripts|benchmarks|notebooks|airflow_dags|tests"
    for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w-]+\.\w+", page.read_text()):
        assert (ROOT / path).exists(), path


def test_config_examples_pass_the_checks_at_start(page, tmp_path):
    for example in blocks(page, "yaml"):
        (tmp_path / "config.yaml").write_text(example)
        settings = load_settings(tmp_path / "config.yaml")
        assert settings != load_settings()
        assert Plans(settings).source_names
