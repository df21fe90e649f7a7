"""The two answers that start from the caller's items: an item's neighbours, and an order for given candidates."""

from itertools import islice

import numpy as np

from freshfeed.config.lists import CONTENT_LIST
from freshfeed.events import id_hash
from freshfeed.feed.funnel import Json, Page, Trace, describe, given_features
from freshfeed.feed.gate import admitted, gate_for
from freshfeed.feed.profile import Seeds
from freshfeed.feed.query import Query, World
from freshfeed.feed.ranking import fine_rank
from freshfeed.feed.recall import Recall, blend
from freshfeed.feed.sources import Scope
from freshfeed.live.hashing import Keys, find, find_each, within
from freshfeed.live.hot_lists import Lists

SHARED_LABELS, GIVEN = "labels", "given"
_LABEL_CANDIDATES = 200


def want_neighbours(world: World, anchor: Keys, name: str | None) -> tuple[Lists, Lists]:
    """The named list; or else the first nightly one, the one from content, and the first live one."""
    nightly, live = world.nightly_lists(), Lists(world.live_lists)
    for lists, names in ((nightly, world.list_weights), (live, world.live_names)):
        for each in [name] if name else [*islice(names, 1), CONTENT_LIST]:
            if each in names:
                lists.want(each, anchor)
    return nightly, live


def similar(query: Query, world: World, item_id: str, nightly: Lists, live: Lists) -> list[Json]:
    """The item's wanted lists, one after the other; then the popular and the new items that share its rarest labels.

    The query excludes the item.
    """
    items, row = world.items, world.items.row(item_id)
    gate = gate_for(query, world, query.person.state.entries)
    recall, anchor = Recall(items, gate, query.n), Seeds(np.array([id_hash(item_id)]), np.ones(1))
    found: list[Json] = []
    wanted = [(each, name) for each in (nightly, live) for name in each.spans]
    for lists, name in [*wanted[:1], *sorted(wanted[1:], key=lambda each: each[1] == CONTENT_LIST)]:
        recall.from_blend(
            blend(lists, {name: 1}, anchor), 0, query.n + len(found), found[-1]["score"] / 2 if found else 1.0
        )
        found += [
            describe(items, each, score, name, (item_id, items.as_anchor(row, query.now)[1]))
            for each, score in recall.candidates[len(found) :][["row", "recall"]].tolist()
        ]
    tokens = within(items.arrays.labels, int(items.arrays.items["labels"][row])).astype(np.int64)
    if len(found) == query.n or not len(tokens):
        return found
    rarity = np.log1p(len(items) / np.maximum(items.arrays.tokens["items"][tokens], 1))
    order, quota = np.argsort(-rarity, kind="stable"), _LABEL_CANDIDATES + query.n
    alike = Recall(items, gate, 2 * quota)
    for chain_order in ("hot", "new"):
        alike.from_chains(Seeds(tokens[order], rarity[order]), chain_order, 0, quota, 1.0)
    others = alike.candidates[~np.isin(alike.candidates["row"], recall.candidates["row"])]
    weight_of = dict(zip(tokens.tolist(), (rarity / rarity.sum()).tolist(), strict=True))
    labels = [
        within(items.arrays.labels, span).tolist() for span in items.arrays.items["labels"][others["row"]].tolist()
    ]
    shares = np.array([sum(weight_of.get(token, 0) for token in each) for each in labels])
    ceiling = found[-1]["score"] / 2 if found else 1
    for at in np.argsort(-shares, kind="stable")[: query.n - len(found)]:
        because = items.label(int(others["because"][at])), None
        found.append(describe(items, int(others["row"][at]), shares[at] * ceiling, SHARED_LABELS, because))
    return found


def ordered(scope: Scope, needs: dict[str, list[str]], item_ids: list[str], trace: Trace) -> Page:
    """Ranks the caller's own candidates. Seen items stay, since a search must find them; forbidden ones go."""
    items, gate, item_ids = scope.world.items, gate_for(scope.query, scope.world, None), list(dict.fromkeys(item_ids))
    hashes = np.array([id_hash(each) for each in item_ids], np.int64)
    rows = find_each(items.arrays.row_of, hashes)
    allowed = rows[admitted(items.arrays, gate, rows.astype(np.int32))]
    ranked = fine_rank(scope, *given_features(scope, needs, allowed, trace))
    found = [
        describe(items, row, score, GIVEN, (None, None))
        for row, score in zip(ranked.candidates["row"].tolist(), ranked.scores.tolist(), strict=True)
    ]
    # An item that nothing is known of comes last, if no condition and no record outside the pool can bar it.
    if items.is_whole and not (gate.is_shut or len(gate.tests) or len(gate.categories)):
        unknown = [at for at in np.flatnonzero(rows == 0) if find(gate.factors, int(hashes[at])) >= 0]
        found += [describe(items, 0, 0, GIVEN, (None, None)) | {"item_id": item_ids[at]} for at in unknown]
    return Page(found, [], not (len(scope.profile.anchors.keys) or scope.profile.liked), ranked.features)
