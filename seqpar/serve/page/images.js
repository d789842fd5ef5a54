// Image jobs, which the page keeps in the form of the server's video records, with a `picture` each.
// An image is made while its request waits, and ending that request cancels it.

import { Refusal, multipart, requestJson } from "./api.js";
import * as store from "./image-store.js";
import { defaultsOf, rememberFiles } from "./remake.js";

const NOT_STORED = "The browser could not store this image, so download it before you leave the page.";
const unstored = new Map(); // by id: the jobs that are under way, have failed, or did not fit in the store
const controllers = new Map(); // by id, for the jobs that are under way
let lastTime = 0;
let previous = Promise.resolve();

/** Ids sort by age, and differ between tabs. */
function newId() {
  lastTime = Math.max(lastTime + 1, Date.now());
  return `image_${lastTime}_${Math.random().toString(16).slice(2)}`;
}

export const isWaiting = () => controllers.size > 0;

/** Newest first. */
export async function list() {
  const own = [...unstored.values()]; // first, so that a job that is being stored is never missed
  const stored = await store.readAll().catch(() => []); // then each result says that it could not be stored
  return [...own, ...stored].sort((a, b) => (a.id < b.id ? 1 : -1));
}

/** Lists the job at once, and resolves when it has ended. It rejects only if the server refuses the request. */
export function create(request, model) {
  const { settings, files } = request;
  const inputs = {};
  for (const [field, chosen] of Object.entries(files)) inputs[field] = chosen.map((file) => file.name);
  const job = { id: newId(), status: "queued", model: model.id, prompt: settings.prompt, settings, inputs };
  job.defaults = defaultsOf(model);
  unstored.set(job.id, job);
  controllers.set(job.id, new AbortController());
  rememberFiles(job, files);
  // One is sent at a time. A browser opens only six connections to a server, and the page's other requests need some.
  const ended = previous.then(() => run(job, request));
  previous = ended.catch(() => {});
  return ended;
}

async function run(job, request) {
  const { signal } = controllers.get(job.id);
  const route = Object.keys(request.files).length ? "edits" : "generations";
  const body = multipart(request);
  body.append("response_format", "b64_json");
  job.status = "in_progress";
  try {
    const { data } = await requestJson(`v1/images/${route}`, { method: "POST", body, signal, patience: null });
    for (const image of data) await keep(job, image, request.files);
    unstored.delete(job.id);
  } catch (error) {
    if (error instanceof Refusal && error.status === 400) {
      unstored.delete(job.id);
      throw error;
    }
    Object.assign(job, { status: "failed", error: { message: error.message } }); // a cancelled job is no longer listed
  } finally {
    controllers.delete(job.id);
  }
}

async function keep(job, { seed, warning, b64_json }, files) {
  const bytes = Uint8Array.from(atob(b64_json), (character) => character.charCodeAt(0));
  const picture = new Blob([bytes], { type: "image/png" });
  const settings = { ...job.settings, seed };
  const result = { ...job, id: newId(), status: "completed", seed, warning, settings, picture };
  rememberFiles(result, files);
  try {
    await store.write(result);
  } catch {
    unstored.set(result.id, { ...result, warning: [warning, NOT_STORED].filter(Boolean).join(" ") });
  }
}

export async function remove(job) {
  controllers.get(job.id)?.abort();
  if (!unstored.delete(job.id)) await store.remove(job);
}
