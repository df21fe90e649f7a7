"""A feature as a model and the feature log know it: a name, a use, and a digest of what it means."""

from collections.abc import Iterable
from enum import StrEnum
from typing import NamedTuple

import xxhash


class Use(StrEnum):
    NUMBER = "number"  # the trees split on it, and the linear models weigh its buckets
    RISING = "rising"  # a number of which more is never worse
    ID = "id"  # a 24-bit hash, which only FTRL weighs
    VALUE = "value"  # a number or a hash, used both ways


class Column(NamedTuple):
    name: str
    use: Use
    digest: str

    @classmethod
    def of(cls, name: str, use: Use, *definition: object) -> "Column":
        return cls(name, use, xxhash.xxh32_hexdigest(repr(definition).encode())[:6])


def layout_of(columns: Iterable[Column]) -> str:
    """Travels with each logged matrix, so that it can be read whatever the config says later."""
    return ",".join(map(":".join, columns))


def columns_of(layout: str) -> list[Column]:
    return [Column(name, Use(use), digest) for name, use, digest in (each.split(":") for each in layout.split(","))]
