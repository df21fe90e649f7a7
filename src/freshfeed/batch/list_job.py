"""The job `lists`: every list, and the files in which the stream and the API get its models."""

import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.night import Night
from freshfeed.builder.build import Builder
from freshfeed.builder.files import builder_file, read_builder
from freshfeed.lake import FEEDBACK, FILES, LABELS, LISTS, SERVED, Lake
from freshfeed.lake_format import BUILDER, SEQUENCE
from freshfeed.lists.every import Material, every_list
from freshfeed.models.packing import packed
from freshfeed.profiles import merge_aliases

_PART_BYTES = 4 * 2**20


def build_lists(night: Night) -> str:
    settings, lake = night.settings, night.lake
    events, feedback = merge_aliases(night.window, night.owners), night.read(FEEDBACK, "feedback")
    lessons = lessons_in(lake) if any(each.is_built for each in settings.lists.values()) else {}
    material = Material(night.day, feedback, events, night.items, lessons.get("served"), lessons.get("labels"))
    if any(each.method == "sentence" for each in settings.vectors.values()) and (last := last_builder(lake)):
        material = material._replace(earlier=last.library)
    rated = settings.with_min_rating(night.feedback_config.min_rating) if material.served else settings
    made = every_list(material, rated)
    files = {SEQUENCE + name: packed({}, arrays) for name, arrays in made.sequences.items()}
    files |= {BUILDER: builder_file(made.builder)} if made.builder else {}
    if files:
        parts = [
            {"name": name, "part": at // _PART_BYTES, "bytes": file[at : at + _PART_BYTES]}
            for name, file in files.items()
            for at in range(0, len(file), _PART_BYTES)
        ]
        night.write(FILES, lake.spark.createDataFrame(pa.Table.from_pylist(parts)))
    night.write(LISTS, made.rows, lists=list(settings.lists), files=list(files))
    empty = "empty, since no item has a title, a text, tags or vectors"
    notes = {name: made.notes.get(name, empty) for name, each in settings.lists.items() if each.is_built}
    by_note = {note: ", ".join(name for name in notes if notes[name] == note) for note in notes.values()}
    return ". ".join([", ".join(settings.lists), *(f"{names}: {note}" for note, names in by_note.items())])


def lessons_in(lake: Lake) -> dict[str, DataFrame]:
    """The served pages and the labelled pairs, where there are any, as `Material` names them."""
    return {table.name: lake.read(table) for table in (SERVED, LABELS) if lake.exists(table)}


def last_builder(lake: Lake) -> Builder | None:
    """As the last run of the job left it."""
    parts = lake.read(FILES).where(F.col("name") == BUILDER).toArrow().sort_by("part")
    return read_builder(b"".join(parts["bytes"].to_pylist())) if len(parts) else None
