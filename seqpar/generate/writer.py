"""Encode and save results on a thread of the caller's process, so that no rank waits for a file.

A video's frames are encoded as they are decoded, and the ranks start the next job while its file is finished.
"""

import concurrent.futures
import contextlib
import dataclasses
import time
from collections.abc import Callable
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
from .results import NO_ROOM, Made, NoRoom, Result
from .saving import latents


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

    def finish_elsewhere(self, save: Callable[[], Result]) -> None:
        """The ranks have finished the job on another machine, and `save` fetches and saves its files."""
        self.saved = self._writer.thread.submit(save)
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
        output, request = self._job.output, self._job.request
        has_latents = self._made is None or self._made.latents is not None  # frames that come early have latents
        write_latents = self._write_latents if request.save_latents and has_latents else None
        paths = output.write(media, request, settings.origin(self._config, self._job), write_latents)
        output.remove_recovery_latents()
        return paths

    def _write_latents(self, path: Path) -> None:
        assert self._made is not None and self._made.latents is not None
        path.write_bytes(latents.serialised(self._made.latents, self._job.request))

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
        seed = job.request.seed or 0
        paths = [path for path in paths if not path.name.endswith(latents.ENDING)]
        result = Result(
            paths[0], seed, timings, tuple(paths), shape, mismatch, peak_memory_bytes=made.peak_memory_bytes
        )
        return dataclasses.replace(result, frames=_whole(frames), sound=sound) if job.returns_frames else result

    def _rescue(self, media: Media, error: Exception) -> RequestFailed:
        """Keep the work wherever there is room. The error holds no traceback, which would keep the frames alive."""
        output, made = self._job.output, self._made
        assert made is not None
        is_the_folders_fault = isinstance(error, OSError)
        message = f"{output.folder} cannot be written to: {getattr(error, 'strerror', '')}"
        message = message if is_the_folders_fault else launch.describe_error(error)
        needed = 0
        with contextlib.suppress(Exception):  # the first error is the one to report
            origin = settings.origin(self._config, self._job)
            data = b"" if made.latents is None else latents.serialised(made.latents, self._job.request)
            if self._config.family.decodes_latents and data:  # they are far smaller than the frames
                output.save_recovery_latents(data, origin)
            elif path := output.write_to_fallback(media, self._job.request, origin):
                message += f"; the result is at {path}"
            if (advice := output.clean_up_after_failure()) is not None:
                message += f"\n{advice}"
            if getattr(error, "errno", None) in NO_ROOM and not output.fallback_folders:  # as on a server
                needed = output.bytes_needed(media, self._job.request) + (0 if advice else len(data))
        return NoRoom(message, needed) if needed else RequestFailed(message)


def _whole(frames: Frames | ArrivingFrames) -> Frames:
    return frames.whole() if isinstance(frames, ArrivingFrames) else frames
