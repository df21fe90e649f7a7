"""spark-submit launcher: label the served items whose windows have closed, until it is stopped."""

from freshfeed.stream.launcher import launch

if __name__ == "__main__":
    launch("samples")
