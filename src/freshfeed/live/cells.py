"""Merging writes to an item or a user field by field, in `updated_at` order, as the lake does."""

from collections.abc import Mapping
from typing import Any

# Per field, and per `attributes.KEY`: its `updated_at` in Unix seconds, and its value.
Cells = dict[str, tuple[float, Any]]
_ATTRIBUTE = "attributes."


def fold(name: str) -> str:
    """`Country` and `country` are one attribute."""
    return name.strip().lower()


def cells_of(record: Mapping[str, Any], times: Mapping[str, float], default_time: float) -> Cells:
    values = {name: value for name, value in record.items() if name != "attributes" and value is not None}
    values |= {_ATTRIBUTE + key: value for key, value in dict(record.get("attributes") or {}).items()}
    return {fold(name): (times.get(name, default_time), value) for name, value in values.items()}


def merged(earlier: Cells, later: Cells) -> Cells:
    """Of equal times, the later write wins."""
    return earlier | {name: cell for name, cell in later.items() if name not in earlier or cell[0] >= earlier[name][0]}


def attributes_of(cells: Cells) -> dict[str, str]:
    return {name.removeprefix(_ATTRIBUTE): cell[1] for name, cell in cells.items() if name.startswith(_ATTRIBUTE)}


def record_of(cells: Cells) -> dict[str, Any]:
    fields = {name: cell[1] for name, cell in cells.items() if not name.startswith(_ATTRIBUTE)}
    return fields | {"attributes": attributes_of(cells)}
