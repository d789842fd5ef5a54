// Make a double click, a double tap or a held key count as one press.

import { sleep } from "./dom.js";

const DOUBLE_PRESS_MS = 800;
const holds = new WeakMap(); // for each button, how many calls of `hold` are under way

export const isHeld = (button) => holds.get(button) > 0;

/**
 * The button ignores presses until `work` has ended, and for at least as long as a double click takes.
 * It is not `disabled`, which would take the focus from it.
 */
export async function hold(button, work) {
  holds.set(button, (holds.get(button) ?? 0) + 1);
  button.setAttribute("aria-disabled", "true");
  await Promise.allSettled([work, sleep(DOUBLE_PRESS_MS)]);
  holds.set(button, holds.get(button) - 1);
  if (!isHeld(button)) button.removeAttribute("aria-disabled");
}

function ignoreRepeatedClick(event) {
  const button = event.target.closest("button");
  // `detail` counts the clicks at one place, even if another button has moved there since the first.
  if (button && (isHeld(button) || event.detail > 1)) {
    event.preventDefault();
    event.stopPropagation();
  }
}

function ignoreHeldEnter(event) {
  const typesNewLine = event.target.matches("textarea") && !event.ctrlKey && !event.metaKey;
  if (event.key === "Enter" && event.repeat && !typesNewLine) {
    event.preventDefault();
    event.stopPropagation();
  }
}

document.addEventListener("click", ignoreRepeatedClick, { capture: true });
document.addEventListener("keydown", ignoreHeldEnter, { capture: true });
