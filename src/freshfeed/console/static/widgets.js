// The parts that pages are made of.

import { get } from "./api.js";
import { h, link } from "./dom.js";

export const card = (title, note, ...content) =>
  h("section.card", { "aria-label": title }, h("header", h("h2", title), note && h(".note", note)), content);

export const stat = (title, value, note, tone = "") =>
  h(`.stat.${tone}`, h(".note", title), h("strong", value), h(".note", note));

export const badge = (text, tone = "") => h(`span.badge.${tone}`, text);

export const notice = (tone, ...content) => h(`p.notice.${tone}`, { role: tone === "bad" && "alert" }, content);

export const empty = (title, text, ...actions) =>
  h(".empty", h("strong", title), h("p.note", text), actions.length > 0 && h(".row", actions));

export const field = (title, control) => h("label.field", h("span.note", title), control);

/** An option is a value, or a value and its text. */
export function select(attributes, options, chosen) {
  const pairs = options.map((each) => (Array.isArray(each) ? each : [each, each]));
  return h(
    "select",
    attributes,
    pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text)),
  );
}

/** A header that starts with `>` stands over numbers. */
export function table(headers, rows) {
  const kind = (at) => (headers[at].startsWith(">") ? ".number" : "");
  return h(
    ".scroll",
    h(
      "table",
      h(
        "thead",
        h(
          "tr",
          headers.map((each, at) => h(`th${kind(at)}`, { scope: "col" }, each.replace(/^>/, ""))),
        ),
      ),
      h(
        "tbody",
        rows.map((row) =>
          h(
            "tr",
            row.map((cell, at) => h(`td${kind(at)}`, cell)),
          ),
        ),
      ),
    ),
  );
}

export const facts = (pairs) =>
  h(
    "dl",
    pairs.filter((each) => each?.[1]).map(([name, value]) => [h("dt", name), h("dd", value)]),
  );

export const nameOf = (item) => item.title ?? item.item_id;

export function itemLink(item) {
  if (item.item_id == null) return h("span.note", "An item outside the pool");
  return h("a", { href: link("item", { id: item.item_id }), title: `${nameOf(item)} (${item.item_id})` }, nameOf(item));
}

export function hueOf(text) {
  const hash = [...(text ?? "")].reduce((sum, letter) => Math.imul(sum ^ letter.codePointAt(0), 16777619), 7);
  return (hash >>> 0) % 360;
}

export const swatch = (category) => category && h("i.swatch", { style: { "--hue": hueOf(category) } });

let pickers = 0;

/** A box that finds items by id or by words. `onPick` gets an id, which need not be in the catalogue. */
export function itemPicker(attributes, onPick) {
  const id = `found-${pickers++}`;
  const list = h("ul.found", { id, role: "listbox", hidden: true, "aria-label": "Items" });
  const box = { role: "combobox", autocomplete: "off", maxlength: 512, "aria-controls": id, "aria-expanded": "false" };
  const input = h("input", { placeholder: "An id, or words of a title", ...box, ...attributes });
  let found = [];
  let active = 0;

  function draw(items, at = 0) {
    [found, active] = [items, at];
    const option = (each, place) =>
      h(
        "li",
        {
          id: `${id}-${place}`,
          role: "option",
          "aria-selected": String(place === at),
          onclick: () => pick(each.item_id),
        },
        h("span.clip", nameOf(each)),
        h("code.clip", each.item_id),
      );
    list.replaceChildren(...items.map(option));
    list.hidden = !items.length;
    input.ariaExpanded = String(!list.hidden);
    input.setAttribute("aria-activedescendant", list.hidden ? "" : `${id}-${at}`);
    list.children[at]?.scrollIntoView({ block: "nearest" });
  }

  function pick(itemId) {
    input.value = itemId;
    draw([]);
    onPick(itemId);
  }

  // One search at a time, for the latest text. If it fails there are no suggestions, and an id still works.
  let searching = Promise.resolve();
  let searched;
  async function search() {
    const text = input.value;
    if (text === searched) return;
    searched = text;
    const items = text ? await get("console/search", { text }).catch(() => []) : [];
    if (document.activeElement === input) draw(items);
  }

  input.addEventListener("input", () => (searching = searching.then(search)));
  input.addEventListener("blur", () => draw([]));
  list.addEventListener("mousedown", (event) => event.preventDefault());
  input.addEventListener("keydown", async (event) => {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (event.key === "Escape") draw([]);
    if (!(step && found.length) && event.key !== "Enter") return;
    event.preventDefault();
    if (step) return draw(found, (active + step + found.length) % found.length);
    await searching;
    if (input.value) pick(found[active]?.item_id ?? input.value);
  });
  return h(".picker", input, list);
}
