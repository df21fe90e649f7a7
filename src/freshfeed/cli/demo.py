"""`demo`: the main job from end to end, in a home of its own."""

import shutil
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated

import typer

from freshfeed.cli.answers import print_items, published
from freshfeed.cli.file_options import reads_files
from freshfeed.cli.importing import print_summary, staging
from freshfeed.cli.shell import alone, printable, say, spark_for, step
from freshfeed.config import Lake, Redis, Settings
from freshfeed.config.serving import Kafka
from freshfeed.errors import FreshfeedError
from freshfeed.events import EVENTS, ITEMS
from freshfeed.ingest.options import FileOptions
from freshfeed.services.redis_server import PrivateRedis

MARKER = "made-by-freshfeed-demo"


@reads_files
def demo(
    context: typer.Context,
    options: FileOptions,
    events: Annotated[Path | None, typer.Option(help="Your log. Default: a generated one.")] = None,
    items: Annotated[Path | None, typer.Option(help="Your catalogue.")] = None,
) -> None:
    """Import a log, run the nightly jobs and show recommendations, apart from your own lake, Redis and Kafka."""
    from freshfeed.synthetic import write_demo_files

    if items and not events:
        raise FreshfeedError("--items needs --events.")
    base = context.obj.settings
    private = {"lake": Lake(), "redis": Redis(), "kafka": Kafka(), "inputs": {}}
    settings = base.model_copy(update={"home": base.home / "demo", **private})
    with alone(base, "demo", wait=False):
        _start_afresh(settings)
        if not events:
            say("The log is generated: each user has two favourite topics, which the lists should find.")
            events, items = write_demo_files(settings.home, datetime.now(UTC))
        try:
            _show(settings, _build(settings, events, items, options))
        finally:
            PrivateRedis(settings.home).stop()
    print(f"\nAsk for more with: freshfeed --home '{settings.home}' recommend USER")


def _start_afresh(settings: Settings) -> None:
    from freshfeed.services.kafka_server import PrivateKafka

    home = settings.home
    if (home / MARKER).exists():
        PrivateRedis(home).stop()
        PrivateKafka(settings).stop()
        shutil.rmtree(home)
    if home.exists():
        raise FreshfeedError(f"{home} exists, and no demo made it. Choose another --home.")
    home.mkdir()
    (home / MARKER).touch()


def _build(settings: Settings, events: Path, items: Path | None, options: FileOptions) -> list[str]:
    """Returns a few users who have some history."""
    with ExitStack() as stack:
        files = [(EVENTS, events, options), *([(ITEMS, items, FileOptions())] if items else [])]
        staged = [(kind, stack.enter_context(staging([path], kind, how, settings))) for kind, path, how in files]
        spark = stack.enter_context(spark_for(settings))
        from freshfeed.batch.importing import Importer
        from freshfeed.batch.nightly import JOBS, run_nightly
        from freshfeed.lake import FEEDBACK

        importer = Importer(spark, settings)
        for kind, each in staged:
            with step(f"importing {kind.name}"):
                summary = importer.files(each, kind)
            print_summary(summary, kind)
            print()
        run_nightly(spark, settings, steps=list(JOBS), say=say, step=step)  # `recommend` needs no model
        liked = importer.lake.read(FEEDBACK).where("strength > 0").groupBy("user_id").count()
        return [
            row.user_id for row in liked.selectExpr("user_id", "abs(count - 12) AS gap").sort("gap", "user_id").head(2)
        ]


def _show(settings: Settings, users: list[str]) -> None:
    live, now = published(settings), datetime.now(UTC)
    bodies = {user: live.recommend(user, 5, now) for user in users}
    for user, body in bodies.items():
        print(f"\nRecommended for {printable(user)}")
        print_items(body)
    for item in bodies[users[0]]["items"][:1]:
        print(f"\nSimilar to {printable(item['title'] or item['item_id'])}")
        print_items(live.similar(item["item_id"], 5, now))
