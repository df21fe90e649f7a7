"""spark-submit launcher: one strength per user and item."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("feedback")
