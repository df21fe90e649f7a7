"""The folder through which a host's loader hands arrays to its workers, and the board that says which are current."""

import itertools
import os
import shutil
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from freshfeed.config import Settings
from freshfeed.feed.query import World
from freshfeed.feed.rules import Edit, Rulebook
from freshfeed.incremental import signals
from freshfeed.lake_format import SEQUENCE
from freshfeed.live import catalogue, hot_lists
from freshfeed.live.hashing import SLOT, Records
from freshfeed.models.columns import Column
from freshfeed.models.ranker import Card, Ranker
from freshfeed.models.serving import Model
from freshfeed.serve.sessions import Sessions
from freshfeed.state.tombstones import Digests
from freshfeed.store import refreshed_list


class Part(IntEnum):
    """Its place on the board holds the number of its current folder; 0 until there is one."""

    CATALOGUE, LISTS, BLOCKS, RULES, SIGNALS, MODELS, COPIES, FORGOTTEN = range(8)


# Further places: whether the loader has caught up, and the offset in `changes` below which it has applied all.
READY, APPLIED, _PLACES = range(len(Part), len(Part) + 3)
DIGESTS = "digests.npy"


class Sharer:
    """The loader's side."""

    def __init__(self, folder: Path) -> None:
        self.board = _open_board(folder, "w+")
        self._folder, self._numbers = folder, itertools.count(1)
        self._current: dict[Part, Draft] = {}

    def draft(self, part: Part) -> "Draft":
        number = next(self._numbers)

        def switch(draft: Draft) -> None:
            self.board[part] = number
            self._current[part] = draft

        return Draft(_folder_of(self._folder, part, number), switch)


class Draft:
    """A part that the loader is writing. It goes on writing to the arrays after it has shared them."""

    def __init__(self, folder: Path, switch: Callable[["Draft"], None]) -> None:
        self.folder, self._switch = folder, switch
        folder.mkdir()
        # Workers that have mapped the files keep them until they let go.
        weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)

    def allocate(self, name: str, dtype: np.dtype, length: int) -> Records:
        return np.memmap(self.folder / name, dtype, "w+", shape=length).view(np.ndarray)

    def settle(self) -> None:
        """Write the arrays out now, or the system would do so a little later, while pages are being served."""
        for path in filter(Path.is_file, self.folder.iterdir()):
            with path.open("rb") as file:
                os.fsync(file.fileno())

    def share(self, **about: Any) -> None:
        (self.folder / "about.json").write_bytes(orjson.dumps(about))
        self._switch(self)


@dataclass(frozen=True, slots=True)
class View:
    """All parts at one moment, so that a request never mixes two versions."""

    world: World
    versions: dict[str, str]
    live_layout: tuple[str, int] | None  # the epoch and the shards of the live lists in Redis
    rules: dict[str, Edit]
    edits: list[Edit]  # the latest, oldest first
    numbers: bytes
    forgotten: Digests


class Viewer:
    """A worker's side."""

    def __init__(self, folder: Path, settings: Settings, columns: Sequence[Column], sessions: Sessions) -> None:
        self.board = _open_board(folder, "r")
        self._folder, self._settings = folder, settings
        self._numbers = self.board[: len(Part)]
        self._openers = _OPENERS | {Part.MODELS: partial(_models, columns=columns, sessions=sessions)}
        self._parts: dict[Part, tuple[int, Any, dict[str, Any]]] = {}
        self._view: View | None = None

    def view(self) -> View:
        """Call once the board says READY."""
        while self._view is None or self._view.numbers != self._numbers.tobytes():
            with suppress(FileNotFoundError):  # replaced meanwhile
                self._view = self._open(self._numbers.copy())
        return self._view

    def _open(self, numbers: Records) -> View:
        for part in Part:
            if self._parts.get(part, [0])[0] != numbers[part]:
                folder = _folder_of(self._folder, part, numbers[part])
                about = orjson.loads((folder / "about.json").read_bytes())
                self._parts[part] = numbers[part], self._openers[part](folder, about), about
        items, (lists, sequences), blocks, (rules, edits, rulebook), live, models, copies, forgotten = (
            self._parts[part][1] for part in Part
        )
        night, stream = self._parts[Part.LISTS][2], self._parts[Part.SIGNALS][2]
        settings = self._settings.with_min_rating(night["min_rating"])
        weights, version = dict(night["weights"]), night["versions"].get("lists", "")
        built = [name for name in weights if name in settings.lists and settings.lists[name].is_built]
        world = World(
            *(settings, items, lists, weights, blocks, rulebook, live[0], live[1], night["held"], models),
            personal_weights=dict(night["personal"]),
            refreshed={name: hot_lists.salt_of(refreshed_list(name, version)) for name in built},
            copies=copies,
            sequences=sequences,
        )
        versions = night["versions"] | self._parts[Part.CATALOGUE][2]["versions"]
        return View(world, versions, stream.get("layout"), rules, edits, numbers.tobytes(), forgotten)


def _open_board(folder: Path, mode: Any) -> Records:
    return np.memmap(folder / "board", np.int64, mode, shape=_PLACES).view(np.ndarray)


def _folder_of(folder: Path, part: Part, number: int) -> Path:
    return folder / f"{part.name.lower()}-{number}"


def _mapped(folder: Path, dtypes: dict[str, Any]) -> dict[str, Records]:
    return {name: np.memmap(folder / name, dtype, "r").view(np.ndarray) for name, dtype in dtypes.items()}


def _rules(folder: Path, about: dict[str, Any]) -> tuple[dict[str, Edit], list[Edit], Rulebook]:
    standing, edits = ([Edit(**each) for each in about[name]] for name in ("standing", "edits"))
    return {edit.rule_id: edit for edit in standing}, edits, Rulebook([edit.rule for edit in standing if edit.rule])


def _lists(folder: Path, about: dict[str, Any]) -> tuple[hot_lists.HotLists, dict[str, dict[str, Records]]]:
    sequences = {
        name: {path.stem: np.load(path, "r").view(np.ndarray) for path in (folder / f"{SEQUENCE}{name}").iterdir()}
        for name in about["sequences"]
    }
    return hot_lists.HotLists(**_mapped(folder, hot_lists.DTYPES), whole=set(about["whole"])), sequences


_OPENERS: dict[Part, Callable[[Path, dict[str, Any]], Any]] = {
    Part.CATALOGUE: lambda folder, about: catalogue.Items(
        _mapped(folder, catalogue.DTYPES), about["orders"], about["is_whole"]
    ),
    Part.LISTS: _lists,
    Part.COPIES: lambda folder, about: _mapped(folder, {"copies": SLOT})["copies"],
    Part.BLOCKS: lambda folder, about: _mapped(folder, {"blocks": SLOT})["blocks"],
    Part.FORGOTTEN: lambda folder, about: Digests(np.load(folder / DIGESTS, "r").view(np.ndarray)),
    Part.RULES: _rules,
    Part.SIGNALS: lambda folder, about: signals.viewed(_mapped(folder, signals.DTYPES), set(about["whole"])),
}


def _models(
    folder: Path, about: dict[str, Any], columns: Sequence[Column], sessions: Sessions
) -> dict[str | int, Model]:
    models = {}
    for each in about["models"]:
        arrays = {name: np.load(folder / file, "r").view(np.ndarray) for name, file in each["files"].items()}
        online = arrays.pop("online")
        models[each["key"]] = Model.of(Ranker(Card(**each["card"]), arrays), online, columns, **each["versions"])
    sessions.adopt(models.values())
    return models
