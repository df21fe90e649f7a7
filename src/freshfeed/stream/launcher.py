"""What the spark-submit launchers in streaming/ run."""

from freshfeed.batch.archive import Archive
from freshfeed.batch.launcher import parser_of, session
from freshfeed.batch.session import check_is_shared
from freshfeed.stream.rebuild import rebuild
from freshfeed.stream.run import run_stream

# So that the live query's tasks do not queue behind the archive's.
FAIR = {"spark.scheduler.mode": "FAIR"}


def launch(*queries: str) -> None:
    parser = parser_of(f"Freshfeed's streaming queries: {', '.join(queries)}.")
    if queries == ("archive",):
        parser.add_argument("--drain", action="store_true", help="archive what is there, and exit")
    given = parser.parse_args()
    with session(" ".join(queries), given, FAIR) as (spark, settings):
        check_is_shared(spark, settings, "kafka.servers")
        if getattr(given, "drain", False):
            Archive(spark, settings).drain()
        else:
            run_stream(spark, settings, queries)


def launch_rebuild() -> None:
    with session("rebuild", parser_of("Refill Freshfeed's Redis from Delta and Kafka.").parse_args()) as opened:
        rebuild(*opened)
