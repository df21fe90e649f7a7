"""`exclude` and `rollback`."""

from dataclasses import asdict
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Annotated

import typer

from freshfeed.cli.shell import AsJson, instant_of, print_json, print_table, say, spark_for, step
from freshfeed.config import Settings
from freshfeed.errors import FreshfeedError
from freshfeed.lake_format import PUBLISHED, versions_of

if TYPE_CHECKING:
    from freshfeed.batch.exclusions import Exclusion

_NEXT = "Run `freshfeed nightly` to publish with this change, and `freshfeed rebuild` for the stream's counters."
_TIME = "%Y-%m-%dT%H:%M:%SZ"


def exclude(
    context: typer.Context,
    first: Annotated[str | None, typer.Option("--from", metavar="TIME", help="The start; UTC by default.")] = None,
    last: Annotated[str | None, typer.Option("--to", metavar="TIME", help="The end, which is not included.")] = None,
    where: Annotated[str | None, typer.Option(metavar="SQL", help="A condition on an event's columns.")] = None,
    blocks: Annotated[bool, typer.Option("--blocks", help="Exclude block events too, which lifts them.")] = False,
    note: Annotated[str | None, typer.Option(help="Why, for the list.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the exclusions.")] = False,
    remove: Annotated[str | None, typer.Option(metavar="ID", help="Let these events count again.")] = None,
    as_json: AsJson = False,
) -> None:
    """Leave a time range of events out of everything that is built from the log. They stay stored."""
    adding = blocks or any(each is not None for each in (first, last, where, note))
    if adding + listing + (remove is not None) != 1 or (adding and not (first and last)):
        raise FreshfeedError("Give either --from TIME and --to TIME with their options, or --list, or --remove ID.")
    span = (instant_of(first, "--from"), instant_of(last, "--to")) if first and last else None
    settings = context.obj.settings
    with spark_for(settings, brief=not adding) as spark:
        from freshfeed.batch.exclusions import Exclusion, add_exclusion, read_exclusions, remove_exclusion
        from freshfeed.lake import Lake

        lake = Lake(spark, settings)
        if span:
            exclusion = Exclusion(*span, where, blocks, note)
            with step("counting the events"):
                reach = add_exclusion(lake, exclusion)
            if reach.undecided:
                cause = f"is null or fails: {reach.failure}" if reach.failure else "is null."
                say(f"{reach.undecided:,} events in the range stay, since for them the condition {cause}")
            body = asdict(exclusion) | asdict(reach)
            line = f"Exclusion {exclusion.id} matches {reach.matched:,} stored events."
        elif remove is not None:
            body, line = asdict(remove_exclusion(lake, remove)), f"Removed exclusion {remove}."
        else:
            _print_exclusions(read_exclusions(lake), as_json)
            return
    if as_json:
        print_json(body)
    else:
        print(line)
    say(_NEXT)


def rollback(
    context: typer.Context,
    version: Annotated[str | None, typer.Argument(help="Default: the one that the live version replaced.")] = None,
    model: Annotated[str | None, typer.Option(metavar="N", help="Only the model: N, `previous` or `formula`.")] = None,
    listing: Annotated[bool, typer.Option("--list", help="Show the versions and the models.")] = False,
    releasing: Annotated[bool, typer.Option("--release", help="Let publishing and learning go on.")] = False,
    as_json: AsJson = False,
) -> None:
    """Go back to an earlier version and its model, and hold publishing and learning until they are released."""
    if (version is not None) + (model is not None) + listing + releasing > 1:
        raise FreshfeedError("Give either a version, or --model, or --list, or --release.")
    settings = context.obj.settings
    if listing:
        _print_versions(settings, as_json)
        return
    with spark_for(settings, brief=releasing or model is not None) as spark:
        from freshfeed.batch import rollback as job

        if releasing:
            was_held = job.release(spark, settings, say)
            body: dict[str, object] = {"released": was_held}
            line = "Released: the next `freshfeed nightly` publishes." if was_held else "Publishing is not held."
        elif model is not None:
            body = {"model": job.rollback_model(spark, settings, model, say), "held": True}
            line = "Rolled back. Learning is held until `freshfeed rollback --release`."
        else:
            with step("rolling back"):
                stamp = job.rollback(spark, settings, version, say)
            body = {name: stamp[name] for name in ("version", "day", "held")}
            line = f"Version {stamp['version']} is live. Publishing is held until `freshfeed rollback --release`."
    if as_json:
        print_json(body)
    else:
        print(line)


def _print_exclusions(exclusions: list["Exclusion"], as_json: bool) -> None:
    if as_json:
        print_json({"exclusions": [asdict(each) for each in exclusions]})
        return
    rows = [
        (
            each.id,
            f"{each.start:{_TIME}}",
            f"{each.end:{_TIME}}",
            each.condition or "",
            "lifted" if each.blocks else "kept",
            each.note or "",
        )
        for each in exclusions
    ]
    print_table(("id", "from", "to", "where", "blocks", "note"), rows)


def _print_versions(settings: Settings, as_json: bool) -> None:
    from freshfeed.serve.lake_reader import LakeReader

    lake = LakeReader(settings)
    published, standing = lake.open(PUBLISHED), lake.standing()
    stamp = published.stamp if published else {}
    versions = [
        {
            "version": each["version"],
            "day": each["day"],
            "published_at": f"{datetime.fromtimestamp(each['at'], UTC):{_TIME}}" if "at" in each else None,
            "events": each["events"],
            "live": each["version"] == stamp["version"],
            "model": standing.of_night(each["version"], each.get("at", 0)),
        }
        for each in versions_of(stamp)
    ]
    if as_json:
        models = {"champion": standing.version, "versions": standing.versions, "held": standing.held}
        print_json({"versions": versions, "held": bool(stamp.get("held")), "models": models})
        return
    live = "live, held" if stamp.get("held") else "live"
    rows = [
        (each["version"], each["day"], each["published_at"] or "", f"{each['events']:,}", live if each["live"] else "")
        for each in versions
    ]
    print_table(("version", "day", "published", "events", "state"), rows)
    if standing.versions:
        champion = f"{standing.version or 'the formula'}{', held' if standing.held else ''}"
        print(f"\nModels: {', '.join(map(str, standing.versions))}. The champion is {champion}.")
