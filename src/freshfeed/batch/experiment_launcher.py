"""The command line of jobs/experiment.py."""

import json

from freshfeed.batch.experiment_job import run_reports
from freshfeed.batch.launcher import parser_of, session
from freshfeed.config.reports import given_reading


def launch_reports() -> None:
    parser = parser_of("Report Freshfeed's experiments, as a line of JSON each.")
    parser.add_argument("name", nargs="?", help="default: all that are configured or imported")
    parser.add_argument("--from", dest="start", help="nothing earlier counts")
    parser.add_argument("--to", dest="end", help="nothing from this time on counts")
    parser.add_argument("--control", help="the arm that the others are compared with")
    parser.add_argument("--share", action="append", default=[], metavar="ARM=SHARE", help="repeat for each arm")
    given = parser.parse_args()
    with session("experiment", given) as (spark, settings):
        reading = given_reading(given.start, given.end, given.control, given.share)
        for report in run_reports(spark, settings, given.name, reading):
            print(json.dumps(report.model_dump()))
