// The server's state and the last error. Both are fixed to the window, so they are seen however far it is scrolled.

import { NoAnswer } from "./api.js";
import { byId, setText } from "./dom.js";

const HEALTH = {
  ok: "",
  restarting: "The model is starting again. Jobs wait until it runs.",
  down: "The model did not start, and the server is trying again. Jobs wait until it runs.",
  stalled: "The model has stopped responding. Jobs wait until it is replaced.",
  storage_full: "The server's disk is full. Jobs wait until it has room, and new ones are refused.",
};

let shownError = null;

export function showHealth(status) {
  setText(byId("health"), HEALTH[status] ?? `The model is not running (${status}). Jobs wait until it is.`);
}

export function showFailedPoll(error) {
  setText(byId("health"), `${error.message} The page keeps trying.`);
}

export function showError(error, message = error.message) {
  shownError = error;
  setText(byId("error"), message);
}

export function clearError() {
  showError(null, "");
}

/** Call it when the server answers and accepts the key, which puts an end to errors about either. */
export function clearConnectionError() {
  if (shownError instanceof NoAnswer || shownError?.status === 401) clearError();
}

byId("dismiss").onclick = clearError;
