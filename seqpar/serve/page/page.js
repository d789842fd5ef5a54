// The server's page. This module joins the others: it sends the form, and keeps the page in step with the server.

import { healthStatus, requestJson } from "./api.js";
import { hold, isHeld } from "./buttons.js";
import { showJobs } from "./cards.js";
import { byId, setText, sleep } from "./dom.js";
import { buildForm, readForm, showNote, showRequestError } from "./form.js";
import * as images from "./images.js";
import { keyWasAccepted, onKeyEntered } from "./key.js";
import { clearConnectionError, clearError, showError, showFailedPoll, showHealth } from "./notices.js";
import { useSettings } from "./remake.js";
import * as videos from "./videos.js";

const POLL_MS = 700;
const PAGE_SIZE = 12;
const SENT = "The job was sent.";
const UNANSWERED = "No answer came. Once the server is back, this line will say whether it has the job.";

let model = null;
let finishedCount = PAGE_SIZE;
let lastListAsked = 0;
let lastListShown = 0;
let isSending = false;
let isUnansweredJob = null; // if the last job that was sent got no answer, the test that finds it in a list

const jobSource = () => (model.makes === "video" ? videos : images);
const showSent = (text) => setText(byId("sent"), text);

async function generate() {
  clearError();
  showSent("");
  isUnansweredJob = null;
  isSending = true;
  try {
    const request = await readForm();
    showSent("Sending…");
    if (model.makes === "video") await videos.create(request, (percent) => showSent(`Sending… ${percent}%`));
    else images.create(request, model).catch(showLateRefusal).then(refreshAfterAction);
    showSent(SENT);
  } catch (error) {
    isUnansweredJob = error.isJob;
    showSent(isUnansweredJob ? UNANSWERED : "");
    showRequestError(error);
  }
  isSending = false;
  refreshAfterAction();
}

function showLateRefusal(error) {
  showSent("");
  showRequestError(error);
}

/** It is asked again at every poll, since a server that was hung may yet accept the job. */
function reportUnansweredJob(jobs) {
  if (jobs.some(isUnansweredJob)) {
    isUnansweredJob = null;
    showSent(SENT);
  } else {
    showSent("The job has not reached the queue. Press Generate to send it again.");
  }
}

async function remove(job) {
  if (videos.isFinished(job) && !confirm("Delete this result?")) return;
  clearError();
  await jobSource().remove(job).catch(showError);
  await refreshAfterAction();
}

async function refreshLists() {
  const own = ++lastListAsked;
  const jobs = await jobSource().list(finishedCount);
  if (own < lastListShown) return; // a later answer has overtaken it
  lastListShown = own;
  const queued = jobs.filter((job) => !videos.isFinished(job)).reverse();
  const finished = jobs.filter(videos.isFinished);
  showJobs(queued, finished.slice(0, finishedCount), { remove, reuse: (job) => useSettings(job, model) });
  byId("more").hidden = finished.length <= finishedCount;
  if (isUnansweredJob) reportUnansweredJob(jobs);
}

/** If it fails, so does the next poll, which says why. */
function refreshAfterAction() {
  return refreshLists().catch(() => {});
}

/** The server may have been started again with another model, or with other defaults. */
function useModel({ created, ...card }) {
  if (JSON.stringify(card) === JSON.stringify(model)) return;
  if (model) showNote("The server's model or its defaults have changed, so the form has kept only the prompt.");
  model = card;
  byId("model").textContent = model.id;
  buildForm(model);
}

async function poll() {
  try {
    const status = await healthStatus();
    useModel((await requestJson("v1/models")).data[0]);
    keyWasAccepted();
    await refreshLists();
    showHealth(status);
    clearConnectionError();
  } catch (error) {
    if (error.status === 401) showHealth("ok"); // the key's form says what is wrong
    else showFailedPoll(error);
  }
}

onKeyEntered(poll);
byId("request").onsubmit = (event) => {
  event.preventDefault();
  if (!isHeld(byId("generate"))) hold(byId("generate"), generate());
};
byId("more").onclick = () => {
  finishedCount += PAGE_SIZE;
  refreshAfterAction();
};
window.onbeforeunload = (event) => {
  if (isSending || images.isWaiting()) event.preventDefault(); // leaving would lose the job, so the browser asks first
};

for (;;) {
  if (!document.hidden || !model) await poll();
  await sleep(POLL_MS);
}
