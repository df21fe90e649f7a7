"""spark-submit launcher: archive the Kafka topics into Delta, until it is stopped."""

from freshfeed.batch.launcher import launch_archive

if __name__ == "__main__":
    launch_archive()
