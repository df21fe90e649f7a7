"""The settings of the nightly lists, of the vectors behind them, and of the list builder."""

from collections.abc import Collection, Mapping
from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from freshfeed.config.conditions import Key, Value
from freshfeed.config.section import Name, Section

COUNTED_METHODS, PERSONAL_METHODS = ("cosine", "bm25", "min", "rp3beta"), ("usercf", "taste")
# Every item with a title, a text or tags has these two vectors.
WORDS, TOPICS = "words", "topics"
CONTENT_LIST = "content"  # what `similar` falls back on
# What a model may know of two items, beside the cosine of each vector; and of the candidate alone.
PAIR_FEATURES = ("categories", "tags", "title", "keywords", "author", "duration_ratio", "age_gap")
ITEM_FEATURES = ("duration", "age", "fans", "impressions", "fan_rate")


class Vector(Section):
    method: Literal["sentence", "given", "word2vec", "als", "gru"] = Field(description="Where it comes from.")
    model: str = Field(
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
        description="`sentence`: a model on Hugging Face, or a folder.",
    )
    copies_from: float | None = Field(None, gt=0, le=1, description="`given`: this cosine makes two items copies.")
    size: int = Field(64, ge=2, le=1024, description="`word2vec`, `als`, `gru`: numbers per item.")
    epochs: int = Field(10, ge=1, le=1000, description="Their passes over the log.")
    regularization: NonNegativeFloat = Field(50, description="`als`: the L2 penalty.")
    confidence: PositiveFloat = Field(20, description="`als`: what a positive weighs, beside 1 for an unmet item.")
    window: int = Field(10, ge=1, le=200, description="`word2vec`, `gru`: the positives that are context.")
    session_minutes: PositiveFloat = Field(30, description="`word2vec`: a longer pause starts a new session.")

    @model_validator(mode="after")
    def _only_given_ones_tell_copies(self) -> Self:
        if self.copies_from and self.method != "given":
            raise ValueError("copies_from needs `method: given`")
        return self

    @property
    def is_learnt(self) -> bool:
        """From what people did, and not from the items."""
        return self.method not in ("sentence", "given")


class Among(Section):
    max_age_hours: PositiveFloat | None = Field(None, description="`built`: only candidates that are this new,")
    categories: list[Value] = Field([], description="that have one of these categories,")
    attributes: dict[Key, list[Value]] = Field({}, description="one of these values of each attribute,")
    min_seconds: PositiveFloat | None = Field(None, description="that are at least this long,")
    max_seconds: PositiveFloat | None = Field(None, description="and at most this long.")


class ItemList(Section):
    method: Literal["cosine", "bm25", "min", "rp3beta", "built", "usercf", "taste"] = Field(
        "cosine", description="A similarity; the [list builder](lists.md); or a list per user."
    )
    k: int = Field(100, ge=1, le=2000, description="Items kept per list.")
    weight: NonNegativeFloat = Field(1, description="Factor in recommendations. 0: for `similar` and own sources only.")
    binary: bool = Field(False, description="Count every positive as 1, whatever its strength.")
    normalize: bool = Field(False, description="Scale each item's scores to sum to 1.")
    max_inbound: PositiveInt | None = Field(None, description="Keep an item in only this many lists, its best.")
    shrink: NonNegativeFloat = Field(0, description="`cosine`, `min`: distrust of pairs with few shared users.")
    k1: PositiveFloat = Field(1.2, description="`bm25`: how slowly strength saturates.")
    b: float = Field(0.75, ge=0, le=1, description="`bm25`: how far popular items are scaled down.")
    alpha: float = Field(0.6, gt=0, le=2, description="`rp3beta`, `usercf`: power on each step of the walk.")
    beta: float = Field(0.2, ge=0, le=2, description="`rp3beta`, `usercf`: penalty on popular neighbours.")
    depth: int = Field(100, ge=1, le=2000, description="`built`: candidates per source. `usercf`: neighbours.")
    vector: Name | None = Field(None, description="`taste`: an `als` or `gru` vector.")
    candidates: list[Name] | None = Field(
        None, min_length=1, description="`built`: vectors, counted lists and live lists. Unset: all content vectors."
    )
    among: Among = Among()
    same: list[Key] = Field([], description="`built`: what both items share: `author`, `category` or attributes.")
    other: list[Key] = Field([], description="`built`: and what they must not share.")
    features: list[Key] | None = Field(None, min_length=1, description="`built`: what its models see. Unset: all.")
    relevant_share: float | None = Field(0.85, gt=0, lt=1, description="`built`: of its output. `null`: no filter.")
    ranker: Literal["attractiveness", "relevance", "sources"] = Field(
        "attractiveness", description="`built`: what orders it."
    )
    power: float = Field(1, gt=0, le=16, description="`built`: on its scores. More favours the first items.")

    @model_validator(mode="after")
    def _keys_suit_the_method(self) -> Self:
        """A filter that did nothing would go unnoticed."""
        if not self.is_built and (self.candidates or self.same or self.other or self.features or self.among != Among()):
            raise ValueError("candidates, among, same, other and features need `method: built`")
        if (self.method == "taste") != bool(self.vector):
            raise ValueError("`method: taste` and vector go together")
        if self.max_inbound and not self.is_counted:
            raise ValueError(f"max_inbound needs one of the methods {', '.join(COUNTED_METHODS)}")
        return self

    @property
    def is_counted(self) -> bool:
        return self.method in COUNTED_METHODS

    @property
    def is_built(self) -> bool:
        return self.method == "built"

    @property
    def is_personal(self) -> bool:
        return self.method in PERSONAL_METHODS


