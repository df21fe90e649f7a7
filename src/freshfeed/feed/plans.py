"""Scenes and experiments: which settings a request runs under. Stages never learn an experiment's name."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from math import prod

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from freshfeed.config import Settings
from freshfeed.config.conditions import Condition
from freshfeed.config.feed import BUILT_IN_SOURCES, NETWORKS, Feed, Scorer, Source, SourceKind, overlaid
from freshfeed.config.learning import BUILT_IN_OBJECTIVES
from freshfeed.config.section import problems
from freshfeed.errors import FreshfeedError
from freshfeed.feed.feature_set import FeatureSet
from freshfeed.incremental.counters import NO_SLICE, slice_of
from freshfeed.live.hashing import Keys
from freshfeed.live.labels import text_key
from freshfeed.models.ranker import CHEAPER
from freshfeed.models.serving import CHAMPION

HOME = "home"
MAX_PLANS = 20_000
_Choice = tuple[str, str]  # an experiment and one of its arms


@dataclass(frozen=True)
class Plan:
    feed: Feed
    conditions: list[tuple[str, Condition]]  # of all its overlays, so that none can lift another's
    arms: dict[str, str]
    features: FeatureSet  # the same in every plan

    @cached_property
    def cheaper(self) -> "Plan":
        """Without its network."""
        return replace(self, feed=self.feed.model_copy(update={"scorer": CHEAPER}))

    @cached_property
    def source_columns(self) -> Keys:
        return np.array([self.features.place_of[f"from_{name}"] for name in self.feed.sources], np.int64)

    @cached_property
    def source_weights(self) -> NDArray[np.float64]:
        return np.array([source.weight for source in self.feed.sources.values()], np.float64)

    @cached_property
    def source_slices(self) -> Keys:
        """And one for the candidates that no source found."""
        return np.array([*(slice_of("source", name) for name in self.feed.sources), NO_SLICE], np.int64)


class Plans:
    """Builds every combination of a scene and arms at once, so that a bad one stops the start and not a request."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._layers: dict[str, list[tuple[float, _Choice]]] = defaultdict(list)  # each arm with its upper bound
        self._layer_of: dict[_Choice, str] = {}
        for name, experiment in settings.experiments.items():
            layer = self._layers[experiment.layer or name]
            for arm_name, arm in experiment.arms.items():
                layer.append((arm.share + (layer[-1][0] if layer else 0), (name, arm_name)))
                self._layer_of[name, arm_name] = experiment.layer or name
            if layer[-1][0] > 1 + 1e-9:
                raise FreshfeedError(f"The shares in the layer {experiment.layer or name!r} add up to more than 1.")
            for scene in experiment.scenes or ():
                self.scene(scene)
        scenes = [HOME, *settings.scenes]
        options = [[None, *(choice for _, choice in layer)] for layer in self._layers.values()]
        if len(scenes) * prod(map(len, options)) > MAX_PLANS:
            raise FreshfeedError(f"The scenes and arms make over {MAX_PLANS:,} combinations. End some experiments.")
        combinations = [tuple(filter(None, choices)) for choices in product(*options)]
        built = {(scene, choices): self._build(scene, choices) for scene in scenes for choices in combinations}
        sources: dict[str, Source] = {}
        for feed, _ in built.values():
            sources |= {name: source for name, source in feed.sources.items() if name not in sources}
        self.sources, self.source_names, self.features = sources, list(sources), FeatureSet(settings, sources)
        self._plans = {key: Plan(*each, dict(key[1]), self.features) for key, each in built.items()}

    @cached_property
    def rankers(self) -> set[str | int]:
        """What `feed.ranker` says anywhere."""
        return {plan.feed.ranker for plan in self._plans.values()}

    @cached_property
    def networks(self) -> set[Scorer]:
        """Those that `feed.scorer` names anywhere."""
        return {plan.feed.scorer for plan in self._plans.values() if plan.feed.scorer in NETWORKS}

    def names(self, kind: SourceKind) -> set[str]:
        """The lists, pools or inputs that some source of this kind reads."""
        sources = (named for plan in self._plans.values() for named in plan.feed.sources.items())
        return {source.name or name for name, source in sources if source.kind == kind}

    def readers(self, lists: Collection[str]) -> set[str]:
        """The sources that read one of these lists by its name."""
        sources = (named for plan in self._plans.values() for named in plan.feed.sources.items())
        return {name for name, source in sources if source.kind == "lists" and source.name in lists}

    @cached_property
    def pools(self) -> set[str]:
        return self.names("pool")

    def scene(self, name: str) -> str:
        """Once scenes are configured a misspelt name is an error, since it would escape that scene's filter."""
        scenes = self._settings.scenes
        if scenes and name not in scenes and name != HOME:
            raise FreshfeedError(f"No scene is named {name!r}. There are: {', '.join({HOME: {}} | scenes)}.")
        return name if scenes else HOME

    def plan(self, scene: str, user_id: str | None, arm: str | None = None) -> Plan:
        """`arm` names arms, as `ARM` or `EXPERIMENT/ARM` between commas, in place of their layers' assignment."""
        chosen = {self._layer_of[choice]: choice for choice in map(self._named, arm.split(",") if arm else ())}
        choices = []
        for layer, arms in self._layers.items():
            choice = chosen.get(layer)
            if choice is None and user_id is not None:
                point = text_key(f"{layer}/{user_id}") / 2**64 + 0.5
                choice = next((each for bound, each in arms if point < bound), None)
            if choice and scene in (self._settings.experiments[choice[0]].scenes or [scene]):
                choices.append(choice)
        return self._plans[self.scene(scene), tuple(choices)]

    def forced(self, arm: str) -> tuple[str, ...]:
        """The experiments whose arm a request names."""
        return tuple(self._named(name)[0] for name in arm.split(","))

    def _named(self, name: str) -> _Choice:
        matches = [choice for choice in self._layer_of if name.strip() in (choice[1], "/".join(choice))]
        if len(matches) != 1:
            known = ", ".join(map("/".join, matches or self._layer_of)) or "none"
            raise FreshfeedError(f"The arm {name!r} is {'ambiguous' if matches else 'unknown'}. There are: {known}.")
        return matches[0]

    def _build(self, scene: str, choices: tuple[_Choice, ...]) -> tuple[Feed, list[tuple[str, Condition]]]:
        settings = self._settings
        overlays = {f"scenes.{scene}": settings.scenes.get(scene, {})} | {
            f"experiments.{name}.arms.{arm}.feed": settings.experiments[name].arms[arm].feed for name, arm in choices
        }
        values, conditions = settings.feed.model_dump(exclude={"filter"}), list(settings.feed.filter.items())
        self._check_names("feed", settings.feed)
        for place, overlay in overlays.items():
            ranker = {"ranker": "formula"} if "formula" in overlay else {}  # a model would ignore those weights
            values = overlaid(values | {"filter": {}} | ranker, overlay)
            try:
                feed = Feed(**values)
            except ValidationError as error:
                raise FreshfeedError(f"Bad settings in {place}. {problems(error.errors())}") from None
            self._check_names(place, feed)
            conditions += feed.filter.items()
        # A pinned version may have a network that is no longer trained.
        if feed.ranker == CHAMPION and feed.scorer in NETWORKS and feed.scorer not in settings.training.networks:
            place = next((place for place, overlay in reversed(overlays.items()) if "scorer" in overlay), "feed")
            raise FreshfeedError(f"Bad settings in {place}. scorer: add {feed.scorer} to training.networks.")
        return feed, conditions

    def _check_names(self, place: str, feed: Feed) -> None:
        settings = self._settings
        candidates = [name for name, each in settings.inputs.items() if each.kind == "candidates"]
        if unknown := sorted(feed.goals.keys() - settings.objectives.keys() - BUILT_IN_OBJECTIVES.keys()):
            raise FreshfeedError(f"Bad settings in {place}. goals: no objective is named {unknown[0]!r}.")
        for name, source in feed.sources.items():
            checks = [("order", source.order, list(settings.index.orders))]
            # A built-in source finds nothing where the config has lists of its own.
            if source.kind == "lists" and source.name not in (None, BUILT_IN_SOURCES.get(name, {}).get("name")):
                checks.append(("list", str(source.name), list(settings.lists)))
            if method := {"queries": "word2vec", "sequence": "gru"}.get(source.kind):
                vectors = [each for each, vector in settings.vectors.items() if vector.method == method]
                checks.append((f"{method} vector", source.name or name, vectors))
            if source.kind == "live":
                checks.append(("live list", source.name or name, list(settings.stream.lists)))
            if source.kind == "trending" and source.name:
                checks.append(("kind of trending", source.name, ["scene", "group"]))
            if source.kind == "candidates":
                checks.append(("input of candidates", source.name or name, candidates))
            for what, given, known in checks:
                if given not in known:
                    raise FreshfeedError(
                        f"Bad settings in {place}. sources.{name}: no {what} is named {given!r}. "
                        f"There are: {', '.join(known) or 'none'}."
                    )
