"""Computing the features of a request's candidates: one float32 matrix, with NaN for what is not known."""

import math

import numpy as np

from freshfeed.feed.feature_set import FIXED, FORMULA, ITEM_IDS, OF_USER, REQUEST_IDS, SLICES
from freshfeed.feed.habits import fill_habits, fill_own_strengths
from freshfeed.feed.profile import Interests
from freshfeed.feed.pulse import last_lists
from freshfeed.feed.recall import Recall
from freshfeed.feed.sources import Scope
from freshfeed.incremental.counters import FANS, HALF_LIVES, KINDS, NO_SLICE, OVERALL, slice_of
from freshfeed.incremental.signals import Signals
from freshfeed.live.catalogue import Catalogue, vector_key, vector_of
from freshfeed.live.cells import fold
from freshfeed.live.compiled import kernel, prefetch
from freshfeed.live.hashing import AHEAD, Keys, Records, bounds, expect, find, find_each, new_table, put
from freshfeed.live.labels import attribute_key, number_of, text_key, values_of
from freshfeed.live.user import DAY, KEPT_IMPRESSIONS
from freshfeed.models.forest import Floats

RECALL, POPULARITY, FRESHNESS, TRENDING, RISING, NEXT, FIRST_WINDOW = range(7)
END_OF_WINDOWS, RECENT = len(FORMULA), FIXED.index("recent")
DISLIKED, DISLIKED_LABELS, OWN_STRENGTH, NEXT_CHANCE, AFTER_LAST = (
    FIXED.index(name) for name in ("disliked", "disliked_labels", "own_strength", "next_chance", "after_last")
)
AGE, DURATION, IDLE, SHARE, GROWTH = (
    FIXED.index(name) for name in ("age_hours", "duration", "idle_seconds", "share_1", "growth_1")
)
ITEM, AUTHOR, TOPIC = map(FIXED.index, ITEM_IDS)
_USER, _REQUEST = FIXED.index(OF_USER[0]), FIXED.index(REQUEST_IDS[0])
_LARGEST = 1e30  # XGBoost refuses an infinity
_MIX = np.uint64(0x9E3779B97F4A7C15)


def features_of(scope: Scope, recall: Recall, candidates: Records) -> Floats:
    """[candidate, column of the plan's feature set]."""
    plan, world, catalogue = scope.query.plan, scope.world, scope.world.items.arrays
    declared = plan.features
    shown = new_table(2 * KEPT_IMPRESSIONS)
    features = _of_request(scope, shown)[None].repeat(len(candidates), axis=0)
    hashes = np.empty(len(candidates), np.int64)
    _of_items(catalogue, scope.profile.interests, candidates, scope.query.now, hashes, features)
    recall.fill_scores(candidates, hashes, plan.source_columns, plan.source_weights, RECALL, DISLIKED, features)
    fill_own_strengths(scope.profile, shown, hashes, features[:, OWN_STRENGTH])
    for column, entries in zip(
        (NEXT_CHANCE, AFTER_LAST), last_lists(world, scope.profile, scope.live_lists), strict=True
    ):
        if len(entries):
            _of_list(entries, new_table(len(entries)), hashes, features[:, column])
    if world.signals.clock:
        slices = [OVERALL, slice_of("scene", scope.query.scene), NO_SLICE, slice_of("group", scope.group)]
        slices += [slice_of("type", name) for name in declared.types]
        sums = np.empty((len(slices), len(KINDS), HALF_LIVES), np.float32)
        sliced = np.array(slices), plan.source_slices, candidates["source"]
        _of_counters(world.signals, declared.counters, hashes, *sliced, sums, features)
    for column, name in declared.item_attributes:
        _of_attribute(catalogue, candidates["row"], name, features[:, column])
    for column, vector in declared.vectors:
        _fill_cosines(scope, vector_key(vector), candidates["row"], features[:, column])
    _cross(declared.crosses, features, features.view(np.uint32))
    return features


