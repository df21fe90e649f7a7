// Elements and text. A string only ever becomes a text node, so users' text stays text.

const FOCUSABLE = "a[href], button, input, select, summary, [tabindex]";

/** `h("p.note", {title: "…", onclick}, child, …)`. Children may be nested arrays; empty ones are left out. */
export function h(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElement(tag || "div"), classes, rest);
}

export function svg(name, ...rest) {
  const [tag, ...classes] = name.split(".");
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, rest);
}

function filled(element, classes, rest) {
  element.classList.add(...classes.filter(Boolean));
  const attributes = rest[0]?.constructor === Object ? rest.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (name === "style") Object.entries(value).forEach((each) => element.style.setProperty(...each));
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...present(rest));
  return element;
}

const present = (children) => children.flat(Infinity).filter(Boolean);

/** Replaces what a container holds, and keeps the keyboard and the lists' scrolling where they were. */
export function swap(container, ...children) {
  const place = [...container.querySelectorAll(FOCUSABLE)].indexOf(document.activeElement);
  const id = place < 0 ? "" : document.activeElement.id;
  const scrolled = [...container.querySelectorAll(".tall-list")].map((each) => each.scrollTop);
  container.replaceChildren(...present(children));
  container.querySelectorAll(".tall-list").forEach((each, at) => (each.scrollTop = scrolled[at] ?? 0));
  const focused = (id && document.getElementById(id)) || container.querySelectorAll(FOCUSABLE)[place];
  focused?.focus({ preventScroll: true });
}

export function queryOf(params) {
  const query = new URLSearchParams(Object.entries(params).filter(([, value]) => value != null && value !== ""));
  return query.size ? `?${query}` : "";
}

export const link = (page, params = {}) => `#/${page}${queryOf(params)}`;

/** Going where one already is loads the page again. */
export function go(page, params) {
  if (location.hash === link(page, params)) reload();
  else location.hash = link(page, params);
}

export const reload = () => dispatchEvent(new HashChangeEvent("hashchange"));

let toastTimer;
export function toast(text, isBad = false) {
  const element = document.getElementById("toast");
  element.textContent = text;
  element.className = isBad ? "bad" : "";
  clearTimeout(toastTimer);
  toastTimer = setTimeout(() => element.replaceChildren(), isBad ? 10000 : 4000);
}
