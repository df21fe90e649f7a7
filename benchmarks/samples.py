"""The time of one trigger of the labelling query, at a steady rate of impressions."""

import argparse
import tempfile
import time
from datetime import UTC, datetime

from pyspark.sql import functions as F

from freshfeed.batch import labelling
from freshfeed.batch.labelling import Labeller
from freshfeed.batch.session import start_spark
from freshfeed.config import Settings
from freshfeed.frames import utc_day
from freshfeed.lake import EVENTS, SERVED, SERVED_FEATURES, Lake
from freshfeed.services.kafka_server import PrivateKafka

ITEMS_PER_PAGE, COLUMNS, MINUTES, TRIGGERS = 10, 64, 70, 5


def fill(lake, start, pages_a_minute, clients):
    """Items are shown over the five minutes after their page, and one in twenty is clicked."""
    pages = lake.spark.range(pages_a_minute * MINUTES, numPartitions=MINUTES // 2).select(
        F.substring(F.sha2(F.col("id").cast("string"), 256), 1, 24).alias("request_id"),
        F.timestamp_seconds(start + F.col("id") * 60 / pages_a_minute).alias("time"),
        F.pmod(F.xxhash64("id"), F.lit(100_000)).cast("string").alias("user_id"),
        F.lit("home").alias("scene"),
        F.array(*[((F.col("id") * 7 + at) % 50_000).cast("string") for at in range(ITEMS_PER_PAGE)]).alias("item_ids"),
    )

    def append(table, rows):
        lake.append(table, rows.withColumn("day", utc_day(F.col("time"))))

    nothing = [F.lit(None)] * 4
    items = F.transform("item_ids", lambda item, at: F.struct(item, at + 1, *nothing))
    append(SERVED, pages.withColumn("items", items))
    row = F.sha2("request_id", 512).cast("binary")
    values = F.repeat(row, ITEMS_PER_PAGE * COLUMNS * 4 // 128).cast("binary")
    append(SERVED_FEATURES, pages.withColumns({"layout": F.lit("layout"), "values": values}))
    shown = pages.select("*", F.posexplode("item_ids").alias("position", "item_id"))
    shown = shown.withColumn("time", F.timestamp_add("second", F.col("position") * 30, "time"))
    clicks = shown.where(F.pmod(F.xxhash64("request_id", "item_id"), F.lit(20)) == 0).withColumn("type", F.lit("click"))
    events = clicks if clients == "no-impressions" else clicks.union(shown.withColumn("type", F.lit("impression")))
    append(EVENTS, events.drop("request_id") if clients == "no-request-ids" else events)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--impressions", type=int, default=60_000, help="a minute")
    parser.add_argument("--clients", choices=["full", "no-impressions", "no-request-ids"], default="full")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as home:
        settings = Settings(home=home)
        spark, kafka = start_spark(settings), PrivateKafka(settings)
        first_trigger = time.time() - TRIGGERS * 60
        fill(Lake(spark, settings), time.time() - MINUTES * 60, given.impressions // ITEMS_PER_PAGE, given.clients)
        try:
            kafka.start().ensure_topics(30)
            labeller, archived_until = Labeller(spark, settings, lambda _: None), labelling.archived_until
            # As if it had been running: it starts a minute back, and not at the first page.
            labeller._done[30] = datetime.fromtimestamp(first_trigger - 120, UTC)
            for minute in range(TRIGGERS):
                # The archive is made to seem a minute further on at each trigger.
                labelling.archived_until = lambda *all, at=first_trigger + minute * 60: min(archived_until(*all), at)
                report("The first minute" if minute == 0 else "A minute", labeller)
            report("The archive has not moved", labeller)
            quiet = Labeller(spark, Settings(home=f"{home}/quiet"))
            report("No traffic, once per window", quiet)
            report("No traffic", quiet)
        finally:
            kafka.stop()


def report(title, labeller):
    scheduler = labeller._lake.spark.sparkContext._jsc.sc().dagScheduler()
    jobs, start = scheduler.numTotalJobs(), time.monotonic()
    count = labeller.label()
    print(f"{title}: {count:,} samples, {scheduler.numTotalJobs() - jobs} jobs, {time.monotonic() - start:.3f} s")


if __name__ == "__main__":
    main()
