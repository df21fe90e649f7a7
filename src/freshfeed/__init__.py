"""Freshfeed: an open feed recommender on Spark, Delta and Redis."""

import os
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path


def _is_writable(folder: Path) -> bool:
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
    return folder.is_dir() and os.access(folder, os.W_OK)


def _give_numba_a_cache() -> None:
    """Numba refuses to compile when it can write neither beside the code nor in the user's cache, as in many pods."""
    if os.environ.get("NUMBA_CACHE_DIR") or _is_writable(Path(__file__).with_name("__pycache__")):
        return
    if _is_writable(Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "numba")):  # noqa: PTH111
        return
    import tempfile

    folder = Path(tempfile.gettempdir(), f"freshfeed-numba-{os.getuid()}")
    with suppress(FileExistsError):
        folder.mkdir(mode=0o700)
    found = folder.lstat()  # a cache holds code, so it must be no other user's
    is_ours = found.st_uid == os.getuid() and not found.st_mode & 0o077
    os.environ["NUMBA_CACHE_DIR"] = str(folder) if is_ours else tempfile.mkdtemp(prefix="freshfeed-numba-")


def _use_a_managed_pyspark() -> None:
    """As `spark-submit` would, where pip has installed none."""
    if (home := os.environ.get("SPARK_HOME")) and not find_spec("pyspark"):
        sys.path += map(str, Path(home).glob("python/lib/*.zip"))


_give_numba_a_cache()
_use_a_managed_pyspark()
