"""What jobs/health.py runs: the report of `status`, for a scheduler."""

import argparse
import sys

from freshfeed.config import load_settings
from freshfeed.errors import FreshfeedError
from freshfeed.supervision.status import report
from freshfeed.supervision.status_text import rows


def launch_health() -> None:
    parser = argparse.ArgumentParser(description="Exit with 1 if the stream, or what it needs, is unwell.")
    parser.add_argument("--config", help="a YAML file of settings")
    parser.add_argument("--home", help="the folder for all that is not configured to be elsewhere")
    given = parser.parse_args()
    try:
        body = report(load_settings(given.config, given.home))
    except FreshfeedError as error:
        sys.exit(f"Error: {error}")
    for name, text in rows(body):
        print(f"{name}: {text}", flush=True)
    if body["problems"]:
        sys.exit(f"Error: {' '.join(body['problems'])}")
