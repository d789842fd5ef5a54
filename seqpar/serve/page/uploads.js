// The place in the form for the files of one upload field.

import { element, fromTemplate } from "./dom.js";
import { labelOf } from "./labels.js";
import { clearError, showError } from "./notices.js";

const IMAGES = "image/png,image/jpeg,image/webp";
const ACCEPTED = { video: "video/*", audio: "audio/*,video/*", mask: `${IMAGES},video/*` };

export const isUpload = (schema) => (schema.items ?? schema).format === "binary";

export class UploadZone {
  element = fromTemplate("upload");
  input = this.element.querySelector("input");
  files = [];
  #needed = []; // the names of the files that a result was made from, if the user has to supply them
  #label;
  #most;

  constructor(name, schema) {
    this.#label = labelOf(name);
    this.#most = schema.type === "array" ? (schema.maxItems ?? Infinity) : 1;
    const multiple = this.#most > 1;
    const invitation = multiple ? "drop files here, or choose them, in order" : "drop a file here, or choose one";
    this.element.querySelector("span").textContent = `${this.#label}: ${invitation}`;
    Object.assign(this.input, { name, multiple, accept: ACCEPTED[name] ?? IMAGES, title: schema.description ?? "" });
    this.input.onchange = () => this.#add([...this.input.files]);
    this.element.querySelector("button").onclick = () => {
      this.set([], this.files.length ? this.#needed : []);
      clearError();
      this.input.focus();
    };
    this.element.ondragover = () => this.element.classList.add("over");
    this.element.ondragleave = () => this.element.classList.remove("over");
    this.element.ondrop = (event) => {
      this.element.classList.remove("over");
      this.#add([...event.dataTransfer.files]);
    };
    this.set([]);
  }

  set(files, needed = []) {
    this.files = files;
    this.#needed = needed;
    const chosen = new DataTransfer();
    for (const file of files) chosen.items.add(file);
    this.input.files = chosen.files;
    this.input.removeAttribute("aria-invalid");
    this.#showPreviews();

    const hasNeeded = JSON.stringify(files.map((file) => file.name)) === JSON.stringify(needed);
    const note = `To make the same result, choose ${needed.join(", then ")}.`;
    this.element.querySelector(".note").textContent = needed.length && !hasNeeded ? note : "";
    const button = this.element.querySelector("button");
    button.textContent = files.length ? "Remove" : "Go without";
    button.hidden = !files.length && !needed.length;
  }

  /** Why the request cannot be sent with these files, or null if it can. */
  async problem() {
    if (this.#needed.length && !this.files.length) {
      return `${this.#label}: these settings need ${this.#needed.join(", ")}. Choose it, or press “Go without”.`;
    }
    for (const file of this.files) {
      try {
        await file.slice(0, 1).arrayBuffer(); // otherwise the upload would fail as if the server were down
      } catch {
        return `${this.#label}: ${file.name} has changed or cannot be read. Choose it again.`;
      }
    }
    return null;
  }

  #add(added) {
    const files = this.#most === 1 && added.length ? added : [...this.files, ...added];
    const fits = files.length <= this.#most;
    const most = this.#most === 1 ? "one file" : `at most ${this.#most} files`;
    if (fits) clearError();
    else showError(new Error(`${this.#label} takes ${most} with this model, not ${files.length}.`));
    this.set(fits ? files : this.files, this.#needed);
  }

  #showPreviews() {
    const previews = this.element.querySelector(".previews");
    for (const image of previews.querySelectorAll("img")) URL.revokeObjectURL(image.src);
    previews.replaceChildren();
    for (const file of this.files) {
      const figure = element("figure");
      if (file.type.startsWith("image/")) figure.append(element("img", { alt: "", src: URL.createObjectURL(file) }));
      if (this.files.length > 1) figure.append(element("figcaption", {}, file.name));
      previews.append(figure);
    }
  }
}

// By default the browser opens a dropped file in place of the page, even one that just misses a zone.
for (const type of ["dragover", "drop"]) {
  window.addEventListener(type, (event) => {
    if (event.dataTransfer.types.includes("Files")) event.preventDefault();
  });
}
