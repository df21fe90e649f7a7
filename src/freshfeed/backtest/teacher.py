"""The learning loop on a simulated clock: it keeps samples, feeds FTRL as windows close, and trains each night."""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa

from freshfeed.config import Settings
from freshfeed.config.learning import POSITIVE
from freshfeed.errors import TooFewSamplesError
from freshfeed.feed.ranking import Ranked
from freshfeed.live.hashing import read_only
from freshfeed.live.user import DAY
from freshfeed.models.columns import Column
from freshfeed.models.forest import Floats
from freshfeed.models.metrics import summary
from freshfeed.models.online import Learner
from freshfeed.models.ranker import Origin
from freshfeed.models.samples import FACT, Samples, joined
from freshfeed.models.serving import CHAMPION, Model
from freshfeed.training.arrays import samples_of
from freshfeed.training.gate import contest, split

# A candidate at rank r is kept as a negative with the chance _HEAD / (_HEAD + r): the top is where a page is decided.
_HEAD = 6


class Teacher:
    def __init__(self, settings: Settings, columns: Sequence[Column]) -> None:
        self._settings, self._columns, self._objectives = settings, columns, list(settings.trained_objectives)
        self.models: dict[str | int, Model] = {}
        self._learner: Learner | None = None
        self._days: list[Samples] = []  # of impressions, each in the order of `closed`
        self._rows_of: dict[str, list[int]] = {}
        self._requests: list[Samples] = []
        self._unscored: list[int] = []
        self._scores: dict[str, list[tuple[Floats, Any, Floats]]] = defaultdict(list)
        self._fed, self._pulled, self._has_news = -math.inf, -math.inf, False
        self._random = np.random.default_rng(0)

    def expect(self, labels: pa.Table) -> None:
        """Takes the samples of a day's impressions. Each label stays unused until its window has closed."""
        self._score()
        labels, self._rows_of = (
            labels.sort_by([("closed", "ascending"), ("request_id", "ascending")]),
            defaultdict(list),
        )
        self._days.append(samples_of(labels, self._columns, self._objectives))
        for row, name in enumerate(labels["request_id"].to_pylist()):
            self._rows_of[name].append(row)

    def add_impression(self, name: str, features: Floats, is_scored: bool) -> None:
        self._days[-1].features[rows := self._rows_of.get(name, [])] = features
        self._unscored += rows if is_scored else ()

    def add_request(self, ranked: Ranked, chosen: int, now: float) -> None:
        """`chosen` is the place of the item that the user went on to."""
        rates = (_HEAD / (_HEAD + np.arange(len(ranked.scores)))).astype(np.float32)
        rates[chosen] = 1
        rows, facts = np.flatnonzero(self._random.random(len(rates)) < rates), np.zeros(1, FACT)
        facts[0] = now, self._random.integers(2**62), np.nan, 0, 0
        features, labels = ranked.features[rows], (rows == chosen)[:, None]
        self._requests.append(
            Samples(self._columns, [POSITIVE], features, facts.repeat(len(rows)), labels, rates[rows, None])
        )

    def advance(self, now: float) -> None:
        """As the stream and a server would: a slice when one is due, and a pull of the weights."""
        config, online = self._settings.samples, self._settings.online
        until = (now - config.grace_seconds) // config.every_seconds * config.every_seconds
        if not (learner := self._learner) or until <= self._fed:
            return
        self._score()
        if online.enabled and (closed := self._closed(self._fed, until)):
            self._has_news |= learner.feed(joined(closed), now, online.check_samples)
        self._fed = until
        if self._has_news and now >= self._pulled + online.pull_seconds:
            self._pull(learner, now)

    def train(self, now: float) -> str | None:
        """At midnight. Returns what the gate said."""
        self.advance(now)
        self._score()
        with suppress(TooFewSamplesError):
            outcome = contest(*self.samples(now), self._settings, self._learner.ranker if self._learner else None)
            if outcome.has_won:
                self._learner, self._fed = outcome.learner, now
                self._pull(outcome.learner, now)
            return f"{'Promoted' if outcome.has_won else 'Not promoted'}. {outcome.reason}"
        return None

    def samples(self, now: float) -> tuple[Samples, Origin]:
        """The impressions if they can train a model, and else the requests. Raises if neither can."""
        config = self._settings.training
        since = now - config.days * DAY
        self._days = [each for each in self._days[:-1] if (each.facts["closed"] > since).any()] + self._days[-1:]
        self._requests = [each for each in self._requests if each.facts["closed"][0] > since]
        found: dict[Origin, list[Samples]] = {"impressions": self._closed(since, now), "candidates": self._requests}
        failure = TooFewSamplesError("No request found the item that its user chose next.")
        for origin, parts in found.items():
            try:
                if parts:
                    split(samples := joined(parts).take(slice(-config.max_samples, None)), self._settings)
                    return samples, origin
            except TooFewSamplesError as error:
                failure = error
        raise failure

    def report(self) -> dict[str, dict[str, Any]]:
        """Per objective: how many impressions a model scored, and each scorer's metrics on them."""
        self._score()
        report = {}
        for goal, parts in self._scores.items():
            margins, labels, weights = (np.concatenate(each, axis=-1) for each in zip(*parts, strict=True))
            scorers: Sequence[str] = self.models[CHAMPION].ranker.scorers
            metrics = zip(scorers, [summary(each, labels, weights) for each in margins], strict=True)
            report[goal] = {"impressions": len(labels), **dict(metrics)}
        return report

    def _closed(self, after: float, until: float) -> list[Samples]:
        edges = [day.facts["closed"].searchsorted([after, until], "right") for day in self._days]
        return [day.take(slice(start, end)) for day, (start, end) in zip(self._days, edges, strict=True) if start < end]

    def _pull(self, learner: Learner, now: float) -> None:
        self._score()
        [weights] = read_only({"": learner.served.copy()}).values()
        self.models[CHAMPION] = Model.of(learner.ranker, weights, self._columns)
        self._pulled, self._has_news = now, False

    def _score(self) -> None:
        """The latest impressions, together, by the model that was serving when they came."""
        rows, self._unscored = self._unscored, []
        if rows and (model := self.models.get(CHAMPION)):
            ranker, samples = model.ranker, self._days[-1].take(np.array(rows))
            encoded = ranker.encode(samples.inputs(ranker))
            margins = np.stack([ranker.scored(*encoded, scorer, model.online) for scorer in ranker.scorers])
            for at, goal in enumerate(ranker.goals):
                own, labels, weights = samples.of(goal)
                if len(own):
                    self._scores[goal].append((margins[:, at, own], labels, weights))
