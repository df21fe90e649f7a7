"""What is kept of an answer once it has been written: its records for Kafka, and its metrics."""

from base64 import b64encode
from datetime import UTC, datetime

import orjson

from freshfeed.config.learning import Samples
from freshfeed.feed.funnel import Json, Trace
from freshfeed.feed.query import Query
from freshfeed.live.labels import text_key
from freshfeed.models.forest import Floats
from freshfeed.serve import metrics


def record_of(answer: Json, route: str, query: Query) -> bytes:
    items = [
        {
            "item_id": item["item_id"],
            "position": position,
            "score": item["score"],
            "source": item["source"],
            "because": item["because"],
            "slot": item.get("slot"),
        }
        for position, item in enumerate(answer["items"], query.offset + 1)
    ]
    record = {name: answer[name] for name in ("request_id", "fallback", "degraded", "arms", "versions")} | {
        "time": datetime.fromtimestamp(query.now, UTC),
        "route": route,
        "user_id": next(iter(query.person.ids), None),
        "scene": query.scene,
        "items": items,
    }
    if query.forced:
        record["forced"] = query.forced
    return orjson.dumps(record, option=orjson.OPT_UTC_Z)


def features_record(answer: Json, features: Floats, query: Query, config: Samples) -> bytes | None:
    """The values that ranked the items, if the user is among those who are logged."""
    user_id = next(iter(query.person.ids), None)
    if text_key(f"features/{user_id or answer['request_id']}") / 2**64 + 0.5 >= config.log_share:
        return None
    near = answer["items"][: max(config.max_position - query.offset, 0)]
    if not (item_ids := [item["item_id"] for item in near if item.get("slot") != "pin"][: len(features)]):
        return None
    record = {
        "request_id": answer["request_id"],
        "time": datetime.fromtimestamp(query.now, UTC),
        "user_id": user_id,
        "layout": query.plan.features.layout,
        "item_ids": item_ids,
        "values": b64encode(features[: len(item_ids)].data).decode(),
    }
    return orjson.dumps(record, option=orjson.OPT_UTC_Z)


def count_page(answer: Json, trace: Trace, query: Query) -> None:
    metrics.of(metrics.PAGES, answer["fallback"], answer["degraded"], query.width < 1).inc()
    for stage, seconds in trace.seconds.items():
        metrics.of(metrics.STAGE_SECONDS, stage).observe(seconds)
    for source, count in trace.recalled.items():
        if count:
            metrics.of(metrics.SOURCE_ITEMS, source).inc(count)
    for source, reason in trace.skipped.items():
        metrics.of(metrics.SOURCES_SKIPPED, source, reason).inc()
