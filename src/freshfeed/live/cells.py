"""Merging writes to an item or a user field by field, in `updated_at` order, as the lake does."""

from collections.abc import Mapping
from typing import Any

# Per field, and per `attributes.KEY` and `vectors.KEY`: its `updated_at` in Unix seconds, and its value.
Cells = dict[str, tuple[float, Any]]
_MERGED_BY_KEY = ("attributes", "vectors")


def fold(name: str) -> str:
    """`Country` and `country` are one attribute."""
    return name.strip().lower()


def cells_of(record: Mapping[str, Any], times: Mapping[str, float], default_time: float) -> Cells:
    values = {name: value for name, value in record.items() if name not in _MERGED_BY_KEY and value is not None}
    for field in _MERGED_BY_KEY:
        values |= {f"{field}.{key}": value for key, value in dict(record.get(field) or {}).items()}
    return {fold(name): (times.get(name, default_time), value) for name, value in values.items()}


def merged(earlier: Cells, later: Cells) -> Cells:
    """Of equal times, the later write wins."""
    return earlier | {name: cell for name, cell in later.items() if name not in earlier or cell[0] >= earlier[name][0]}


def attributes_of(cells: Cells) -> dict[str, str]:
    return _by_key(cells, "attributes")


def record_of(cells: Cells) -> dict[str, Any]:
    fields = {name: cell[1] for name, cell in cells.items() if "." not in name}
    return fields | {field: _by_key(cells, field) for field in _MERGED_BY_KEY}


def _by_key(cells: Cells, field: str) -> dict[str, Any]:
    prefix = f"{field}."
    return {name.removeprefix(prefix): cell[1] for name, cell in cells.items() if name.startswith(prefix)}
