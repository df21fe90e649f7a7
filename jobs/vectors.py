"""spark-submit launcher: the learnt and the sentence vectors."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("vectors")
