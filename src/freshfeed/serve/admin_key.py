"""The admin key, and the console's address that carries it."""

import secrets
import sys
from pathlib import Path
from typing import TextIO

from filelock import FileLock

from freshfeed.config import Settings


def key_file(settings: Settings) -> Path:
    return settings.home / "admin.key"


def admin_key(settings: Settings) -> str:
    """The configured one, or else the home's, which is generated on first use."""
    if settings.serve.admin_key:
        return settings.serve.admin_key.get_secret_value()
    path = key_file(settings)
    path.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(Path(f"{path}.lock")):
        path.touch(mode=0o600)
        if not path.read_text().strip():
            path.write_text(secrets.token_hex(24))
    return path.read_text().strip()


def url_of(host: str, port: int) -> str:
    return f"http://{f'[{host}]' if ':' in host else host}:{port}"


def console_address(settings: Settings, url: str, printed_to: TextIO | None = None) -> str:
    """It signs in only with a generated key, and only on a terminal (by default stderr), so that no log has a key.

    A browser sends no fragment to any server.
    """
    signs_in = (printed_to or sys.stderr).isatty() and not settings.serve.admin_key
    return f"{url}/#key={admin_key(settings)}" if signs_in else f"{url}/"


def announce_console(settings: Settings, url: str) -> None:
    """Past `say`, which `up` copies to its log."""
    if sys.stderr.isatty():
        print(f"The console: {console_address(settings, url)}", file=sys.stderr)
