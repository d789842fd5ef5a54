// Video jobs, which the server keeps.

import { NoAnswer, multipart, requestJson } from "./api.js";
import { rememberFiles } from "./remake.js";

const CHECKING_SECONDS = 120; // before it answers, the server decodes the uploads and may do a dry run
let newestId = ""; // ids sort by age

export const isFinished = (job) => job.status === "completed" || job.status === "failed";

/** Newest first: every job that is not finished, and more than `finishedCount` others if there are so many. */
export async function list(finishedCount) {
  const jobs = [];
  let page = { has_more: true };
  while (page.has_more && jobs.filter(isFinished).length <= finishedCount) {
    page = await requestJson(`v1/videos?limit=100${page.last_id ? `&after=${page.last_id}` : ""}`);
    jobs.push(...page.data);
  }
  if (jobs[0]?.id > newestId) newestId = jobs[0].id;
  return jobs;
}

/** If it throws `NoAnswer`, that error's `isJob` tells whether a job in a later list is the one that was sent. */
export async function create(request, onPercent) {
  const earlierId = newestId;
  const options = { method: "POST", body: multipart(request), patience: CHECKING_SECONDS, onPercent };
  try {
    const job = await requestJson("v1/videos", options);
    if (job.id > newestId) newestId = job.id;
    rememberFiles(job, request.files);
  } catch (error) {
    if (error instanceof NoAnswer) {
      error.isJob = (job) => job.id > earlierId && (job.prompt ?? "") === (request.settings.prompt ?? "");
    }
    throw error;
  }
}

export async function remove(job) {
  const path = `v1/videos/${job.id}`;
  try {
    // One route both cancels and deletes, and the list that is shown may be out of date.
    if (!isFinished(job) && (await requestJson(path)).status === "completed") {
      throw new Error("That job had already finished, so its clip was kept.");
    }
    await requestJson(path, { method: "DELETE" });
  } catch (error) {
    if (error.status !== 404) throw error; // otherwise someone else has removed it
  }
}
