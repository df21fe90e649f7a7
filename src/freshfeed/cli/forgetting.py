"""`forget` and `erase`."""

from typing import Annotated

import typer
from pydantic import TypeAdapter, ValidationError

from freshfeed.cli.shell import AsJson, print_json, print_table, say, spark_for, step
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.events import EXPECTED, Form
from freshfeed.services.redis_server import open_store, save


def forget(context: typer.Context, user: str, as_json: AsJson = False) -> None:
    """Erase a person with all their devices, for good: from Redis now, and from Delta and Kafka by `erase`."""
    from freshfeed.serve import forgetting
    from freshfeed.services.kafka_server import open_log

    settings, user_id = context.obj.settings, _checked(user)
    store = open_store(settings)
    forgotten, _ = forgetting.forget(settings, open_log(settings), store, user_id)
    save(store, settings)
    if as_json:
        print_json(forgotten.model_dump())
    else:
        print(f"Forgot {forgotten.ids:,} {'id' if forgotten.ids == 1 else 'ids'}. The digest is {forgotten.digest}.")
    say("Redis has them no more. The nightly runs erase them from Delta and Kafka, or `freshfeed erase --now` does.")


def erase(
    context: typer.Context,
    now: Annotated[bool, typer.Option("--now", help="Finish all. Older versions that held them are lost.")] = False,
    listing: Annotated[bool, typer.Option("--list", help="Show the erasures, without starting Spark.")] = False,
    user: Annotated[str | None, typer.Option(metavar="ID", help="Show only this id's erasure.")] = None,
    as_json: AsJson = False,
) -> None:
    """Erase from Delta and Kafka the people who were forgotten, as far as it is due. `nightly` does so too."""
    settings = context.obj.settings
    if listing or user is not None:
        if now:
            raise FreshfeedError("--now finishes every pending erasure, and goes with neither --list nor --user.")
        _print_erasures(settings, None if user is None else _checked(user), as_json)
        return
    with spark_for(settings) as spark, step("erasing"):
        from freshfeed.batch.erase import erase as job

        counts = job(spark, settings, say, now)
    if as_json:
        print_json(counts)
    else:
        print(
            "Deleted the rows of {deleted:,} ids and finished {finished:,}; {pending:,} are pending.".format(**counts)
        )


def _checked(user: str) -> str:
    from freshfeed.serve.bodies import Id

    try:
        return TypeAdapter[str](Id).validate_python(user)
    except ValidationError:
        raise FreshfeedError(f"The user must be {EXPECTED[Form.ID]}, in UTF-8.") from None


def _print_erasures(settings: Settings, user_id: str | None, as_json: bool) -> None:
    from freshfeed.serve.forgetting import progress
    from freshfeed.serve.lake_reader import LakeReader
    from freshfeed.services.kafka_server import has_log, open_log

    body = progress(LakeReader(settings), open_log(settings) if has_log(settings) else None, user_id).model_dump(
        mode="json"
    )
    if as_json:
        print_json(body)
        return
    if rows := body["erasures"]:
        print_table(list(rows[0]), [[value or "" for value in row.values()] for row in rows])
    print(f"{body['pending']:,} pending, {body['done']:,} done.")
