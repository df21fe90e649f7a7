// The frame: navigation, keys, and the loading and failing of a page. A page is an async function of its parameters.

import { keys, NeedsKey, setup } from "./api.js";
import { h, link, reload, svg, swap, toast } from "./dom.js";
import { editor } from "./editor.js";
import { experiments } from "./experiments.js";
import { health } from "./health.js";
import { item } from "./item.js";
import { models } from "./models.js";
import { user } from "./user.js";
import { visit } from "./visit.js";
import { empty, field, notice } from "./widgets.js";

const PAGES = new Map([
  ...(setup.demo ? [["visit", { title: "Be a user", render: visit, icon: "M5 3l12 7-5.5 1.5L9 17z" }]] : []),
  ["health", { title: "Health", render: health, every: 5, icon: "M2 10h4l2-6 4 12 2-6h4" }],
  ["user", { title: "One user", render: user, icon: "M10 10a3.5 3.5 0 100-7 3.5 3.5 0 000 7zM3 18c1-6 13-6 14 0" }],
  ["item", { title: "One item", render: item, icon: "M3 4h14v12H3zM8.5 7.5l4 2.5-4 2.5z" }],
  ["models", { title: "Models", render: models, every: 15, icon: "M10 3v5M10 8l-5 4v5M10 8l5 4M15 12l-3 5M15 12l3 5" }],
  ["experiments", { title: "Experiments", render: experiments, every: 15, icon: "M7 3h6M8 3v5l-5 9h14l-5-9V3M6 13h8" }],
  ["editor", { title: "Editor", render: editor, icon: "M3 6h14M3 14h14M7 3.5v5M13 11.5v5" }],
]);
const DEMOS = {
  simulated: ["Simulated", "The audience and the catalogue are generated. The system that serves them is real."],
  own_log: ["Demo", "This is your own log, in a home apart from your real data."],
};
const main = document.querySelector("main");
let turn = 0;
let shown;
let timer;

async function show(isRefresh = false) {
  takeKey();
  const [path, query] = location.hash.slice(2).split(/\?(.*)/s);
  const name = path || PAGES.keys().next().value;
  const page = PAGES.get(name) ?? {
    title: "No such page",
    render: () => empty("There is no such page", "Pick one from the menu."),
  };
  const own = ++turn;
  const isNew = name !== shown;
  clearTimeout(timer);
  if (isNew) arrive(name, page);
  main.setAttribute("aria-busy", String(!isRefresh));
  let content, failure;
  try {
    if (setup.locked && !keys.get("admin_key")) throw new NeedsKey("admin_key");
    content = await page.render(Object.fromEntries(new URLSearchParams(query)));
  } catch (error) {
    failure = error;
  }
  if (own !== turn) return;
  if (failure instanceof NeedsKey) content = signIn(failure);
  else if (failure && isRefresh && !main.querySelector(".failure")) content = stale(failure);
  else if (failure) content = failed(failure, name);
  if (!isRefresh || !isInUse()) swap(main, h("h1", page.title), content);
  main.setAttribute("aria-busy", "false");
  if (!isRefresh) main.querySelector("[data-focus]")?.focus();
  showSession();
  if (page.every && !(failure instanceof NeedsKey)) timer = setTimeout(refresh, 1000 * page.every);
}

function refresh() {
  if (document.hidden) timer = setTimeout(refresh, 1000);
  else show(true);
}

/** A refresh would close what someone has opened, drop the text that they are copying, or lose their place in a chart. */
function isInUse() {
  const open = CSS.supports("selector(:open)") ? ":open" : "details[open]";
  const isUsed = main.querySelector(`${open}, .plot:focus-visible`) || !getSelection().isCollapsed;
  if (isUsed) toast("The page does not refresh while you use it.");
  return isUsed;
}

/** From the address that `serve` prints. It leaves the address bar and the history at once. */
function takeKey() {
  if (!location.hash.startsWith("#key=")) return;
  keys.set("admin_key", location.hash.slice(5));
  history.replaceState(null, "", "#/");
}

function arrive(name, page) {
  if (shown) main.focus();
  shown = name;
  document.title = `${page.title} · Freshfeed`;
  for (const each of document.querySelectorAll("nav a")) each.ariaCurrent = each.hash === link(name) ? "page" : null;
  main.replaceChildren(h("h1", page.title), h(".loading", "Loading…"));
  scrollTo(0, 0);
}

function stale(error) {
  const kept = [...main.children].filter((each) => !each.matches("h1, .stale"));
  return [h(".stale", notice("bad", `${error.message} What follows is from before, and the page keeps trying.`)), kept];
}

function failed(error, name) {
  const again = h("button.primary", { onclick: reload }, "Try again");
  const back = location.hash.includes("?") && h("a.button", { href: link(name) }, "Start over");
  return h(".failure", { role: "alert" }, empty("That did not work", error.message, again, back));
}

function signIn({ key, wasRefused }) {
  const input = h("input", { type: "password", required: true, autocomplete: "off", "data-focus": true });
  const onsubmit = (event) => {
    event.preventDefault();
    keys.set(key, input.value.trim());
    reload();
  };
  const where =
    key === "admin_key"
      ? [
          "It is ",
          h("code", "serve.admin_key"),
          ", or else in the file ",
          h("code", "admin.key"),
          " in the server's home.",
        ]
      : ["A visitor calls the real feed, which needs ", h("code", "serve.api_key"), "."];
  return h(
    "form.card.sign-in",
    { onsubmit },
    h("h2", "This page needs a key"),
    h("p.note", where, " It is kept until you close this tab."),
    wasRefused && notice("bad", "The server refused that key."),
    field(key === "admin_key" ? "Admin key" : "API key", input),
    h("button.primary", "Sign in"),
  );
}

function showSession() {
  const signOut = () => {
    ["admin_key", "api_key"].forEach(keys.drop);
    reload();
  };
  swap(
    document.getElementById("session"),
    keys.get("admin_key") && h("button.plain", { onclick: signOut }, "Sign out"),
  );
}

document
  .querySelector("nav")
  .append(
    ...[...PAGES].map(([name, { title, icon }]) =>
      h(
        "a",
        { href: link(name) },
        svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d: icon })),
        title,
      ),
    ),
  );
if (setup.demo) {
  const banner = document.getElementById("demo");
  banner.append(h("strong", DEMOS[setup.demo][0]), DEMOS[setup.demo][1]);
  banner.hidden = false;
}
document.getElementById("skip").addEventListener("click", () => main.focus());
addEventListener("hashchange", () => show());
show();
