"""`seqpar.Generator`. The packages of the `video` extra are imported only when one is constructed."""

import contextlib
import dataclasses
import os
import queue
import threading
from typing import TYPE_CHECKING, Any

import torch

from seqpar_kernels.errors import UsageError

from .. import logs
from ..extras import refuse_windows, require_extra
from ..families.base import ProgressCallback
from ..options.declarations import LoadOptions, Request
from ..options.spelling import KEYWORDS

if TYPE_CHECKING:
    from .job import Job
    from .results import Result

_POLL_SECONDS = 0.05


class Generator:
    """A model that stays loaded. It starts its own ranks, or joins torchrun's, where every rank makes the same calls.

    The keywords are `seqpar generate`'s flags, with underscores. A request's options become defaults for every request.
    Progress is logged at INFO to the "seqpar" logger, so setting that logger's level to WARNING silences it.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_windows("seqpar.Generator")
        require_extra("video")
        from .workers.queue import ReplicaQueue
        from .workers.replicas import Replicas

        logs.show_on_console()
        self._lock = threading.RLock()
        self._closed = False
        self._in_progress = threading.local()  # says whether this thread is inside a caller's `progress`
        self._queue: ReplicaQueue | None = None
        with KEYWORDS.active(), _cpu_as_default_device():
            of_requests = Request.options().keys() - LoadOptions.options().keys()
            defaults = Request().updated({name: options.pop(name) for name in list(options) if name in of_requests})
            self._replicas = Replicas(LoadOptions().updated({"model_path": model_path} | options), defaults)
            try:
                if self._replicas.needs_queue:
                    self._queue = ReplicaQueue(self._replicas.workers)
                    self._queue.wait_until_started(self._replicas.expected)
                else:
                    self._replicas.workers[0].ensure_started()
            except BaseException:
                self.close()
                raise

    def generate(
        self,
        prompt: str | None = None,
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        return_frames: bool = False,
        **request: Any,
    ) -> Any:
        """Make one video or image, and return its `Result`. With `num_outputs_per_prompt`, return a list of them.

        progress: called after each step with the number of steps done and their total.
        cancel: once it is set, the request ends between two steps with `seqpar.Cancelled`.
        return_frames: the result also holds the frames, and any sound, as they were before they were compressed.
        A bad request raises ValueError before any rank starts on it. If a rank fails, RuntimeError gives the cause,
        and the next call starts the ranks again. Calls from several threads take turns, or with `dp_size` go to
        the replicas that are free.
        """
        if not (progress is None or callable(progress)) or not (cancel is None or hasattr(cancel, "is_set")):
            raise UsageError("progress must be a function, and cancel a threading.Event")

        def after_step(done: int, steps: int) -> None:
            if progress is not None and done > 0:
                self._in_progress.is_set = True
                try:
                    progress(done, steps)
                finally:
                    self._in_progress.is_set = False

        if getattr(self._in_progress, "is_set", False):
            raise UsageError("generate was called from `progress`")
        defaults = self._replicas.defaults
        takes_turns = self._lock if self._queue is None else contextlib.nullcontext()
        with takes_turns, KEYWORDS.active(), _cpu_as_default_device():
            if self._closed:
                raise UsageError("this Generator is closed")
            jobs = self._replicas.resolve(lambda: defaults.updated({"prompt": prompt} | request))
            jobs = [dataclasses.replace(job, returns_frames=return_frames) for job in jobs]
            run = self._run_in_turn if self._queue is None else self._run_queued
            results = run(jobs, after_step, cancel or threading.Event())
        if results[0].mismatch is not None:
            raise UsageError(f"{results[0].mismatch}, and is saved in {results[0].path.parent}")
        wants_list = request.get("num_outputs_per_prompt") or defaults.num_outputs_per_prompt
        return results if wants_list else results[0]

    def close(self) -> None:
        """Free the model, and end the ranks if this Generator started them."""
        self._closed = True
        if self._queue is not None:
            self._queue.close()
        self._replicas.close()

    def _run_in_turn(self, jobs: "list[Job]", progress: ProgressCallback, cancel: threading.Event) -> "list[Result]":
        (workers,) = self._replicas.workers
        try:
            started = [workers.start(job, progress, cancel) for job in jobs]
            return list(map(workers.result, started))
        finally:
            workers.wait_for_files()

    def _run_queued(self, jobs: "list[Job]", progress: ProgressCallback, cancel: threading.Event) -> "list[Result]":
        """`progress` is called on the caller's own thread. Whatever ends the wait also cancels the other outputs."""
        from .workers.queue import QueueEntry

        assert self._queue is not None
        steps: queue.SimpleQueue[tuple[int, int]] = queue.SimpleQueue()

        def entry_of(job: "Job") -> QueueEntry:
            entry = QueueEntry(job.output.target.name, lambda: job, lambda done, total: steps.put((done, total)))
            entry.outcome.add_done_callback(lambda _: steps.put((0, 0)))  # which wakes the loop below
            return entry

        entries = list(map(entry_of, jobs))
        self._queue.add(entries)
        try:
            while not (all(entry.outcome.done() for entry in entries) and steps.empty()):
                self._queue.check_replicas()
                for entry in entries if cancel.is_set() else ():
                    self._queue.cancel(entry)
                with contextlib.suppress(queue.Empty):
                    progress(*steps.get(timeout=_POLL_SECONDS))
            return [entry.outcome.result() for entry in entries]
        finally:
            for entry in entries:
                self._queue.cancel(entry)

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cpu_as_default_device() -> contextlib.AbstractContextManager[Any]:
    """Offloaded weights and the noise belong on the host, even after the program's `torch.set_default_device`."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
