"""The editor's rules, their latest changes, and what there is to switch."""

from freshfeed.console.cards import card
from freshfeed.feed.funnel import Json
from freshfeed.feed.plans import Plans
from freshfeed.feed.rules import Edit
from freshfeed.serve.shared import View

CHANGES = 30


def editor_page(view: View, plans: Plans) -> Json:
    """The newest first. A removal comes with the rule that it removed, if that is still on record."""
    items, earlier, changes = view.world.items, dict[str, Edit](), []

    def described(edit: Edit) -> Json:
        item_id = edit.rule and edit.rule.item_id
        return edit.model_dump(mode="json") | {"item": item_id and card(items, items.row(item_id))}

    for edit in view.edits:
        changes.append((edit, edit.rule or earlier.get(edit.rule_id, edit).rule))
        earlier[edit.rule_id] = edit
    return {
        "rules": [described(edit) for edit in reversed(view.rules.values())],
        "changes": [
            described(edit.model_copy(update={"rule": rule})) | {"is_removal": not edit.rule}
            for edit, rule in reversed(changes[-CHANGES:])
        ],
        "sources": [{"source": name} | each.model_dump() for name, each in plans.sources.items()],
        "pools": sorted(plans.pools),
    }
