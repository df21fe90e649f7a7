"""Locks between the processes that write the same tables or keys: in an S3 lake, else in a shared Kafka or the home."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from filelock import FileLock

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.eventlog import TIMEOUT_SECONDS
from freshfeed.s3.options import is_on_s3
from freshfeed.services.kafka_server import open_log


def turn(settings: Settings) -> AbstractContextManager[object]:
    """For the archive, imports and compaction."""
    return _turn(settings, "archive")


def labelling_turn(settings: Settings) -> AbstractContextManager[object]:
    """For whatever writes the samples."""
    return _turn(settings, "samples")


def training_turn(settings: Settings) -> AbstractContextManager[object]:
    """So that each new model meets the champion that the one before it left."""
    return _turn(settings, "train")


def reporting_turn(settings: Settings) -> AbstractContextManager[object]:
    """For whatever stores experiment reports, each of which keeps those of the other experiments."""
    return _turn(settings, "reports")


def publishing_turn(settings: Settings, say: Say) -> AbstractContextManager[object]:
    """For whatever changes the live version: publish, restore and rollback. None of them needs Kafka to be up."""
    return _without_need_of_kafka(settings, "publish", say)


def nightly_turn(settings: Settings, say: Say) -> AbstractContextManager[object]:
    """For whatever writes the tables that a night builds."""
    return _without_need_of_kafka(settings, "night", say)


@contextmanager
def _without_need_of_kafka(settings: Settings, task: str, say: Say) -> Iterator[None]:
    with _by_the_lake(settings, task), ExitStack() as stack:
        if settings.kafka.servers and not is_on_s3(settings):
            try:
                stack.enter_context(open_log(settings).turn(task, TIMEOUT_SECONDS))
            except FreshfeedError as error:
                say(f"Going on without the lock that other machines share. {error}")
        yield


def _turn(settings: Settings, task: str) -> AbstractContextManager[object]:
    if settings.kafka.servers and not is_on_s3(settings):
        return open_log(settings).turn(task, TIMEOUT_SECONDS)
    return _by_the_lake(settings, task)


def _by_the_lake(settings: Settings, task: str) -> AbstractContextManager[object]:
    if not is_on_s3(settings):
        return _in_home(settings, task)
    from freshfeed.s3.lock import bucket_lock

    return bucket_lock(settings, f"turns/{task}")


@contextmanager
def _in_home(settings: Settings, task: str) -> Iterator[None]:
    with ExitStack() as stack:
        with suppress(OSError):  # a cluster's driver may have no home to write to, and then shares it with nobody
            stack.enter_context(FileLock(settings.home / f"{task}.lock"))
        yield
