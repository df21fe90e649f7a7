"""The stored experiment reports, read without Spark."""

from freshfeed.experiments.report import Report
from freshfeed.lake_format import REPORTS
from freshfeed.serve.lake_reader import LakeReader


def stored_reports(lake: LakeReader) -> dict[str, Report]:
    """By experiment, the latest made first."""
    return {name: Report(**each) for name, each in table.stamp.items()} if (table := lake.open(REPORTS)) else {}
