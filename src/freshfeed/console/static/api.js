// Calls to the API. Keys live in this tab's session storage, and travel only in a header.

import { queryOf } from "./dom.js";

export const setup = await (await fetch("console/setup.json")).json();

export const keys = {
  get: (name) => sessionStorage.getItem(name),
  set: (name, key) => sessionStorage.setItem(name, key),
  drop: (name) => sessionStorage.removeItem(name),
};

export class NeedsKey extends Error {
  constructor(key, wasRefused = false) {
    super(`This needs serve.${key}.`);
    Object.assign(this, { key, wasRefused });
  }
}

function keyFor(path) {
  if (path.startsWith("admin/")) return "admin_key";
  if (path.startsWith("console/")) return setup.locked ? "admin_key" : null;
  return setup.api_locked ? "api_key" : null;
}

async function call(method, path, params, body) {
  const key = keyFor(path);
  const headers = { "Content-Type": "application/json" };
  if (key && !keys.get(key)) throw new NeedsKey(key);
  // A header holds bytes, and the server compares those of UTF-8.
  if (key) headers.Authorization = `Bearer ${String.fromCharCode(...new TextEncoder().encode(keys.get(key)))}`;
  const response = await fetch(`v1/${path}${queryOf(params)}`, { method, headers, body: JSON.stringify(body) }).catch(
    () => {
      throw new Error("The server does not answer.");
    },
  );
  if (response.status === 401 && key) {
    keys.drop(key);
    throw new NeedsKey(key, true);
  }
  if (response.ok) return response.json();
  const refusal = await response.json().catch(() => ({}));
  throw new Error(refusal.detail ?? `The server answered ${response.status}.`);
}

export const get = (path, params = {}) => call("GET", path, params);
export const post = (path, body) => call("POST", path, {}, body);
export const remove = (path, params) => call("DELETE", path, params);
