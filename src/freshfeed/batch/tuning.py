"""Searching the settings of the lists with Optuna. Spark prepares the arrays once, and each trial runs the kernels."""

from collections.abc import Callable, Mapping
from functools import cache, cached_property, lru_cache, reduce
from operator import getitem
from typing import Any, NamedTuple

import numpy as np
import optuna
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import functions as F

from freshfeed.batch.evaluate import Prepared
from freshfeed.builder.build import sharpened
from freshfeed.config import ItemList, Recommend
from freshfeed.errors import FreshfeedError
from freshfeed.evaluation import user_metrics
from freshfeed.frames import flat
from freshfeed.lake import POPULAR
from freshfeed.lists.every import every_list
from freshfeed.lists.item_to_item import one_block
from freshfeed.lists.recommendations import Blending, routed
from freshfeed.live.hashing import Records
from freshfeed.similarity.blend import OVERALL
from freshfeed.similarity.rows import Rows
from freshfeed.similarity.weightings import neighbours

MAX_USERS = 20_000
Values = dict[str, Any]  # by the key's path in the config
Range = tuple[float, float] | list[Any]  # from and to, or the choices

_RANGES: dict[str, dict[str, Range]] = {
    "rp3beta": {"alpha": (0.2, 1.2), "beta": (0.0, 0.7)},
    "cosine": {"shrink": [0.0, 3.0, 10.0, 30.0, 100.0]},
    "min": {"shrink": [0.0, 3.0, 10.0, 30.0, 100.0]},
    "bm25": {"k1": (0.2, 10.0), "b": (0.0, 1.0)},
}
_LENGTHS, _POWERS = [50, 100, 200, 400], (1.0, 8.0)


class Search(NamedTuple):
    values: Values  # those that differ from the start; none if the best trial is no better on the other half
    before: float
    after: float
    cases: int


def search(start: Values, ranges: Mapping[str, Range], score: Callable[[Values], Records], trials: int) -> Search:
    """`score` gives a value per case. Half of the cases choose, and the other half confirm and are reported."""
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study = optuna.create_study(direction="maximize", sampler=optuna.samplers.TPESampler(seed=0, multivariate=True))
    study.enqueue_trial(start)
    confirming: list[float] = []

    def objective(trial: optuna.Trial) -> float:
        values = {}
        for key, allowed in ranges.items():
            if isinstance(allowed, list):
                values[key] = trial.suggest_categorical(key, sorted({*allowed, start[key]}))
            else:
                values[key] = trial.suggest_float(key, min(allowed[0], start[key]), max(allowed[1], start[key]))
        trial.set_user_attr("values", values := _settled(values) if trial.number else start)
        scores = score(values)
        confirming.append(float(scores[1::2].mean()))
        study.set_user_attr("cases", len(scores))
        return float(scores[::2].mean())

    study.optimize(objective, trials + 1)
    best = study.best_trial if confirming[study.best_trial.number] > confirming[0] else study.trials[0]
    changed = {key: value for key, value in best.user_attrs["values"].items() if value != start[key]}
    return Search(changed, confirming[0], confirming[best.number], study.user_attrs["cases"])


def _settled(values: Values) -> Values:
    """As a config would spell them. A weight's range starts below 0, so that a trial can turn a source off."""
    return {key: max(round(value, 3), 0.0) if isinstance(value, float) else value for key, value in values.items()}


