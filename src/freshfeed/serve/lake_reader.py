"""Reading the lake's serving tables without Spark."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson
import pyarrow as pa
import pyarrow.compute as pc
from deltalake import DeltaTable
from deltalake.exceptions import DeltaError, TableNotFoundError

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.lake_format import (
    ARCHIVED,
    CHAMPION,
    FILES,
    FORMAT_KEY,
    ITEMS,
    MODELS,
    POOL,
    PUBLISHED,
    STAMP_KEY,
    check_format,
)
from freshfeed.models.standing import Standing
from freshfeed.s3.options import cause_without_secrets, delta_rs_options


@dataclass(frozen=True)
class Snapshot:
    """A table at one version."""

    table: DeltaTable

    @property
    def name(self) -> str:
        """Differs for each commit, even of a table that was deleted and written anew."""
        return f"{self.table.metadata().id}/{self.table.version()}"

    @property
    def stamp(self) -> dict[str, Any]:
        return dict(orjson.loads(self.table.metadata().configuration.get(STAMP_KEY, "{}")))

    def batches(self, *columns: str) -> Iterator[pa.RecordBatch]:
        yield from self.table.to_pyarrow_dataset().to_batches(columns=list(columns), batch_readahead=1)


class LakeReader:
    def __init__(self, settings: Settings) -> None:
        self._url = settings.lake_url
        self._settings, self._options = settings, delta_rs_options(settings)
        self._standing = "", Standing()

    def open(self, name: str, version: int | None = None) -> Snapshot | None:
        path = f"{self._url}/{name}"
        try:
            table = DeltaTable(path, version, self._options)
        except TableNotFoundError:
            return None
        except (DeltaError, OSError) as error:
            cause = cause_without_secrets(error, self._settings)
            raise FreshfeedError(f"Cannot read {path}: {cause}. Check lake.url and lake.storage.") from None
        check_format(path, table.schema().fields[0].metadata.get(FORMAT_KEY))
        return Snapshot(table)

    def is_held(self) -> bool:
        """Whether a rollback holds publishing."""
        return bool((published := self.open(PUBLISHED)) and published.stamp.get("held"))

    def is_training_held(self) -> bool:
        return self.standing().held or self.is_held()

    def standing(self) -> Standing:
        """Servers ask twice a second, and its history is long, so it is parsed once per commit."""
        if not (champion := self.open(CHAMPION)):
            return Standing()
        name, standing = self._standing
        if name != champion.name:
            self._standing = champion.name, (standing := Standing(**champion.stamp))
        return standing

    def model(self, version: int) -> bytes:
        if models := self.open(MODELS):
            for file in models.table.to_pyarrow_dataset().to_table(["model"], pc.field("version") == version)["model"]:
                return bytes(file.as_py())
        known = ", ".join(map(str, self.standing().versions)) or "none"
        raise FreshfeedError(f"The lake has no model {version}. There are: {known}.")

    def file(self, stamp: dict[str, Any], name: str) -> bytes:
        """One of the `files` of the version with this stamp."""
        if files := self.open(FILES, stamp["tables"][FILES]):
            parts = files.table.to_pyarrow_dataset().to_table(["part", "bytes"], pc.field("name") == name)
            return b"".join(parts.sort_by("part")["bytes"].to_pylist())
        raise FreshfeedError(f"The table {FILES} of the published version is gone. Run `freshfeed nightly`.")

    def check_is_servable(self) -> None:
        """A lake from before the API has items and lists, but not the tables that say which may be served."""
        items, pool, archived, published = map(self.open, (ITEMS, POOL, ARCHIVED, PUBLISHED))
        # Items that only the archive has stored are all in Kafka too.
        if (items and not pool and not archived) or (published and "tables" not in published.stamp):
            raise FreshfeedError(
                "The lake lacks the tables that the API serves from. Run `freshfeed nightly` once; "
                "or, if there are no events yet, `freshfeed import items` again."
            )
