// One item: its lists side by side, its priority, and when it was last refreshed.

import { get } from "./api.js";
import { bars, stretch } from "./charts.js";
import { go, h, link } from "./dom.js";
import { ago, capitalised, count, fixed, instant, number, plural, span, sum, toScale } from "./format.js";
import {
  badge,
  card,
  empty,
  facts,
  field,
  itemLink,
  itemPicker,
  nameOf,
  notice,
  stat,
  swatch,
  table,
} from "./widgets.js";

export async function item({ id }) {
  const picker = itemPicker({ id: "find-item", value: id, "data-focus": !id }, (id) => go("item", { id }));
  const toolbar = h(".row.toolbar", field("Item", picker));
  if (!id) return [toolbar, await popular()];
  const found = await get("console/item", { item_id: id });
  return [
    toolbar,
    h(
      "h2.title.row",
      nameOf(found),
      h("code", found.item_id),
      h("a.button", { href: link("editor", { item: id }) }, "Pin, boost or ban"),
    ),
    found.unavailable && notice("warn", `Nobody is shown this item: it is ${found.unavailable}.`),
    h(".stats", stats(found)),
    lists(found),
    h(".grid.three", record(found), priority(found), counters(found)),
  ];
}

async function popular() {
  const items = await get("console/search");
  if (!items.length) return h(".card", empty("The catalogue is empty", "Import items, or post them to /v1/items."));
  const rows = items.map((each) => [
    [swatch(each.category), itemLink(each)],
    h("code", each.item_id),
    each.category,
    each.author,
  ]);
  return card("Popular items", "Or find any other above", table(["Title", "Id", "Category", "Author"], rows));
}

function stats({ priority, night, refresh }) {
  const waiting = refresh?.is_waiting ? "waits for the next" : "has no change to catch up on";
  return [
    stat(
      "Priority now",
      fixed(2)(priority && sum(Object.values(priority))),
      priority ? "for the refresh" : "needs the stream",
    ),
    stat(
      "Priority in the pool",
      fixed(2)(night?.priority),
      night ? "as of the last night or import" : "the lake does not answer",
    ),
    stat(
      "Live lists refreshed",
      refresh && !refresh.time ? "never" : ago(refresh?.time),
      refresh ? waiting : "needs the stream and Redis",
    ),
    stat("Nightly lists published", ago(night?.time), night?.time ? instant(night.time) : "none yet"),
  ];
}

function lists({ lists }) {
  if (!lists.length)
    return h(".card", empty("There are no lists yet", "freshfeed nightly makes them, and the stream makes live ones."));
  const board = h(".grid.lists", lists.map(list));
  // The same neighbour lights up in every list.
  const light = (event) => {
    const id = event.type.endsWith("out") ? undefined : event.target.closest("li")?.dataset.item;
    for (const each of board.querySelectorAll("li"))
      each.classList.toggle("lit", id !== undefined && each.dataset.item === id);
  };
  for (const name of ["pointerover", "pointerout", "focusin", "focusout"]) board.addEventListener(name, light);
  return board;
}

function list({ name, made, weight, length, items, is_missing }) {
  const best = Math.max(...items.map((each) => each.score));
  const entry = (each) =>
    h(
      "li",
      { "data-item": each.item_id },
      stretch("under", 0, Math.max(0, (100 * each.score) / best)),
      h("span.clip.grow", swatch(each.category), itemLink(each)),
      each.item_id != null && each.unavailable && badge(each.unavailable, "warn"),
      h("span.figure.note", toScale([best])(each.score)),
    );
  const note = [badge(made, made === "nightly" ? "" : "info"), weight > 0 && ` weight ${number(weight)}`];
  const content = items.length
    ? [h("ol.list", items.map(entry)), length > items.length && h("p.note", `of ${plural(length, "item")}`)]
    : h("p.note", is_missing ? "It is in Redis, which did not answer in time." : "This list has nothing for the item.");
  return card(name, note, content);
}

function record({ labels, published, expires, duration, copies }) {
  const of = (kind) =>
    labels
      .filter((each) => each.kind === kind)
      .map((each) => each.text)
      .join(", ");
  const known = facts([
    ["Author", of("author")],
    ["Categories", of("category")],
    ["Tags", of("tag")],
    ["Published", published && instant(published)],
    ["Expires", expires && instant(expires)],
    ["Duration", duration && span(duration)],
    ["Near-duplicates", copies.length > 0 && copies.map((each) => h(".clip", itemLink(each)))],
  ]);
  return card("Record", null, known.children.length ? known : h("p.note", "Only its id is known."));
}

function priority({ priority }) {
  const rows = Object.entries(priority ?? {}).map(([label, value]) => ({ label: capitalised(label), value }));
  return card(
    "Priority now",
    "What each term adds",
    priority ? bars(rows, fixed(2), 1) : h("p.note", "The stream keeps it."),
  );
}

function counters({ counters, half_lives }) {
  const rows = Object.entries(counters).map(([kind, sums]) => [capitalised(kind), ...sums.map(count)]);
  const headers = ["Of", ...half_lives.map((hours) => `>${span(3600 * hours)}`)];
  return card("Counters", "By half-life", rows.length ? table(headers, rows) : h("p.note", "The stream keeps them."));
}
