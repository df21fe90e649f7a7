"""Locks between the processes that write the same tables or keys."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from filelock import FileLock

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS
from freshfeed.services.kafka_server import open_log


def turn(settings: Settings) -> AbstractContextManager[object]:
    """For the archive, imports and compaction. A shared Kafka holds it, since they may be on several machines."""
    return _turn(settings, "archive")


def labelling_turn(settings: Settings) -> AbstractContextManager[object]:
    """For whatever writes the samples."""
    return _turn(settings, "samples")


def training_turn(settings: Settings) -> AbstractContextManager[object]:
    """So that each new model meets the champion that the one before it left."""
    return _turn(settings, "train")


@contextmanager
def publishing_turn(settings: Settings, say: Say) -> Iterator[None]:
    """For whatever changes the live version: publish, restore and rollback. None of them needs Kafka to be up."""
    with _in_home(settings, "publish"), ExitStack() as stack:
        if settings.kafka.servers:
            try:
                stack.enter_context(open_log(settings).turn("publish", TIMEOUT_SECONDS))
            except FreshfeedError as error:
                say(f"Going on without the lock that other machines share. {error}")
        yield


def _turn(settings: Settings, task: str) -> AbstractContextManager[object]:
    return open_log(settings).turn(task, TIMEOUT_SECONDS) if settings.kafka.servers else _in_home(settings, task)


@contextmanager
def _in_home(settings: Settings, task: str) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a cluster's driver may have no home to write to, and then shares it with nobody
            stack.enter_context(FileLock(settings.home / f"{task}.lock"))
        yield
