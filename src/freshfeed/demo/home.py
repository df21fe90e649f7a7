"""The demo's home and its settings, which lead to nothing outside that home."""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import orjson
import yaml

from freshfeed.config import Settings, load_settings
from freshfeed.config.feed import BUILT_IN_SOURCES, Overlay, overlaid
from freshfeed.demo import processes
from freshfeed.demo.audience import Audience
from freshfeed.demo.driver import SCENE
from freshfeed.errors import FreshfeedError

MARKER = "made-by-freshfeed-demo"
EXPERIMENT = "popular_or_full"
# What says how to read and rank a log. A section that is not named here, such as a new one, never reaches the demo.
_OWN_SECTIONS = {
    *("feedback", "lists", "vectors", "building", "blocks", "profiles", "popular", "recommend"),
    *("feed", "scenes", "features", "objectives", "index", "pool", "seen", "stream", "data_check", "quality_gate"),
}
_FOREIGN_VARIABLES = ("FRESHFEED_", "MLFLOW_")
# What is trending, filled up by last night's popularity. It keeps the full feed's filters and spacing.
_POPULAR_ONLY: Overlay = {
    "sources": {name: {"quota": 200 if name == "trending" else 0} for name in BUILT_IN_SOURCES},
    "formula": dict.fromkeys(("freshness", "rising", "next", "long_term", "today", "recent"), 0),
    "display": {"fresh_slots": []},
}
_WINDOW = {"window_minutes": 0.25}  # the audience acts at once
_SIMULATED: Overlay = {
    "serve": {"demo": "simulated"},
    "spark": {"memory": "1500m"},
    # Only in the audience's scene, so that a visitor gets the full feed and stays out of the result.
    "scenes": {SCENE: {}},
    "experiments": {
        EXPERIMENT: {
            "scenes": [SCENE],
            "arms": {"popular": {"share": 0.5, "feed": _POPULAR_ONLY}, "full": {"share": 0.5}},
        }
    },
    "stream": {"replay_days": 1},
    "kafka": {"archive_seconds": 30},
    "samples": {"every_seconds": 30, "late_minutes": 1, "grace_seconds": 5},
    "objectives": dict.fromkeys(("click", "positive", "long_watch", "conversion"), _WINDOW),
    "reports": {"every_minutes": 0.4},
    "training": {"every_minutes": 3, "holdout": 0.25, "trees": 50},
    "online": {"pull_seconds": 10, "save_seconds": 60},
    "monitoring": {"every_minutes": 2, "window_minutes": 5},
    "watchdog": {"check_seconds": 10},
}
# Nothing new comes in but a visitor's clicks, and a night that was made of those would replace the log's own.
_OWN_LOG: Overlay = {"serve": {"demo": "own_log"}, "schedule": {"at": None}}


def config_of(home: Path) -> Path:
    return home / "demo.yaml"


def config_values(base: Settings, is_simulated: bool) -> Overlay:
    if is_simulated:
        return _SIMULATED
    own = base.model_dump(mode="json", include=_OWN_SECTIONS, exclude_unset=True)
    for feed in (own.get("feed", {}), *own.get("scenes", {}).values()):
        # The demo's home has none of the user's models, and none of their inputs.
        feed.pop("scorer", None)
        if isinstance(feed.get("ranker"), int):
            del feed["ranker"]
        for name, source in list(feed.get("sources", {}).items()):
            if source.get("kind", getattr(base.feed.sources.get(name), "kind", None)) == "candidates":
                del feed["sources"][name]
    return overlaid(own | {"spark": {"memory": base.spark.memory}}, _OWN_LOG)


@contextmanager
def fresh_home(base: Settings, is_simulated: bool) -> Iterator[Settings]:
    """Inside, this process and all that it starts read the demo's settings, whatever the environment said."""
    home, before = base.home / "demo", dict(os.environ)
    if home.exists() and not (home / MARKER).exists():
        raise FreshfeedError(f"{home} exists, and no demo made it. Choose another --home.")
    try:
        _isolate(base, home)
        if home.exists():
            processes.end_all(home)
            shutil.rmtree(home)
        (home / "tmp").mkdir(parents=True)
        (home / MARKER).touch()
        config_of(home).write_text(yaml.safe_dump(config_values(base, is_simulated), sort_keys=False), "utf-8")
        yield load_settings(config_of(home), home)
    finally:
        os.environ.clear()
        os.environ.update(before)


def _isolate(base: Settings, home: Path) -> None:
    for name in [name for name in os.environ if name.upper().startswith(_FOREIGN_VARIABLES)]:
        del os.environ[name]
    # Secrets stay out of the config file.
    secrets = {"JARS__MIRROR": base.jars.mirror, "SERVE__API_KEY": base.serve.api_key}
    for name, secret in (secrets | {"SERVE__ADMIN_KEY": base.serve.admin_key}).items():
        if secret:
            os.environ[f"FRESHFEED_{name}"] = secret.get_secret_value()
    if base.jars.folder:
        os.environ["FRESHFEED_JARS__FOLDER"] = str(base.jars.folder)


def write_history(audience: Audience, home: Path) -> tuple[Path, Path]:
    """The files of its events and of its items."""
    videos = audience.catalogue.videos.values()
    return _write(home / "events.jsonl", audience.history()), _write(home / "items.jsonl", (v.record() for v in videos))


def _write(path: Path, records: Iterable[dict[str, Any]]) -> Path:
    path.write_bytes(b"\n".join(map(orjson.dumps, records)))
    return path
