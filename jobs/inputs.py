"""spark-submit launcher: read the configured inputs into the lake."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("inputs")
