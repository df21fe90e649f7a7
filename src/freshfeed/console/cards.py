"""Items and labels as the pages show them."""

from freshfeed.feed.funnel import Json
from freshfeed.live.catalogue import Items
from freshfeed.live.hashing import find, within
from freshfeed.live.labels import Label, words_of

FOUND = 12


def row_of(items: Items, item: int) -> int:
    return find(items.arrays.row_of, int(item))


def card(items: Items, row: int) -> Json:
    """Its id is None if the pool lacks it."""
    (item_id, title), record = items.name(row), items.arrays.items[row]
    labels = {"category": items.label(int(record["category"])), "author": items.label(int(record["author"]))}
    return {"item_id": item_id, "title": title, **labels}


def label(items: Items, token: int) -> Json:
    return {"kind": Label(items.arrays.tokens["kind"][token]).name.lower(), "text": items.label(token)}


def unavailable(items: Items, row: int, now: float) -> str | None:
    """Why nobody may be shown it."""
    record = items.arrays.items[row]
    if not row:
        return "not in the catalogue" if items.is_whole else "not in the servable pool"
    if now >= record["until"]:
        return "expired" if record["until"] else "hidden"
    return "not published yet" if now < record["since"] else None


def search(items: Items, text: str) -> list[Json]:
    """The item of this id, then popular ones with these words, of which one must be whole. No text: any."""
    arrays, words = items.arrays, words_of(text)
    known = {word: token for word in words if (token := items.token(word, Label.WORD))}
    tokens = list(known.values()) if text.strip() else [items.token("", Label.ALL)]
    rows = dict.fromkeys(filter(None, [items.row(text)]))
    if rarest := min(tokens, key=lambda token: int(arrays.tokens["items"][token]), default=0):
        chain = arrays.chain_of[rarest * len(items.orders) + items.orders.index("hot")]
        wanted = [word for word in words if known.get(word) != rarest]
        for row in within(arrays.chains, int(chain)).tolist():
            title = (items.name(row)[1] or "").casefold()
            if all(word in title for word in wanted) and row_of(items, items.hashes[row]) == row:
                rows[row] = None
            if len(rows) == FOUND:
                break
    return [card(items, row) for row in rows]
