"""`demo`: the whole system in a home of its own, with a simulated audience or on the user's log."""

import math
import os
import shlex
import sys
import time
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from freshfeed.cli.file_options import reads_files
from freshfeed.cli.shell import alone, printable, say
from freshfeed.errors import FreshfeedError
from freshfeed.ingest.options import FileOptions

# With no terminal, it fails if it has not got there by then. A user's files add to the time.
LIMIT_SECONDS, BYTES_PER_SECOND = 900, 100_000
# A simulated site has too little work for the optimising compiler to pay for itself.
_QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=240m"


@reads_files
def demo(
    context: typer.Context,
    options: FileOptions,
    events: Annotated[Path | None, typer.Option(help="Your log. Default: a simulated audience.")] = None,
    items: Annotated[Path | None, typer.Option(help="Your catalogue.")] = None,
    seconds: Annotated[
        int | None,
        typer.Option(
            min=0, help="How long it serves; 0: not at all. Default: until Ctrl-C, or with no terminal, a result."
        ),
    ] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65_535, help="Default: 8000, or any if that is busy.")] = None,
) -> None:
    """Run the whole system with a simulated audience, or on your own log, apart from your own lake, Redis and Kafka."""
    from freshfeed.cli.demo_show import Show, Watch
    from freshfeed.demo.audience import Audience
    from freshfeed.demo.home import config_of, fresh_home, write_history
    from freshfeed.demo.processes import crew_of
    from freshfeed.services.ports import reserve
    from freshfeed.supervision.notes import Note
    from freshfeed.supervision.up import catching_signals

    base = context.obj.settings
    if not events and (items or options != FileOptions()):
        raise FreshfeedError(f"{'--items needs' if items else 'The options for reading files need'} --events.")
    size = sum(_checked_size(path, base.home / "demo") for path in (events, items) if path)
    if port and seconds != 0:
        with reserve("127.0.0.1", port):  # refuses a busy one now, and not after the import
            pass
    is_attended = sys.stdin is not None and sys.stdin.isatty() and sys.stdout.isatty()
    with catching_signals() as signals, alone(base, "demo", wait=False), fresh_home(base, not events) as settings:
        watch = Watch(signals, math.inf if is_attended else LIMIT_SECONDS + size // BYTES_PER_SECOND, settings.home)
        audience, variables = None, {}
        if not events:
            audience = Audience(time.time())
            say(
                f"All of this is simulated: {len(audience.viewers):,} viewers with two favourite topics each, "
                f"{len(audience.catalogue.videos):,} videos, and every click. For your own log, give --events FILE."
            )
            events, items = write_history(audience, settings.home)
            variables = {"JAVA_TOOL_OPTIONS": f"{_QUICK_JVM} {os.environ.get('JAVA_TOOL_OPTIONS', '')}"}
        Note(settings.home, "demo").write(events=str(events), items=items and str(items), options=asdict(options))
        with crew_of(settings.home, variables) as crew:
            show = Show(settings, crew, watch)
            show.build(warms=seconds != 0)
            if seconds != 0:
                show.start(base.serve.port if port is None else port)
                show.run(audience, math.inf if is_attended and seconds is None else seconds)
        command = shlex.join(["freshfeed", "--home", str(settings.home), "--config", str(config_of(settings.home))])
        with suppress(OSError):  # after a hang-up
            print(f"\nAsk for more with: {printable(command)} recommend USER", flush=True)


def _checked_size(path: Path, home: Path) -> int:
    """Before the last demo's home is deleted for nothing."""
    from freshfeed.ingest.layout import list_files

    files = list_files([path])
    if any(file.resolve().is_relative_to(home.resolve()) for file in files):
        raise FreshfeedError(f"{path} has files in {home}, which each demo deletes. Move them, or give another --home.")
    return sum(file.stat().st_size for file in files)
