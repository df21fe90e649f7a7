"""`status`: what runs, how far behind it is, and what is wrong. What cannot be read is null, and a problem."""

import time
from collections import Counter
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import pyarrow as pa

from freshfeed.config import Settings
from freshfeed.eventlog import Topic
from freshfeed.lake_format import PUBLISHED
from freshfeed.serve.input_lag import input_lag
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.services.backlog import Backlog, Unread
from freshfeed.state.progress import LIVE_TOPICS, Progress, read_progress
from freshfeed.supervision.checks import check_api, is_rebuilding
from freshfeed.supervision.health import WELL, Health, cause_of, failing, waiting
from freshfeed.supervision.lag import archived
from freshfeed.supervision.learning import current_report, model_facts
from freshfeed.supervision.notes import Note, pid_file
from freshfeed.supervision.servers import PROBE_SECONDS, Servers

Json = dict[str, Any]
TITLES = {"up": "`up`", "redis": "Redis", "kafka": "Kafka", "api": "The API", "stream": "The stream"}


def report(settings: Settings) -> Json:
    return _Status(settings).report()


class _Status:
    def __init__(self, settings: Settings) -> None:
        self._settings, self._home = settings, settings.home
        self._servers, self._lake = Servers(settings), LakeReader(settings)
        self._up = pid_file(self._home).pid()
        self._redis, self._kafka = self._servers.check_redis(), self._servers.check_kafka()
        self._problems: list[str] = []

    def report(self) -> Json:
        has_redis, has_kafka = self._redis == WELL, self._kafka == WELL
        body = {
            "parts": self._parts(),
            "published": self._attempt(self._published),
            "lag": {
                "live": self._attempt(self._live_lag) if has_redis and has_kafka else None,
                "archive": self._attempt(self._archive_lag) if has_kafka else None,
            },
            "inputs": {
                name: self._attempt(partial(input_lag, self._settings, name)) if has_kafka else None
                for name in self._settings.topic_inputs
            },
            "live_lists": self._attempt(self._live_lists) if has_redis else None,
            "rejected": self._attempt(self._rejected),
            "last_night": Note(self._home, "night").read() or None,
            "model": self._attempt(self._model),
            "last_training": self._last_training(),
            "monitoring": self._attempt(self._monitoring),
            "alerts": [
                {"part": part} | each for part, each in Note(self._home, "alerts").read().get("open", {}).items()
            ],
        }
        if body["alerts"]:
            self._problems.append("An alert is open.")
        return {"healthy": not self._problems, "problems": list(dict.fromkeys(self._problems)), **body}

    def _attempt(self, read: Callable[[], Any]) -> Any:
        try:
            return read()
        except Exception as error:  # the rest of the report is needed most when something is broken
            self._problems.append(cause_of(error))
            return None

    def _parts(self) -> Json:
        """Without `up`, the API and the stream may run on other machines, and only the stream leaves a trace."""
        found = {"redis": self._redis, "kafka": self._kafka}
        if url := Note(self._home, "up").read().get("url"):
            found = {"up": WELL if self._up else failing("was killed. Run it again, or `down`.")} | found
            found["api"] = check_api(url, self._servers.outage)
        found["stream"] = self._attempt(self._stream) or failing("cannot be checked.")
        parts = {}
        for name, health in found.items():
            noted = Note(self._home, name).read() if self._up else {}
            if noted.get("state") in ("waiting", "failing") and health.state == "failing":
                health = Health(noted["state"], noted["detail"])  # the watchdog knows why
            if health != WELL:
                self._problems.append(f"{TITLES[name]} {health.detail}")
            pid = self._up if name == "up" else noted.get("pid")
            parts[name] = health._asdict() | {"pid": pid, "restarts": noted.get("restarts")}
        if url:
            parts["api"]["url"] = url
        return parts

    def _stream(self) -> Health:
        if self._redis != WELL:
            return waiting("waits for Redis.")
        if is_rebuilding(self._servers.store()):
            return waiting("is rebuilding Redis.")
        if not self._progress:
            return failing("has not run on this Redis.")
        if (seconds := _age(self._progress.time)) > self._settings.watchdog.stall_seconds:
            return failing(f"has finished no batch for {seconds:,.0f} s.")
        # A recent batch may be the last of a process that has ended since.
        return failing("is not running.") if self._up and Note(self._home, "stream").read().get("pid") is None else WELL

    @cached_property
    def _progress(self) -> Progress | None:
        return read_progress(self._servers.store())

    @cached_property
    def _backlog(self) -> Backlog:
        return Backlog(self._servers.log(), PROBE_SECONDS)

    def _published(self) -> Json | None:
        if not (published := self._lake.open(PUBLISHED)):
            return None
        stamp = published.stamp
        in_redis = self._servers.store().holds(stamp["version"]) if self._redis == WELL else None
        if in_redis is False:
            self._problems.append(
                f"Redis lacks version {stamp['version']}. A stream or `freshfeed rebuild` refills it."
            )
        facts = {
            "version": stamp["version"],
            "day": stamp["day"],
            "age_seconds": _age(stamp["at"]) if "at" in stamp else None,
        }
        return facts | {"held": bool(stamp.get("held")), "in_redis": in_redis}

    def _model(self) -> Json:
        return model_facts(self._lake, self._servers.store() if self._redis == WELL else None)

    def _last_training(self) -> Json | None:
        noted = Note(self._home, "training").read()
        return {name: noted[name] for name in ("outcome", "detail", "time")} if noted else None

    def _monitoring(self) -> Json | None:
        if not (found := current_report(self._settings, self._lake)):
            return None
        self._problems += found.faults.values()
        return found.model_dump()

    def _live_lag(self) -> Json | None:
        if not self._progress:
            return None
        unread = self._backlog.unread(self._progress.done, LIVE_TOPICS)
        return self._lag("The live query", unread, self._settings.watchdog.stall_seconds)

    def _archive_lag(self) -> Json:
        unread = self._backlog.unread(archived(self._lake), Topic)
        return self._lag(
            "The archive", unread, self._settings.kafka.archive_seconds + self._settings.watchdog.start_seconds
        )

    def _lag(self, title: str, unread: Unread, limit: float) -> Json:
        if (seconds := self._backlog.seconds(unread)) and seconds > limit:
            self._problems.append(f"{title} is {seconds:,.0f} s behind.")
        return {"records": sum(map(len, unread.values())), "seconds": seconds and round(seconds, 1)}

    def _live_lists(self) -> Json | None:
        if not (progress := self._progress):
            return None
        times = {"oldest_waiting_seconds": progress.waiting_since, "swept_seconds": progress.swept}
        return {"waiting": progress.waiting} | {name: None if at is None else _age(at) for name, at in times.items()}

    def _rejected(self) -> list[Json]:
        counts: Counter[tuple[str, str]] = Counter()
        quarantine = self._lake.open("quarantine")
        for batch in quarantine.batches("kind", "reason") if quarantine else ():
            for row in pa.table(batch).group_by(["kind", "reason"]).aggregate([([], "count_all")]).to_pylist():
                counts[row["kind"], row["reason"]] += row["count_all"]
        return [{"kind": kind, "reason": reason, "rows": rows} for (kind, reason), rows in counts.most_common()]


def _age(unix_time: float) -> float:
    return round(max(0, time.time() - unix_time), 1)
