"""Time the demo: each line that it prints, with the seconds since its start, and then the milestones."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from freshfeed.config import load_settings
from freshfeed.services.jars import ensure_jars

MILESTONES = {
    "The first recommendations": "Recommended for",
    "The console's address": "The console:",
    "The stream is live": "The stream is live",
    "The experiment's result": "Experiment ",
    "A trained model ranks": "ranks the full feed",
    "FTRL's updates serve": "with FTRL's updates",
}


def as_after_the_install(folder: Path) -> dict[str, str]:
    """`make setup` has fetched Spark's jars but not the broker's, and no kernel is compiled."""
    (folder / "jars").mkdir()
    for jar in ensure_jars(load_settings().jars):
        (folder / "jars" / jar.name).symlink_to(jar)
    return {"NUMBA_CACHE_DIR": str(folder / "numba"), "FRESHFEED_JARS__FOLDER": str(folder / "jars")}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `freshfeed demo`.")
    parser.add_argument("--cold", action="store_true", help="as right after the install")
    args, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | (as_after_the_install(Path(folder)) if args.cold else {})
        command = [sys.executable, "-m", "freshfeed.cli", "--home", folder, "demo", *options]
        start, reached = time.monotonic(), {}
        with subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as demo:
            for line in demo.stdout:
                print(f"{(seconds := time.monotonic() - start):6.1f} {line}", end="", flush=True)
                reached = {name: seconds for name, words in MILESTONES.items() if words in line} | reached
        reached["All has ended"] = time.monotonic() - start
    print("\n| Milestone | Seconds |\n|---|---|")
    for name in sorted(reached, key=reached.get):
        print(f"| {name} | {reached[name]:.0f} |")
    print(f"\nExit code {demo.returncode}; load average {os.getloadavg()[1]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
