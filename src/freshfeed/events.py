"""The fields of events, items and users, with the column names under which they usually come."""

from dataclasses import dataclass
from datetime import timedelta
from enum import Enum, auto

import xxhash

MAX_ID_LENGTH = 512
MAX_VALUE_LENGTH = 200_000
RATING_SCALES = (1, 5, 10, 100)
POSITIVE_SHARE_OF_SCALE = 0.7


class Form(Enum):
    """How a value is written; it decides the parser and the stored type."""

    ID = auto()
    TEXT = auto()
    TIME = auto()
    NUMBER = auto()
    SECONDS = auto()
    INTEGER = auto()
    FLAG = auto()
    LABELS = auto()
    IDS = auto()
    MAP = auto()
    WEIGHTS = auto()
    VECTORS = auto()


SQL_TYPES = {
    Form.ID: "string",
    Form.TEXT: "string",
    Form.TIME: "timestamp",
    Form.NUMBER: "double",
    Form.SECONDS: "double",
    Form.INTEGER: "int",
    Form.FLAG: "boolean",
    Form.LABELS: "array<string>",
    Form.IDS: "array<string>",
    Form.MAP: "map<string,string>",
    Form.WEIGHTS: "map<string,double>",
    Form.VECTORS: "map<string,array<float>>",
}


CLOCK_SLACK = timedelta(days=1)
EXPECTED = {
    Form.ID: f"an id of at most {MAX_ID_LENGTH} characters",
    Form.TIME: "a date or a Unix time",
    Form.NUMBER: "a number",
    Form.SECONDS: "a number of seconds",
    Form.INTEGER: "a whole number",
    Form.FLAG: "true or false",
    Form.LABELS: "a list",
    Form.IDS: "a list",
    Form.MAP: "a JSON object",
    Form.WEIGHTS: "a list of names, or a JSON object of weights",
    Form.VECTORS: "a JSON object of lists of numbers",
}
# The events that need no item, and what each needs instead.
WITHOUT_ITEM = {"search": "query", "follow": "author_id", "block": "author_id"}


@dataclass(frozen=True)
class Field:
    name: str
    form: Form
    usual_names: str = ""  # separated by spaces, the likeliest first


@dataclass(frozen=True)
class Kind:
    """A kind of record. Its first field is the id that every record needs."""

    name: str
    fields: tuple[Field, ...]

    @property
    def key(self) -> str:
        return self.fields[0].name

    @property
    def forms(self) -> dict[str, Form]:
        return {field.name: field.form for field in self.fields}

    @property
    def schema(self) -> str:
        return ", ".join(f"{field.name} {SQL_TYPES[field.form]}" for field in self.fields)


_USER = "user uid customer_id visitor_id member_id viewer_id account_id"
_ITEM = "item iid video_id article_id movie_id product_id content_id news_id post_id track_id song_id book_id sku"
_AUTHOR = "author creator_id uploader_id channel_id"

EVENTS = Kind(
    "events",
    (
        Field("user_id", Form.ID, _USER),
        Field("item_id", Form.ID, _ITEM),
        Field("type", Form.TEXT, "event_type event event_name action action_type behavior behavior_type"),
        Field(
            "time", Form.TIME, "timestamp event_time event_timestamp ts time_ms timestamp_ms datetime created_at date"
        ),
        Field("event_id", Form.ID),
        Field("request_id", Form.ID),
        Field("session_id", Form.ID),
        Field("scene", Form.TEXT),
        Field("position", Form.INTEGER),
        Field("value", Form.NUMBER, "rating stars amount"),
        Field(
            "watch_seconds", Form.SECONDS, "seconds_watched watch_time watch_time_ms watch_ms play_time play_time_ms"
        ),
        Field("query", Form.TEXT, "search_query"),
        Field("author_id", Form.ID, _AUTHOR),
        Field("context", Form.MAP),
    ),
)
ITEMS = Kind(
    "items",
    (
        Field("item_id", Form.ID, f"{_ITEM} id"),
        Field("title", Form.TEXT, "name headline"),
        Field("text", Form.TEXT, "description abstract summary body"),
        Field("categories", Form.LABELS, "category genres genre category_id section"),
        Field("tags", Form.LABELS, "tag keywords"),
        Field("author_id", Form.ID, _AUTHOR),
        Field("published_at", Form.TIME, "published publish_time publish_date created_at created_at_ts upload_dt"),
        Field("updated_at", Form.TIME, "updated modified_at last_modified"),
        Field("expires_at", Form.TIME, "expires expiry expiry_date"),
        Field("duration_seconds", Form.SECONDS, "duration duration_ms"),
        Field("hidden", Form.FLAG, "is_hidden"),
        Field("vectors", Form.VECTORS),
        Field("attributes", Form.MAP),
    ),
)
USERS = Kind(
    "users",
    (
        Field("user_id", Form.ID, f"{_USER} id"),
        Field("updated_at", Form.TIME, "updated modified_at last_modified"),
        Field("interests", Form.WEIGHTS),
        Field("aliases", Form.IDS, "devices device_ids"),
        Field("attributes", Form.MAP),
    ),
)
# Another system's output, for `evaluate` and as a source of candidates.
RECOMMENDATIONS = Kind(
    "recommendations",
    (
        Field("user_id", Form.ID, _USER),
        Field("item_id", Form.ID, _ITEM),
        Field("rank", Form.INTEGER, "position"),
        Field("score", Form.NUMBER, "prediction"),
    ),
)
# Whether two items are relevant to each other. `pair` is the key that `freshfeed pairs` exports.
LABELS = Kind(
    "labels",
    (
        Field("item_id", Form.ID, f"anchor anchor_id item_a item_1 item_id_a item_id_1 left {_ITEM}"),
        Field(
            "other_id", Form.ID, "other candidate candidate_id other_item_id item_b item_2 item_id_b item_id_2 right"
        ),
        Field("relevant", Form.FLAG, "label is_relevant relevance"),
        Field("pair", Form.TEXT),
    ),
)
# Who is in which arm of a team's own experiment, and from when.
ASSIGNMENTS = Kind(
    "assignments",
    (
        Field("user_id", Form.ID, f"{_USER} unit_id subject_id"),
        Field("experiment", Form.TEXT, "experiment_name experiment_key experiment_id exp exp_id test_name test"),
        Field(
            "arm",
            Form.TEXT,
            "arm_name variant variant_name variation variation_name variant_id variation_id arm_id group test_group "
            "ab_group experiment_group treatment bucket",
        ),
        Field(
            "time",
            Form.TIME,
            "exposed_at exposure_time first_exposure assigned_at assigned enrolled_at timestamp ts datetime date",
        ),
    ),
)
KINDS = {kind.name: kind for kind in (LABELS, EVENTS, ITEMS, USERS, ASSIGNMENTS)} | {"candidates": RECOMMENDATIONS}


# What Redis holds of an item, and the version that it stands under until one is published.
SHELVED_FIELDS = ("item_id", "title", "categories", "author_id", "duration_seconds")
UNPUBLISHED = "unpublished"


def id_hash(text: str) -> int:
    """The signed 64-bit hash that Spark's `xxhash64` gives for the same string."""
    return int.from_bytes(xxhash.xxh64_digest(text.encode("utf-8", "surrogateescape"), 42), signed=True)
