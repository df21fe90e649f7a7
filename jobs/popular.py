"""spark-submit launcher: item statistics and popular lists."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("popular")
