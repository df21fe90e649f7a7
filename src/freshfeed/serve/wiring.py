"""What the main process hands to each worker. It imports little, so that a new worker answers its supervisor soon."""

from dataclasses import dataclass, field
from pathlib import Path

from freshfeed.config import Settings
from freshfeed.eventlog import Log


@dataclass(frozen=True)
class Wiring:
    settings: Settings
    folder: Path
    log: Log
    redis_url: str = field(repr=False)
    admin_key: str = field(repr=False)
    loader_pid: int
