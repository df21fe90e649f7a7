"""What is kept of an answer once it has been written: its record for Kafka, and its metrics."""

from datetime import UTC, datetime

import orjson

from freshfeed.feed.funnel import Json, Trace
from freshfeed.feed.query import Query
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
