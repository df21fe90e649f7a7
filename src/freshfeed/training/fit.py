"""Fitting a ranker to samples: trees per objective, the linear baseline, and the formula of the coarse rank."""

import json
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import xgboost
from scipy.optimize import minimize

from freshfeed.config import Settings
from freshfeed.config.feed import Formula
from freshfeed.feed.feature_set import FORMULA
from freshfeed.feed.profile import WINDOWS
from freshfeed.live.hashing import Keys
from freshfeed.models import ftrl
from freshfeed.models.columns import Column, Use
from freshfeed.models.forest import Floats, flattened
from freshfeed.models.metrics import total_loss
from freshfeed.models.ranker import CHUNK, EDGES, Card, Goal, Origin, Ranker, chances, inputs_of, numbers_of
from freshfeed.models.samples import Samples

_GLANCE = 100_000  # samples that settle a quantile or nine weights
_LINEAR = ftrl.Rates(alpha=0.1, beta=1, l1=0, l2=1)
_PULL = 20  # of the configured formula on the learnt one, which keeps the weight of a feature that never varied


class Task(NamedTuple):
    """One goal's trees. Their features are the `numbers` among the inputs that `places` picks."""

    goal: Goal
    places: Keys
    numbers: Keys
    trees: int
    parameters: dict[str, Any]


Boost = Callable[[Samples, Task], xgboost.Booster]


def boost_here(samples: Samples, task: Task) -> xgboost.Booster:
    return xgboost.train(task.parameters, xgboost.QuantileDMatrix(**matrix_of(samples, task)), task.trees)


def matrix_of(samples: Samples, task: Task) -> dict[str, Any]:
    rows, labels, weights = samples.weighed(task.goal)
    inputs = inputs_of(samples.features, task.places[task.numbers[:-1]], samples.facts["position"])
    return {"data": inputs if len(rows) == len(inputs) else inputs[rows], "label": labels, "weight": weights}


def trainable(samples: Samples, settings: Settings) -> list[str]:
    least, objectives = settings.training.min_positives, settings.trained_objectives
    enough = [name for name in objectives if np.bincount(samples.of(name)[1], minlength=2).min() >= least]
    return [name for name in enough if objectives[name].unless not in enough]


