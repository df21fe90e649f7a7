"""spark-submit launcher: fold a day into the long-term profile sums."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("profiles")
