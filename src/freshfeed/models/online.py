"""The online half of a ranker: FTRL per goal, and the check that each snapshot passes before it serves."""

from collections.abc import Iterator, Mapping

import numpy as np

from freshfeed.live.hashing import Records, read_only
from freshfeed.models import ftrl
from freshfeed.models.balance import Balance
from freshfeed.models.forest import Floats
from freshfeed.models.metrics import total_loss
from freshfeed.models.packing import dense, sparse
from freshfeed.models.ranker import CHUNK, Ranker
from freshfeed.models.samples import Samples

# Per goal: the samples since `pending` was taken, and the loss on them of the served weights and of it.
_TRIAL = np.dtype([("samples", "<i8"), ("served", "<f8"), ("pending", "<f8"), ("passed", "<i8"), ("held_back", "<i8")])


class Learner:
    """`served` are the weights to serve. A snapshot waits as `pending` until later samples show it to be no worse."""

    def __init__(self, ranker: Ranker, saved: Mapping[str, Records]) -> None:
        """`saved` is from `arrays`."""
        self.ranker, rates = ranker, ranker.card.rates
        self._states = [ftrl.state_of(z, n, rates) for z, n in zip(dense("z", saved), dense("n", saved), strict=True)]
        self._served = dense("served", saved)
        self._pending, self.trials = dense("pending", saved, self._served), saved["trials"].copy()
        self._balances = [
            Balance({name.partition("/")[2]: each for name, each in saved.items() if name.startswith(f"{goal}/")})
            for goal in ranker.goals
        ]

    @classmethod
    def starting(cls, ranker: Ranker, earlier: Samples) -> "Learner":
        """Having learnt from these samples, in order."""
        zeros = np.zeros((len(ranker.goals), ranker.size), np.float32)
        saved = {key: each for name in ("z", "n", "served", "pending") for key, each in sparse(name, zeros).items()}
        learner = cls(ranker, saved | {"trials": np.zeros(len(zeros), _TRIAL)})
        for goal, examples in learner._examples(earlier):
            ftrl.learn(learner._states[goal], ranker.values, examples, ranker.card.rates)
        for goal, name in enumerate(ranker.goals):
            learner._served[goal] = learner._pending[goal] = learner._states[goal]["weight"]
            learner._balances[goal] = Balance.starting(
                len(ranker.values), *np.bincount(earlier.of(name)[1], minlength=2)
            )
        return learner

    @property
    def served(self) -> Floats:
        return read_only({"": self._served})[""]

    @property
    def arrays(self) -> dict[str, Records]:
        """All that it needs to go on."""
        z, n = (np.stack([state[name] for state in self._states]) for name in ("z", "n"))
        arrays = sparse("z", z) | sparse("n", n) | sparse("served", self._served)
        arrays |= sparse("pending", self._pending, self._served)
        for goal, balance in zip(self.ranker.goals, self._balances, strict=True):
            arrays |= {f"{goal}/{name}": each for name, each in balance.arrays.items()}
        return arrays | {"trials": self.trials}

    def feed(self, samples: Samples, now: float, check_samples: int) -> bool:
        """Score a slice, then learn from it. Returns whether `served` has changed."""
        ranker, has_changed = self.ranker, False
        for goal, examples in self._examples(samples):
            trial, state = self.trials[goal], self._states[goal]
            trial["samples"] += len(examples.labels)
            for name, weights in (("served", self._served), ("pending", self._pending)):
                margins = examples.offsets.copy()
                ftrl.add_weights(weights[goal], ranker.values, examples.slots, 0, margins)
                trial[name] += total_loss(margins, examples.labels, examples.weights)
            ftrl.learn(state, ranker.values, self._balances[goal].pass_on(examples, now), ranker.card.rates)
            if trial["samples"] >= check_samples:
                if is_better := bool(trial["pending"] < trial["served"]):
                    self._served[goal], has_changed = self._pending[goal], True
                trial["passed" if is_better else "held_back"] += trial["pending"] != trial["served"]
                self._pending[goal] = state["weight"]
                trial["samples"] = trial["served"] = trial["pending"] = 0
        return has_changed

    def _examples(self, samples: Samples) -> Iterator[tuple[int, ftrl.Examples]]:
        """Also for a goal that has none, whose buffer may hold some that are due."""
        for first in range(0, max(len(samples), 1), CHUNK):
            some = samples.take(slice(first, first + CHUNK))
            slots, margins = self.ranker.encode(some.inputs(self.ranker))
            for at, goal in enumerate(self.ranker.card.goals):
                rows, labels, weights = some.weighed(goal)
                yield at, ftrl.Examples(slots[rows], margins[at, rows], labels.astype(np.float32), weights)
