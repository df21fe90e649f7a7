"""What a reader without Spark must know of the lake: how a table is stamped, and the names of those that it reads."""

from typing import Any

from freshfeed.errors import FreshfeedError

FORMAT_KEY, FORMAT = "freshfeed.format", 1
STAMP_KEY = "freshfeed.stamp"
ITEMS, POOL, HOT_LISTS, BLOCKS = "items", "pool", "hot_lists", "blocks"
MODELS, CHAMPION, SAMPLES, MONITORING = "models", "champion", "samples", "monitoring"
# A night's files: the list builder, and each GRU under this prefix and its name.
FILES, BUILDER, SEQUENCE = "files", "builder", "sequence."
EDITS, PUBLISHED, ARCHIVED, REPORTS = "edits", "published", "archived", "experiment_reports"
ERASURES = "erasures"
# The stamp of `published` is the live version's entry, and these: the other versions' entries; how much of the topic
# `changes` is in the pinned blocks; the time of the last vacuum; and a rollback's marks, of which a release clears one.
_BESIDE_THE_ENTRY = ("history", "changes", "swept", "held", "rolled_back")


def versions_of(stamp: dict[str, Any]) -> list[dict[str, Any]]:
    """The entry of each version that a stamp of `published` knows, the live one included, newest first."""
    live = [{key: value for key, value in stamp.items() if key not in _BESIDE_THE_ENTRY}] if stamp else []
    return sorted([*live, *stamp.get("history", [])], key=lambda entry: entry.get("at", 0), reverse=True)


def check_format(path: str, found: object) -> None:
    """`found` is in the metadata of the table's first column."""
    if found != FORMAT:
        raise FreshfeedError(
            f"The table {path} has Freshfeed format {found}, and this release reads format {FORMAT}. "
            "Upgrade Freshfeed, or give lake.url a folder of its own."
        )
