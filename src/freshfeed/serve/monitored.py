"""The last monitoring report, read without Spark."""

from freshfeed.lake_format import MONITORING
from freshfeed.monitoring.report import Report
from freshfeed.serve.lake_reader import LakeReader


def last_report(lake: LakeReader) -> Report | None:
    return Report(**table.stamp) if (table := lake.open(MONITORING)) else None
