"""Typed settings: defaults, then one YAML file, then the environment. Each description is published in the docs."""

import math
import os
import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SecretStr,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsError

from freshfeed.config.checks import DataCheck, QualityGate
from freshfeed.config.feed import Experiment, Feed, Index, Overlay, overlaid
from freshfeed.config.inputs import Input
from freshfeed.config.learning import (
    BUILT_IN_OBJECTIVES,
    MAX_FEATURES,
    Feature,
    Mlflow,
    Objective,
    Online,
    Samples,
    Training,
)
from freshfeed.config.lists import DEFAULT_LISTS, Building, Vector, check_names
from freshfeed.config.lists import Blocks as Blocks
from freshfeed.config.lists import ItemList as ItemList
from freshfeed.config.reports import Reports
from freshfeed.config.section import Folder, Name, Section, Weight, problems
from freshfeed.config.serving import Kafka, Pool, Seen, Serve
from freshfeed.config.streaming import Stream
from freshfeed.config.supervision import Alerts, Monitoring, Schedule, Watchdog
from freshfeed.errors import FreshfeedError
from freshfeed.events import RATING_SCALES

BUILT_IN_WEIGHTS = {
    "impression": 0.0,
    "click": 1.0,
    "watch": 2.5,
    "like": 3.0,
    "share": 3.0,
    "comment": 3.0,
    "purchase": 5.0,
    "rating": 3.0,
    "dislike": -3.0,
    "search": 0.0,
    "follow": 3.0,
    "block": -3.0,
}


class Feedback(Section):
    weights: dict[Name, Weight] = Field({}, description="Weight per event type, laid over the built-in ones.")
    watch_slope: NonNegativeFloat = Field(1, description="A watch weighs `weights.watch` + this x log10(share).")
    skip_share: float = Field(0.1, gt=0, le=1, description="A watch of a smaller share is a skip, unless it is long.")
    long_seconds: PositiveFloat = Field(30, description="A watch of this many seconds is never a skip.")
    default_duration_seconds: PositiveFloat = Field(60, description="Stands in for an item's missing duration.")
    min_rating: float | None = Field(None, description="Lowest positive rating. Unset: 70% of the log's scale.")
    half_life_days: PositiveFloat | None = Field(90, description="Strength halves at this age. `null`: no decay.")
    window_days: PositiveInt | None = Field(None, description="Days of the log that are read. Unset: all.")

    @property
    def top_rating(self) -> float:
        """The highest that intake accepts. A higher one would stop the night, which could not tell what is good."""
        return RATING_SCALES[-1] if self.min_rating is None else math.inf

    @field_validator("weights")
    @classmethod
    def _over_built_in(cls, weights: dict[str, float]) -> dict[str, float]:
        return BUILT_IN_WEIGHTS | weights


class Profiles(Section):
    half_life_days: PositiveFloat = Field(30, description="An interest halves at this age.")
    keep: PositiveInt = Field(30, description="Categories, tags and authors published per person, of each.")
    imported_weight: NonNegativeFloat = Field(3, description="What a user's imported `interests` weigh in all.")


class Popular(Section):
    half_life_days: PositiveFloat = Field(3, description="A user's vote for an item halves at this age.")
    size: PositiveInt = Field(500, description="Items per popular list.")
    group_by: list[str] = Field(["gender", "age_group", "country"], description="User attributes that form a group.")
    min_group_users: PositiveInt = Field(3, description="Members who must like an item for their group's list.")


class Recommend(Section):
    anchors: PositiveInt = Field(200, description="A user's strongest items whose lists are blended.")
    popular: NonNegativeFloat = Field(0, description="What the popular list weighs among them, beside a click's 1.")
    top_n: int = Field(0, ge=0, le=1000, description="Write this many items per user to `recommendations`. 0: off.")


class Redis(Section):
    url: SecretStr | None = Field(
        None, description="[A server, Sentinels or a cluster](setup.md#redis). Unset: private."
    )
    prefix: str = Field("freshfeed:", description="Starts every key.")
    keep_versions: int = Field(2, ge=2, description="Published versions kept, the live one included.")


