"""What a reader without Spark must know of the lake: how a table is stamped, and the names of those that it reads."""

from freshfeed.errors import FreshfeedError

FORMAT_KEY, FORMAT = "freshfeed.format", 1
STAMP_KEY = "freshfeed.stamp"
ITEMS, POOL, HOT_LISTS, BLOCKS = "items", "pool", "hot_lists", "blocks"
EDITS, PUBLISHED, ARCHIVED = "edits", "published", "archived"


def check_format(path: str, found: object) -> None:
    """`found` is in the metadata of the table's first column."""
    if found != FORMAT:
        raise FreshfeedError(
            f"The table {path} has Freshfeed format {found}, and this release reads format {FORMAT}. "
            "Upgrade Freshfeed, or give lake.url a folder of its own."
        )
