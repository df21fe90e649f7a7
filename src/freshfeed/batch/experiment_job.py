"""What `freshfeed experiment` and its launcher do."""

from pyspark.sql import SparkSession

from freshfeed.batch.archive import catch_up
from freshfeed.batch.archived import complete_until
from freshfeed.batch.experiments import experiment_reports, known_experiments, store_reports
from freshfeed.config import Settings
from freshfeed.config.reports import Reading
from freshfeed.errors import FreshfeedError, Say
from freshfeed.experiments.report import Report
from freshfeed.lake import Lake


def run_reports(
    spark: SparkSession, settings: Settings, name: str | None, given: Reading, say: Say = print
) -> list[Report]:
    """Of one experiment, or of all that are configured or imported."""
    lake, is_one_off = Lake(spark, settings), given != Reading()
    if is_one_off and name is None:
        raise FreshfeedError("A period, a control or shares belong to one experiment. Name it.")
    catch_up(spark, settings, say)
    if not (names := [name] if name is not None else known_experiments(lake, settings)):
        raise FreshfeedError("There is no experiment. Add one to the config, or run `freshfeed import assignments`.")
    reports = list(experiment_reports(lake, settings, names, given, complete_until(lake, settings)).values())
    if reports[0].end is None and names[0] not in (known := known_experiments(lake, settings)):
        period = " in this period" if given.start or given.end else ""
        raise FreshfeedError(f"No experiment is named {name!r}{period}. There are: {', '.join(known) or 'none'}.")
    if given.control not in (None, reports[0].control):
        raise FreshfeedError(f"There is no arm {given.control!r}. There are: {', '.join(reports[0].arms) or 'none'}.")
    if is_one_off:
        say("This report is not stored. For the console to show it, put its options under reports.experiments.")
    else:
        store_reports(lake, settings, reports)
    return reports
