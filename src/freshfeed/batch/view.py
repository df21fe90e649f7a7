"""What a night's first job saw of the lake, kept so that its jobs in other sessions see the same.

`feedback` stamps its table with the view. A `check` that runs apart leaves it in the table `night`.
"""

import time
from collections.abc import Collection
from datetime import date
from typing import Any, NamedTuple

from freshfeed.batch.forgotten import last_sweep
from freshfeed.batch.versions import Stamp
from freshfeed.lake import FEEDBACK, NIGHT, Lake
from freshfeed.lake_format import versions_of

# So that no night goes on from where the one before it failed, nor from a check that was run only to look.
BUILT_SECONDS, CHECKED_SECONDS = 12 * 3600, 3600


class View(NamedTuple):
    id: str
    day: str
    at: float
    after: str | None  # the newest version that had been published
    exclusions: list[str]
    tables: dict[str, int]  # their Delta versions
    archived: dict[str, Any]  # how much of each topic those hold
    swept: float  # when an erasure last removed old files


def newest_version(published: Stamp) -> str | None:
    """Unlike the live one, it does not go back with a rollback."""
    return next((entry["version"] for entry in versions_of(published)), None)


def under_way(lake: Lake, published: Stamp, exclusions: list[str]) -> View | None:
    """The night whose tables the lake holds, if it is still to be published."""
    return _open(lake.stamp(FEEDBACK), published, exclusions)


def continued(
    lake: Lake, published: Stamp, exclusions: list[str], jobs: Collection[str], day: date | None
) -> View | None:
    """The view that these jobs go on from. None if they begin a night, or there is none to go on from."""
    if "check" in jobs:
        return None
    built, checked = under_way(lake, published, exclusions), _open(lake.stamp(NIGHT), published, exclusions)
    offered = [(built, BUILT_SECONDS)] if built and "feedback" not in jobs else []
    offered += [(checked, CHECKED_SECONDS)] if checked and not (built and built.at >= checked.at) else []
    for view, seconds in offered:
        if time.time() - view.at < seconds and (day is None or day.isoformat() == view.day):
            return view if view.swept == last_sweep(lake) else None
    return None


def _open(stamp: Stamp, published: Stamp, exclusions: list[str]) -> View | None:
    view = View(**stamp["view"]) if "view" in stamp else None
    return view if view and (view.after, view.exclusions) == (newest_version(published), exclusions) else None
