"""`similar` and `recommend`."""

from datetime import UTC, datetime
from functools import partial
from typing import Annotated

import typer

from freshfeed.cli.shell import AsJson, print_json, print_table, say
from freshfeed.config import Settings
from freshfeed.feed import MAX_ITEMS, Json, Published
from freshfeed.services.redis_server import open_store
from freshfeed.similarity.blend import BY_CATEGORY, BY_GROUP, OVERALL

Count = Annotated[int, typer.Option("-n", min=1, max=MAX_ITEMS, help="How many items.")]
_REASONS = {OVERALL: "popular", BY_CATEGORY: "popular in {}", BY_GROUP: "popular with {}"}


def similar(
    context: typer.Context,
    item: str,
    list_name: Annotated[str | None, typer.Option("--list", help="Default: the first in the config.")] = None,
    n: Count = 10,
    as_json: AsJson = False,
) -> None:
    """Show the published neighbours of an item."""
    settings = context.obj.settings
    body = published(settings).similar(item, n, datetime.now(UTC), list_name, partial(_is_held, settings))
    (print_json if as_json else print_items)(body)


def recommend(context: typer.Context, user: str, n: Count = 10, as_json: AsJson = False) -> None:
    """Show a user's recommendations, each with its reason."""
    body = published(context.obj.settings).recommend(user, n, datetime.now(UTC))
    (print_json if as_json else print_items)(body)


def published(settings: Settings) -> Published:
    return Published.live(open_store(settings))


def print_items(body: Json) -> None:
    if not body["items"]:
        say("There is no item to show.")
        return
    rows = [(item["item_id"], item["title"] or "", f"{item['score']:.4g}", _reason(item)) for item in body["items"]]
    print_table(("item", "title", "score", "reason"), rows)


def _is_held(settings: Settings) -> bool:
    from freshfeed.serve.lake_reader import LakeReader

    return LakeReader(settings).is_held()


def _reason(item: Json) -> str:
    if item["source"] in _REASONS:
        return _REASONS[item["source"]].format(item["because"])
    if item["because"] is None:
        return f"suits this user ({item['source']})"
    return f"goes with {item['because_title'] or item['because']} ({item['source']})"