class Lake(Section):
    url: str | None = Field(None, description="Folder or URL of the Delta tables. Unset: `lake` in the home.")
    keep_days: NonNegativeInt = Field(7, description="Days for which a replaced nightly table stays readable.")
    storage: dict[str, SecretStr] = Field(
        {}, description="delta-rs storage options. On S3 they [serve Spark too](cluster.md#storage)."
    )


class Spark(Section):
    master: str = Field("local[*]", description="For the `freshfeed` command; spark-submit sets its own.")
    memory: str = Field("3g", pattern=r"^\d+[mMgG]$", description="Heap of the driver that the command starts.")
    conf: dict[str, str | bool] = Field({}, description="Further Spark properties.")


class Jars(Section):
    folder: Folder | None = Field(None, description="Where the jars are kept. Unset: `~/.cache/freshfeed/jars`.")
    mirror: SecretStr | None = Field(None, description="URL of a Maven repository to fetch them from.")


class Settings(
    BaseSettings, frozen=True, env_prefix="FRESHFEED_", env_nested_delimiter="__", env_parse_none_str="null"
):
    home: Folder = Field(Path("~/.freshfeed"), description="Holds the lake, the private servers and the logs.")
    feedback: Feedback = Feedback()
    lists: dict[Name, ItemList] = Field(
        DEFAULT_LISTS, min_length=1, description="Replaces the default lists. `similar` shows the first."
    )
    vectors: dict[Name, Vector] = Field({}, max_length=12, description="Beside `words`, `topics` and the items' own.")
    building: Building = Building()
    blocks: Blocks = Blocks()
    profiles: Profiles = Profiles()
    popular: Popular = Popular()
    recommend: Recommend = Recommend()
    data_check: DataCheck = DataCheck()
    quality_gate: QualityGate = QualityGate()
    inputs: dict[Name, Input] = Field({}, description="A team's own tables and topics.")
    feed: Feed = Feed()
    scenes: dict[Name, Overlay] = Field({}, description="Per scene, the keys of `feed` that differ in it.")
    experiments: dict[Name, Experiment] = Field({}, description="A/B tests. Within a layer, their order matters.")
    reports: Reports = Reports()
    features: dict[Name, Feature] = Field({}, max_length=MAX_FEATURES, description="Beside the built-in features.")
    objectives: dict[Name, Objective] = Field({}, max_length=12, description="Laid over the built-in objectives.")
    samples: Samples = Samples()
    training: Training = Training()
    online: Online = Online()
    mlflow: Mlflow = Mlflow()
    index: Index = Index()
    pool: Pool = Pool()
    seen: Seen = Seen()
    serve: Serve = Serve()
    stream: Stream = Stream()
    redis: Redis = Redis()
    kafka: Kafka = Kafka()
    lake: Lake = Lake()
    spark: Spark = Spark()
    jars: Jars = Jars()
    watchdog: Watchdog = Watchdog()
    schedule: Schedule = Schedule()
    monitoring: Monitoring = Monitoring()
    alerts: Alerts = Alerts()

    @model_validator(mode="after")
    def _ready_lists_escape_no_filter(self) -> Self:
        if self.stream.ready_list and (self.feed.filter or self.scenes.get("home", {}).get("filter")):
            raise ValueError("stream.ready_list cannot apply a filter on attributes; read such a feed from the API")
        return self

    @model_validator(mode="after")
    def _learning_names_what_exists(self) -> Self:
        named = {f"features.{name}": each.event_types for name, each in self.features.items()}
        named |= {f"objectives.{name}": set(each.events) for name, each in self.objectives.items()}
        for place, types in named.items():
            if unknown := sorted(types - self.feedback.weights.keys()):
                raise ValueError(f"{place}: the type {unknown[0]!r} is not in feedback.weights")
        half_lives = self.stream.counters.half_lives_hours
        for name, feature in self.features.items():
            if feature.half_life_hours not in (None, *half_lives):
                raise ValueError(f"features.{name}.half_life_hours must be one of the stream's: {half_lives}")
        return self

    @model_validator(mode="after")
    def _lists_name_what_exists(self) -> Self:
        check_names(self.lists, self.vectors, self.stream.lists)
        return self

    @field_validator("objectives", mode="before")
    @classmethod
    def _over_built_in(cls, objectives: Any) -> Any:
        return overlaid(BUILT_IN_OBJECTIVES, objectives) if isinstance(objectives, dict) else objectives

    @field_validator("lists")
    @classmethod
    def _names_are_free(cls, lists: dict[str, ItemList]) -> dict[str, ItemList]:
        if any(name.startswith("popular") for name in lists):
            raise ValueError("names that start with 'popular' belong to the popular lists")
        return lists

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings

    @property
    def record_inputs(self) -> dict[str, Input]:
        """The tables that are stored in the lake. Candidates go straight to Redis."""
        return {name: each for name, each in self.inputs.items() if each.kind != "candidates" and not each.topic}

    @property
    def topic_inputs(self) -> dict[str, Input]:
        return {name: each for name, each in self.inputs.items() if each.topic}

    @property
    def trained_objectives(self) -> dict[str, Objective]:
        return {name: each for name, each in self.objectives.items() if each.trained}

    @property
    def counted_types(self) -> set[str]:
        """The event types that features count."""
        return {name for feature in self.features.values() for name in feature.event_types}

    @property
    def vector_names(self) -> list[str]:
        """The item vectors that features read."""
        return sorted({feature.vector for feature in self.features.values() if feature.vector})

    def with_min_rating(self, found: float | None) -> Self:
        """With the lowest positive rating that a night found, unless one is set."""
        if self.feedback.min_rating is not None or found is None:
            return self
        return self.model_copy(update={"feedback": self.feedback.model_copy(update={"min_rating": found})})

    @property
    def lake_url(self) -> str:
        return as_url(self.lake.url or str(self.home / "lake"))


