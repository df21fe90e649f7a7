"""The stamp of the table `champion`: which model serves, and which ones did."""

import secrets
from collections.abc import Mapping
from typing import Self

from pydantic import BaseModel

HISTORY = 1000  # promotions, which is over a month of hourly ones
RUNS = 48  # trainings whose verdicts are kept here; MLflow has all


class Promotion(BaseModel, frozen=True):
    version: int | None  # None: the formula
    at: float
    night: str | None = None  # the published version whose night made it


class Standing(BaseModel, frozen=True):
    history: list[Promotion] = []  # newest first
    pair: str = ""  # new with each promotion; online weights serve only under the one that they were learnt for
    labelled: float = 0  # the champion has learnt from the samples that were labelled by then
    held: bool = False  # by a rollback
    alias: int | None = None  # where MLflow's alias was last seen, so that a move by hand can be told
    versions: list[int] = []  # that the table `models` holds
    last_run: dict[str, object] = {}
    runs: list[dict[str, object]] = []  # newest first, each with its `origin` and the gate's `aucs`

    @property
    def version(self) -> int | None:
        return self.history[0].version if self.history else None

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def promoting(self, promotion: Promotion, labelled: float) -> Self:
        return self.changed(history=[promotion, *self.history][:HISTORY], pair=secrets.token_hex(8), labelled=labelled)

    def after_run(self, report: dict[str, object], origin: str, metrics: Mapping[str, float]) -> Self:
        names = {"gate": "own", "gate_formula": "formula", "gate_champion": "champion"}
        run = report | {"origin": origin, "aucs": {names[key]: metrics[key] for key in names if key in metrics}}
        return self.changed(last_run=report, runs=[run, *self.runs][:RUNS])

    def of_night(self, night: str, published_at: float) -> int | None:
        """The champion when that night's run had ended, or else the latest before it that is still kept."""
        earlier = (each for each in self.history if each.night == night or each.at <= published_at)
        return next((each.version for each in earlier if each.version in (None, *self.versions)), None)

    @property
    def previous(self) -> int | None:
        """The champion that the present one first replaced."""
        first = max((at for at, each in enumerate(self.history) if each.version == self.version), default=0)
        return next(
            (each.version for each in self.history[first + 1 :] if each.version in (None, *self.versions)), None
        )
