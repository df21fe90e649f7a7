"""Erasing people from Delta: their rows from each table, and then the files of older versions that hold them.

Delta's own vacuum cannot do the second. It goes by age, so it would also take the files of a version that a rollback
has pinned, and could not hurry without taking everyone's history. Here a scan names the files.
"""

import re
from collections.abc import Collection
from typing import Any

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed import lake as declared
from freshfeed.batch.forgotten import among, quarantined_ids, without_aliases
from freshfeed.batch.versions import Stamp
from freshfeed.errors import FreshfeedError
from freshfeed.lake import LISTS, QUARANTINE, USERS, VECTOR_LISTS, Lake, Table
from freshfeed.lake_format import versions_of

_LISTS = (LISTS, VECTOR_LISTS)  # in a list per user, `item_id` is the user's id
TABLES = tuple(
    table
    for table in vars(declared).values()
    if isinstance(table, Table) and (re.search(r"(^|, )user_id ", table.schema) or table in (QUARANTINE, *_LISTS))
)


class TableEraser:
    """Call `clear` for each table, in the turn of its writers; then `remove_files`."""

    def __init__(
        self, lake: Lake, published: Stamp, digests: Collection[str], due: Collection[str], has_new: bool
    ) -> None:
        """Files go only for those who are `due`. It `has_new` if the rows of some others were never deleted."""
        self._lake, self._digests, self._due, self._has_new = lake, digests, due, has_new
        lists = lake.settings.lists
        earlier = {name for entry in versions_of(published) for name, _ in entry.get("personal", ())}
        self._personal = sorted({name for name, each in lists.items() if each.is_personal} | (earlier - lists.keys()))
        self._files: list[str] = []

    def clear(self, table: Table, pinned: int | None = None) -> int | None:
        """Delete their rows. Returns the version that takes the place of the `pinned` one."""
        lake = self._lake
        if not lake.exists(table) or (table in _LISTS and not self._personal):
            return pinned
        if table is USERS:  # before the search, since the files that this writes may hold their own rows
            self._drop_claims()
        files = self._suspects(table) if self._due else {}
        is_pinned_now = pinned is not None and pinned == lake.version(table)
        if self._has_new or files.keys() & _files_of(lake.read(table)).keys():
            lake.delete(table, self._belongs(table, self._digests))
        if pinned is not None:
            pinned = lake.version(table) if is_pinned_now else self._cleared_version(table, pinned)
        if files:
            needed = _files_of(lake.read(table)) | ({} if pinned is None else _files_of(lake.read(table, pinned)))
            self._files += [path for name, path in files.items() if name not in needed]
        return pinned

    def remove_files(self) -> int:
        """Call once nothing pins the old versions. Returns how many there were."""
        spark: Any = self._lake.spark
        for uri in self._files:
            path = spark._jvm.org.apache.hadoop.fs.Path(spark._jvm.java.net.URI(uri))
            system = path.getFileSystem(spark._jsparkSession.sessionState().newHadoopConf())
            if not system.delete(path, False) and system.exists(path):
                raise FreshfeedError(f"Cannot delete {uri}, which holds a forgotten person. Check its permissions.")
        return len(self._files)

    def _drop_claims(self) -> None:
        """Of others, who named a forgotten id as their alias."""
        others = self._lake.read(USERS).where(_claims(self._digests) & ~self._belongs(USERS, self._digests))
        if not others.isEmpty():
            self._lake.upsert(USERS, without_aliases(others, self._digests), "user_id")

    def _cleared_version(self, table: Table, version: int) -> int:
        """Delta cannot change an old version. So its other rows are written anew, and then the newest once more."""
        lake, theirs = self._lake, self._belongs(table, self._digests)
        if (old := lake.read(table, version)).where(theirs).isEmpty():
            return version
        newest, stamp = lake.read(table, lake.version(table)), lake.stamp(table)
        lake.replace(table, old.where(~theirs), {})  # with no stamp, no job takes it for its night's
        version = lake.version(table)
        lake.replace(table, newest, stamp)
        return version

    def _suspects(self, table: Table) -> dict[str, str]:
        """The files in the table's folder that hold someone who is due, or that a killed writer left unreadable."""
        folder, name = re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", self._lake.path(table)), F.col("_metadata.file_name")

        def every_file(**options: bool) -> DataFrame:
            reader = self._lake.spark.read.options(recursiveFileLookup=True, ignoreMissingFiles=True, **options)
            return reader.option("pathGlobFilter", "*.parquet").schema(table.schema).parquet(folder)

        lenient = every_file(ignoreCorruptFiles=True)
        files = _files_of(lenient)
        broken = files.keys() - {each for (each,) in lenient.select(name).distinct().collect()}
        theirs = self._belongs(table, self._due) | (_claims(self._due) if table is USERS else F.lit(False))
        # Strictly this time, since a failure half-way through a file must not pass for its end.
        holding = every_file().where(~name.isin("", *broken)).where(theirs).select(name).distinct()
        return {each: files[each] for each in broken | {each for (each,) in holding.collect()} if each in files}

    def _belongs(self, table: Table, digests: Collection[str]) -> Column:
        if table is QUARANTINE:
            return F.exists(quarantined_ids(), lambda each: among(each, digests))
        if table in _LISTS:
            return F.col("list").isin(self._personal) & among(F.col("item_id"), digests)
        return among(F.col("user_id"), digests)


def _claims(digests: Collection[str]) -> Column:
    return F.exists("aliases", lambda alias: among(alias, digests))


def _files_of(rows: DataFrame) -> dict[str, str]:
    """Each URI by its file's name, which is unique, and spelt the same by every reader."""
    return {uri.rpartition("/")[2]: uri for uri in rows.inputFiles()}
