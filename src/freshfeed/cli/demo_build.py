"""The demo's first act, in a process of its own that takes its JVM with it: import, a night, and recommendations."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from datetime import UTC, datetime
from pathlib import Path

import typer

from freshfeed.cli import app, main
from freshfeed.cli.answers import print_items, published
from freshfeed.cli.importing import BRIEF_ROWS, print_summary, staging
from freshfeed.cli.shell import printable, say, spark_for, step
from freshfeed.config import Settings
from freshfeed.events import EVENTS, ITEMS
from freshfeed.ingest.options import FileOptions
from freshfeed.supervision.notes import Note

_TELLING_HISTORY = 12  # items


def build(context: typer.Context) -> None:
    """The note `demo` names the files, and gets a user who has some history."""
    settings = context.obj.settings
    note = Note(settings.home, "demo")
    given = note.read()
    files = [(EVENTS, given["events"], FileOptions(**given["options"]))]
    files += [(ITEMS, given["items"], FileOptions())] if given["items"] else []
    with ExitStack() as stack:
        staged = [(kind, stack.enter_context(staging([Path(path)], kind, how, settings))) for kind, path, how in files]
        spark = stack.enter_context(spark_for(settings, brief=sum(each.rows for _, each in staged) < BRIEF_ROWS))
        from freshfeed.batch.importing import Importer
        from freshfeed.batch.nightly import JOBS, run_nightly
        from freshfeed.lake import FEEDBACK

        importer = Importer(spark, settings)
        with step("importing"), ThreadPoolExecutor() as threads:  # they share no table
            imports = {kind: threads.submit(importer.files, each, kind) for kind, each in staged}
        summaries = {kind: each.result() for kind, each in imports.items()}
        is_own = settings.serve.demo != "simulated"  # only then are the details of any interest
        for kind, summary in summaries.items() if is_own else ():
            print_summary(summary, kind)
            print(flush=True)
        # Without training, since `recommend` needs no model.
        run_nightly(spark, settings, steps=list(JOBS), say=say if is_own else lambda _: None, step=step)
        liked = importer.lake.read(FEEDBACK).where("strength > 0").groupBy("user_id").count()
        gaps = liked.selectExpr("user_id", f"abs(count - {_TELLING_HISTORY}) AS gap")
        users = [row.user_id for row in gaps.sort("gap", "user_id").head(2)]
    _show(settings, users)
    note.write(**given, user=users[0])


def _show(settings: Settings, users: list[str]) -> None:
    live, now = published(settings), datetime.now(UTC)
    bodies = {user: live.recommend(user, 5, now) for user in users}
    for user, body in bodies.items():
        print(f"\nRecommended for {printable(user)}")
        print_items(body)
    for item in bodies[users[0]]["items"][:1]:
        print(f"\nSimilar to {printable(item['title'] or item['item_id'])}")
        print_items(live.similar(item["item_id"], 5, now))
    print(flush=True)


if __name__ == "__main__":
    app.command()(build)
    main()
