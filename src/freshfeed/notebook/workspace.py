"""Opening data to look at. All that is written goes to a temporary folder, which ends with the process."""

import atexit
import shutil
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import date
from functools import cache, cached_property
from pathlib import Path

from pyspark.sql import DataFrame, SparkSession

from freshfeed.batch.exclusions import read_log
from freshfeed.batch.importing import Importer
from freshfeed.batch.night import events_per_day, last_real_day
from freshfeed.batch.session import start_spark
from freshfeed.config import Settings, load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.events import KINDS
from freshfeed.ingest.files import stage
from freshfeed.ingest.options import FileOptions
from freshfeed.ingest.records import keyed
from freshfeed.lake import ASSIGNMENTS, EVENTS, ITEMS, Lake
from freshfeed.notebook.sample import sample_tables

Place = str | Path
_IMPORTED = ("events", "items", "users", "assignments")


@dataclass(frozen=True)
class Workspace:
    spark: SparkSession
    settings: Settings
    lake: Lake
    label: str  # says whose data this is, for a chart's title

    @property
    def events(self) -> DataFrame:
        return read_log(self.lake)

    @property
    def items(self) -> DataFrame:
        return self.lake.read(ITEMS)

    @cached_property
    def last_day(self) -> date:
        """Of real traffic, as `nightly` finds it."""
        if not (counts := events_per_day(self.events)):
            raise FreshfeedError(f"The lake {self.settings.lake_url} has no events.")
        return last_real_day(counts)


def open_workspace(
    source: Place | Mapping[str, Place | tuple[Place, FileOptions]] | None = None,
) -> Workspace:
    """`source` is a home, a config file, a file or folder of events, or files by kind. None: generated data."""
    if source is None:
        return _generated()
    if isinstance(source, Mapping):
        return _imported(source)
    path = Path(source).expanduser()
    if path.suffix in (".yaml", ".yml"):
        return _of_lake(settings := load_settings(path), settings.lake_url, path.name)
    if (path / "lake").is_dir():
        return _of_lake(load_settings(), str(path / "lake"), path.name)
    return _imported({"events": path})


def _of_lake(settings: Settings, url: str, label: str) -> Workspace:
    lake = settings.lake.model_copy(update={"url": url})
    return _opened(settings.model_copy(update={"home": _temporary_home(), "lake": lake}), label)


def _imported(files: Mapping[str, Place | tuple[Place, FileOptions]]) -> Workspace:
    if "events" not in files or files.keys() - set(_IMPORTED):
        raise FreshfeedError(f"Give the file of `events`, and optionally those of {', '.join(_IMPORTED[1:])}.")
    given = {name: each if isinstance(each, tuple) else (each, FileOptions()) for name, each in files.items()}
    workspace = _opened(_apart(), Path(given["events"][0]).name)
    importer, types = Importer(workspace.spark, workspace.settings), workspace.settings.feedback.weights
    for name, (path, options) in given.items():
        with tempfile.TemporaryDirectory(prefix="freshfeed-") as folder:
            staged = stage([Path(path).expanduser()], KINDS[name], options, types, Path(folder))
            summary = importer.files(staged, KINDS[name])
        print(f"Read {summary.rows:,} rows of {name}, and rejected {summary.rejected:,}.")
    return workspace


@cache
def _generated() -> Workspace:
    workspace = _opened(_apart(), "generated data", brief=True)
    frames = {name: workspace.spark.createDataFrame(table) for name, table in sample_tables().items()}
    for table in (EVENTS, ITEMS, ASSIGNMENTS):
        workspace.lake.append(table, keyed(frames[table.name]) if table is EVENTS else frames[table.name].coalesce(1))
    return workspace


def _apart() -> Settings:
    """The environment may name a lake and servers that are in use, which nothing here may write to."""
    defaults = {name: Settings.model_fields[name].default for name in ("lake", "redis", "kafka", "inputs")}
    settings = load_settings(home=_temporary_home())
    spark = settings.spark.model_copy(update={"master": "local[*]"})  # the folder is on this machine
    return settings.model_copy(update=defaults | {"spark": spark})


def _opened(settings: Settings, label: str, brief: bool = False) -> Workspace:
    spark = SparkSession.getActiveSession() or start_spark(settings, brief)
    return Workspace(spark, settings, Lake(spark, settings), label)


def _temporary_home() -> Path:
    folder = tempfile.mkdtemp(prefix="freshfeed-notebook-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return Path(folder)
