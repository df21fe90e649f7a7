"""One user: the profile's three windows, the latest actions, and the feed."""

import numpy as np

from freshfeed.console.cards import card, label, row_of
from freshfeed.console.why import Showing
from freshfeed.feed.funnel import Json
from freshfeed.feed.profile import WINDOWS
from freshfeed.feed.sources import Scope
from freshfeed.live import user
from freshfeed.live.hashing import find
from freshfeed.live.labels import Label

SHOWN, LABELS = 10, 6
_ACTIONS = {
    user.ACTION: "acted on",
    user.APPROVAL: "liked",
    user.REJECTION: "disliked",
    user.SKIP: "skipped",
    user.SEARCH: "searched for",
    user.FOLLOW: "followed",
    user.BLOCK: "blocked",
}


def user_page(scope: Scope, needs: dict[str, list[str]], item_id: str | None) -> Json:
    """It explains this item, or else the first of the feed."""
    showing, query, items = Showing(scope, needs), scope.query, scope.world.items
    person, plan, model = query.person, query.plan, scope.world.model_of(query.plan)
    item_id = item_id or next((each["item_id"] for each in showing.page.items), None)
    return {
        "owner": person.ids[-1] if len(person.ids) > 1 else None,
        "is_known": bool(
            len(scope.profile.entries) or len(person.past.history) or person.attributes or scope.profile.liked
        ),
        "group": scope.group,
        "arms": plan.arms,
        "ranker": model and model.versions | {"scorer": model.ranker.serving(plan.feed.scorer)},
        "windows": {name: _window(scope, at) for at, name in enumerate(WINDOWS)},
        "actions": [_action(scope, *each) for each in scope.profile.actions[["key", "kind", "time"]][:SHOWN].tolist()],
        "history": [card(items, row_of(items, each)) for each in person.past.history["item"][:SHOWN]],
        "feed": [each | card(items, items.row(each["item_id"])) for each in showing.page.items],
        "fallback": showing.page.is_fallback,
        "recalled": showing.trace.recalled,
        "skipped": showing.trace.skipped,
        "why": showing.why(item_id) if item_id else None,
    }


def _window(scope: Scope, window: int) -> list[Json]:
    """Its strongest labels, liked or not. Words have a scale of their own, and show among the actions."""
    interests, items = scope.profile.interests, scope.world.items
    shares = interests.windows[:, window] * (items.arrays.tokens["kind"][interests.tokens] != Label.WORD)
    strongest = [at for at in np.argsort(-np.abs(shares), kind="stable")[:LABELS] if shares[at]]
    return [
        label(items, int(interests.tokens[at])) | {"share": float(shares[at])}
        for at in sorted(strongest, key=lambda at: -shares[at])
    ]


def _action(scope: Scope, key: int, kind: int, time: float) -> Json:
    items, action = scope.world.items, {"action": _ACTIONS[kind], "time": time}
    if kind == user.ACTION and key in scope.profile.entries["key"][scope.profile.entries["kind"] == user.CLICK]:
        action["action"] = "clicked"
    if kind <= user.SKIP:
        return action | {"item": card(items, row_of(items, key))}
    return action | {"text": items.label(find(items.arrays.token_of, key))}
