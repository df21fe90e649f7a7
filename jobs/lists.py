"""spark-submit launcher: item-to-item lists."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("lists")
