// The demo's visitor: real pages, impressions and actions under an id of their own, and what each action changed.

import { get, post } from "./api.js";
import { bars } from "./charts.js";
import { h, link, reload, swap, toast } from "./dom.js";
import { count, milliseconds } from "./format.js";
import { interests, reasonOf } from "./user.js";
import { badge, card, empty, hueOf, nameOf, swatch } from "./widgets.js";

const [PAGE, CATEGORIES] = [12, 6];
const VERBS = { click: "clicked", like: "liked", dislike: "disliked" };
let last; // coming back to the page must not use up another

function visitor() {
  if (!sessionStorage.getItem("visitor")) {
    const random = crypto.getRandomValues(new Uint32Array(1))[0];
    sessionStorage.setItem("visitor", `visitor-${random.toString(16).padStart(8, "0")}`);
  }
  return sessionStorage.getItem("visitor");
}

const eventOf = (type, page, { item_id, position }) => ({
  type,
  user_id: visitor(),
  item_id,
  position,
  request_id: page.request_id,
  time: Date.now() / 1000,
});

/** An action, if there is one, and then the next page. */
async function turn(before, action) {
  const start = performance.now();
  if (action) await post("events", eventOf(action.type, before, action.item));
  const page = await post("feed", { user_id: visitor(), n: PAGE });
  const took = performance.now() - start;
  const labels = page.items.length
    ? await get("console/cards", { ids: JSON.stringify(page.items.map((each) => each.item_id)) })
    : [];
  page.items = page.items.map((each, at) => ({ ...labels[at], ...each, position: at + 1 }));
  if (page.items.length)
    await post(
      "events",
      page.items.map((each) => eventOf("impression", page, each)),
    );
  const { windows } = await get("console/user", { user_id: visitor(), n: 1 });
  return { page, before, action, took, recent: windows.recent };
}

export async function visit() {
  const stage = h(".grid.visit");
  async function act(action) {
    if (stage.ariaBusy === "true") return;
    stage.ariaBusy = "true";
    try {
      last = await turn(last.page, action);
      draw();
    } catch (error) {
      toast(error.message, true);
    }
    stage.ariaBusy = "false";
  }
  const draw = () => swap(stage, tiles(last, act), h(".column", changed(last), you(last, act)));
  last ??= await turn();
  draw();
  return stage;
}

function tiles({ page, action }, act) {
  if (!page.items.length)
    return h(".card", empty("There is nothing left to show you", "Start as someone new, or wait for new items."));
  function tile(item) {
    const button = (type, name, ...content) => h(`button.${name}`, { onclick: () => act({ type, item }) }, content);
    const isCaused = action && item.because === action.item.item_id;
    return h(
      `li.tile.${isCaused ? "caused" : ""}`,
      button(
        "click",
        "open",
        h(
          ".thumb",
          { style: { "--hue": hueOf(item.category) } },
          h("span.clip", item.category),
          item.slot && badge(item.slot),
        ),
        h("b", nameOf(item)),
      ),
      h(".note.clip", { title: reasonOf(item) }, reasonOf(item)),
      h(".row.tight", button("like", "plain", "Like"), button("dislike", "plain", "Not for me")),
    );
  }
  return h("ol.tiles", { "aria-label": "Your feed" }, page.items.map(tile));
}

function changed({ page, before, action, took }) {
  if (!before) {
    const text = page.fallback
      ? "The feed knows nothing of you, so it shows what is hot and new."
      : "The feed goes on from your earlier visit.";
    return card("Click anything", null, h("p", text, " Click an item, and watch the next page follow you."));
  }
  const caused = action ? page.items.filter((each) => each.because === action.item.item_id).length : 0;
  const among = ({ items }, category) => items.filter((each) => each.category === category).length;
  const categories = new Set([...page.items, ...before.items].map((each) => each.category).filter(Boolean));
  const rows = [...categories]
    .map((name) => ({ name, label: [swatch(name), name], value: among(page, name), tick: among(before, name) }))
    .map((each) => ({ ...each, text: `${each.tick} → ${each.value}`, isOwn: each.name === action?.item.category }))
    .sort((one, other) => other.isOwn - one.isOwn || other.value + other.tick - one.value - one.tick);
  return card(
    "What changed",
    `in ${milliseconds(took)}`,
    h(
      "p",
      { role: "status" },
      action ? [`You ${VERBS[action.type]} `, h("b", nameOf(action.item)), ". "] : "You asked for more. ",
      caused > 0 &&
        `${count(caused)} of these ${count(page.items.length)} came from its lists, and have a green frame. `,
      "What you were shown does not come back.",
    ),
    rows.length > 0 && [h("h3", "Items per category, before and now"), bars(rows.slice(0, CATEGORIES))],
  );
}

function you({ recent }, act) {
  function restart() {
    sessionStorage.removeItem("visitor");
    last = undefined;
    reload();
  }
  return card(
    "What it thinks you like",
    null,
    interests(recent, "Nothing yet."),
    h("p.note", "Your whole profile: ", h("a", { href: link("user", { id: visitor() }) }, visitor())),
    h(
      ".row",
      h("button", { onclick: () => act() }, "Next page"),
      h("button", { onclick: restart }, "Start as someone new"),
    ),
  );
}
