"""What a user can say about a file, and how its columns become our fields."""

import difflib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache

from freshfeed.errors import FreshfeedError
from freshfeed.events import ASSIGNMENTS, EVENTS, LABELS, Form, Kind

FLAG = "flag:"  # starts the name of a column that is true where its row is also an event of that type
UNITS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1.0, "min": 60.0, "h": 3600.0, "days": 86_400.0}


@dataclass(frozen=True)
class FileOptions:
    mapping: Mapping[str, str] = field(default_factory=dict)  # field -> column; "" leaves the field out
    flags: Mapping[str, str] = field(default_factory=dict)  # event type -> column
    type: str | None = None
    time: str | None = None
    experiment: str | None = None
    renames: Mapping[str, str] = field(default_factory=dict)  # the file's event type -> ours
    units: Mapping[str, str] = field(default_factory=dict)
    columns: Sequence[str] = ()
    separator: str | None = None
    quote: str | None = None
    encoding: str = "utf-8-sig"
    list_separator: str | None = None
    date_order: str | None = None
    decimal: str | None = None
    timezone: str | None = None

    @property
    def constants(self) -> dict[str, str]:
        """The fields that have one value for every row."""
        given = {"type": self.type, "time": self.time, "experiment": self.experiment}
        return {name: value for name, value in given.items() if value}


@cache
def plain(name: str) -> str:
    """`User ID`, `userId` and `user_id` are one name."""
    return re.sub(r"[\W_]", "", name.lower())


def quoted(column: str) -> str:
    """As a name in Spark SQL."""
    return "`" + column.replace("`", "``") + "`"


def in_milliseconds(column: str) -> bool:
    return plain(column).endswith(("ms", "millis", "milliseconds"))


def check_fields(kind: Kind, names: Sequence[str]) -> None:
    """Each name must be a field, or a key of a map field such as `context.device`."""
    for name in names:
        head, dot, _ = name.partition(".")
        if head not in kind.forms or (dot and kind.forms[head] != Form.MAP):
            raise FreshfeedError(f"{kind.name.capitalize()} have no field {name!r}. Known: {', '.join(kind.forms)}.")


def usual_columns(kind: Kind, columns: Sequence[str], given: Mapping[str, str]) -> dict[str, str]:
    """The column of each field that is not `given`, found by its usual names."""
    taken = {plain(column) for column in given.values()}
    found = {}
    for each in kind.fields:
        names = [name for name in map(plain, [each.name, *each.usual_names.split()]) if name not in taken]
        matches = [column for name in names for column in columns if plain(column) == name]
        if each.name in given or not matches:
            continue
        best = plain(matches[0])
        # `video_id` beside `product_id` is a real doubt. Beside a bare `id`, or among times, the order decides.
        doubtful = each.name.endswith("_id") and best != plain(each.name)
        rivals = [match for match in matches if plain(match) == best or (doubtful and plain(match) != "id")]
        if len(rivals) > 1:
            raise FreshfeedError(
                f"Each of the columns {', '.join(map(repr, rivals))} could be {each.name}. "
                f"Choose one with --map {each.name}=COLUMN."
            )
        found[each.name] = matches[0]
    return found


def missing_fields(kind: Kind, found: Mapping[str, str]) -> list[str]:
    """The fields that an input of this kind cannot do without."""
    needed = [kind.key]
    if "item_id" in kind.forms and kind.key != "item_id" and not (kind is EVENTS and {"query", "author_id"} & {*found}):
        needed.append("item_id")
    needed += ["other_id", "relevant"] if kind is LABELS else []
    needed += ["arm", "experiment"] if kind is ASSIGNMENTS else []
    return [name for name in needed if name not in found]


def find_column(columns: Sequence[str], name: str) -> tuple[str, list[str]] | None:
    """The column that a user means, and the path into it when the name is like `video.id`."""
    for candidate, path in [(name, []), (name.split(".")[0], name.split(".")[1:])]:
        for column in sorted(columns, key=lambda column: column != candidate):
            if plain(column) == plain(candidate):
                return column, path
    return None


def map_columns(kind: Kind, columns: Sequence[str], options: FileOptions) -> dict[str, str]:
    """Field -> column, for every field that this file feeds. Other columns of items and users become attributes."""
    given = {**options.mapping, **{FLAG + name: column for name, column in options.flags.items()}}
    for name, column in given.items():
        if column and not parts(columns, column):
            raise FreshfeedError(f"There is no column {column!r} for {name.removeprefix(FLAG)}. {_listing(columns)}")
    fixed = dict.fromkeys(options.constants, "")
    found = usual_columns(kind, columns, {**options.mapping, **fixed})
    found |= {name: column for name, column in given.items() if column and name not in fixed}
    if missing := missing_fields(kind, found | fixed):
        if missing == ["experiment"]:
            raise FreshfeedError(
                f"No column is known as experiment. {_listing(columns)} Name it with --map experiment=COLUMN, "
                "or give every row one experiment with --experiment NAME."
            )
        guess = difflib.get_close_matches(missing[0], [c for c in columns if c not in found.values()], 1, cutoff=0.3)
        raise FreshfeedError(
            f"No column is known as {missing[0]}. {_listing(columns)} Name it with --map {missing[0]}="
            f"{guess[0] if guess else 'COLUMN'}, or, if the file has no header, name all with --columns A,B,C."
        )
    if "attributes" in kind.forms:
        found = {f"attributes.{column}": column for column in unused(columns, found)} | found
    return found


def parts(columns: Sequence[str], name: str) -> list[tuple[str, list[str]]]:
    """One column, or the several of `date+time`; none if any is missing."""
    found = [whole] if (whole := find_column(columns, name)) else [find_column(columns, p) for p in name.split("+")]
    return [part for part in found if part] if all(found) else []


def unused(columns: Sequence[str], found: Mapping[str, str]) -> list[str]:
    used = {column for name in found.values() for column, _ in parts(columns, name)}
    return [column for column in columns if plain(column) and column not in used]


def _listing(columns: Sequence[str]) -> str:
    return f"The columns are: {', '.join(repr(column[:40]) for column in columns[:40])}."
