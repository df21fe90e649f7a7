"""spark-submit launcher: report experiments, and store the reports for the console."""

from freshfeed.batch.experiment_launcher import launch_reports

if __name__ == "__main__":
    launch_reports()
