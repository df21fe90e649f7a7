// The editor: pins, boosts, bans and pools, a switch per source, and the record of changes.

import { get, post, remove } from "./api.js";
import { go, h, reload, toast } from "./dom.js";
import { ago, capitalised, count, instant, number, secondsOf } from "./format.js";
import { badge, card, empty, field, itemLink, itemPicker, select, table } from "./widgets.js";

const TARGETS = { item_id: "Item", author_id: "Author", category: "Category", tag: "Tag" };
const ACTIONS = { pin: "Pin", boost: "Boost", ban: "Ban", pool: "Add to a pool" };
const TONES = { pin: "info", boost: "good", ban: "bad", pool: "", off: "warn" };
const LISTED = 100;

export async function editor(params) {
  const [found, { scenes }, traffic] = await Promise.all(
    ["admin/editor", "console/choices", "console/traffic"].map((path) => get(path)),
  );
  const name = h("input", { maxlength: 512, value: sessionStorage.getItem("editor"), placeholder: "For the record" });
  name.addEventListener("input", () => sessionStorage.setItem("editor", name.value));
  return [
    h(".row.toolbar", field("Your name", name)),
    card("New rule", "It applies at once, on every host", form(found.pools, scenes, params.item)),
    h(
      ".grid.two-to-one.top",
      h(".column", rules(found.rules), changes(found.changes)),
      sources(found, scenes, params.scene, traffic),
    ),
  ];
}

const signature = () => ({ editor: sessionStorage.getItem("editor") || undefined });
const put = (rule) => post("admin/rules", { ...rule, ...signature() });
const drop = ({ rule_id }) => remove("admin/rules", { rule_id, ...signature() });

/** Says how it went. A refused form keeps what was typed. */
async function attempt(change, done) {
  try {
    await change();
  } catch (error) {
    toast(error.message, true);
    return false;
  }
  toast(done);
  reload();
  return true;
}

const sceneOptions = (scenes) => [["", "Every scene"], ...scenes];

function form(pools, scenes, item) {
  const action = select(
    { name: "action" },
    Object.entries(ACTIONS).filter(([name]) => name !== "pool" || pools.length),
  );
  const target = select({}, Object.entries(TARGETS));
  const text = (name) => h("input", { name, required: true, maxlength: 512 });
  const optional = {
    item_id: field(
      "Item",
      itemPicker({ name: "item_id", required: true, value: item }, () => {}),
    ),
    author_id: field("Author", text("author_id")),
    category: field("Category", text("category")),
    tag: field("Tag", text("tag")),
    pin: field(
      "Position",
      h("input", { name: "position", type: "number", required: true, min: 1, max: 1000, value: 1 }),
    ),
    boost: field(
      "Factor",
      h("input", { name: "factor", type: "number", required: true, min: 0.001, max: 1000, step: "any", value: 2 }),
    ),
    pool: field("Pool", select({ name: "pool" }, pools)),
  };
  function adapt() {
    target.disabled = ["pin", "pool"].includes(action.value);
    if (target.disabled) target.value = "item_id";
    for (const [name, each] of Object.entries(optional)) {
      each.hidden = each.querySelector("[name]").disabled = name !== action.value && name !== target.value;
    }
  }
  function onsubmit(event) {
    event.preventDefault();
    const rule = Object.fromEntries([...new FormData(event.target)].filter(([, value]) => value));
    for (const name of ["position", "factor"]) rule[name] &&= Number(rule[name]);
    attempt(() => put(rule), "The rule is in place.");
  }
  adapt();
  return h(
    "form.column",
    { onsubmit, onchange: adapt },
    h(
      ".row.toolbar",
      field("Action", action),
      field("Of", target),
      Object.values(optional),
      scenes.length > 1 && field("Scene", select({ name: "scene" }, sceneOptions(scenes))),
    ),
    h(
      ".row.toolbar",
      field("From (UTC), or now", h("input", { name: "starts_at", type: "datetime-local" })),
      field("Until (UTC), or for good", h("input", { name: "ends_at", type: "datetime-local" })),
      field("Note", h("input.long", { name: "note", maxlength: 2000, placeholder: "Why" })),
      h("button.primary", "Add rule"),
    ),
  );
}

const brief = (title, ...content) => h(".brief", { title }, content);

