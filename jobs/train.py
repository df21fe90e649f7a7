"""spark-submit launcher: train a ranker, and promote it if it passes the gate."""

from freshfeed.batch.launcher import launch_training

if __name__ == "__main__":
    launch_training()
