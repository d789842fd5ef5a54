// The picture or the clip on a finished job's card. Everything is freed, and no more is fetched, once `signal` aborts.

import { NoAnswer, requestBlob } from "./api.js";
import { hold } from "./buttons.js";
import { element, setText, sleep } from "./dom.js";

const LONGEST_RETRY_MS = 10_000;

function objectUrl(blob, signal) {
  const url = URL.createObjectURL(blob);
  signal.addEventListener("abort", () => URL.revokeObjectURL(url));
  return url;
}

function save(url, name) {
  element("a", { href: url, download: name }).click();
}

export function showPicture(card, job, signal) {
  const src = objectUrl(job.picture, signal);
  card.querySelector(".media").append(element("img", { src, alt: job.prompt ?? "" }));
  card.querySelector(".download").onclick = () => save(src, `image-${job.seed}.png`);
}

/** Tries again for as long as the server does not answer, or the page waits for a key. */
async function fetchWithRetries(path, { signal, onPercent, onRetry }) {
  for (let delay = 1000; ; delay = Math.min(2 * delay, LONGEST_RETRY_MS)) {
    try {
      return objectUrl(await requestBlob(path, { signal, onPercent }), signal);
    } catch (error) {
      if (!(error instanceof NoAnswer || error.status === 401)) throw error;
      onRetry?.();
      await sleep(delay);
    }
  }
}

/** A <video> cannot send the key, so the page fetches the whole clip. It waits for Play or Download to do so. */
export function showClip(card, job, signal) {
  const path = `v1/videos/${job.id}/content`;
  const status = card.querySelector(".status");
  const video = element("video", { loop: true, playsInline: true, ariaLabel: job.prompt });
  const play = element("button", { className: "primary" }, "Play");
  const download = card.querySelector(".download");
  video.style.aspectRatio = job.size?.replace("x", " / ") ?? ""; // so that nothing moves when the poster arrives
  card.querySelector(".media").append(video, play);

  fetchWithRetries(`${path}?variant=thumbnail`, { signal }).then(
    (url) => (video.poster = url),
    () => {}, // the clip may play without it, and Play reports the error if not
  );

  let fetching = null;
  async function withClip(use) {
    fetching ??= fetchWithRetries(path, {
      signal,
      onPercent: (percent) => setText(status, `Fetching the clip: ${percent}%`),
      onRetry: () => setText(status, "The clip did not arrive. The page keeps trying."),
    });
    try {
      setText(status, "Fetching the clip");
      const url = await fetching;
      setText(status, "");
      use(url);
    } catch (error) {
      fetching = null;
      setText(status, `The clip could not be fetched: ${error.message}`);
    }
  }

  function start(url) {
    Object.assign(video, { src: url, controls: true, autoplay: true });
    if (document.activeElement === play) video.focus({ preventScroll: true });
    play.remove();
  }

  video.onerror = () => setText(status, "This browser cannot play the clip. Download it instead.");
  play.onclick = () => hold(play, withClip(start));
  download.onclick = () => hold(download, withClip((url) => save(url, `${job.id}.mp4`)));
}
