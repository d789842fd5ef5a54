// The API key, and the form that asks for it. The form stays until the server has accepted a key.

import { byId } from "./dom.js";

const STORED_AS = "seqpar-key";
let key = sessionStorage.getItem(STORED_AS);

/** The header's value, or null. A header holds bytes, and the server compares them with its key in UTF-8. */
export function authorization() {
  return key ? `Bearer ${String.fromCharCode(...new TextEncoder().encode(key))}` : null;
}

/** `sent` is the header of a request that got a 401. */
export function keyWasRefused(sent) {
  if (sent !== authorization()) return; // another key has been entered since
  if (key) byId("key-error").textContent = "That key was not accepted.";
  key = null;
  sessionStorage.removeItem(STORED_AS);
  if (!byId("key-form").hidden) return;
  byId("main").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

export function keyWasAccepted() {
  byId("main").hidden = false;
  if (byId("key-form").hidden) return;
  if (key) sessionStorage.setItem(STORED_AS, key);
  byId("key-form").hidden = true;
  byId("prompt").focus();
}

export function onKeyEntered(tryKey) {
  byId("key-form").onsubmit = (event) => {
    event.preventDefault();
    key = byId("key").value.trim();
    byId("key").value = "";
    byId("key").focus();
    byId("key-error").textContent = "";
    tryKey();
  };
}
