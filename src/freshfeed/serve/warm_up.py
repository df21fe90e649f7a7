"""Runs every kernel once on a toy world, with the types that real requests have, so that none compiles in a request."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from freshfeed.config import Settings
from freshfeed.config.conditions import Condition
from freshfeed.config.learning import Feature
from freshfeed.events import id_hash
from freshfeed.feed import funnel, related
from freshfeed.feed.plans import HOME, Plan, Plans
from freshfeed.feed.query import Query, World
from freshfeed.feed.rules import Rule, Rulebook
from freshfeed.incremental.counters import COUNTER, OVERALL
from freshfeed.incremental.signal_writer import SignalWriter
from freshfeed.incremental.signals import viewed
from freshfeed.incremental.tables import COUNTS, Write
from freshfeed.live import user
from freshfeed.live.blocks import BlockWriter
from freshfeed.live.catalogue import Items
from freshfeed.live.hashing import read_only
from freshfeed.live.hot_lists import HotLists, Lists, write_hot_lists
from freshfeed.live.person import Person
from freshfeed.live.pool import Pool
from freshfeed.models.forest import NODE
from freshfeed.models.ftrl import Rates
from freshfeed.models.ranker import EDGES, Card, Goal, Ranker, numbers_of
from freshfeed.models.serving import CHAMPION, Model

_NOW = 1e9


def warm_up() -> None:
    features = {"a": Feature(item="a"), "b": Feature(context="b"), "v": Feature(vector="v")}
    settings = Settings.model_construct(features=features)  # else the defaults, whatever the environment says
    kinds = [user.ACTION, user.REJECTION, user.SERVED, user.IMPRESSION, user.FOLLOW]
    entries = [user.pack_entry(id_hash(str(at)), int(_NOW), kinds[at % len(kinds)], 32) for at in range(10)]
    state = user.UserState().with_entries(b"".join(entries))
    folded = state.folded_up(_NOW, user.DAY)
    folded.with_entries(entries[0]).folded_up(_NOW, user.DAY)
    user.UserState().lacks(state.news, _NOW)
    user.UserState().lacks(state.entries, _NOW)
    feed = settings.feed.model_copy(update={"fine": 1})
    plan = Plans(settings.model_copy(update={"feed": feed})).plan(HOME, None)
    world = replace(_toy_world(settings), models={CHAMPION: _toy_model(plan)})
    narrowing = {"a": Condition(any_of="b")}
    query = Query(
        Person(("reader",), folded), plan, _NOW, 5, tail=np.ones(1, np.int64), filter=narrowing, context={"b": "c"}
    )
    scope, needs = funnel.prepare(query, world)
    scope.lists.supply([None] * len(scope.lists.missing))
    funnel.page(scope, funnel.still_admitted(scope, funnel.rank(scope, needs, funnel.Trace())))
    funnel.rank(*funnel.prepare(Query(Person(), plan, _NOW, n=100), world), funnel.Trace())
    related.ordered(*funnel.prepare(query, world), ["1", "unknown"], funnel.Trace())
    related.similar(query, world, "1", Lists(world.hot_lists), Lists(world.live_lists))


def _toy_model(plan: Plan) -> Model:
    columns, goal = plan.features.columns, Goal.valuing("click", None, np.zeros(0))
    card = Card(
        features=columns,
        goals=[goal],
        origin="served",
        trained_until=0,
        formula=plan.feed.formula,
        bits=10,
        rates=Rates(1, 1, 0, 0),
    )
    edges = np.zeros((len(numbers_of(columns)), EDGES), np.float32)
    ranker = Ranker(card, {"nodes": np.zeros((1, 2), NODE), "leaves": np.zeros((1, 2), np.float32), "edges": edges})
    return Model.of(ranker, read_only({"": np.zeros((1, ranker.size), np.float32)})[""], columns)


def _toy_world(settings: Settings) -> World:
    pool, more = Pool(vector_names=["v"]), {"attributes": {"a": "b"}, "vectors": {"v": [1.0]}}
    pool.merge({"item_id": str(at), "tags": ["tag"], "updated_at": _NOW} | more for at in range(40))
    items = Items(pool.write(settings.index, _NOW).arrays, list(settings.index.orders), is_whole=True)
    rows = [{"list": "list", "anchor": id_hash(anchor), "items": [id_hash("30")], "scores": [1.0]} for anchor in "01"]
    lists = read_only(write_hot_lists([pa.RecordBatch.from_pylist(rows)], 2, 2) | {"blocks": BlockWriter(0).table})
    blocks = lists.pop("blocks")
    rules = Rulebook([Rule(action="pin", item_id="20", position=1), Rule(action="boost", tag="tag", factor=2)])
    signals = SignalWriter(settings)
    counter = np.ones(1, COUNTER)
    counter["item"], counter["slice"] = id_hash("2"), OVERALL
    signals.put([Write(COUNTS, counter["item"], [counter.tobytes()])])
    live = viewed(signals.arrays, signals.whole)
    return World(
        settings, items, HotLists(**lists, whole=["list"]), {"list": 1}, blocks, rules, *live, refreshed={"list": 1}
    )
