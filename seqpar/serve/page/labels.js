// What the page calls each field of a request.

const LABELS = {
  input_reference: "Image",
  last_image: "Last frame",
  audio: "Sound",
  num_frames: "Frames",
  num_inference_steps: "Steps",
  fps: "Frames per second",
  crf: "Compression (CRF)",
  true_cfg_scale: "True CFG scale",
  loras: "LoRAs",
  pipeline_args: "Pipeline arguments",
};

export function labelOf(field) {
  return LABELS[field] ?? field[0].toUpperCase() + field.slice(1).replaceAll("_", " ");
}

/** Such as "Image: a.png; Mask: b.png", from a record's `inputs`. */
export function describeInputs(inputs) {
  return Object.entries(inputs ?? {})
    .map(([field, names]) => `${labelOf(field)}: ${names.join(", ")}`)
    .join("; ");
}

/** A message of the server's, with the labels of `fields` in place of their names. */
export function withLabels(message, fields) {
  return message.replace(/\w+/g, (word, position) => {
    // Inside a sentence, "image" or "width" is an ordinary word.
    const isName = fields.includes(word) && (position === 0 || word.includes("_"));
    return isName ? labelOf(word) : word;
  });
}
