// "Use these settings": fill the form so that it makes a result again, or say what stands in the way.

import { fillForm, showNote } from "./form.js";
import { labelOf } from "./labels.js";
import { clearError } from "./notices.js";
import { isUpload } from "./uploads.js";

// By job id. The server does not keep uploads, so these are the only ones that the page can put back by itself.
const sentFiles = new Map();

export function rememberFiles(job, files) {
  sentFiles.set(job.id, files);
}

export function useSettings(job, model) {
  const { values, lacking } = settingsFor(job, model);
  const files = sentFiles.get(job.id);
  const needed = files ? {} : (job.inputs ?? {});
  const found = doubts(job, model, lacking);
  clearError();
  showNote(found.length ? `The result may differ: ${found.join("; ")}.` : "");
  fillForm(values, files ?? {}, needed);
}

/** An image's record stores these, since the server does not say which defaults it has applied. */
export function defaultsOf(model) {
  return Object.fromEntries(Object.entries(model.fields).map(([field, schema]) => [field, schema.default]));
}

/** The job's `values` for the fields that the model has, and the labels of what it used and the model is `lacking`. */
function settingsFor(job, model) {
  const { size, seconds, loras, pipeline_args, ...plain } = job.settings ?? {};
  const lacking = Object.keys({ ...plain, ...job.inputs })
    .filter((field) => !(field in model.fields))
    .map(labelOf);

  // The form has no `size` or `seconds`. The record says what they came to, and what the defaults were.
  const [width, height] = (size && size !== "auto" ? size : job.size)?.split("x") ?? [];
  const { prompt, seed, num_frames, fps, num_inference_steps } = job;
  const all = { prompt, seed, num_frames, fps, num_inference_steps, width, height, ...plain };
  const isUsable = ([field, value]) => field in model.fields && value !== undefined && value !== null;
  const values = Object.fromEntries(Object.entries(all).filter(isUsable));

  if (loras) values.loras = [];
  for (const lora of loras ?? []) {
    if (model.loras.includes(lora.name)) values.loras.push(lora);
    else lacking.push(`LoRA ${lora.name}`);
  }
  for (const [name, value] of Object.entries(pipeline_args ?? {})) {
    if (model.pipeline_args.includes(name)) (values.pipeline_args ??= {})[name] = value;
    else lacking.push(name);
  }
  return { values, lacking };
}

function doubts(job, model, lacking) {
  const found = [];
  if (job.model && job.model !== model.id) found.push(`its record names the model ${job.model}, not ${model.id}`);
  if (lacking.length) found.push(`it used ${lacking.join(", ")}, which this server does not offer`);
  if (job.defaults && JSON.stringify(job.defaults) !== JSON.stringify(defaultsOf(model))) {
    found.push("the server's defaults have changed since");
  }
  if (!job.settings) found.push("its record is of an older release, and holds only some of its settings");
  if (!job.inputs && Object.values(model.fields).some(isUpload)) {
    found.push("its record does not say whether it was made from an image or another file");
  }
  if (typeof job.seed === "number" && !Number.isSafeInteger(job.seed)) found.push("this browser has rounded its seed");
  return found;
}
