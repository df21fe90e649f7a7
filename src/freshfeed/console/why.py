"""A page made by the real funnel, and for any item how far it got."""

from dataclasses import replace
from functools import partial

import numpy as np

from freshfeed.console.cards import card
from freshfeed.console.filters import copies_of, stopping
from freshfeed.console.shapley import contributions
from freshfeed.feed import funnel
from freshfeed.feed.funnel import Json, Trace
from freshfeed.feed.model import learnt_scores
from freshfeed.feed.ranking import coarse_costs, fine_rank, formula_scores
from freshfeed.feed.rules import Rulebook
from freshfeed.feed.sources import KINDS, Scope
from freshfeed.live.hashing import Records
from freshfeed.models.columns import Use
from freshfeed.models.forest import Floats

WIDER = 10  # the factor on the quotas, to see whether they kept an item out
_SEED = 1  # so that the fresh slots hold still while someone looks
_DISPLAY_RULES: dict[str, Json] = {
    "the gap between items of one category": {"category_gap": 0},
    "the gap between items of one author": {"author_gap": 0},
    "diversity": {"diversity": 0.0},
    "the fresh slots": {"fresh_slots": []},
}


class Showing:
    def __init__(self, scope: Scope, needs: dict[str, list[str]]) -> None:
        self.scope, self._needs, self.trace = scope, needs, Trace()
        self.ranked = funnel.rank(scope, needs, self.trace)
        self.page = funnel.page(scope, self.ranked, seed=_SEED)
        assert self.trace.candidates is not None
        self.recalled = self.trace.candidates

    def why(self, item_id: str) -> Json:
        """`stage` is where it was stopped: `filter`, `recall`, `coarse`, `fine` or `display`; None if it is shown."""
        items = self.scope.world.items
        row = items.row(item_id)
        filters, ranks = stopping(self.scope, row), self._ranks(row)
        stage, text = ("filter", filters[0]["text"]) if filters else self._verdict(row, ranks)
        return {
            "item": card(items, row) | {"item_id": item_id},
            "stage": stage,
            "text": text,
            "filters": filters,
            "ranks": ranks,
            **self._finding(row),
            "score": self._score(row) if row else None,
        }

    def _ranks(self, row: int) -> dict[str, Json]:
        scope, recalled = self.scope, self.recalled
        formula, catalogue = scope.world.formula_of(scope.query.plan), scope.world.items.arrays
        costs, _ = coarse_costs(catalogue, scope.gate, scope.profile.interests, recalled, formula)
        orders = {
            "recall": recalled["row"][np.argsort(-recalled["recall"], kind="stable")].tolist(),
            "coarse": recalled["row"][np.argsort(costs, kind="stable")].tolist(),
            "fine": self.ranked.candidates["row"].tolist(),
            "page": [scope.world.items.row(each["item_id"]) for each in self.page.items],
        }
        return {
            name: {"rank": rows.index(row) + 1 if row in rows else None, "of": len(rows)}
            for name, rows in orders.items()
        }

    def _verdict(self, row: int, ranks: dict[str, Json]) -> tuple[str | None, str]:
        recall, coarse, fine, place = (each["rank"] for each in ranks.values())
        if place:
            slot = self.page.items[place - 1]["slot"]
            how = {"pin": ", where an editor pinned it", "fresh": ", a slot that is drawn among fresh items"}
            return None, f"It is shown at place {place}{how.get(slot, '')}."
        if not recall:
            return "recall", self._why_not_recalled(row)
        if not fine:
            return "coarse", f"It was number {coarse} in the coarse rank, which passed on {ranks['fine']['of']}."
        if fine > (length := len(self.page.items)):
            return "fine", f"It was number {fine} by score, and the page holds {length}."
        return "display", f"It was number {fine} by score, and lost its place to {self._displacers(row)}."

    def _why_not_recalled(self, row: int) -> str:
        scope, items = self.scope, self.scope.world.items
        if copies := [each for each in copies_of(scope.world, row) if each in self.recalled["row"]]:
            return f"Its near-duplicate {items.name(copies[0])[0]} is a candidate, and a page has one of each family."
        wide = replace(scope, query=replace(scope.query, width=WIDER))
        [candidate], _ = funnel.given_features(wide, self._needs, np.array([row]), Trace())
        if sources := funnel.finders(scope, int(candidate["found_by"])):
            return f"No source recalled it. With {WIDER} times the quotas, these would: {', '.join(sources)}."
        return f"No source recalled it, and none that is on would with {WIDER} times its quota."

    def _displacers(self, row: int) -> str:
        """The rules without which it would be shown."""
        scope, plan = self.scope, self.scope.query.plan
        others = {"a pin": replace(scope, world=replace(scope.world, rules=Rulebook()))}
        for name, change in _DISPLAY_RULES.items():
            feed = plan.feed.model_copy(update={"display": plan.feed.display.model_copy(update=change)})
            others[name] = replace(scope, query=replace(scope.query, plan=replace(plan, feed=feed)))
        item = scope.world.items.hashes[row]
        names = [name for name, each in others.items() if item in funnel.page(each, self.ranked, seed=_SEED).hashes]
        return " and ".join(names) or "several display rules together"

    def _finding(self, row: int) -> Json:
        """The sources that found it, and what brought it to the first."""
        scope, found = self.scope, self.recalled[self.recalled["row"] == row]
        if not len(found):
            return {"sources": [], "because": None}
        if not (sources := funnel.finders(scope, int(found["found_by"][0]))):
            return {"sources": [funnel.CATALOGUE], "because": None}
        sort = KINDS[scope.query.plan.feed.sources[sources[0]].kind].because
        name, title = funnel.reason_of(scope, sort, int(found["because"][0]))
        return {"sources": sources, "because": name and {"sort": sort, "name": name, "title": title}}

    def _score(self, row: int) -> Json:
        """`usual`, the features' contributions, `lift` and `boost` add up to `total`. It need not be a candidate."""
        scope, plan, (candidates, _, features) = self.scope, self.scope.query.plan, self.ranked
        if row not in candidates["row"]:
            own = funnel.given_features(scope, self._needs, np.array([row]), Trace())
            candidates, features = np.concatenate([candidates, own[0]]), np.concatenate([features, own[1]])
        [item], others = features[candidates["row"] == row], self.ranked.features
        model = scope.world.model_of(plan)
        score = partial(learnt_scores, model, plan) if model else partial(formula_scores, formula=plan.feed.formula)
        usual, parts = contributions(score, item, others if len(others) else features)
        no_factors = Rulebook().in_force(scope.query.scene, scope.query.now).factors
        _, lifted = _placed(replace(scope, gate=scope.gate._replace(factors=no_factors)), candidates, features, row)
        (rank, total), learnt = _placed(scope, candidates, features, row), float(score(item[None].copy())[0])
        return {
            "usual": usual,
            "features": [
                {"name": column.name, "value": None if column.use == Use.ID else float(item[at])}
                | {"is_id": column.use == Use.ID, "contribution": float(parts[at])}
                for at in np.argsort(-np.abs(parts), kind="stable")
                if (column := plan.features.columns[at])
            ],
            "learnt": learnt,
            "lift": lifted - learnt,
            "boost": total - lifted,
            "total": total,
            "rank": rank,
        }


def _placed(scope: Scope, candidates: Records, features: Floats, row: int) -> tuple[int, float]:
    """Its rank and its score."""
    ranked = fine_rank(scope, candidates, features)
    [at] = np.flatnonzero(ranked.candidates["row"] == row).tolist()
    return at + 1, float(ranked.scores[at])
