"""Gathering what the builder and the learnt vectors need. Each is bounded by `building`, so one process holds it."""

from datetime import date
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.builder.facts import CONTENT, MAX_TEXT
from freshfeed.builder.library import Library
from freshfeed.config import Settings
from freshfeed.frames import decay, end_of, exact_sum
from freshfeed.lake import EVENTS, ITEMS
from freshfeed.lists.priority import with_priority
from freshfeed.live.entries import SEARCH_WORDS
from freshfeed.live.hashing import Keys
from freshfeed.live.labels import Label, text_key, words_of
from freshfeed.vectors.learnt import Trails

_DRAWS = 10**6


class People(NamedTuple):
    trails: Trails
    ids: pa.Array  # of the users
    words: Keys  # as a user's journal knows them


def content_of(items: DataFrame, feedback: DataFrame, settings: Settings, day: date, with_bare: bool) -> pa.Table:
    """The items of the highest priority, first. `with_bare` adds those that only the log knows."""
    items, now = ITEMS.conform(items), end_of(day)
    if not with_bare:
        is_written = F.coalesce("title", "text").isNotNull()
        if (items := items.where(is_written | (F.size("tags") > 0) | (F.size("vectors") > 0))).isEmpty():
            return CONTENT.empty_table()
    fans, impressions = (exact_sum(each).alias(name) for name, each in counts_at(settings, day).items())
    rows = items.join(feedback.groupBy("item_id").agg(fans, impressions), "item_id", "full" if with_bare else "left")
    rows = rows.withColumns({"popularity": F.col("fans"), "recent_impressions": F.lit(0)})
    # An old export's items were written long after its last day, which says nothing of their age.
    written = F.unix_seconds(F.array_min(F.map_values("field_times")))
    columns = {
        "born": F.coalesce(F.unix_seconds("published_at"), F.when(written <= now, written)),
        "until": F.when(F.col("hidden"), 0).otherwise(F.unix_seconds("expires_at")),
        "text": F.substring("text", 1, MAX_TEXT),
    }
    best = with_priority(rows, settings.pool, now).sort(F.desc("priority"), "item_id")
    return best.limit(settings.building.max_items).withColumns(columns).select(CONTENT.names).toArrow().cast(CONTENT)


def counts_at(settings: Settings, day: date) -> dict[str, Column]:
    """What a row of feedback adds to its item's `fans` and `impressions` at the end of the day."""
    left = decay(F.col("time"), day, settings.stream.counters.half_lives_hours[-1] / 24)
    return {"fans": (F.col("strength") > 0).cast("int") * left, "impressions": F.col("impressions") * left}


def people_of(feedback: DataFrame, events: DataFrame, library: Library, settings: Settings) -> People:
    """The positives on the library's items, and the searches, of as many users as `building.max_pairs` allows."""
    rows = feedback.where(F.col("strength") > 0)
    share = settings.building.max_pairs / max(rows.count(), 1)
    searches = EVENTS.conform(events).where((F.col("type") == "search") & F.col("query").isNotNull())
    rows = rows.unionByName(searches.select("user_id", "time", "query"), allowMissingColumns=True)
    rows = rows.where(F.pmod(F.xxhash64(F.lit("vectors"), "user_id"), F.lit(_DRAWS)) < share * _DRAWS)
    columns = F.unix_seconds("time").alias("time"), F.xxhash64("item_id").alias("item"), "strength", "query"
    table = rows.select("user_id", *columns).toArrow()
    # Events of one instant get an order of their user's own, or the same items would always be next to each other.
    shuffled = table["item"].to_numpy() * (2 * _codes(table["user_id"]) + 1)
    table = table.append_column("order", [shuffled]).sort_by(
        [(name, "ascending") for name in ("user_id", "time", "order")]
    )
    is_search = table["query"].is_valid().to_numpy()
    asked = [words_of(query)[:SEARCH_WORDS] for query in table["query"].drop_null().to_pylist()]
    keys = np.array([text_key(word, Label.WORD) for words in asked for word in words], np.int64)
    words, numbers = np.unique(keys, return_inverse=True)
    items = library.rows_of(table["item"].to_numpy())
    repeats = (items >= 0).astype(np.int64)
    repeats[is_search] = list(map(len, asked))
    places = np.repeat(np.arange(len(table)), repeats)
    tokens = items[places]
    tokens[is_search[places]] = -1 - numbers
    users = table["user_id"].take(places).combine_chunks().dictionary_encode()
    strengths = table["strength"].fill_null(0).to_numpy()[places]
    trails = Trails(users.indices.to_numpy().astype(np.int64), tokens, table["time"].to_numpy()[places], strengths)
    return People(trails, users.dictionary, words)


def _codes(texts: pa.ChunkedArray) -> Keys:
    return np.asarray(pc.rank(texts, tiebreaker="dense").to_numpy(), np.int64)
