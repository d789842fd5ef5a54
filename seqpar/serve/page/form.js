// The form for a request, built from the model's card.

import { byId, element } from "./dom.js";
import { labelOf, withLabels } from "./labels.js";
import { showError } from "./notices.js";
import { UploadZone, isUpload } from "./uploads.js";

/** The form cannot be sent as it is. */
class Invalid extends Error {
  constructor(message, control) {
    super(message);
    this.control = control;
  }
}

const promptBox = byId("prompt");
let fields = [];
let zones = new Map(); // by upload field
// Each is {control, label, placeholder, field, entry}. `entry` names the LoRA or the pipeline's argument that it sets.
let settings = [];
// The values that `fillForm` was given, each sent as it is until its control is edited. A control cannot hold them all:
// an empty text, a carriage return, an empty list of LoRAs, or their order.
let filled = {};

/** The prompt is kept, and everything else starts afresh. */
export function buildForm(model) {
  fields = [...Object.keys(model.fields), "loras", "pipeline_args"];
  zones = new Map();
  settings = [];
  filled = {};
  byId("settings").replaceChildren();
  for (const [field, schema] of Object.entries(model.fields)) {
    if (isUpload(schema)) zones.set(field, new UploadZone(field, schema));
    else if (field === "prompt") settings.push({ control: promptBox, label: "Prompt", placeholder: "", field });
    else addSetting(labelOf(field), schema, field);
  }
  for (const name of model.loras) addSetting(`LoRA ${name}: scale`, { type: "number", default: "off" }, "loras", name);
  for (const name of model.pipeline_args) addSetting(name, {}, "pipeline_args", name);
  byId("uploads").replaceChildren(...[...zones.values()].map((zone) => zone.element));
  byId("prompt-label").hidden = !model.fields.prompt;

  const known = model.known_prompts.map((prompt) => new Option(prompt));
  byId("known").replaceChildren(element("option", { value: "", disabled: true }, "none of these"), ...known);
  byId("known-label").hidden = !known.length;
  promptBox.value ||= model.known_prompts[0] ?? "";
  followPrompt();
}

function addSetting(label, schema, field, entry) {
  const placeholder = String(schema.default ?? (field === "seed" ? "random" : "default"));
  const isPrompt = field.endsWith("prompt");
  let control = isPrompt ? element("textarea", { rows: 2, placeholder }) : element("input", { placeholder });
  if (schema.enum) {
    const unset = new Option(schema.default ? `default (${schema.default})` : "default", "");
    control = element("select", {}, unset, ...schema.enum.map((choice) => new Option(choice)));
  } else if (schema.type === "integer" || schema.type === "number") {
    Object.assign(control, { type: "number", step: schema.type === "integer" ? 1 : "any" });
  }
  Object.assign(control, { name: entry ? `${field}:${entry}` : field, title: schema.description ?? "" });
  settings.push({ control, label, placeholder, field, entry });
  byId("settings").append(element("label", { className: isPrompt ? "wide" : "" }, label, control));
}

/** Makes the list of known prompts show the one in the box, if it has it. */
function followPrompt() {
  byId("known").value = promptBox.value;
  if (byId("known").selectedIndex < 0) byId("known").value = "";
}

export function showNote(text) {
  byId("form-note").textContent = text;
}

/** Replaces all that the form holds. `needed` has, by upload field, the names of files that the user must choose. */
export function fillForm(values, files, needed) {
  filled = { ...values };
  for (const setting of settings) show(setting, values[setting.field]);
  for (const [field, zone] of zones) zone.set(files[field] ?? [], needed[field]);
  followPrompt();
  byId("settings-box").open = true;
  byId("request").querySelector("#prompt-label:not([hidden]) textarea, input")?.focus();
}

function show({ control, placeholder, field, entry }, value) {
  control.placeholder = value === "" ? "empty" : placeholder;
  control.removeAttribute("aria-invalid");
  if (field === "loras") {
    const lora = value?.find(({ name }) => name === entry);
    control.value = lora ? (lora.scale ?? 1) : "";
  } else if (field === "pipeline_args") {
    control.value = JSON.stringify(value?.[entry]) ?? "";
  } else {
    control.value = value ?? "";
  }
}

function onEdit(control) {
  const setting = settings.find((each) => each.control === control);
  if (!setting) return;
  delete filled[setting.field];
  control.placeholder = setting.placeholder;
  control.removeAttribute("aria-invalid");
  if (control === promptBox) showNote("");
  followPrompt();
}

function useDefaults() {
  for (const setting of settings.filter(({ field }) => field !== "prompt")) {
    delete filled[setting.field];
    show(setting, undefined);
  }
  showNote("");
}

/** {settings, files}, as the routes take them. An empty control leaves its field to the server's default. */
export async function readForm() {
  const values = {};
  for (const { control, label, field, entry } of settings) {
    control.removeAttribute("aria-invalid");
    if (field in filled) values[field] = filled[field];
    else if (!control.validity.valid) throw new Invalid(`${label}: ${control.validationMessage}`, control);
    else if (control.value === "") continue;
    else if (field === "loras") (values.loras ??= []).push({ name: entry, scale: Number(control.value) });
    else if (field === "pipeline_args") (values.pipeline_args ??= {})[entry] = jsonOrText(control.value);
    else values[field] = control.value;
  }
  const files = {};
  for (const [field, zone] of zones) {
    const problem = await zone.problem();
    if (problem) throw new Invalid(problem, zone.input);
    if (zone.files.length) files[field] = zone.files;
  }
  return { settings: values, files };
}

function jsonOrText(text) {
  try {
    return JSON.parse(text);
  } catch {
    return text;
  }
}

/** A message of the server's, in the words of the form's labels. */
export function inFormWords(message) {
  return withLabels(message, fields);
}

/** Shows why a request was not made, and goes to the control at fault if the error names one. */
export function showRequestError(error) {
  showError(error, error instanceof Invalid ? error.message : inFormWords(error.message));
  const field = error.param === "size" ? "width" : error.param;
  const control = error.control ?? zones.get(field)?.input ?? settings.find((each) => each.field === field)?.control;
  if (!control) return;
  if (byId("settings-box").contains(control)) byId("settings-box").open = true;
  control.setAttribute("aria-invalid", "true");
  control.focus();
}

byId("request").oninput = (event) => onEdit(event.target);
byId("request").onkeydown = (event) => {
  if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
  event.preventDefault();
  byId("request").requestSubmit();
};
byId("known").onchange = () => {
  promptBox.value = byId("known").value;
  onEdit(promptBox);
};
byId("clear-settings").onclick = useDefaults;
