"""The jobs `vectors` and `lists`: every list, and the files in which the stream and the API get its models."""

import hashlib

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from freshfeed.batch.file_parts import files_in, parts_of
from freshfeed.batch.night import Night
from freshfeed.builder.build import Builder
from freshfeed.builder.files import builder_file, read_builder
from freshfeed.frames import union_all
from freshfeed.lake import FEEDBACK, FILES, LABELS, LISTS, SERVED, VECTOR_FILES, VECTOR_LISTS, Lake
from freshfeed.lake_format import BUILDER, SEQUENCE
from freshfeed.lists.every import Material, Vectors, every_list, every_vector
from freshfeed.live.hashing import Records
from freshfeed.models.packing import packed, unpacked
from freshfeed.profiles import merge_aliases


def build_vectors(night: Night) -> str:
    """The vectors that take long. `lists` computes whatever this job has not left for it."""
    settings = night.settings
    if not (names := [name for name, each in settings.vectors.items() if each.method != "given"]):
        return "none is configured"
    if not (vectors := every_vector(_material(night), settings)):
        return "none, since there is no item or no list for them"
    night.vectors = vectors
    if "lists" not in night.jobs:
        spark, made_for = night.lake.spark, _vector_recipe(night)
        files = _files(Builder(vectors.library, None), vectors.sequences)
        night.write(VECTOR_LISTS, union_all([LISTS.empty(spark), *vectors.rows]), made_for=made_for)
        night.write(VECTOR_FILES, parts_of(spark, files), made_for=made_for)
    return f"{', '.join(names)}, for {len(vectors.library):,} items"


def build_lists(night: Night) -> str:
    settings, vectors = night.settings, night.vectors or _stored_vectors(night)
    material = _material(night)
    if any(each.is_built for each in settings.lists.values()):
        served, labels = (night.seen(each) if night.view.tables[each.name] >= 0 else None for each in (SERVED, LABELS))
        material = material._replace(served=served, labels=labels)
    rated = settings.with_min_rating(night.feedback_config.min_rating) if material.served else settings
    made = every_list(material, rated, vectors=vectors)
    if files := _files(made.builder, made.sequences):
        night.write(FILES, parts_of(night.lake.spark, files))
    night.write(LISTS, made.rows, lists=list(settings.lists), files=list(files), recipes=_recipes(night))
    night.vectors = None  # they may take gigabytes
    empty = "empty, since no item has a title, a text, tags or vectors"
    notes = {name: made.notes.get(name, empty) for name, each in settings.lists.items() if each.is_built}
    by_note = {note: ", ".join(name for name in notes if notes[name] == note) for note in notes.values()}
    return ". ".join([", ".join(settings.lists), *(f"{names}: {note}" for note, names in by_note.items())])


def lessons_in(lake: Lake) -> dict[str, DataFrame]:
    """The served pages and the labelled pairs, where there are any, as `Material` names them."""
    return {table.name: lake.read(table) for table in (SERVED, LABELS) if lake.exists(table)}


def last_builder(lake: Lake) -> Builder | None:
    """As the last run of the job left it."""
    files = files_in(lake.read(FILES).where(F.col("name") == BUILDER))
    return read_builder(files[BUILDER]) if files else None


def _material(night: Night) -> Material:
    events, feedback = merge_aliases(night.window, night.owners), night.read(FEEDBACK, "feedback")
    encodes = not night.vectors and any(each.method == "sentence" for each in night.settings.vectors.values())
    last = last_builder(night.lake) if encodes else None
    return Material(night.day, feedback, events, night.items, earlier=last.library if last else None)


def _files(builder: Builder | None, sequences: dict[str, dict[str, Records]]) -> dict[str, bytes]:
    files = {SEQUENCE + name: packed({}, arrays) for name, arrays in sequences.items()}
    return files | ({BUILDER: builder_file(builder)} if builder else {})


def _stored_vectors(night: Night) -> Vectors | None:
    lake, made_for = night.lake, _vector_recipe(night)
    if any(lake.stamp(table).get("made_for") != made_for for table in (VECTOR_FILES, VECTOR_LISTS)):
        return None
    files = files_in(lake.read(VECTOR_FILES))
    library = read_builder(files.pop(BUILDER)).library
    sequences = {name.removeprefix(SEQUENCE): unpacked(file)[1] for name, file in files.items()}
    return Vectors(library, [lake.read(VECTOR_LISTS)], sequences)


def _vector_recipe(night: Night) -> str:
    return _digest(night.view.id, night.settings.model_dump_json(include={"lists", "vectors", "building", "pool"}))


def _recipes(night: Night) -> dict[str, str]:
    """Per list, a digest of the choices that shape it, by which the gate knows a deliberate change."""
    settings = night.settings
    exclusions = night.lake.stamp(FEEDBACK).get("view", {}).get("exclusions")  # those that the feedback obeys
    shared = settings.model_dump_json(include={"feedback", "blocks"}), exclusions
    others = settings.model_dump_json(include={"lists", "vectors", "building"}), night.view.tables[LABELS.name]
    return {
        name: _digest(shared, each.model_dump_json(), None if each.is_counted else others)
        for name, each in settings.lists.items()
    }


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
