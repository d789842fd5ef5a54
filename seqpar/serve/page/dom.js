// Finding and making elements. Text from the server or from a user is only ever set as text, never as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties = {}, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export function fromTemplate(id) {
  return byId(id).content.firstElementChild.cloneNode(true);
}

/** Leaves equal text alone, so that a screen reader does not repeat it at every poll. */
export function setText(target, text) {
  if (target.textContent !== text) target.textContent = text;
}

export function sleep(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}