def fit(
    samples: Samples, origin: Origin, settings: Settings, boost: Boost = boost_here
) -> tuple[Ranker, dict[str, xgboost.Booster]]:
    """For the objectives that are `trainable`, of which there must be one."""
    config, glance = settings.training, samples.take(slice(None, None, -(-len(samples) // _GLANCE)))
    places = _varying(samples.features, config.min_positives)
    features = [samples.columns[at] for at in places]
    numbers, parameters = numbers_of(features), _parameters(features, settings)
    goals = [_goal(samples, name, settings) for name in trainable(samples, settings)]
    boosters = {goal.name: boost(samples, Task(goal, places, numbers, config.trees, parameters)) for goal in goals}
    models = [json.loads(booster.save_raw("json")) for booster in boosters.values()]
    nodes, leaves, bases = zip(*[flattened(model, config.depth, numbers.tolist()) for model in models], strict=True)
    online = settings.online
    card = Card(
        features=features,
        goals=[goal.model_copy(update={"base": base}) for goal, base in zip(goals, bases, strict=True)],
        origin=origin,
        trained_until=samples.facts["closed"].max(),
        formula=_formula(samples, goals[0].name, settings.feed.formula),
        bits=online.bits,
        rates=ftrl.Rates(online.alpha, online.beta, online.l1, online.l2),
    )
    edges = _edges(inputs_of(glance.features, places, glance.facts["position"])[:, numbers])
    arrays = {"nodes": np.concatenate(nodes), "leaves": np.concatenate(leaves), "edges": edges}
    return Ranker(card, arrays | {"linear": _linear(Ranker(card, arrays), samples)}), boosters


def _varying(features: Floats, least: int) -> Keys:
    """The columns in which enough samples differ from the usual value. The model leaves the others out."""
    usual = np.sort(features[:: -(-len(features) // 1000)], axis=0)
    usual = usual[len(usual) // 2]
    same = np.where(np.isnan(usual), np.isnan(features).sum(axis=0), (features == usual).sum(axis=0))
    return np.flatnonzero(len(features) - same >= least)


def _goal(samples: Samples, name: str, settings: Settings) -> Goal:
    (rows, labels, _), value = samples.of(name), settings.objectives[name].value
    values = samples.facts[value][rows[labels]] if value else np.zeros(0)
    return Goal.valuing(name, value, values[values > 0])


def _parameters(features: Sequence[Column], settings: Settings) -> dict[str, Any]:
    """The position, which comes last, gets trees of its own. So the order does not depend on the one that is served.

    Columns are not sampled: a tree without the position would credit its clicks to what the last ranker put first.
    """
    config, uses = settings.training, [column.use for column in features if column.use != Use.ID]
    return {
        "objective": "binary:logistic",
        "max_depth": config.depth,
        "learning_rate": config.learning_rate,
        "min_child_weight": 10,
        "reg_lambda": 20,
        "monotone_constraints": str((*[int(use == Use.RISING) for use in uses], 0)),
        "interaction_constraints": json.dumps([list(range(len(uses))), [len(uses)]]),
    }


def _edges(numbers: Floats) -> Floats:
    """Quantiles of the values other than the lowest, which is often most of them and gets a bucket of its own."""
    edges = np.full((numbers.shape[1], EDGES), np.inf, np.float32)
    for own, values in zip(edges, numbers.T, strict=True):
        if len(known := values[~np.isnan(values)]) and len(others := known[known > known.min()]):
            own[:] = known.min(), *np.quantile(others, np.arange(1, EDGES) / EDGES, method="lower")
    return edges


def _linear(ranker: Ranker, samples: Samples) -> Floats:
    """Logistic regression on the buckets, in one pass."""
    fields = slice(ranker.trees, ranker.trees + ranker.plain_fields)
    states, ones = np.zeros((len(ranker.goals), ranker.first_id), ftrl.STATE), np.ones(ranker.plain_fields, np.float32)
    order = np.random.default_rng(0).permutation(len(samples))
    for first in range(0, len(order), CHUNK):
        some = samples.take(order[first : first + CHUNK])
        slots = ranker.encode(some.inputs(ranker))[0][:, fields]
        for state, goal in zip(states, ranker.card.goals, strict=True):
            rows, labels, weights = some.weighed(goal)
            offsets = np.full(len(rows), goal.base, np.float32)
            ftrl.learn(state, ones, ftrl.Examples(slots[rows], offsets, labels.astype(np.float32), weights), _LINEAR)
    return states["weight"].copy()


def _formula(samples: Samples, objective: str, configured: Formula) -> Formula:
    """Logistic regression on the formula's features. Recall and the interests keep a part of their weights, since
    what they do not bring is never shown, and so could never prove them right.
    """
    samples = samples.take(slice(-2 * _GLANCE, None))
    rows, labels, weights = samples.of(objective)
    depth = np.log(np.nan_to_num(samples.facts["position"][rows], nan=1).clip(1))
    inputs = np.column_stack([np.nan_to_num(samples.features[rows, : len(FORMULA)]), depth, np.ones(len(rows))])
    start = np.array([*(getattr(configured, name) for name in FORMULA), 0, 0])
    pull = np.append(np.full(len(FORMULA) + 1, _PULL), 0)

    def cost(point: Any) -> tuple[float, Any]:
        margins = inputs @ point
        loss = total_loss(margins, labels, weights) + pull @ (point - start) ** 2 / 2
        slope = (weights * (chances(margins) - labels)) @ inputs + pull * (point - start)
        return loss / labels.sum(), slope / labels.sum()

    floors = [getattr(configured, name) / 2 if name in ("recall", *WINDOWS) else None for name in FORMULA]
    found = minimize(cost, start, jac=True, method="L-BFGS-B", bounds=[(each, None) for each in (*floors, None, None)])
    return Formula(**dict(zip(FORMULA, found.x.round(4).tolist(), strict=False)))
