"""spark-submit launcher: write a whole new version, then make it live."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("publish")
