"""The topic of an input, which belongs to the team: how to reach it, and where to go on reading it."""

from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from typing import Any

from confluent_kafka.admin import OffsetSpec  # type: ignore[attr-defined]

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS, Position, Topic
from freshfeed.services.kafka_java import source_options
from freshfeed.services.kafka_server import open_log


class InputTopic:
    def __init__(self, settings: Settings, name: str) -> None:
        config, ours = settings.topic_inputs[name], settings.kafka
        self.name, self._input, self._start = str(config.topic), name, config.start
        self.table = f"input_offsets/{name}"  # a table per input, so that their commits never conflict
        if config.servers in (None, ours.servers) and self.name in [ours.prefix + topic for topic in Topic]:
            raise FreshfeedError(f"The input {name!r} would read {self.name}, which Freshfeed itself writes.")
        if config.servers:  # our login is not for other brokers
            login = {"servers": config.servers, "client": config.client, "spark": config.spark}
        else:
            login = {"client": ours.client | config.client, "spark": ours.spark | config.spark}
        self._kafka = ours.model_copy(update=login)
        log = open_log(settings.model_copy(update={"kafka": self._kafka}))
        self._log = replace(log, section=f"inputs.{name}") if config.servers or config.client else log
        self._log.check_properties()

    def first(self) -> Position:
        return self._position(OffsetSpec.earliest())  # type: ignore[no-untyped-call]

    def end(self) -> Position:
        return self._position(OffsetSpec.latest())  # type: ignore[no-untyped-call]

    def resume(self, done: Position | None, say: Say) -> Position:
        """Where to read next, given how far it was read. Says what happened to the topic since."""
        first, end = self.first(), self.end()
        if done is None:
            return self._beginning(first, end)
        if not done.within(end):
            say(f"The topic {self.name} was made anew or cut short, and is read from its start.")
            return first
        if len(first.offsets) > len(done.offsets):
            say(f"The topic {self.name} now has {len(first.offsets)} partitions.")
        position = first.later(done)
        if lost := sum(position.offsets) - sum(done.offsets):
            say(f"{lost:,} records of {self.name} were deleted before they were read.")
        return position

    def stamp(self, done: Position) -> dict[str, Any]:
        return {"topic": self.name, "position": done}

    def recorded(self, stamp: Mapping[str, Any]) -> Position | None:
        """None for an input that is new, or that now names another topic."""
        return Position(*stamp["position"]) if stamp.get("topic") == self.name else None

    def source_options(self, start: Position, end: Position | None = None) -> dict[str, str]:
        options = source_options(self._log, self._kafka, {self.name: start}, {self.name: end} if end else None)
        return {"kafka.isolation.level": "read_committed", **options, "kafka.allow.auto.create.topics": "false"}

    def _beginning(self, first: Position, end: Position) -> Position:
        if not isinstance(self._start, datetime):
            return first if self._start == "earliest" else end
        found = self._position(OffsetSpec.for_timestamp(max(0, int(self._start.timestamp() * 1000))))
        pairs = zip(found.offsets, end.offsets, strict=False)
        return end._replace(offsets=[last if offset < 0 else offset for offset, last in pairs])

    def _position(self, spec: OffsetSpec) -> Position:
        try:
            return self._log.positions({self.name: self.name}, spec, TIMEOUT_SECONDS)[self.name]
        except FreshfeedError as error:
            raise FreshfeedError(f"Cannot read the topic {self.name} of the input {self._input!r}. {error}") from None
