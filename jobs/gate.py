"""spark-submit launcher: stop a night whose lists are clearly worse than the live ones."""

from freshfeed.batch.launcher import launch

if __name__ == "__main__":
    launch("gate")