function described({ rule, item }) {
  if (!rule) return h("span.note", "An old rule");
  const label = Object.keys(TARGETS).find((name) => rule[name] != null);
  let subject = [
    h("span.note", `${rule.source ? "source" : TARGETS[label].toLowerCase()} `),
    rule.source ?? rule[label],
  ];
  if (item) subject = item.item_id == null ? [rule.item_id, h("span.note", " (not in the pool)")] : itemLink(item);
  const amount =
    { pin: ` at ${count(rule.position)}`, boost: ` × ${number(rule.factor)}`, pool: ` ${rule.pool}` }[rule.action] ??
    "";
  return brief(rule[label], badge(capitalised(rule.action) + amount, TONES[rule.action]), " ", subject);
}

const hasEnded = ({ ends_at }) => ends_at && Date.parse(ends_at) <= Date.now();
const isInForce = (rule) => !hasEnded(rule) && !(Date.parse(rule.starts_at) > Date.now());

function reach(rule) {
  const times = Object.entries({ starts_at: "from", ends_at: "until" }).map(
    ([key, word]) => rule[key] && `${word} ${instant(secondsOf(rule[key]))}`,
  );
  const text = [rule.scene && `in ${rule.scene}`, ...times].filter(Boolean).join(", ");
  return brief(
    text,
    !isInForce(rule) && [badge(hasEnded(rule) ? "ended" : "not yet"), " "],
    h("span.note", text || "always"),
  );
}

const signed = ({ editor, note, time }) => [
  h(".note", ago(secondsOf(time)), editor && ` by ${editor}`),
  note && brief(note, note),
];

function rules(edits) {
  if (!edits.length)
    return card("Standing rules", null, empty("There are no rules", "The models alone decide what is shown."));
  const listed = h("");
  const row = (edit) => [
    described(edit),
    reach(edit.rule),
    signed(edit),
    h("button", { onclick: () => attempt(() => drop(edit), "The rule is removed.") }, "Remove"),
  ];
  function list(text) {
    const matches = edits.filter((each) =>
      [...Object.values(each.rule), each.item?.title, each.note, each.editor].join(" ").toLowerCase().includes(text),
    );
    const more =
      matches.length > LISTED &&
      h("p.note", `The newest ${LISTED} of ${count(matches.length)}. Filter for the others.`);
    listed.replaceChildren(
      h(".column", table(["Rule", "Holds", "Made", ">"], matches.slice(0, LISTED).map(row)), more),
    );
  }
  list("");
  const oninput = (event) => list(event.target.value.toLowerCase());
  return card(
    "Standing rules",
    edits.length > 10 && h("input", { type: "search", placeholder: "Filter", "aria-label": "Filter", oninput }),
    listed,
  );
}

function changes(edits) {
  const rows = edits.map((each) => [each.is_removal ? "Removed" : "Added", described(each), signed(each)]);
  return card(
    "Latest changes",
    "The table edits has all",
    rows.length ? table(["Change", "Rule", "Made"], rows) : h("p.note", "None yet."),
  );
}

function sources({ sources, rules }, scenes, scene, traffic) {
  function entry({ source, quota }) {
    const off = rules.filter(({ rule }) => rule.source === source && isInForce(rule));
    const own = off.filter(({ rule }) => rule.scene === (scene ?? null));
    const isOffEverywhere = Boolean(scene) && off.some(({ rule }) => !rule.scene);
    const elsewhere = off.filter((each) => !own.includes(each)).map(({ rule }) => rule.scene ?? "every scene");
    async function onchange({ target }) {
      const change = () => (own.length ? Promise.all(own.map(drop)) : put({ action: "off", source, scene }));
      if (!(await attempt(change, `The source ${source} is ${own.length ? "on" : "off"}.`)))
        target.checked = !target.checked;
    }
    const state = {
      type: "checkbox",
      role: "switch",
      checked: !own.length && !isOffEverywhere,
      disabled: isOffEverywhere,
    };
    const usual = traffic?.pages
      ? `${count((traffic.recalled[source] ?? 0) / traffic.pages)} of ${quota} a page`
      : `quota ${quota}`;
    const note = elsewhere.length ? `off in ${elsewhere.join(", ")}` : own.length ? "off" : usual;
    return h(
      "li",
      h("label.row.grow", h("input", { ...state, id: `source-${source}`, onchange }), source),
      h("span.note", note),
    );
  }
  const onchange = (event) => go("editor", { scene: event.target.value });
  const where =
    scenes.length > 1 && select({ "aria-label": "The switches' scene", onchange }, sceneOptions(scenes), scene);
  return card("Sources", where, h("ul.list", sources.map(entry)));
}