def _of_request(scope: Scope, shown: Records) -> Floats:
    """The row that every candidate starts from."""
    query, profile, declared = scope.query, scope.profile, scope.query.plan.features
    row = np.full(len(declared.columns), math.nan, np.float32)
    fill_habits(profile, len(query.person.past.history), scope.world.signals, query.now, shown, row[_USER:_REQUEST])
    keys = [text and text_key(text) for text in (query.scene, "".join(query.person.ids[-1:]), scope.group)]
    keys.append(profile.recent.keys.item(0) if len(profile.recent.keys) else 0)
    row[_REQUEST : len(FIXED)] = [_code(key or 0) for key in keys]
    if declared.request_values:
        attributes, context = query.person.attributes, {fold(name): value for name, value in query.context.items()}
        for column, feature in declared.request_values:
            text = (
                attributes.get(fold(feature.user), "") if feature.user else context.get(fold(str(feature.context)), "")
            )
            for value in values_of(text)[:1]:
                row[column] = _number_or_code(number_of(value), attribute_key(value))
    return row


def _fill_cosines(scope: Scope, key: int, rows: Records, values: Floats) -> None:
    """With the weighted mean of the anchors' vectors, of those that are as long as the first."""
    catalogue, anchors = scope.world.items.arrays, scope.profile.anchors
    anchor_rows = find_each(catalogue.row_of, anchors.keys)
    if size := _first_size(catalogue, anchor_rows, key):
        _cosines(catalogue, key, anchor_rows, anchors.weights, rows, np.zeros(size, np.float32), values)


@kernel
def freshness(born: float, now: float) -> float:
    """Unlike an exponential, it keeps old items in order."""
    return DAY / (DAY + max(now - born, 0.0))


@kernel
def _code(key: int) -> float:
    """24 bits of a hash, which a float32 holds exactly."""
    return float(key >> 20 & 0xFFFFFF) if key else math.nan


@kernel
def _number_or_code(number: float, key: int) -> float:
    return number if abs(number) < _LARGEST else _code(key)


@kernel
def _of_items(
    catalogue: Catalogue, interests: Interests, candidates: Records, now: float, hashes: Keys, features: Floats
) -> None:
    for at in range(len(candidates)):
        start, end = bounds(catalogue.items[candidates[at]["row"]]["labels"])
        for label in range(start, min(end, start + 2)):
            prefetch(catalogue.tokens, catalogue.labels[label])
    for at in range(len(candidates)):
        candidate, row = candidates[at], features[at]
        item = catalogue.items[candidate["row"]]
        hashes[at] = item["hash"]
        row[RECALL], row[TRENDING] = candidate["recall"], candidate["trending"]
        row[RISING], row[NEXT] = candidate["rising"], candidate["next"]
        row[POPULARITY], row[FRESHNESS] = item["popularity"], freshness(item["born"], now)
        row[AGE] = max(now - item["born"], 0) / 3600 if item["born"] else np.nan
        row[DURATION] = min(item["duration"], _LARGEST) if item["duration"] else np.nan
        for feature in range(FIRST_WINDOW, END_OF_WINDOWS):
            row[feature] = 0
        start, end = bounds(item["labels"])
        for label in range(start, end):
            place = find(interests.place_of, catalogue.labels[label])
            for window in range(END_OF_WINDOWS - FIRST_WINDOW):
                row[FIRST_WINDOW + window] += interests.windows[place, window]
        for feature in range(FIRST_WINDOW, END_OF_WINDOWS):  # so that many tags do not beat the right one
            row[feature] = min(max(row[feature] / math.sqrt(max(end - start, 1)), -1), 1)
        row[DISLIKED_LABELS] = min(row[RECENT], 0)
        topic = start + (item["author"] != 0)  # the first category, or else the first tag
        row[ITEM], row[AUTHOR] = _code(item["hash"]), _code(catalogue.tokens[item["author"]]["key"])
        row[TOPIC] = _code(catalogue.tokens[catalogue.labels[topic]]["key"]) if topic < end else np.nan


