"""Every feature, declared once: the built-in ones, one per source, and the config's. `features.py` fills them."""

from collections.abc import Mapping

import numpy as np

from freshfeed.config import Settings
from freshfeed.config.feed import Formula, Source
from freshfeed.config.learning import COUNTED, Feature
from freshfeed.errors import FreshfeedError
from freshfeed.incremental.counters import CLICKS, LONG_TERM, TODAY
from freshfeed.live.labels import attribute_key
from freshfeed.models.columns import Column, Use, layout_of

FORMULA = tuple(Formula.model_fields)
# Of the item, and of the item with the user.
OF_ITEM = (
    "disliked",
    "disliked_labels",
    "own_strength",
    "next_chance",
    "after_last",
    "age_hours",
    "duration",
    "idle_seconds",
    *[f"share_{life}" for life in (1, 2, 3, 4)],
    *[f"growth_{life}" for life in (1, 2, 3)],
)
ITEM_IDS = ("item", "author", "topic")
OF_USER = (
    "actions",
    "actions_today",
    "action_gap",
    "visit_actions",
    "visit_gap",
    "user_strength",
    "last_strength",
    "user_skip_rate",
    "shown",
    "impression_gap",
    "user_click_rate",
    "recent_click_rate",
    "last_share",
    "last_growth",
    "user_growth",
    "history",
    "hour",
)
REQUEST_IDS = ("scene", "user", "group", "last_item")
FIXED = (*FORMULA, *OF_ITEM, *ITEM_IDS, *OF_USER, *REQUEST_IDS)
_USES = (
    dict.fromkeys(("recall", "long_term", "today", "recent", "disliked_labels"), Use.RISING)
    | dict.fromkeys((*ITEM_IDS, *REQUEST_IDS), Use.ID)
    | {"scene": Use.VALUE}
)
_OF_SIGNALS = ("trending", "rising", "next", "share", "growth", "last_share", "last_growth", "user_growth")
SLICES = (None, "scene", "source", "group")  # then one per counted event type
# A count is a slice and a kind. `per_slice` is -1 for a plain count.
COUNTER = np.dtype([(name, "<i8") for name in ("column", "life", "slice", "kind", "per_slice", "per_kind")])
CROSS = np.dtype([("column", "<i8"), ("count", "<i8"), ("of", "<i8", (4,))])


def built_in(half_lives: tuple[float, ...]) -> dict[str, Feature]:
    """Those that the config could have declared."""
    return {
        "fans": Feature(count="fans"),
        "impressions": Feature(count="impressions"),
        "click_rate": Feature(count="clicks", per="impressions"),
        "click_rate_today": Feature(count="clicks", per="impressions", half_life_hours=half_lives[TODAY]),
        "click_rate_now": Feature(count="clicks", per="impressions", half_life_hours=half_lives[1]),
        "fan_rate": Feature(count="fans", per="impressions"),
        "conversion_rate": Feature(count="conversions", per="fans"),
        "scene_impressions": Feature(count="impressions", by="scene"),
        "scene_click_rate": Feature(count="clicks", per="impressions", by="scene"),
        "source_click_rate": Feature(count="clicks", per="impressions", by="source"),
        "group_fans": Feature(count="fans", by="group", half_life_hours=half_lives[TODAY]),
        "user_topic": Feature(cross=["user", "topic"]),
        "user_author": Feature(cross=["user", "author"]),
        "user_scene": Feature(cross=["user", "scene"]),
        "item_scene": Feature(cross=["item", "scene"]),
        "group_topic": Feature(cross=["group", "topic"]),
    }


class FeatureSet:
    """The columns of the matrix, and what the kernels need to fill those that come from the config."""

    def __init__(self, settings: Settings, sources: Mapping[str, Source]) -> None:
        self._half_lives = half_lives = settings.stream.counters.half_lives_hours
        self.types = sorted(settings.counted_types)
        self.columns = [
            Column.of(name, _USES.get(name, Use.NUMBER), half_lives if name.rstrip("_1234") in _OF_SIGNALS else None)
            for name in FIXED
        ]
        self.columns += [
            Column.of(f"from_{name}", Use.NUMBER, each.kind, each.name, each.order) for name, each in sources.items()
        ]
        self.place_of = {column.name: at for at, column in enumerate(self.columns)}
        self.declared: dict[int, Feature] = {}
        for name, feature in [*built_in(half_lives).items(), *settings.features.items()]:
            self._declare(name, feature)
        self.names, self.layout = list(self.place_of), layout_of(self.columns)
        declared = self.declared.items()
        self.counters = np.array([self._counter(at, each) for at, each in declared if each.count], COUNTER)
        self.crosses = np.array([self._cross(at, each.cross) for at, each in declared if each.cross], CROSS)
        self.item_attributes = [(at, attribute_key(each.item)) for at, each in declared if each.item]
        self.request_values = [(at, each) for at, each in declared if each.user or each.context]
        self.vectors = [(at, each.vector) for at, each in declared if each.vector]

    def _declare(self, name: str, feature: Feature) -> None:
        if name in self.place_of:
            raise FreshfeedError(f"Bad settings in features. The name {name!r} belongs to a built-in feature.")
        if unknown := [part for part in feature.cross or () if part not in self.place_of]:
            raise FreshfeedError(f"Bad settings in features.{name}. No feature before it is named {unknown[0]!r}.")
        definition = feature.model_dump(exclude_none=True)
        if feature.count:
            definition["half_life_hours"] = self._half_lives[self._life(feature)]
        parts = [self.columns[self.place_of[part]].digest for part in feature.cross or ()]
        use = Use.ID if feature.cross else Use.NUMBER if feature.count or feature.vector else Use.VALUE
        self.place_of[name], self.declared[len(self.columns)] = len(self.columns), feature
        self.columns.append(Column.of(name, use, sorted(definition.items()), parts))

    def _life(self, feature: Feature) -> int:
        return self._half_lives.index(feature.half_life_hours) if feature.half_life_hours else LONG_TERM

    def _counter(self, column: int, feature: Feature) -> tuple[int, ...]:
        def count(name: str | None) -> tuple[int, int]:
            if name in self.types:
                return len(SLICES) + self.types.index(name), CLICKS
            return (SLICES.index(feature.by), COUNTED.index(name)) if name else (-1, 0)

        return column, self._life(feature), *count(feature.count), *count(feature.per)

    def _cross(self, column: int, names: list[str]) -> tuple[int, int, list[int]]:
        return column, len(names), [*(self.place_of[name] for name in names), 0, 0][:4]
