"""Encode and save results on a thread of the caller's process, so that no rank waits for a file.

A video's frames are encoded as they are decoded, and the ranks start the next job while its file is finished.
"""

import concurrent.futures
import contextlib
import time
from concurrent.futures import Future
from pathlib import Path

from .. import launch
from ..families.base import LoadConfig, RequestFailed
from ..logs import log
from ..media.arriving import ArrivingFrames, Withdrawn
from ..media.values import Clip, Frames, Media
from ..options import sizes
from ..options.spelling import spell
from . import settings
from .job import Job
from .results import Made, Result
from .saving.resume import digest_of


class Writer:
    """Saves the results of one model's jobs, in the order of the jobs."""

    def __init__(self) -> None:
        self.thread = concurrent.futures.ThreadPoolExecutor(1, "seqpar writer")
        self.unsaved: list[Future[Result]] = []  # of the jobs that the ranks have finished

    def wait(self, leaving: int = 0) -> None:
        """Wait until at most that many finished jobs are still to be saved."""
        unsaved = self.unsaved
        concurrent.futures.wait(unsaved[: max(len(unsaved) - leaving, 0)])
        self.unsaved = [future for future in self.unsaved if not future.done()]


class Writing:
    """The saving of one job. `saved` gets its result, or a `RequestFailed` that says where the work has been kept."""

    def __init__(self, writer: Writer, config: LoadConfig, job: Job) -> None:
        self._writer, self._config, self._job = writer, config, job
        self._frames: ArrivingFrames | None = None
        self._task: Future[None] | None = None
        self._made: Made | None = None
        self._made_at = 0.0
        self.saved: Future[Result] = Future()

    def start(self, shape: tuple[int, int, int, int]) -> None:
        """The frames of a video are about to come. If the decoder has had to start again, so does the file."""
        self.abandon()
        self._frames = ArrivingFrames(shape)
        self._task = self._writer.thread.submit(self._save, Media([Clip(self._frames)]))

    def add(self, frames: Frames) -> None:
        assert self._frames is not None
        self._frames.add(frames)

    def finish(self, made: Made) -> None:
        """The ranks have finished the job, and any frames that came are right."""
        self._made, self._made_at = made, time.perf_counter()
        if made.media is not None:
            self._task = self._writer.thread.submit(self._save, made.media)
        elif self._frames is not None:
            self._frames.end(is_whole=True)
        else:  # only rank 0 is given the result
            return
        self._writer.unsaved.append(self.saved)

    def abandon(self) -> None:
        """Wait until nothing more will be written. A job that the ranks have finished is saved first."""
        if self._frames is not None:
            self._frames.end(is_whole=False)
        if self._task is not None:
            concurrent.futures.wait([self._task])

    def _save(self, media: Media) -> None:
        with self._config.spelling.active(), contextlib.suppress(Withdrawn):
            try:
                self.saved.set_result(self._result(media, self._write(media)))
            except Withdrawn:
                raise
            except Exception as error:
                _whole(media.clips[0].frames)  # the job itself may still fail, and then has its own error
                self.saved.set_exception(self._rescue(media, error))

    def _write(self, media: Media) -> list[Path]:
        output, request, entry = self._job.output, self._job.request, self._job.resume_entry
        text = settings.as_text(self._config, self._job)
        paths = output.write(media, request, text, lambda path: entry and entry.add(digest=digest_of(path)))
        assert self._made is not None
        if request.save_latents and (latents := self._made.latents) is not None:
            log.info("seqpar: saved %s", output.write_tensors({"latents": latents}, paths[0], "latents"))
        output.remove_recovery_latents()
        if entry is not None:
            entry.add(is_done=True)
        return paths

    def _result(self, media: Media, paths: list[Path]) -> Result:
        job, made = self._job, self._made
        assert made is not None
        seconds = time.perf_counter() - self._made_at
        log.info("seqpar: writing: %.2f s", seconds)
        for path in paths:
            log.info("seqpar: saved %s", path)
        timings = {name: value for name, value in made.timings.items() if name != "total"}
        timings |= {"writing": seconds, "total": made.timings["total"] + seconds}
        frames, sound = media.clips[0]
        shape = tuple(frames.shape[:3])
        mismatch = None
        if not job.request.from_latents and (unmet := sizes.unmet(job.request, shape)) is not None:
            mismatch = f"{spell(*unmet)} was not made: {paths[0].name} is {sizes.describe(shape)}"
        returned = (_whole(frames), sound) if job.returns_frames else (None, None)
        seed = job.request.seed or 0
        return Result(paths[0], seed, timings, tuple(paths), shape, mismatch, *returned, made.peak_memory_bytes)

    def _rescue(self, media: Media, error: Exception) -> RequestFailed:
        """Keep the work wherever there is room. The error holds no traceback, which would keep the frames alive."""
        output, made = self._job.output, self._made
        assert made is not None
        is_the_folders_fault = isinstance(error, OSError)
        message = f"{output.folder} cannot be written to: {getattr(error, 'strerror', '')}"
        message = message if is_the_folders_fault else launch.describe_error(error)
        with contextlib.suppress(Exception):  # the first error is the one to report
            if self._config.family.decodes_latents and made.latents is not None:  # they are far smaller than the result
                output.save_recovery_latents(made.latents)
            elif path := output.write_to_fallback(media, self._job.request, settings.as_text(self._config, self._job)):
                message += f"; the result is at {path}"
            if (advice := output.clean_up_after_failure()) is not None:
                message += f"\n{advice}"
        return RequestFailed(message)


def _whole(frames: Frames | ArrivingFrames) -> Frames:
    return frames.whole() if isinstance(frames, ArrivingFrames) else frames