class Blocks(Section):
    max_history: int = Field(500, ge=2, description="Items kept per user. A user's cost grows with its square.")
    max_users: PositiveInt = Field(20_000, description="An anchor with more users is scored on about this many.")
    seed: int = Field(0, description="Picks the items and users that the two caps keep.")
    max_entries: PositiveInt = Field(12_000_000, description="History entries per task; each takes about 100 bytes.")
    count: PositiveInt | None = Field(None, description="Unset: the fewest that fit, or one per core up to 4.")


class Building(Section):
    max_items: PositiveInt = Field(100_000, description="Items that get vectors and built lists, by priority.")
    max_pairs: PositiveInt = Field(10_000_000, description="Positives that vectors learn from; users are sampled.")
    recall: float = Field(0.97, gt=0, le=1, description="Of the exact top 100, what a vector search must find.")
    copies: bool = Field(True, description="Find near-duplicates.")
    min_labels: int = Field(30, ge=5, description="Relevance needs this many labelled pairs of each answer.")
    min_positives: int = Field(300, ge=10, description="Attractiveness needs this many, and as many negatives.")
    days: PositiveInt = Field(14, description="Days of served pages that attractiveness learns from.")
    per_second: PositiveFloat = Field(500, description="The near-line budget: anchors whose built lists are rebuilt.")
    rest_seconds: NonNegativeFloat = Field(300, description="New counts rebuild an anchor's lists at most this often.")


DEFAULT_LISTS = {
    "rp3beta": ItemList(method="rp3beta", normalize=True),
    "itemcf": ItemList(method="cosine", shrink=10, weight=0),
    CONTENT_LIST: ItemList(method="built", k=30, weight=0),
    "fresh": ItemList(method="built", k=15, weight=0, among=Among(max_age_hours=72), ranker="relevance"),
}


def check_names(lists: Mapping[str, ItemList], vectors: Mapping[str, Vector], live_lists: Collection[str]) -> None:
    """Raises a ValueError for a name that stands for nothing, or for two things."""
    counted, spaces = [name for name, each in lists.items() if each.is_counted], [WORDS, TOPICS, *vectors]
    taken = {WORDS, TOPICS, *counted, *live_lists, *PAIR_FEATURES, *ITEM_FEATURES}
    if twice := sorted(taken & vectors.keys()):
        raise ValueError(f"vectors.{twice[0]}: a list, a feature or a built-in vector has that name")
    of_users = [name for name, each in vectors.items() if each.method in ("als", "gru")]
    for name, each in lists.items():
        for key, given, known in (
            ("candidates", each.candidates or (), [*spaces, *counted, *live_lists]),
            ("features", each.features or (), [*spaces, *PAIR_FEATURES, *ITEM_FEATURES]),
            ("vector", [each.vector] if each.vector else (), of_users),
        ):
            if unknown := [one for one in given if one not in known]:
                raise ValueError(f"lists.{name}.{key}: {unknown[0]!r} is none of: {', '.join(known) or '(none)'}")
