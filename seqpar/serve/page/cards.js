// The two lists of jobs. A card stays in place between polls, so that it keeps the focus and its clip keeps playing.

import { hold } from "./buttons.js";
import { byId, fromTemplate, setText } from "./dom.js";
import { inFormWords } from "./form.js";
import { describeInputs } from "./labels.js";
import { showClip, showPicture } from "./media.js";

const removals = new WeakMap(); // for a card with media, the AbortController that frees them

/** `actions` has `remove(job)` and `reuse(job)`. */
export function showJobs(queued, finished, actions) {
  showList(byId("finished"), finished, (job) => finishedCard(job, actions));
  const hasMoved = showList(byId("queue"), queued, (job) => cardFrom("queued-job", job, actions));
  queued.forEach((job, index) => showProgress(byId("queue").children[index], job));
  if (hasMoved) {
    // Another job's Cancel may now be under a pointer that is about to click.
    for (const button of byId("queue").querySelectorAll("button")) hold(button);
  }
}

/** Returns whether a card has gone, so that others have moved. */
function showList(list, jobs, makeCard) {
  const wanted = new Set(jobs.map((job) => job.id));
  const gone = [...list.children].filter((card) => !wanted.has(card.dataset.id));
  gone.forEach(removeCard);
  const present = new Set([...list.children].map((card) => card.dataset.id));
  jobs.forEach((job, index) => {
    if (!present.has(job.id)) list.insertBefore(makeCard(job), list.children[index] ?? null);
  });
  return gone.length > 0;
}

function removeCard(card) {
  if (card.contains(document.activeElement)) {
    // The focus stays nearby, on something that Enter does not act on.
    const neighbour = card.nextElementSibling ?? card.previousElementSibling ?? card.closest("section");
    neighbour.focus({ preventScroll: true });
  }
  removals.get(card)?.abort();
  card.remove();
}

function cardFrom(template, job, actions) {
  const card = fromTemplate(template);
  card.dataset.id = job.id;
  card.querySelector(".prompt").textContent = job.prompt ?? "";
  card.querySelector(".inputs").textContent = describeInputs(job.inputs);
  const remove = card.querySelector(".remove");
  remove.onclick = () => hold(remove, actions.remove(job));
  return card;
}

function showProgress(card, job) {
  const isWaiting = job.status === "queued";
  const percent = isWaiting ? 0 : job.progress; // an image's is not known
  if (percent === undefined) card.querySelector("progress").removeAttribute("value");
  else card.querySelector("progress").value = percent;
  const running = percent === undefined ? "running" : `${percent}%`;
  setText(card.querySelector(".status"), isWaiting ? "waiting" : running);
}

function finishedCard(job, actions) {
  const card = cardFrom("finished-job", job, actions);
  const length = job.seconds && `${Number(job.seconds).toFixed(1)} s`;
  const seed = job.seed !== undefined && `seed ${job.seed}`;
  card.querySelector(".details").textContent = [job.size, length, seed].filter(Boolean).join(" · ");
  card.querySelector(".error").textContent = inFormWords(job.error?.message ?? job.warning ?? "");
  card.querySelector(".reuse").onclick = () => actions.reuse(job);
  card.querySelector(".download").hidden = job.status !== "completed";
  if (job.status === "completed") {
    removals.set(card, new AbortController());
    const showMedia = job.picture ? showPicture : showClip;
    showMedia(card, job, removals.get(card).signal);
  }
  return card;
}
