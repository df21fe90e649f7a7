"""spark-submit launcher: compaction and retention."""

from freshfeed.batch.launcher import launch_upkeep

if __name__ == "__main__":
    launch_upkeep()
