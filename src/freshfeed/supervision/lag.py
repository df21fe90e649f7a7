"""How far the archive has got, read without Spark."""

from freshfeed.eventlog import Position, Topic
from freshfeed.lake_format import ARCHIVED
from freshfeed.serve.lake_reader import LakeReader
from freshfeed.state.progress import Positions


def archived(lake: LakeReader) -> Positions:
    table = lake.open(ARCHIVED)
    return {Topic(topic): Position(*each) for topic, each in table.stamp.items()} if table else {}
