"""Every kind of list from one day's tables: what the nightly job, `evaluate`, `tune` and the backtest all call."""

from collections.abc import Collection
from dataclasses import dataclass, field
from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.builder.build import Builder
from freshfeed.builder.content import Encoder
from freshfeed.builder.copies import join_families
from freshfeed.builder.facts import Described
from freshfeed.builder.library import Library, reusable
from freshfeed.config import ItemList, Settings
from freshfeed.frames import end_of, union_all
from freshfeed.lake import LISTS
from freshfeed.lists.built import built_lists, taught
from freshfeed.lists.clicks import clicks_of, no_clicks
from freshfeed.lists.item_to_item import item_lists
from freshfeed.lists.learning import learn, query_lists, sequence_arrays
from freshfeed.lists.library import content_of, people_of
from freshfeed.lists.personal import tastes, user_cf
from freshfeed.live.hashing import Records


class Material(NamedTuple):
    """Up to the end of the `day`. Without `served` nothing is known of attractiveness."""

    day: date
    feedback: DataFrame
    events: DataFrame
    items: DataFrame
    served: DataFrame | None = None
    labels: DataFrame | None = None
    earlier: Library | None = None  # whose sentence vectors are kept

    def as_it_was(self) -> "Material":
        """For an earlier day: without the items that came later, and with none taken down."""
        is_out = F.coalesce(F.unix_seconds("published_at") <= end_of(self.day), F.lit(True))
        return self._replace(items=self.items.where(is_out).drop("hidden", "expires_at"))


@dataclass
class Made:
    rows: DataFrame  # of the table `lists`
    builder: Builder | None = None  # if there is a built list, and an item to build it from
    sequences: dict[str, dict[str, Records]] = field(default_factory=dict)  # the arrays of each GRU
    notes: dict[str, str] = field(default_factory=dict)  # on each built list


class Vectors(NamedTuple):
    """The items with their vectors, and what else was learnt with those."""

    library: Library
    rows: list[DataFrame]  # of the table `lists`
    sequences: dict[str, dict[str, Records]]


def every_list(
    material: Material, settings: Settings, names: Collection[str] | None = None, vectors: Vectors | None = None
) -> Made:
    """The named lists and learnt vectors, or all; with those that they are built from. `vectors` are not made again."""
    feedback, spark = material.feedback, material.feedback.sparkSession
    lists, sources, counted = _wanted(settings, names)
    rows, read = item_lists(feedback, counted, settings.blocks) if counted else LISTS.empty(spark), LISTS.empty(spark)
    if read_names := sorted(sources & counted.keys()):
        rows = rows.localCheckpoint()
        read = rows.where(F.col("list").isin(read_names))
    personal = [user_cf(name, feedback, each, settings) for name, each in lists.items() if each.method == "usercf"]
    if not (vectors := vectors or every_vector(material, settings, names)):
        return Made(union_all([rows, *personal]))
    made = Made(union_all([rows, *personal, *vectors.rows]), sequences=vectors.sequences)
    if vectors.library.lists:
        _add_built(made, vectors.library, material, read, settings)
    return made


def every_vector(material: Material, settings: Settings, names: Collection[str] | None = None) -> Vectors | None:
    """What the named lists and learnt vectors, or all, need. None if they need none, or no item can have one."""
    lists, sources, counted = _wanted(settings, names)
    wanted = {*(settings.vectors if names is None else names), *sources}
    wanted.update(*([each.vector or "", *(each.features or ())] for each in lists.values()))
    learns = {name: each for name, each in settings.vectors.items() if each.is_learnt and name in wanted}
    if not (learns or any(each.is_built for each in lists.values())):
        return None
    with_bare = bool(learns or sources & {*counted, *settings.stream.lists})
    if not len(content := content_of(material.items, material.feedback, settings, material.day, with_bare)):
        return None
    vectors = Vectors(_library(Described(content), lists, settings, material.earlier), [], {})
    if learns:
        _add_learnt(vectors, material, lists, settings.model_copy(update={"vectors": learns}))
    return vectors


def _wanted(
    settings: Settings, names: Collection[str] | None
) -> tuple[dict[str, ItemList], set[str], dict[str, ItemList]]:
    """The named lists, the sources of their candidates, and the counted lists among both."""
    lists = {name: each for name, each in settings.lists.items() if names is None or name in names}
    sources = {source for each in lists.values() for source in each.candidates or ()}
    counted = {name: each for name, each in settings.lists.items() if each.is_counted and name in {*lists, *sources}}
    return lists, sources, counted


def _library(items: Described, lists: dict[str, ItemList], settings: Settings, earlier: Library | None) -> Library:
    encoder = Encoder.fit(items, settings.vectors)
    vectors = encoder.encode(items, reusable(earlier, items, encoder) if earlier else {})
    return Library.of(items, {name: each for name, each in lists.items() if each.is_built}, encoder, vectors)


def _add_learnt(vectors: Vectors, material: Material, lists: dict[str, ItemList], settings: Settings) -> None:
    (library, parts, sequences), spark = vectors, material.feedback.sparkSession
    people = people_of(material.feedback, material.events, library, settings)
    for name, config in settings.vectors.items():
        learnt = learn(people, len(library), config)
        library.put_vectors(name, learnt.items[:, : config.size])
        if len(learnt.words[0]):
            parts.append(spark.createDataFrame(pa.table(query_lists(name, learnt, people, library))))
        if learnt.weights:
            sequences[name] = sequence_arrays(learnt, library, config)
        parts += [
            tastes(spark, list_name, each.k, people, learnt, library.ids, is_logit=config.method == "gru")
            for list_name, each in lists.items()
            if each.vector == name and learnt.items.any()
        ]


def _add_built(made: Made, library: Library, material: Material, counted: DataFrame, settings: Settings) -> None:
    config, now, clicks = settings.building, end_of(material.day), no_clicks(library)
    library.fit_layouts(config.recall)
    limits = {name: each.copies_from for name, each in settings.vectors.items() if each.copies_from}
    builder = made.builder = Builder(library, limits if config.copies else None)
    if config.copies:
        join_families(library, np.arange(len(library)), limits)
    if material.served is not None and any(each.ranker == "attractiveness" for each in library.lists.values()):
        tables = material.served, material.events, material.items, material.feedback
        clicks = clicks_of(*tables, library, settings, material.day)
    made.notes = taught(builder, counted, material.labels, clicks, config, now)
    made.rows = made.rows.unionByName(built_lists(builder, counted, now))
