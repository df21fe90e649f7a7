"""The loader's keeper of the models: the champion and pinned versions from the lake, and online weights from Redis."""

import logging
import time
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import redis

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.feed.plans import Plans
from freshfeed.models.files import read_served, read_snapshot
from freshfeed.models.forest import Floats
from freshfeed.models.ranker import Ranker
from freshfeed.models.serving import CHAMPION
from freshfeed.serve.keepers import NewDraft
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.shared import Part
from freshfeed.state.snapshots import snapshot_note, snapshot_of
from freshfeed.store import Store


class _Loaded(NamedTuple):
    version: int
    ranker: Ranker
    weights: Floats
    snapshot: str = ""


class ModelKeeper:
    """A model is whole in new files before workers learn of it, so no request waits or fails."""

    def __init__(self, settings: Settings, lake: LakeReader, store: Store, new_draft: NewDraft) -> None:
        self._settings, self._lake, self._store, self._new_draft = settings, lake, store, new_draft
        self._plans = Plans(settings)
        self._models: dict[str | int, _Loaded] = {}
        self._seen: str | None = None  # the pair that was last looked at
        self._pair = ""  # that of the champion in use, which is older if the latest was refused
        self._pull_at = 0.0

    def refresh(self) -> None:
        """Pinned versions never change, so they are loaded once."""
        standing, is_first = self._lake.standing(), self._seen is None
        if is_first:
            self._models = {each: self._load(each) for each in self._plans.rankers if isinstance(each, int)}
        if has_changed := standing.pair != self._seen:
            self._crown(standing.version, standing.pair)
            self._seen, self._pull_at = standing.pair, 0
        if CHAMPION in self._models and self._settings.online.enabled and time.monotonic() >= self._pull_at:
            self._pull_at = time.monotonic() + self._settings.online.pull_seconds
            with suppress(redis.RedisError):  # the weights in memory keep serving
                has_changed |= self._pull()
        if has_changed:
            self._share()

    def _crown(self, version: int | None, pair: str) -> None:
        if version is None or CHAMPION not in self._plans.rankers:
            self._models.pop(CHAMPION, None)
            return
        try:
            self._models[CHAMPION], self._pair = self._load(version), pair
        except RefusedError as error:
            if self._lake.standing().held:  # the one in memory is what the rollback is about
                self._models.pop(CHAMPION, None)
            instead = f"Model {self._models[CHAMPION].version}" if CHAMPION in self._models else "The formula"
            logging.getLogger(__name__).warning("%s %s ranks until `freshfeed train` makes another.", error, instead)

    def _load(self, version: int) -> _Loaded:
        ranker, weights = read_served(self._lake.model(version))
        try:
            ranker.places_in(self._plans.features.columns)
        except FreshfeedError as error:
            raise RefusedError(f"Model {version} is refused. {error}") from None
        return _Loaded(version, ranker, weights)

    def _pull(self) -> bool:
        champion, note = self._models[CHAMPION], snapshot_note(self._store)
        if note.get("pair") != self._pair or note["name"] <= champion.snapshot:
            return False
        if found := (file := snapshot_of(self._store)) and read_snapshot(file, self._pair):
            self._models[CHAMPION] = champion._replace(snapshot=found[0], weights=found[1])
        return bool(found)

    def _share(self) -> None:
        draft = self._new_draft(Part.MODELS)
        described: list[dict[str, Any]] = []
        for key, model in self._models.items():
            files = {name: f"{key}-{name}.npy" for name in (*model.ranker.arrays, "online")}
            for name, array in {**model.ranker.arrays, "online": model.weights}.items():
                np.save(draft.folder / files[name], array, allow_pickle=False)
            versions = {"model": str(model.version)} | ({"online": model.snapshot} if model.snapshot else {})
            described.append(
                {"key": key, "card": model.ranker.card.model_dump(mode="json"), "files": files, "versions": versions}
            )
        draft.share(models=described)


class RefusedError(FreshfeedError): ...
