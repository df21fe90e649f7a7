"""Adding networks to a ranker: its samples as the arrays that PyTorch's process learns from."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from freshfeed.config.learning import Training
from freshfeed.live.hashing import Records
from freshfeed.models.extra import TO_TRAIN, require
from freshfeed.models.forest import Floats, Slots
from freshfeed.models.network import rows_by_slot
from freshfeed.models.ranker import CHUNK, Ranker
from freshfeed.models.samples import Samples
from freshfeed.training.torch_process import call_in_child

MAX_VOCABULARY = 2**16 - 1
_LEAST_SEEN = 30  # a rarer id would be learnt by heart
# The position's weight must learn first and hardly decay, or its clicks are credited to what the last ranker put first.
_POSITION_VALUE = 10


def check_trainable(config: Training) -> None:
    """For the start of a job, long before it needs PyTorch."""
    if config.networks:
        require(TO_TRAIN, "training.networks")


def with_networks(ranker: Ranker, samples: Samples, config: Training) -> Ranker:
    """None of them has passed the gate yet."""
    if not config.networks:
        return ranker
    vocabulary = _vocabulary(ranker, samples)
    graphs = call_in_child("freshfeed.training.torch_fit", "fit_all", *lesson(ranker, vocabulary, samples, config))
    card = ranker.card.model_copy(update={"networks": dict.fromkeys(config.networks, False)})
    return Ranker(card, {**ranker.arrays, **graphs, "vocabulary": vocabulary})


def lesson(
    ranker: Ranker, vocabulary: Slots, samples: Samples, config: Training
) -> tuple[dict[str, Any], dict[str, Records]]:
    """The options and the arrays for `fit_all`."""
    row_of, rows = rows_by_slot(vocabulary, ranker.size), np.empty((len(samples), len(ranker.values)), np.uint16)
    labels, weights, of_trees = np.zeros((3, len(samples), len(ranker.goals)), np.float32)
    for part, slots, margins in _encoded(ranker, samples):
        rows[part], of_trees[part] = row_of[slots], margins.T
    for at, goal in enumerate(ranker.card.goals):
        own, *found = samples.weighed(goal)
        labels[own, at], weights[own, at] = found
    values, position = ranker.values.tolist(), ranker.trees + ranker.plain_fields - 2  # the last before the bias
    values[position] = _POSITION_VALUE
    options = {
        "config": config.network.model_dump(),
        "rows": len(vocabulary) + 1,
        "values": values,
        "first_fields": {name: ranker.first_field(name) for name in config.networks},
        "crossed": [at for at in range(ranker.trees, len(ranker.values)) if at != position],
    }
    offsets = {f"offsets_{name}": ranker.offsets(of_trees.T, name).T for name in config.networks}
    return options, {"rows": rows, "labels": labels, "weights": weights, **offsets}


def _vocabulary(ranker: Ranker, samples: Samples) -> Slots:
    """The commonest slots. One that every sample has is left to the bias: a server may send another position."""
    counts = np.zeros(ranker.size, np.int64)
    for _, slots, _ in _encoded(ranker, samples):
        counts += np.bincount(slots.ravel(), minlength=ranker.size)
    telling = np.flatnonzero((counts >= _LEAST_SEEN) & (counts < len(samples)))
    return np.sort(telling[np.argsort(-counts[telling], kind="stable")[:MAX_VOCABULARY]]).astype(np.uint32)


def _encoded(ranker: Ranker, samples: Samples) -> Iterator[tuple[slice, Slots, Floats]]:
    for first in range(0, len(samples), CHUNK):
        part = slice(first, first + CHUNK)
        yield part, *ranker.encode(samples.take(part).inputs(ranker))
