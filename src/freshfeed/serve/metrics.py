"""The Prometheus metrics. Each worker writes its own files, and `/metrics` adds them up."""

from functools import cache
from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector

FOLDER_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"  # the library reads it on import
SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.002, 0.004, 0.008, 0.016, 0.05, 0.1, 0.25, 1, 5)

REQUEST_SECONDS = Histogram("freshfeed_request_seconds", "Time to answer.", ["route", "status"], buckets=SECONDS)
STAGE_SECONDS = Histogram("freshfeed_stage_seconds", "Time per stage of a page.", ["stage"], buckets=SECONDS)
PAGES = Counter("freshfeed_pages", "Pages served.", ["fallback", "degraded", "narrowed"])
SOURCE_ITEMS = Counter("freshfeed_source_items", "Candidates that a source brought.", ["source"])
SOURCES_SKIPPED = Counter("freshfeed_sources_skipped", "Sources that a page went without.", ["source", "reason"])
LIST_LOOK_UPS = Counter("freshfeed_list_look_ups", "Lists looked up, by where the answer was.", ["place"])
FUNNEL_WIDTH = Gauge("freshfeed_funnel_width", "Share of the funnel that load allows.", multiprocess_mode="mostrecent")
NETWORK_FALLBACKS = Counter(
    "freshfeed_network_fallbacks", "Requests that a cheaper scorer ranked in a network's place.", ["network", "reason"]
)
CONFLICTS = Counter("freshfeed_page_conflicts", "Pages picked again, after another of the same user.")
RECORDS = Counter("freshfeed_records", "Records of the intake.", ["kind", "outcome"])
PAGES_NOT_LOGGED = Counter("freshfeed_pages_not_logged", "Served pages that never reached Kafka.")
REDIS_FAILURES = Counter("freshfeed_redis_failures", "Calls to Redis that failed or timed out.")
USERS_MENDED = Counter("freshfeed_users_mended", "Users whose state Redis had lost, and a worker's copy gave back.")


@cache
def of(metric: Any, *labels: object) -> Any:
    """`metric.labels`, without its lock and its checks on each call."""
    return metric.labels(*[str(label).lower() for label in labels])


def exposition() -> bytes:
    registry = CollectorRegistry()
    MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return generate_latest(registry)
