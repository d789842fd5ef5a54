// The server's page. It uses only the public routes, by relative URLs, and puts no text from the server into HTML.

const POLL_MS = 700;
const PAGE_SIZE = 12;
const UPLOAD_LABELS = {
  input_reference: "Image",
  image: "Image",
  last_image: "Last frame",
  mask: "Mask",
  video: "Video",
  audio: "Sound",
};
const ACCEPTED = { video: "video/*", audio: "audio/*,video/*", mask: "image/*,video/*" };

const byId = (id) => document.getElementById(id);
const form = byId("request");
const cards = new Map(); // from a job's id and its list to its element
const imageJobs = []; // the server keeps no list of images, so the page does, newest first
let key = sessionStorage.getItem("seqpar-key");
let model = null;
let finishedShown = PAGE_SIZE;
let refreshes = 0;

function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

async function api(path, options = {}) {
  const response = await fetch(path, { ...options, headers: key ? { Authorization: `Bearer ${key}` } : {} });
  if (response.status === 401) askForKey();
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `the server answered ${response.status}`);
}

function askForKey() {
  if (!byId("key-form").hidden && !key) return;
  byId("key-error").textContent = key ? "That key was not accepted." : "";
  key = null;
  sessionStorage.removeItem("seqpar-key");
  byId("main").hidden = true;
  byId("key-form").hidden = false;
  byId("key").focus();
}

function showError(error) {
  byId("error").textContent = error.name === "AbortError" ? "" : error.message;
}

// The form

function buildForm() {
  byId("model").textContent = model.id;
  byId("prompt-label").hidden = byId("prompt").disabled = !model.fields.prompt;
  for (const [name, schema] of Object.entries(model.fields)) {
    if (name in UPLOAD_LABELS) byId("uploads").append(dropZone(name, schema));
    else if (name !== "prompt") byId("settings").append(setting(name, schema));
  }
  for (const name of model.loras) {
    byId("settings").append(setting(`lora:${name}`, { type: "number", default: "off" }, `LoRA ${name}: scale`));
  }
  for (const name of model.pipeline_args) byId("settings").append(setting(`argument:${name}`, {}, name));
  if (model.known_prompts.length) {
    byId("known").append(...model.known_prompts.map((prompt) => new Option(prompt)));
    byId("known-label").hidden = false;
    byId("prompt").value = model.known_prompts[0];
  }
}

function setting(name, schema, text = name.replaceAll("_", " ")) {
  const placeholder = String(schema.default ?? (name === "seed" ? "random" : "default"));
  let control = element("input", { placeholder });
  if (schema.enum) {
    control = element("select", {}, new Option(placeholder, ""), ...schema.enum.map((choice) => new Option(choice)));
  } else if (schema.type === "integer" || schema.type === "number") {
    Object.assign(control, { type: "number", step: schema.type === "integer" ? 1 : "any" });
  }
  Object.assign(control, { name, title: schema.description ?? "" });
  return element("label", { className: name.endsWith("prompt") ? "wide" : "" }, text, control);
}

function dropZone(name, schema) {
  const accept = ACCEPTED[name] ?? "image/png,image/jpeg,image/webp";
  const input = element("input", { type: "file", name, accept, multiple: schema.type === "array" });
  const preview = element("img", { alt: "", hidden: true });
  const clear = element("button", { type: "button", hidden: true }, "Remove");
  const label = element("label", {}, `${UPLOAD_LABELS[name]}: drop a file here, or choose one`, input);
  const zone = element("div", { className: "drop" }, label, preview, clear);
  const update = () => {
    const [file] = input.files;
    URL.revokeObjectURL(preview.src);
    clear.hidden = !file;
    preview.hidden = !file?.type.startsWith("image/");
    if (!preview.hidden) preview.src = URL.createObjectURL(file);
  };
  input.onchange = update;
  clear.onclick = () => {
    input.value = "";
    update();
    input.focus();
  };
  zone.ondragover = (event) => {
    event.preventDefault();
    zone.classList.add("over");
  };
  zone.ondragleave = () => zone.classList.remove("over");
  zone.ondrop = (event) => {
    event.preventDefault();
    zone.classList.remove("over");
    input.files = event.dataTransfer.files;
    update();
  };
  return zone;
}

