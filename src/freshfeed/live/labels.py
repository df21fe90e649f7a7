"""How the text of labels, titles and attributes becomes keys, the same for items and for requests."""

import json
import math
import re
from contextlib import suppress
from enum import IntEnum

import xxhash

MAX_WORDS = 16
MAX_ATTRIBUTE_LENGTH = 4096
_WORD, _WHOLE = re.compile(r"\w+"), re.compile(r"(-?\d+)\.0+")


class Label(IntEnum):
    """What a chain of the index stands for."""

    ALL = 1
    AUTHOR = 2
    CATEGORY = 3
    TAG = 4
    WORD = 5


def text_key(text: str, kind: int = 0) -> int:
    """A signed 64-bit key. Equal text of another kind has another."""
    return xxhash.xxh64_intdigest(text.encode(), kind) - 2**63


def words_of(text: str) -> list[str]:
    return _WORD.findall(text.casefold())[:MAX_WORDS]


def attribute_key(text: str) -> int:
    """Of a name or a value. An export often writes 18 as 18.0."""
    text = text.strip().casefold()
    return text_key(whole[1] if (whole := _WHOLE.fullmatch(text)) else text)


def values_of(text: str) -> list[str]:
    """An attribute holds one value, or several as `a|b` or as a JSON array. An object or a long text holds none."""
    if len(text) > MAX_ATTRIBUTE_LENGTH:
        return []
    values = text.split("|")
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(text)
            if isinstance(parsed, dict) or any(isinstance(value, dict | list) for value in parsed):
                return []
            values = [str(value) for value in parsed if value is not None]
    return [value for value in values if value.strip()]


def parts_of(value: str) -> list[str]:
    """`US, CA` may be meant as two values. Its parts can bar an item, and never admit one."""
    parts = [part.strip(" []{}()'\"") for part in re.split("[,;]", value)]
    return parts if parts != [value] else []


def number_of(value: str) -> float:
    """NaN, which fails every comparison, for a value that is no number."""
    try:
        return float(value)
    except ValueError:
        return math.nan