def as_url(place: str) -> str:
    """A URL, or a folder's absolute path, which Delta needs. Hadoop knows S3 only as `s3a`."""
    return re.sub("^s3://", "s3a://", place.rstrip("/")) if ":/" in place else str(Path(place).expanduser().absolute())


def load_settings(config: Path | str | None = None, home: Path | str | None = None) -> Settings:
    """Read the file (or the one that `FRESHFEED_CONFIG` names) and the environment. `home` overrides both."""
    config = config or os.environ.get("FRESHFEED_CONFIG")
    values = read_yaml(Path(config)) if config else {}
    # The environment may change one key of a default list, so the defaults must be there to merge with.
    values.setdefault("lists", {name: entry.model_dump() for name, entry in DEFAULT_LISTS.items()})
    try:
        settings = Settings(**values)
    except ValidationError as error:
        raise FreshfeedError(f"Bad settings in {config or 'the environment'}. {problems(error.errors())}") from None
    except SettingsError as error:
        raise FreshfeedError(f"Bad settings in the environment: {error}. A list or a section is JSON.") from None
    return settings.model_copy(update={"home": Path(home).expanduser().absolute()}) if home else settings


class _Loader(yaml.SafeLoader):
    """YAML 1.1 reads Norway's NO as false and the region 010 as 8, so a filter would miss them. Here they stay text."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        """A repeated key would silently drop the first, which may be a filter."""
        keys = [key.value for key, _ in node.value]
        for at, (key, _) in enumerate(node.value):
            if key.value in keys[:at]:
                raise yaml.MarkedYAMLError(problem=f"the key {key.value!r} is repeated", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        is_typed = node.tag.endswith((":bool", ":int"))
        return (
            node.value
            if is_typed and re.fullmatch(r"(?i)yes|no|on|off|0\d+", node.value)
            else super().construct_object(node, deep)
        )


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        with path.open("rb") as file:  # given a stream, an error names the line and does not quote it, secret and all
            values = yaml.load(file, _Loader) or {}
    except (OSError, yaml.YAMLError) as error:
        raise FreshfeedError(f"Cannot read the config file {path}: {error}") from None
    if not isinstance(values, dict):
        raise FreshfeedError(f"{path} must hold `key: value` lines, such as `home: /data/freshfeed`.")
    # BaseSettings takes keywords of its own, which a file must not reach.
    if unknown := [key for key in values if key not in Settings.model_fields]:
        raise FreshfeedError(f"Unknown key {unknown[0]!r} in {path}. Known: {', '.join(Settings.model_fields)}.")
    return {key: value for key, value in values.items() if value is not None}
