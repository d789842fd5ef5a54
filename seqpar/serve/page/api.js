// Requests to the server's public routes, by relative URLs.

import { authorization, keyWasRefused } from "./key.js";

const PATIENCE_SECONDS = 15;

/** The server has answered with an error. `param` is the field at fault, if it names one. */
export class Refusal extends Error {
  constructor(status, { message, param }) {
    super(message);
    this.status = status;
    this.param = param;
  }
}

/** No whole answer came, so the server may or may not have acted on the request. */
export class NoAnswer extends Error {}

/**
 * Gives up when no byte has moved for `patience` seconds, or never if that is null, so a slow transfer may take as long
 * as it needs. It uses XMLHttpRequest because fetch does not report an upload's progress.
 */
function exchange(path, { method = "GET", body, header, patience = PATIENCE_SECONDS, signal, onPercent }) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const xhr = new XMLHttpRequest();
    let timer;
    const abort = (reason) => {
      reject(reason);
      xhr.abort();
    };
    const onAbort = () => abort(signal.reason);
    const restartTimer = () => {
      clearTimeout(timer);
      if (patience === null) return;
      timer = setTimeout(() => abort(new NoAnswer(`The server has not answered for ${patience} s.`)), patience * 1000);
    };
    xhr.open(method, path);
    xhr.responseType = "arraybuffer";
    if (header) xhr.setRequestHeader("Authorization", header);
    (body ? xhr.upload : xhr).onprogress = ({ loaded, total }) => {
      restartTimer();
      if (total) onPercent?.(Math.floor((100 * loaded) / total));
    };
    xhr.onload = () => resolve(xhr);
    xhr.onerror = () => reject(new NoAnswer("The server cannot be reached."));
    xhr.onloadend = () => {
      clearTimeout(timer);
      signal?.removeEventListener("abort", onAbort);
    };
    signal?.addEventListener("abort", onAbort);
    restartTimer();
    xhr.send(body);
  });
}

/** A seed can be larger than JavaScript's numbers hold exactly, so its digits are kept as text. */
function keepSeedAsText(name, value, context) {
  return name === "seed" && typeof value === "number" ? (context?.source ?? value) : value;
}

/** Null if the body is not JSON, as when a proxy answers in the server's place. */
function jsonOf(xhr) {
  try {
    return JSON.parse(new TextDecoder().decode(xhr.response), keepSeedAsText);
  } catch {
    return null;
  }
}

function unexpected(xhr) {
  if (xhr.status >= 400 && xhr.status < 500) {
    return new Refusal(xhr.status, { message: `The request was refused with status ${xhr.status}.` });
  }
  return new NoAnswer(`The server cannot be reached (status ${xhr.status}).`);
}

async function request(path, options) {
  const header = authorization();
  const xhr = await exchange(path, { ...options, header });
  if (xhr.status === 200) return xhr;
  if (xhr.status === 401) keyWasRefused(header);
  const error = jsonOf(xhr)?.error;
  throw error?.message ? new Refusal(xhr.status, error) : unexpected(xhr);
}

export async function requestJson(path, options = {}) {
  const xhr = await request(path, options);
  const answer = jsonOf(xhr);
  if (answer === null) throw unexpected(xhr);
  return answer;
}

export async function requestBlob(path, options = {}) {
  const xhr = await request(path, options);
  return new Blob([xhr.response], { type: xhr.getResponseHeader("Content-Type") });
}

/** The route needs no key, and gives its status with a 503 too. */
export async function healthStatus() {
  const xhr = await exchange("health", {});
  const status = jsonOf(xhr)?.status;
  if (typeof status !== "string") throw unexpected(xhr);
  return status;
}

/** The body of a request for a job. `files` holds a list for each upload field. */
export function multipart({ settings, files }) {
  const body = new FormData();
  const withLineBreaks = {}; // a form would turn each into CR LF, which is another prompt, so they go as JSON
  for (const [name, value] of Object.entries(settings)) {
    if (typeof value !== "string") body.append(name, JSON.stringify(value));
    else if (/[\r\n]/.test(value)) withLineBreaks[name] = value;
    else body.append(name, value);
  }
  if (Object.keys(withLineBreaks).length) body.append("extra_body", JSON.stringify(withLineBreaks));
  for (const [name, list] of Object.entries(files)) {
    for (const file of list) body.append(name, file);
  }
  return body;
}
