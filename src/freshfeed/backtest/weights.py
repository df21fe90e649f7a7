"""The candidates of a backtest's requests, kept so that other weights of the sources can be scored without a replay."""

from collections.abc import Mapping

import numpy as np

from freshfeed.config import Settings
from freshfeed.feed.plans import HOME, Plans
from freshfeed.feed.ranking import Ranked, formula_margins
from freshfeed.live.hashing import Records


class Requests:
    """It knows the formula's order of the candidates that reached the fine rank, and not the display rules."""

    def __init__(self, settings: Settings, k: int) -> None:
        self._plan, self._k = Plans(settings).plan(HOME, None), k
        self._margins: list[Records] = []  # per request: how far each candidate is ahead of the chosen one,
        self._scores: list[Records] = []  # and by how much in each source's score
        self._is_found: list[bool] = []

    def add(self, ranked: Ranked, is_chosen: Records) -> None:
        self._is_found.append(bool(is_chosen.any()))
        if self._is_found[-1]:
            features = np.nan_to_num(ranked.features)
            margins, scores = formula_margins(features, self._plan.feed.formula), features[:, self._plan.source_columns]
            self._margins.append(margins[~is_chosen] - margins[is_chosen])
            self._scores.append(scores[~is_chosen] - scores[is_chosen])

    @property
    def weights(self) -> dict[str, float]:
        """Of the sources that found something, by their keys' paths."""
        is_used = np.any([each.any(axis=0) for each in self._scores], axis=0) if self._scores else ()
        sources = zip(self._plan.feed.sources.items(), is_used, strict=False)
        return {f"feed.sources.{name}.weight": source.weight for (name, source), used in sources if used}

    def ndcg(self, weights: Mapping[str, float]) -> Records:
        feed = self._plan.feed
        now = [weights.get(f"feed.sources.{name}.weight", each.weight) for name, each in feed.sources.items()]
        shift = feed.formula.recall * (now - self._plan.source_weights)
        ranks = np.full(len(self._is_found), self._k)
        ranks[self._is_found] = [
            (margins + scores @ shift >= 0).sum() for margins, scores in zip(self._margins, self._scores, strict=True)
        ]
        return np.where(ranks < self._k, 1 / np.log2(ranks + 2), 0)