/** The form's fields as the routes take them. An empty control leaves its field to the server's default. */
function readForm() {
  const settings = {};
  const uploads = [];
  for (const [name, value] of new FormData(form)) {
    const [kind, rest] = name.split(/:(.*)/s);
    if (value instanceof File) {
      if (value.name) uploads.push([name, value]);
    } else if (value === "") {
      continue;
    } else if (kind === "lora") {
      (settings.loras ??= []).push({ name: rest, scale: Number(value) });
    } else if (kind === "argument") {
      (settings.pipeline_args ??= {})[rest] = jsonOrText(value);
    } else {
      settings[name] = value;
    }
  }
  return { settings, uploads };
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

function useSettings(job) {
  // A record of an earlier release has no `settings`, and a client may have sent `size` or `seconds`.
  const [width, height] = (job.size ?? "").split("x");
  const { prompt, seed, num_frames, fps, num_inference_steps } = job;
  const values = { prompt, seed, num_frames, fps, num_inference_steps, width, height, ...job.settings };
  for (const lora of values.loras ?? []) values[`lora:${lora.name}`] = lora.scale ?? 1;
  for (const [name, value] of Object.entries(values.pipeline_args ?? {})) {
    values[`argument:${name}`] = JSON.stringify(value);
  }
  for (const control of form.elements) {
    if (control.name && control.type !== "file") control.value = values[control.name] ?? "";
  }
  byId("settings-box").open = true;
  byId("prompt").focus();
}

async function submit(event) {
  event.preventDefault();
  const { settings, uploads } = readForm();
  const body = new FormData();
  for (const [name, value] of Object.entries(settings)) {
    body.append(name, typeof value === "string" ? value : JSON.stringify(value));
  }
  for (const [name, file] of uploads) body.append(name, file);
  byId("error").textContent = "";
  if (model.makes === "video") await api("v1/videos", { method: "POST", body });
  else await makeImages(settings, body, uploads.length ? "edits" : "generations");
  await refresh();
}

/** An image is made while its request waits, and ending that request cancels it. */
async function makeImages(settings, body, route) {
  const controller = new AbortController();
  const waiting = { id: String(performance.now()), prompt: settings.prompt, status: "in_progress", controller };
  imageJobs.unshift(waiting);
  body.append("response_format", "b64_json");
  refresh().catch(showError);
  try {
    const response = await api(`v1/images/${route}`, { method: "POST", body, signal: controller.signal });
    (await response.json()).data.forEach(({ seed, b64_json }, index) => {
      const made = { id: `${waiting.id}-${index}`, status: "completed", picture: `data:image/png;base64,${b64_json}` };
      imageJobs.unshift({ ...waiting, ...made, seed, settings: { ...settings, seed } });
    });
  } finally {
    forgetImageJob(waiting);
  }
}

function forgetImageJob(job) {
  if (imageJobs.includes(job)) imageJobs.splice(imageJobs.indexOf(job), 1);
}

// The lists

const isFinished = (job) => job.status === "completed" || job.status === "failed";

/** Newest first: every job that is not finished, and at least one more finished job than is shown. */
async function listVideos() {
  const jobs = [];
  for (let page = { has_more: true }; page.has_more && jobs.filter(isFinished).length <= finishedShown; ) {
    const response = await api(`v1/videos?limit=100${page.last_id ? `&after=${page.last_id}` : ""}`);
    // A seed can be larger than JavaScript's numbers hold exactly, so its digits are kept as text.
    page = JSON.parse(await response.text(), (name, value, found) => (name === "seed" && found?.source) || value);
    jobs.push(...page.data);
  }
  return jobs;
}

async function refresh() {
  const own = ++refreshes;
  const jobs = model.makes === "video" ? await listVideos() : imageJobs;
  if (own !== refreshes) return; // a later answer may have been shown already
  const finished = jobs.filter(isFinished);
  showList(byId("queue"), jobs.filter((job) => !isFinished(job)).reverse(), queuedCard, updateProgress);
  showList(byId("finished"), finished.slice(0, finishedShown), finishedCard);
  byId("more").hidden = finished.length <= finishedShown;
}

/** Cards that are already there stay in place, so that they keep the focus and their videos keep playing. */
function showList(list, jobs, makeCard, updateCard = () => {}) {
  const wanted = new Set(jobs.map((job) => `${list.id} ${job.id}`));
  for (const card of [...list.children].filter((card) => !wanted.has(card.dataset.key))) {
    if (card.contains(document.activeElement)) byId("generate").focus();
    URL.revokeObjectURL(card.querySelector("video")?.src);
    cards.delete(card.dataset.key);
    card.remove();
  }
  jobs.forEach((job, index) => {
    const cardKey = `${list.id} ${job.id}`;
    if (!cards.has(cardKey)) {
      cards.set(cardKey, makeCard(job));
      cards.get(cardKey).dataset.key = cardKey;
      list.insertBefore(cards.get(cardKey), list.children[index] ?? null);
    }
    updateCard(cards.get(cardKey), job);
  });
}

function cardFrom(template, job) {
  const card = byId(template).content.firstElementChild.cloneNode(true);
  card.querySelector(".prompt").textContent = job.prompt ?? "";
  card.querySelector(".remove").onclick = () => remove(job).catch(showError);
  return card;
}

async function remove(job) {
  if (isFinished(job) && !confirm("Delete this result?")) return;
  if (model.makes === "video") await api(`v1/videos/${job.id}`, { method: "DELETE" });
  else job.controller.abort();
  forgetImageJob(job);
  await refresh();
}

function queuedCard(job) {
  return cardFrom("queued-job", job);
}

function updateProgress(card, job) {
  if (job.progress !== undefined) card.querySelector("progress").value = job.progress;
  card.querySelector(".status").textContent = job.status === "queued" ? "waiting" : `${job.progress ?? "…"}%`;
}

function finishedCard(job) {
  const card = cardFrom("finished-job", job);
  const details = [job.size, job.seconds && `${Number(job.seconds).toFixed(1)} s`, `seed ${job.seed}`];
  card.querySelector(".details").textContent = details.filter(Boolean).join(" · ");
  card.querySelector(".error").textContent = job.error?.message ?? job.warning ?? "";
  card.querySelector(".reuse").onclick = () => useSettings(job);
  if (job.status === "completed") {
    showResult(card, job).catch((error) => (card.querySelector(".error").textContent = error.message));
  }
  return card;
}

async function showResult(card, job) {
  let src = job.picture ?? `v1/videos/${job.id}/content`;
  if (key && !job.picture) src = URL.createObjectURL(await (await api(src)).blob()); // a <video> cannot send the key
  const video = { src, controls: true, loop: true, playsInline: true, preload: "metadata", ariaLabel: job.prompt };
  card.querySelector(".media").append(job.picture ? element("img", { src, alt: job.prompt ?? "" }) : element("video", video));
  const download = job.picture ? `image-${job.seed}.png` : `${job.id}.mp4`;
  Object.assign(card.querySelector(".download"), { href: src, download, hidden: false });
}

// Starting, and keeping up to date

async function update() {
  try {
    const { status } = await (await fetch("health")).json();
    byId("health").textContent = status === "ok" ? "" : `The model is not running (${status}). Jobs wait until it is.`;
    if (!byId("key-form").hidden) return;
    if (!model) {
      const [card] = (await (await api("v1/models")).json()).data;
      if (!model && (model = card)) buildForm();
    }
    byId("main").hidden = false;
    await refresh();
  } catch (error) {
    if (byId("key-form").hidden) byId("health").textContent = `The server cannot be reached (${error.message}).`;
  }
}

byId("key-form").onsubmit = async (event) => {
  event.preventDefault();
  key = byId("key").value.trim();
  sessionStorage.setItem("seqpar-key", key);
  byId("key").value = "";
  byId("key-form").hidden = true;
  await update();
  if (key) byId("prompt").focus();
};
form.onsubmit = (event) => submit(event).catch(showError);
byId("prompt").onkeydown = (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey)) form.requestSubmit();
};
byId("known").onchange = () => (byId("prompt").value = byId("known").value);
byId("more").onclick = () => {
  finishedShown += PAGE_SIZE;
  refresh().catch(showError);
};

for (;;) {
  if (!document.hidden || !model) await update();
  await new Promise((resolve) => setTimeout(resolve, POLL_MS));
}
