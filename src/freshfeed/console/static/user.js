// One user: the three windows of the profile, the feed, and why.

import { get, keys, setup } from "./api.js";
import { bars } from "./charts.js";
import { go, h, link } from "./dom.js";
import { ago, count, fixed, toScale } from "./format.js";
import { why } from "./why.js";
import { badge, card, empty, field, itemLink, itemPicker, nameOf, notice, select, swatch } from "./widgets.js";

const WINDOWS = {
  long_term: ["Long term", "From the last night", "No nightly profile yet."],
  today: ["Today", "The last 24 hours", "No action on a labelled item today."],
  recent: ["Recent", "The latest actions weigh most", "No recent action on a labelled item."],
};

export async function user(params) {
  const form = lookUp(params, await get("console/choices"));
  if (!params.id) return [form, await invitation()];
  const { id, item, scene, arm, n } = params;
  const context = params.context && JSON.stringify(Object.fromEntries(pairsOf(params.context)));
  const found = await get("console/user", { user_id: id, item_id: item, scene, arm, n, context });
  const explain = (itemId) => go("user", { ...params, item: itemId });
  return [
    h(".row.toolbar.apart", form, standing(found)),
    warnings(found),
    h(
      ".grid.three",
      Object.entries(WINDOWS).map(([name, [title, note, none]]) =>
        card(title, note, interests(found.windows[name], none)),
      ),
    ),
    h(
      ".grid.feed-and-why",
      card("Feed", "The next page. Looking changes nothing", feed(found, params)),
      card(
        "Why, or why not",
        null,
        itemPicker(
          { id: "why-item", "aria-label": "Any item", placeholder: "Any item: an id, or words of a title" },
          explain,
        ),
        found.why ? why(found.why) : empty("Pick an item", "To see how far it got, and what stopped it."),
      ),
    ),
    h(".grid.three", sources(found), actions(found), history(found)),
  ];
}

const pairsOf = (text) =>
  text
    .split(",")
    .filter((each) => each.trim())
    .map((each) => each.split(/=(.*)/s, 2).map((part) => part.trim()));

function lookUp(params, { scenes, arms }) {
  const onsubmit = (event) => {
    event.preventDefault();
    go("user", { ...Object.fromEntries(new FormData(event.target)), item: params.item });
  };
  const id = {
    name: "id",
    value: params.id,
    required: true,
    maxlength: 512,
    autocomplete: "off",
    "data-focus": !params.id,
  };
  return h(
    "form.row.toolbar",
    { onsubmit },
    field("User id", h("input", id)),
    scenes.length > 1 && field("Scene", select({ name: "scene" }, scenes, params.scene)),
    arms.length > 0 && field("Arm", select({ name: "arm" }, [["", "As assigned"], ...arms], params.arm)),
    field("Context", h("input", { name: "context", value: params.context, placeholder: "country=DE, device=tv" })),
    field("Items", select({ name: "n" }, [["", "10"], "20", "50", "100"], params.n)),
    h("button.primary", "Look"),
  );
}

async function invitation() {
  const path = setup.demo === "simulated" ? "console/users" : keys.get("admin_key") && "admin/users";
  const examples = path ? await get(path).catch(() => []) : [];
  const text = `See their profile, their next page, and why any item is on it or not.${examples.length ? " Or try one of these:" : ""}`;
  return h(
    ".card",
    empty("Type a user's id", text, ...examples.map((id) => h("a.button.clip", { href: link("user", { id }) }, id))),
  );
}

function warnings({ is_known, is_stale, skipped }) {
  return [
    is_stale && notice("warn", "Redis is down or lacks the published version, so this may not be all of the user."),
    !is_known && !is_stale && notice("", "Nothing is known of this id, so it gets what any newcomer gets."),
    Object.entries(skipped).map(([name, reason]) => notice("warn", `The source ${name} was skipped: ${reason}.`)),
  ];
}

function standing({ owner, group, arms, ranker, fallback }) {
  return h(
    ".row",
    badge(ranker ? `Ranked by model ${ranker.model} (${ranker.scorer})` : "Ranked by the formula"),
    Object.entries(arms).map(([experiment, arm]) => badge(`${experiment}: ${arm}`, "info")),
    owner && badge(["A device of ", h("a", { href: link("user", { id: owner }) }, owner)]),
    group && badge(`Group: ${group}`),
    fallback && badge("Fallback: nothing personal", "warn"),
  );
}

export function interests(labels, none) {
  const named = ({ kind, text }) =>
    h("span", { title: `${kind} ${text}` }, text, kind !== "category" && h("span.note", ` ${kind}`));
  return labels.length
    ? bars(
        labels.map((each) => ({ label: named(each), value: each.share })),
        (share) => `${fixed(0)(100 * share)}%`,
        1,
      )
    : h("p.note", none);
}

export function reasonOf({ source, because, because_title }) {
  return because ? `${source}: ${because_title ?? because}` : source;
}

function feed(found, params) {
  if (!found.feed.length) return empty("The feed is empty", "The catalogue has no item that this user may be shown.");
  const precise = toScale(found.feed.map((each) => each.score));
  const entry = (each, at) =>
    h(
      "li",
      h(
        "a",
        {
          href: link("user", { ...params, item: each.item_id }),
          "aria-current": each.item_id === found.why?.item.item_id && "true",
        },
        h("span.note.place", String(at + 1)),
        h(".grow", h(".clip", swatch(each.category), nameOf(each)), h(".note.clip", reasonOf(each))),
        each.slot && badge(each.slot, "info"),
        h("span.figure", precise(each.score)),
      ),
    );
  return h("ol.feed", found.feed.map(entry));
}

function sources({ recalled }) {
  const rows = Object.entries(recalled)
    .filter(([, value]) => value)
    .map(([label, value]) => ({ label, value }));
  return card(
    "Candidates",
    "By source; some overlap",
    rows.length ? bars(rows, count) : h("p.note", "No source found any."),
  );
}

function actions({ actions }) {
  const entry = (each) =>
    h(
      "li",
      h(
        "span.clip.grow",
        h("span.note", `${each.action} `),
        each.item ? itemLink(each.item) : (each.text ?? "something unknown"),
      ),
      h("span.note", ago(each.time)),
    );
  return card(
    "Latest actions",
    null,
    actions.length ? h("ul.list", actions.map(entry)) : h("p.note", "None in the live state."),
  );
}

function history({ history }) {
  const entry = (each) => h("li", h("span.clip", swatch(each.category), itemLink(each)));
  return card(
    "Nightly history",
    "The strongest",
    history.length ? h("ul.list", history.map(entry)) : h("p.note", "None yet."),
  );
}
