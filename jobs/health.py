"""Launcher for plain Python, with no Spark: exit with 1 if the stream, or what it needs, is unwell."""

from freshfeed.supervision.launcher import launch_health

if __name__ == "__main__":
    launch_health()
