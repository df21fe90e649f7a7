"""`serve` and `console`."""

import os
import sys
from typing import Annotated

import typer

from freshfeed.cli.shell import say


def serve(
    context: typer.Context,
    host: Annotated[str | None, typer.Option(help="Default: 127.0.0.1. Any other needs an API key.")] = None,
    port: Annotated[int | None, typer.Option(min=0, max=65_535, help="Default: 8000.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, max=256, help="Default: 1.")] = None,
) -> None:
    """Run the HTTP API and the console, with the private Redis and Kafka unless others are configured."""
    # Arrow's own allocator keeps a gigabyte after loading a million items. It reads this when it is imported.
    os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
    from freshfeed.console import create_app
    from freshfeed.serve import server

    settings = context.obj.settings
    given = {
        name: value for name, value in {"host": host, "port": port, "workers": workers}.items() if value is not None
    }
    server.serve(settings.model_copy(update={"serve": settings.serve.model_copy(update=given)}), create_app, say)


def console(context: typer.Context) -> None:
    """Print the console's address. On a terminal it signs you in, unless serve.admin_key is set."""
    from freshfeed.serve.admin_key import console_address, url_of
    from freshfeed.supervision.notes import Note

    settings = context.obj.settings
    url = Note(settings.home, "up").read().get("url") or url_of(settings.serve.host, settings.serve.port)
    print(console_address(settings, url, sys.stdout))
