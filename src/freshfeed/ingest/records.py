"""From valid rows to stored records: events are keyed and kept once; items and users merge by field."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.events import EVENTS, SQL_TYPES, Form, Kind
from freshfeed.frames import first_per, utc_day
from freshfeed.ingest.options import FLAG

_MERGED_BY_KEY = (Form.MAP, Form.VECTORS)
_NEVER, _ALWAYS = -(2**62), 2**62


def sample_users(rows: DataFrame, share: float) -> DataFrame:
    """All rows of a stable share of the users. A larger share holds every smaller one."""
    drawn = F.pmod(F.xxhash64(F.lit("sample"), "user_id"), F.lit(10**6)) < share * 10**6
    return rows.where(drawn | F.col("user_id").isNull())  # a row with no user is a reject, to be reported


def expand_flags(rows: DataFrame) -> DataFrame:
    """Each row is an event of its own type, and one more for each flag that is set."""
    flags = [name for name in rows.columns if name.startswith(FLAG)]
    if not flags:
        return rows
    types = F.array(F.col("type"), *[F.when(F.col(name), name.removeprefix(FLAG)) for name in flags])
    events = rows.withColumn("type", F.explode(F.array_distinct(F.array_compact(types)))).drop(*flags)
    if f"{FLAG}watch" in flags and "watch_seconds" in rows.columns:  # an outcome, which the impression must not know
        return events.withColumn("watch_seconds", F.when(F.col("type") == "watch", F.col("watch_seconds")))
    return events


def keyed(events: DataFrame) -> DataFrame:
    """Add `day` and `key`: the hash of the type and `event_id` if there is one, else of all fields but `context`."""
    present = [field.name for field in EVENTS.fields if field.name in events.columns and field.form != Form.MAP]
    # Spark skips nulls, so each value goes in after its name; a missing column then hashes as a null one does.
    content = F.xxhash64(*[part for name in present for part in (F.when(F.col(name).isNotNull(), name), F.col(name))])
    key = (
        F.when(F.col("event_id").isNotNull(), F.xxhash64("type", "event_id")) if "event_id" in present else F.lit(None)
    )
    return events.withColumns({"key": F.coalesce(key, content), "content": content, "day": utc_day(F.col("time"))})


def new_events(events: DataFrame, stored: DataFrame) -> DataFrame:
    """The keyed events that are not stored yet, each once. Of two with one key, the earlier stays."""
    identity = ["key", "user_id"]
    once = first_per(events.repartition(*identity), identity, [F.col("time"), F.col("content")])
    return once.join(stored.select(identity), identity, "left_anti")


def merge_fields(stored: DataFrame, writes: DataFrame, kind: Kind) -> DataFrame:
    """The records that `writes` touch, as they are afterwards.

    Each field, and each key of `attributes` and `vectors`, takes the value with the latest `updated_at`; the later
    write wins a tie. A write with no `updated_at` counts as the latest, and leaves the field's time as it was.
    Keys that differ only in letter case are one key, spelt as in the write that wins.
    """
    dated = F.col("updated_at") if "updated_at" in writes.columns else F.lit(None).cast("timestamp")
    order = F.col("_order") if "_order" in writes.columns else F.lit(0).cast("long")
    new = writes.select(kind.key, _cells(writes, kind), dated.alias("time"), order.alias("order"))
    touched = stored.join(writes.select(kind.key), kind.key, "left_semi")
    old = touched.select(kind.key, _cells(stored, kind), "field_times").select(
        kind.key, "field", "value", F.col("field_times")[F.col("field")].alias("time"), F.lit(-1).alias("order")
    )
    when = F.coalesce(F.unix_micros("time"), F.when(F.col("order") < 0, _NEVER).otherwise(_ALWAYS))
    cells = (
        new.unionByName(old)
        .repartition(kind.key)
        .groupBy(kind.key, F.lower(F.trim("field")))
        .agg(F.max(F.struct(when, "order", "value", "field")).alias("last"), F.max("time").alias("time"))
        .select(kind.key, "last.field", "last.value", "time")
    )
    records = cells.groupBy(kind.key).agg(
        F.map_from_entries(F.collect_list(F.struct("field", "value"))).alias("cells"),
        F.map_from_entries(F.collect_list(F.when(F.col("time").isNotNull(), F.struct("field", "time")))).alias(
            "field_times"
        ),
        F.max("time").alias("updated_at"),
    )
    fields = [_from_cells(name, form).alias(name) for name, form in kind.forms.items() if name not in records.columns]
    return records.select(kind.key, "updated_at", "field_times", *fields)


def _cells(rows: DataFrame, kind: Kind) -> Column:
    """One row of (`field`, `value` as text) per field that is set. The id is one, so a bare record has a row too."""
    whole, by_key = [], []
    for name, form in kind.forms.items():
        if name in rows.columns and form in _MERGED_BY_KEY:
            by_key.append(_key_cells(name, form))
        elif name in rows.columns and name != "updated_at":
            whole.append(F.struct(F.lit(name).alias("field"), _encode(F.col(name), form).alias("value")))
    return F.inline(F.filter(F.concat(F.array(*whole), *by_key), lambda cell: cell["value"].isNotNull()))


def _key_cells(name: str, form: Form) -> Column:
    def cell(entry: Column) -> Column:
        value = F.to_json(entry["value"]) if form == Form.VECTORS else entry["value"]
        return F.struct(F.concat(F.lit(f"{name}."), entry["key"]).alias("field"), value.alias("value"))

    return F.coalesce(F.transform(F.map_entries(name), cell), F.array())


def _encode(value: Column, form: Form) -> Column:
    if form == Form.TIME:
        return F.unix_micros(value).cast("string")
    return F.to_json(value) if "<" in SQL_TYPES[form] else value.cast("string")


def _from_cells(name: str, form: Form) -> Column:
    cells = F.col("cells")
    if form in _MERGED_BY_KEY:
        own = F.map_filter(cells, lambda field, _: field.startswith(f"{name}."))
        entries = F.transform_keys(own, lambda field, _: F.substr(field, F.lit(len(name) + 2)))
        return F.transform_values(
            entries, lambda _, text: F.from_json(text, "array<float>") if form == Form.VECTORS else text
        )
    if form == Form.TIME:
        return F.timestamp_micros(cells[name].cast("long"))
    return F.from_json(cells[name], SQL_TYPES[form]) if "<" in SQL_TYPES[form] else cells[name].cast(SQL_TYPES[form])
