"""spark-submit launcher: stop a night whose day is clearly broken."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("check")