@kernel
def _of_list(entries: Records, place_of: Records, hashes: Keys, values: Floats) -> None:
    for at in range(len(entries)):
        put(place_of, entries[at]["item"], at + 1)
    for at in range(len(hashes)):
        place = find(place_of, hashes[at])
        values[at] = entries[place - 1]["score"] if place else 0


@kernel
def _of_counters(
    signals: Signals,
    counters: Records,
    hashes: Keys,
    slices: Keys,
    source_slices: Keys,
    sources: Records,
    sums: Floats,
    features: Floats,
) -> None:
    moment = signals.moment[0]
    for at in range(len(hashes)):
        expect(signals.row_of, hashes[min(at + AHEAD, len(hashes) - 1)])
        row, slices[_BY_SOURCE] = features[at], source_slices[sources[at]]
        for each in range(len(slices) - 1, -1, -1):
            found = find(signals.row_of, hashes[at] ^ slices[each] << 32) if slices[each] != NO_SLICE else 0
            tally = signals.tallies[found]
            idle = max(moment["clock"] - tally["time"], 0.0)
            for life in range(HALF_LIVES):
                left = np.exp2(np.float32(-idle * moment["rates"][life])) if found else np.float32(0)
                for kind in range(len(KINDS)):
                    sums[each, kind, life] = tally["sums"][kind, life] * left
        row[IDLE] = idle if found else np.nan
        for life in range(HALF_LIVES):
            row[SHARE + life] = sums[0, FANS, life] / (moment["totals"][life] + 1)
        for life in range(HALF_LIVES - 1):  # a steady item has 1; a new one more, and a fading one less
            row[GROWTH + life] = row[SHARE + life] / row[SHARE + life + 1] if row[SHARE + life + 1] else np.nan
        for number in range(len(counters)):
            counter = counters[number]
            value: float = np.float64(sums[counter["slice"], counter["kind"], counter["life"]])
            if counter["per_slice"] >= 0:
                whole = sums[counter["per_slice"], counter["per_kind"], counter["life"]]
                value = (value + 0.5) / (whole + 2) if whole else np.nan
            row[counter["column"]] = value


_BY_SOURCE = SLICES.index("source")


@kernel
def _of_attribute(catalogue: Catalogue, rows: Records, name: int, values: Floats) -> None:
    """Of several values, the first."""
    for at in range(len(rows)):
        for place in range(*bounds(catalogue.items[rows[at]]["attributes"])):
            attribute = catalogue.attributes[place]
            if attribute["name"] == name:
                values[at] = _number_or_code(attribute["number"], attribute["value"])
                break


@kernel
def _first_size(catalogue: Catalogue, rows: Keys, key: int) -> int:
    size = 0
    for row in rows:
        size = size or len(vector_of(catalogue, row, key))
    return size


@kernel
def _cosines(
    catalogue: Catalogue, key: int, anchors: Keys, weights: Records, rows: Records, taste: Floats, values: Floats
) -> None:
    for at in range(len(anchors)):
        vector = vector_of(catalogue, anchors[at], key)
        for place in range(len(taste) if len(vector) == len(taste) else 0):
            taste[place] += weights[at] * vector[place]
    length = math.sqrt(_dot(taste, taste))
    for at in range(len(rows)):
        vector = vector_of(catalogue, int(rows[at]), key)
        if length and len(vector) == len(taste):
            values[at] = _dot(taste, vector) / length


@kernel
def _dot(one: Floats, other: Floats) -> float:
    total = np.float32(0)
    for place in range(len(one)):
        total += one[place] * other[place]
    return float(total)


@kernel
def _cross(crosses: Records, features: Floats, bits: Records) -> None:
    """Missing where one of its parts is."""
    for at in range(len(features)):
        for number in range(len(crosses)):
            cross, key, is_known = crosses[number], np.uint64(0), True
            for part in range(cross["count"]):
                column = cross["of"][part]
                key = (key ^ key >> np.uint64(29) ^ np.uint64(bits[at, column])) * _MIX
                is_known &= not math.isnan(features[at, column])
            features[at, cross["column"]] = np.float32(key >> np.uint64(40)) if is_known else np.nan
