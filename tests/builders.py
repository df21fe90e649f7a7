"""A builder from plain records, with no Spark."""

import numpy as np
import pyarrow as pa

from freshfeed.builder.build import Builder, Models
from freshfeed.builder.content import Encoder
from freshfeed.builder.copies import join_families
from freshfeed.builder.facts import CONTENT, Described
from freshfeed.builder.library import Library
from freshfeed.config import ItemList
from freshfeed.store import SCORED_ITEM

NOW = 1.7e9


def described(records):
    return Described(pa.Table.from_pylist(records, CONTENT))


def builder_of(records, limits=None, **lists):
    items, lists = described(records), lists or {"content": {}}
    encoder = Encoder.fit(items, {})
    configs = {name: ItemList(method="built", **each) for name, each in lists.items()}
    library = Library.of(items, configs, encoder, encoder.encode(items))
    library.fit_layouts(0.97)
    join_families(library, np.arange(len(library)), limits or {})
    return Builder(library, limits or {}, dict.fromkeys(lists, Models()))


def no_lists(name, anchors):
    return np.zeros(0, SCORED_ITEM), np.zeros(len(anchors) + 1, np.int64)


def list_of(builder, item_id, name="content", lookup=no_lists):
    ids = builder.library.ids
    return [ids[row] for row in builder.build(name, np.array([ids.index(item_id)]), lookup, NOW).columns]
