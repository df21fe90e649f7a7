"""spark-submit launcher: every nightly job, in one session."""

from freshfeed.batch.launcher import launch
from freshfeed.batch.nightly import STEPS

if __name__ == "__main__":
    launch(*STEPS)
