"""`up`: a thread keeps each part, and the main thread stops them in order."""

import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_EXCEPTION, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager, suppress
from datetime import UTC, datetime
from pathlib import Path
from threading import Event, Lock

from filelock import FileLock

from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError, Say
from freshfeed.serve.admin_key import announce_console
from freshfeed.services.ports import reserve
from freshfeed.supervision import notes
from freshfeed.supervision.alerts import Incidents
from freshfeed.supervision.checks import StreamCheck, check_api
from freshfeed.supervision.children import Child, stop_leftovers
from freshfeed.supervision.eraser import Eraser
from freshfeed.supervision.job import Job, run_jobs
from freshfeed.supervision.keeper import TICK_SECONDS, Context, Keeper, Part
from freshfeed.supervision.relay import relay_faults
from freshfeed.supervision.schedule import Schedule
from freshfeed.supervision.servers import Private, Servers
from freshfeed.supervision.trainer import Trainer


def run(settings: Settings, command: Sequence[str], port: int | None, say: Say) -> None:
    """Until SIGTERM, SIGHUP or Ctrl-C. `command` is `freshfeed` with this home and config."""
    home, host, servers = settings.home, settings.serve.host, Servers(settings)
    with catching_signals() as signals, _only_one(home):
        say = _logged(say, home / "logs" / "up.log")
        if left := stop_leftovers(home):
            say(f"Stopped what an earlier `up` left running: {', '.join(left)}.")
        with reserve(host, settings.serve.port if port is None else port) as port:
            url = f"http://{f'[{host}]' if ':' in host else host}:{port}"
            note = notes.Note(home, "up")
            note.write(url=url)
            say(f"Starting; the logs are in {home / 'logs'}. The first time, this takes a while.")
            if not settings.serve.demo:  # the demo tells it once the console answers
                announce_console(settings, url)
            context = Context(home, settings.watchdog, Incidents(settings, say), say, Event())
            trainer = Trainer(settings, command, context)
            schedule = Schedule(settings, command, context, trainer.take_over)
            jobs = [schedule, Eraser(settings, command, context), trainer]
            api = Part(
                "api",
                "The API",
                Child(home, "api", [*command, "serve", "--port", str(port)]),
                lambda _: check_api(url, servers.outage),
                ready=f"Ready at {url}",
                is_vital=True,
                wiring=servers.addresses,
            )
            stream = Part(
                "stream",
                "The stream",
                Child(home, "stream", [*command, "stream"]),
                StreamCheck(settings, servers, schedule.is_running),
                ready="The stream is live.",
                outage=servers.outage,
                wiring=servers.addresses,
            )
            try:
                _supervise(settings, jobs, [api, stream], servers, context, signals)
            finally:
                note.delete()
        say("Stopped.")


def _server_parts(servers: Servers) -> list[Part]:
    redis, kafka = (Private(each) if each else None for each in (servers.private_redis, servers.private_kafka))
    return [
        Part("redis", "Redis", redis, lambda _: servers.check_redis(), is_vital=True),
        Part("kafka", "Kafka", kafka, lambda _: servers.check_kafka(), is_vital=True),
    ]


def _supervise(
    settings: Settings, jobs: list[Job], own: list[Part], servers: Servers, context: Context, signals: list[int]
) -> None:
    """The jobs stop first, and then the parts in their order, so that none loses what it needs to finish."""
    parts = [*own, *_server_parts(servers)]
    with ThreadPoolExecutor(len(parts) + 3) as threads, ExitStack() as stops:
        tasks = [
            threads.submit(context.incidents.deliver, context.stopping),
            threads.submit(relay_faults, settings, context),
        ]
        for part in reversed(parts):
            tasks.append(threads.submit(Keeper(part, context).run))
            if part.process:
                stops.callback(_stop, tasks[-1], part.process.stop, isinstance(part.process, Private))
        tasks.append(threads.submit(run_jobs, jobs, servers.outage, context))
        for job in jobs:
            stops.callback(_stop, tasks[-1], job.stop, False)
        stops.callback(context.stopping.set)
        while not signals:
            for task in wait(tasks, TICK_SECONDS, FIRST_EXCEPTION).done:
                task.result()
        context.say("Stopping.")


def _stop(keeper: "Future[None]", stop: Callable[[], None], may_be_starting: bool) -> None:
    """A keeper that waits for a server to start returns only when that server answers or ends."""
    while wait([keeper], TICK_SECONDS).not_done:
        if may_be_starting:
            stop()
    stop()


@contextmanager
def catching_signals() -> Iterator[list[int]]:
    """Into a list, since a handler must take no lock."""
    caught: list[int] = []
    with ExitStack() as restore:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                restore.callback(signal.signal, number, signal.signal(number, lambda number, _: caught.append(number)))
        yield caught


@contextmanager
def _only_one(home: Path) -> Iterator[None]:
    notes.folder(home).mkdir(mode=0o700, parents=True, exist_ok=True)
    with ExitStack() as running:
        with FileLock(notes.folder(home) / "start.lock"):
            if pid := notes.pid_file(home).pid():
                raise FreshfeedError(f"`up` is already running in {home}, as process {pid}. `freshfeed down` stops it.")
            print(os.getpid(), file=running.enter_context(notes.pid_file(home).held()))
        yield


def _logged(say: Say, log: Path) -> Say:
    lock = Lock()
    log.parent.mkdir(exist_ok=True)

    def both(text: str) -> None:
        """Neither a closed terminal nor a full disk may end the watch."""
        with lock:
            with suppress(OSError):
                say(text)
            with suppress(OSError), log.open("a", encoding="utf-8") as file:
                print(f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {text}", file=file)

    return both