class ListTrials:
    """What `evaluate` computes, for any settings of the counted lists and any weights."""

    def __init__(self, data: Prepared, k: int) -> None:
        settings, feedback = data.settings, data.material.feedback
        if (positives := feedback.where(F.col("strength") > 0).count()) > settings.blocks.max_entries:
            raise FreshfeedError(
                f"`tune` holds the log in one process, and {positives:,} positives are over blocks.max_entries. "
                "Raise that, set feedback.window_days, or import a share of the users with --sample-users."
            )
        if not positives:
            raise FreshfeedError("No event before the cut is a positive.")
        self._settings, self._k = settings, k
        self._counted = [name for name, each in settings.lists.items() if each.is_counted]
        ids, self._block, self._catalogue = one_block(feedback, settings.blocks)
        # Without its power and its sum, so that a trial can apply them.
        plain = {"power": 1.0, "normalize": False}
        lists = {
            name: each.model_copy(update=plain) if each.is_built else each for name, each in settings.lists.items()
        }
        made = every_list(data.material, settings.model_copy(update={"lists": lists}), lists.keys() - self._counted)
        rows = made.rows.localCheckpoint()
        people = data.people(rows).sort(F.xxhash64("user_id")).limit(MAX_USERS).localCheckpoint()
        others = rows.where(F.col("list").isin(list(lists.keys() - self._counted)))
        self._data, self._ids = data, ids
        self._table = routed(people, others, POPULAR.empty(people.sparkSession), settings, 1).toArrow().sort_by("key")
        self._truth = data.truth.relevant.join(people, "user_id", "left_semi").toArrow().sort_by("user_id")
        self._relevant = flat(self._truth["relevant"])[0]
        self.users = len(self._truth)
        self._with_popular = cache(self._blending)
        self._neighbours = lru_cache(len(self._counted) + 1)(self._counted_list)

    @cached_property
    def start(self) -> Values:
        settings = self._settings.model_dump(include={"lists", "recommend", "popular"})
        return {key: reduce(getitem, key.split("."), settings) for key in self.ranges}

    @cached_property
    def ranges(self) -> dict[str, Range]:
        """The first list keeps its weight, since only the ratios count. No trial can judge an empty one."""
        filled = {*self._counted, *self._table["list"].unique().to_pylist()}
        ranges: dict[str, Range] = {"recommend.popular": (-4.0, 30.0), "recommend.anchors": [20, 50, 200, 500]}
        ranges["popular.half_life_days"] = [0.25, 1.0, 3.0, 10.0, 60.0]
        for at, (name, each) in enumerate(self._settings.lists.items()):
            own: dict[str, Range] = {"weight": (-0.3, 1.0)} if at else {}
            if each.is_counted:
                own |= _RANGES[each.method] | {"k": _LENGTHS, "normalize": [False, True]}
            elif each.is_built:
                own |= {"power": _POWERS, "normalize": [False, True]}
            ranges |= {f"lists.{name}.{key}": allowed for key, allowed in own.items() if name in filled}
        return ranges

    def scored(self, values: Values) -> Values:
        """Without the settings of the lists that weigh 0. Chance chose them, and a source may read them."""
        weights = {f"lists.{name}.": each.weight for name, each in self._settings.lists.items()}
        unused = tuple(prefix for prefix, weight in weights.items() if not values.get(f"{prefix}weight", weight))
        return {key: value for key, value in values.items() if key.endswith(".weight") or not key.startswith(unused)}

    def hits(self, values: Values, with_popular: bool = True) -> Records:
        """[user, rank]: the relevant item that stands there, as one number for the pair; or -1."""
        (blending, truth), settings = self._with_popular(values["popular.half_life_days"]), self._settings
        lists = {
            name: each.model_copy(update=_under(values, f"lists.{name}.")) for name, each in settings.lists.items()
        }
        rows, row_of = blending.sources.lists, blending.sources.row_of.copy()
        parts = [rows._replace(values=_sharpened(blending, lists))]
        for name in [name for name in self._counted if lists[name].weight]:
            first, own = sum(len(each.lengths) for each in parts), lists[name].model_copy(update={"weight": 1})
            parts.append(found := self._neighbours(own.model_dump_json()))
            row_of[: len(found.lengths), blending.by_item.index(name)] = first + np.arange(len(found.lengths))
        joined = Rows.of(*map(np.concatenate, zip(*[(each.lengths, *each[1:]) for each in parts], strict=True)))
        sources, users = blending.sources._replace(lists=joined, row_of=row_of), len(blending.users)
        config = Recommend(**settings.recommend.model_dump() | _under(values, "recommend."))
        weights = {name: each.weight for name, each in lists.items()}
        items, _, reasons = blending.best(sources, weights, config, slice(0, users), self._k)
        if not with_popular:
            items[np.isin(reasons, np.flatnonzero(pc.starts_with(blending.lists["list"], OVERALL)))] = -1
        pairs = np.arange(users)[:, None] * (len(blending.ids) + 2) + items
        return np.where(np.isin(pairs, truth) & (items >= 0), pairs, -1)

    def ndcg(self, values: Values) -> Records:
        return user_metrics(self.hits(values) >= 0, self._relevant)["ndcg"]

    def alone(self, values: Values) -> dict[str, dict[str, int]]:
        """Each list's hits if it were the only one, and those of them that no other list has."""
        off = {f"lists.{name}.weight": 0 for name in self._settings.lists} | {"recommend.popular": 0}
        found = {name: self.hits(values | off | {f"lists.{name}.weight": 1}, False) for name in self._settings.lists}
        found = {name: hits[hits >= 0] for name, hits in (found | {"popular": self.hits(values | off)}).items()}
        pairs, finders = np.unique(np.concatenate(list(found.values())), return_counts=True)
        return {
            name: {"hits": len(hits), "unique_hits": int(np.isin(hits, pairs[finders == 1]).sum())}
            for name, hits in found.items()
        }

    def _blending(self, half_life_days: float) -> tuple[Blending, Records]:
        """With the popular lists of this half-life; and the relevant pairs, as `hits` numbers them."""
        config = self._settings.popular.model_copy(update={"half_life_days": half_life_days})
        tables = self._table, self._data.popular(config).toArrow()
        blending = Blending(pa.concat_tables(tables, promote_options="permissive"), self._settings.lists, self._ids)
        places = pc.index_in(flat(self._truth["relevant"])[1], blending.ids).fill_null(len(blending.ids)).to_numpy()
        return blending, np.repeat(np.arange(len(self._truth)), self._relevant) * (len(blending.ids) + 2) + places

    def _counted_list(self, config: str) -> Rows:
        max_users = self._settings.blocks.max_users
        return neighbours(self._block, ItemList.model_validate_json(config), self._catalogue, max_users)


def _sharpened(blending: Blending, lists: Mapping[str, ItemList]) -> Records:
    rows = blending.sources.lists
    scores = rows.values.copy()
    for name, config in [(name, each) for name, each in lists.items() if each.is_built and each.weight]:
        is_own = pc.equal(blending.lists["list"], name).to_numpy()
        entries, owners = rows.per_entry(is_own), np.repeat(np.arange(is_own.sum()), rows.lengths[is_own])
        scores[entries] = sharpened(scores[entries], owners, config)
    return scores


def _under(values: Values, prefix: str) -> Values:
    return {key.removeprefix(prefix): value for key, value in values.items() if key.startswith(prefix)}
