"""The stamp of the table `champion`: which model serves, and which ones did."""

import secrets
from typing import Self

from pydantic import BaseModel

HISTORY = 1000  # promotions, which is over a month of hourly ones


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

    @property
    def version(self) -> int | None:
        return self.history[0].version if self.history else None

    def changed(self, **fields: object) -> Self:
        return self.model_copy(update=fields)

    def promoting(self, promotion: Promotion, labelled: float) -> Self:
        return self.changed(history=[promotion, *self.history][:HISTORY], pair=secrets.token_hex(8), labelled=labelled)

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
