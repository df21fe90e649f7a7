"""What the console reads from the lake and from Redis. Each of these blocks."""

import math

import pyarrow.compute as pc
import redis

from freshfeed.config import Settings
from freshfeed.experiments.report import METRICS
from freshfeed.feed.funnel import Json
from freshfeed.lake_format import POOL, PUBLISHED
from freshfeed.live.person import Past
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.serve.reported import stored_reports
from freshfeed.state.snapshots import summaries
from freshfeed.store import BUCKETS, Shelf, Store
from freshfeed.supervision.learning import current_report, model_facts
from freshfeed.supervision.servers import PROBE_SECONDS

PROMOTIONS, POINTS, EXAMPLES = 50, 120, 8


class Readings:
    def __init__(self, settings: Settings, redis_url: str) -> None:
        self._settings, self._lake = settings, LakeReader(settings)
        self._store = Store(redis_url, settings.redis.prefix, PROBE_SECONDS)

    def models(self) -> Json:
        """`weights` is None while Redis is down."""
        standing, report = self._lake.standing(), current_report(self._settings, self._lake)
        try:
            facts, history = model_facts(self._lake, self._store), summaries(self._store)
            weights = history[::-1][:: math.ceil(len(history) / POINTS) or 1][::-1]
        except redis.RedisError:
            facts, weights = model_facts(self._lake, None), None
        return facts | {
            "promotions": [each.model_dump() for each in standing.history[:PROMOTIONS]],
            "runs": standing.runs or list(filter(None, [standing.last_run])),
            "weights": weights,
            "monitoring": report and report.model_dump(),
            "max_psi": self._settings.monitoring.max_psi,
        }

    def experiments(self) -> Json:
        """Those in the config, then those that only have a report."""
        configured, reports = self._settings.experiments, stored_reports(self._lake)
        return {
            "metrics": {name: each._asdict() for name, each in METRICS.items()},
            "experiments": [
                {
                    "name": name,
                    "config": configured[name].model_dump(mode="json") if name in configured else None,
                    "report": _with_arms_in_order(reports[name].model_dump()) if name in reports else None,
                }
                for name in dict.fromkeys([*configured, *reports])
            ],
        }

    def night(self, item_id: str) -> Json:
        """When the nightly lists were published, and the priority that the item had for the pool."""
        published, pool = self._lake.open(PUBLISHED), self._lake.open(POOL)
        priorities = []
        if pool:
            rows = pool.table.to_pyarrow_dataset().head(
                1, ["priority"], pc.field("item_id") == item_id, use_threads=False
            )
            priorities = rows["priority"].to_pylist()
        return {"time": published and published.stamp.get("at"), "priority": next(iter(priorities), None)}

    def users(self) -> list[str]:
        """A few who liked something. An author has a history too, which only keeps their own items from them."""
        store = self._store
        if not (manifest := store.live()):
            return []
        keys = {store.address(manifest.version, Shelf.HISTORIES, str(at))[0] for at in range(BUCKETS)}
        drawn = sorted(each.decode() for each in store.pipelined(("HRANDFIELD", key) for key in keys) if each)
        pasts = map(Past.of, store.get(manifest.version, Shelf.HISTORIES, drawn))
        return [each for each, past in zip(drawn, pasts, strict=True) if (past.history["score"] > 0).any()][:EXAMPLES]


def _with_arms_in_order(report: Json) -> Json:
    """A browser would sort the keys of an object that look like numbers."""
    return report | {"arms": [{"name": name} | arm for name, arm in report["arms"].items()]}
