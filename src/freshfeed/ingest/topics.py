"""A team's messages, mapped and validated as a table's rows are, as messages for our own topics."""

from datetime import UTC, datetime

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from freshfeed.config import Settings
from freshfeed.events import EVENTS, KINDS, Kind
from freshfeed.ingest.decoding import CARRIED, USUAL, Decoder
from freshfeed.ingest.forwarding import Forwarder
from freshfeed.ingest.options import FLAG, quoted
from freshfeed.ingest.paths import flattened
from freshfeed.ingest.records import expand_flags
from freshfeed.ingest.tables import given_mapping, mapped_columns, reading
from freshfeed.ingest.validation import as_text, validate

_NEVER = datetime(9000, 1, 1, tzinfo=UTC)  # a query outlives any time that it is given; the forwarder has a clock
_EXACT_TIMES = {"timestampFormat": "yyyy-MM-dd'T'HH:mm:ss.SSSSSSXXX", "timeZone": "UTC"}


def forwarded(messages: DataFrame, settings: Settings, name: str, redis_url: str | None = None) -> DataFrame:
    """From the Kafka source's rows to the sink's: `topic`, `key` and `value`. No message can make it fail."""
    config, types = settings.inputs[name], settings.feedback.weights
    kind = KINDS[config.kind]
    with reading(name):
        given, paths = flattened(given_mapping(config, kind, types) | {"where": config.where or "true"})
        where, mapped = given.pop("where"), {field.partition(".")[0] for field in config.columns}
        decoder = Decoder(
            config,
            {column: path for column, path in paths.items() if column not in CARRIED},
            tuple(field for field in kind.forms if field not in mapped),
        )
        usual = {field: quoted(USUAL + field) for field in decoder.fields}
        rows = _mapped(_decoded(messages, decoder), usual, given, where)
    if kind is not EVENTS:  # not the time of reading, or a replay would undo later writes
        rows = _filled(rows, "updated_at", as_text(F.col("_timestamp"), T.TimestampType()))
    elif config.flags:
        rows = _filled(rows, "type", F.lit("impression"))
    rows = _per_record(validate(rows, kind, types, _NEVER), kind)
    ours = rows.mapInArrow(Forwarder(settings, name, redis_url), Forwarder.schema)
    return ours.withColumn("topic", F.concat(F.lit(settings.kafka.prefix), "topic"))


def _decoded(messages: DataFrame, decoder: Decoder) -> DataFrame:
    schema = [f"{quoted(name)} {held}" for name, held in (dict.fromkeys(decoder.columns, "string") | CARRIED).items()]
    key = F.make_valid_utf8(F.col("key").cast("string"))
    return messages.select("value", key.alias("_key"), F.col("timestamp").alias("_timestamp")).mapInArrow(
        decoder, ", ".join(schema)
    )


def _mapped(rows: DataFrame, usual: dict[str, str], given: dict[str, str], where: str) -> DataFrame:
    """The fields as text, and a `_problem` for a message that is unreadable or makes an expression fail."""
    rows.where(where)  # raises unless it is a condition
    columns = [*mapped_columns(given), F.expr(where).cast("boolean").alias("_where")]
    typed = list(zip(columns, rows.select(columns).schema, strict=True))
    rows = rows.select(
        *[F.expr(sql).alias(field) for field, sql in usual.items()],
        *[_unless_failing(as_text(column, each.dataType)).alias(each.name) for column, each in typed],
        *["_line", "_timestamp", "_unreadable", "_unclear"],
    )
    failures = [
        F.when(F.col(each.name).isNull(), f"the SQL of {each.name.removeprefix(FLAG).lstrip('_')} fails on it")
        for _, each in reversed(typed)
    ]
    wanted = rows.where(F.coalesce(F.col("_where") == "true", F.lit(True)))
    return wanted.withColumn("_problem", F.coalesce("_unreadable", "_unclear", *failures))


def _unless_failing(text: Column) -> Column:
    """Null for a message that is unreadable or makes the expression raise, and '' where its value is null.

    SQL has no `try`, but `try_to_binary` catches all that its argument raises. The `when` also keeps the optimiser
    from moving a repeated part of the expression out of its reach.
    """
    caught = F.try_to_binary(F.coalesce(text, F.lit("")), F.lit("utf-8")).cast("string")
    return F.when(F.col("_unreadable").isNull(), caught)


def _filled(rows: DataFrame, field: str, default: Column) -> DataFrame:
    return rows.withColumn(
        field, F.when(F.col(field) != "", F.col(field)).otherwise(default) if field in rows.columns else default
    )


def _per_record(rows: DataFrame, kind: Kind) -> DataFrame:
    """A row per record with its `fields` as JSON, and one per bad message with its `reason`."""
    if flags := [name for name in rows.columns if name.startswith(FLAG)]:
        is_good = F.col("reason").isNull()
        once = {name: is_good & F.col(name) for name in flags} | {"type": F.coalesce("type", F.lit(""))}
        rows = expand_flags(rows.withColumns(once))
    fields = F.struct(*[name for name in kind.forms if name in rows.columns])
    return rows.select(F.to_json(fields, _EXACT_TIMES).alias("fields"), "reason", "_line")
