"""Kafka's messages as rows under our field names, ready for the validation that every input gets."""

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from freshfeed.eventlog import FILLER, Topic
from freshfeed.events import Field, Form, Kind
from freshfeed.ingest.validation import as_text
from freshfeed.lake import SERVED_FEATURES, Table

EDITS = Kind("edits", (Field("edit_id", Form.ID), Field("time", Form.TIME)))
ERASURES = Kind("erasures", (Field("digest", Form.ID), Field("key", Form.ID), Field("asked", Form.NUMBER)))
PAGES = Kind("served", (Field("request_id", Form.ID), Field("time", Form.TIME)))
FEATURES = Kind("features", PAGES.fields)
UNKNOWN = "unknown"
_FLOAT_BYTES = 4
_CHANGE_KEYS = ("items", "events", "edits", "erasures")
_STRICT = {"columnNameOfCorruptRecord": "_corrupt", "allowSingleQuotes": "false"}


def label(messages: DataFrame, topics: dict[str, Topic]) -> DataFrame:
    """Name each message's `topic` without its prefix, and its `kind`: that name, or in `changes` its key."""
    topic = F.create_map(*[F.lit(part) for name, each in topics.items() for part in (name, each.value)])[F.col("topic")]
    key = F.col("key").cast("string")
    kind = F.when(topic != Topic.CHANGES.value, topic).when(key.isin(*_CHANGE_KEYS), key).otherwise(UNKNOWN)
    kind = F.when((key == FILLER) & F.col("value").isNull(), FILLER).otherwise(kind)
    return messages.select(topic.alias("topic"), kind.alias("kind"), "partition", "offset", "value")


def records(messages: DataFrame, kind: Kind) -> DataFrame:
    """The kind's fields as text, as a file's are staged."""
    rows = _parsed(messages, ", ".join(f"{name} string" for name in kind.forms))
    single = [name for name, form in kind.forms.items() if form in (Form.ID, Form.TEXT)]
    nested = [F.when(_is_nested(name), f"{name} is not a single value") for name in single]
    return rows.withColumn("_problem", F.coalesce("_problem", *nested))


def composed(rows: DataFrame, kind: Kind) -> DataFrame:
    """Text in Unicode's composed form, as a file's is, so that an event has one key whichever way it comes."""

    def compose(text: Column, form: Form) -> Column:
        if form == Form.LABELS:  # writing the list anew undoes its escapes
            text = F.coalesce(F.when(text.contains("\\u"), F.to_json(F.from_json(text, "array<string>"))), text)
        # Spark has no such function, but ships ICU.
        normal = F.java_method(F.lit("com.ibm.icu.text.Normalizer"), F.lit("compose"), text, F.lit(False))
        return F.when(F.octet_length(text) > F.length(text), normal).otherwise(text)

    forms = {name: form for name, form in kind.forms.items() if form in (Form.TEXT, Form.LABELS)}
    texts = {each.name: as_text(F.col(each.name), each.dataType) for each in rows.schema if each.name in forms}
    return rows.withColumns({name: compose(text, forms[name]) for name, text in texts.items()})


def pages(messages: DataFrame, table: Table) -> DataFrame:
    """Served pages, or their features: the fields of `PAGES` as text, and the table's others typed in `_page`."""
    rows = _parsed(messages, table.schema.replace("time timestamp", "time string").replace(", day date", ""))
    if table is SERVED_FEATURES:
        rows = rows.withColumn("_problem", F.coalesce("_problem", _matrix_problem()))
    carried = [name for name in rows.columns if name.startswith("_")]
    others = [name for name in rows.columns if name not in (*carried, *PAGES.forms)]
    return rows.select(*PAGES.forms, *carried, F.struct(*others).alias("_page"))


def refused(messages: DataFrame) -> DataFrame:
    """Quarantine rows for what the API or an input refused. A message that does not say so properly is one itself."""
    rows = _parsed(messages, "kind string, source string, reason string, record string")
    problem = F.coalesce("_problem", F.when(F.col("reason").isNull(), "no reason"))
    told = F.struct("kind", F.coalesce("source", F.lit("api")).alias("source"), "reason", "record")
    broken = F.struct(
        F.lit(Topic.REJECTS.value).alias("kind"),
        F.col("_source").alias("source"),
        problem.alias("reason"),
        F.col("_line").alias("record"),
    )
    return rows.select(F.when(problem.isNull(), told).otherwise(broken).alias("row")).select("row.*")


def unknown(messages: DataFrame) -> DataFrame:
    """Quarantine rows for the messages of `changes` that have none of its keys."""
    reason = F.lit(f"the message's key is not one of {', '.join(_CHANGE_KEYS)}")
    return messages.select("kind", _source().alias("source"), reason.alias("reason"), _line().alias("record"))


def _matrix_problem() -> Column:
    """Spark has decoded `values` from base64."""
    items, size = F.size("item_ids"), F.length("values")
    is_matrix = F.when(items == 0, size == 0).otherwise((size > 0) & (size % (items * _FLOAT_BYTES) == 0))
    missing = [F.when(F.col(name).isNull(), f"no {name}") for name in ("layout", "item_ids", "values")]
    return F.coalesce(*missing, F.when(~is_matrix, "values is not a row of float32 per item"))


def _source() -> Column:
    return F.concat(F.lit("topic "), "topic")


def _line() -> Column:
    return F.coalesce(F.make_valid_utf8(F.col("value").cast("string")), F.lit(""))


def _parsed(messages: DataFrame, schema: str) -> DataFrame:
    """The schema's fields, with `_source`, `_order`, `_line` and, for a malformed message, `_problem`."""
    rows = messages.select(
        "value",
        _source().alias("_source"),
        F.col("offset").alias("_order"),
        _line().alias("_line"),
        F.from_json(_line(), f"{schema}, _corrupt string", _STRICT).alias("fields"),
    )
    # Spark stops reading at the first closing brace.
    text = F.btrim("_line", F.lit(" \t\r\n"))
    corrupt = F.col("fields._corrupt").isNotNull()
    problem = (
        F.when(F.col("value").isNull(), "the message has no value")
        .when(~F.is_valid_utf8(F.col("value").cast("string")), "not UTF-8")
        .when(~text.startswith("{") | ~text.endswith("}"), "not a JSON object")
        .when(corrupt & F.json_object_keys("_line").isNull(), "not a JSON object")
        .when(corrupt, "a field has the wrong type")
    )
    return rows.select("fields.*", "_source", "_order", "_line", problem.alias("_problem")).drop("_corrupt")


def _is_nested(name: str) -> Column:
    """Read as text, a list looks like a string that holds one. So the few such messages are parsed once more."""
    held = F.schema_of_variant(F.try_variant_get(F.try_parse_json("_line"), f"$.{name}", "variant"))
    return F.when(F.col(name).startswith("[") | F.col(name).startswith("{"), held != "STRING")
