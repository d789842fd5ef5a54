"""`seqpar.Generator`. The packages of the `video` extra are imported only when one is constructed."""

import contextlib
import dataclasses
import os
import threading
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from .. import launch, logs
from ..extras import refuse_windows, require_extra
from ..families.base import ProgressCallback
from ..options.declarations import LoadOptions, Request
from ..options.spelling import KEYWORDS


class Generator:
    """A model that stays loaded. It starts its own ranks, or joins torchrun's, where every rank makes the same calls.

    The keywords are `seqpar generate`'s flags, with underscores. A request's options become defaults for every request.
    Progress is logged at INFO to the "seqpar" logger, so setting that logger's level to WARNING silences it.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_windows("seqpar.Generator")
        require_extra("video")
        from .workers.in_process import InProcessWorkers
        from .workers.spawned import SpawnedWorkers

        logs.show_on_console()
        self._lock = threading.RLock()
        self._closed = self._running = False
        kind = InProcessWorkers if launch.already_started() else SpawnedWorkers
        with KEYWORDS.active(), _cpu_as_default_device():
            of_requests = Request.options().keys() - LoadOptions.options().keys()
            defaults = Request().updated({name: options.pop(name) for name in list(options) if name in of_requests})
            self._workers = kind(LoadOptions().updated({"model_path": model_path} | options), defaults)
            try:
                self._workers.ensure_started()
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
        and the next call starts the ranks again. Calls from several threads take turns.
        """
        if not (progress is None or callable(progress)) or not (cancel is None or hasattr(cancel, "is_set")):
            raise UsageError("progress must be a function, and cancel a threading.Event")

        def after_step(done: int, steps: int) -> None:
            if progress is not None and done > 0:
                progress(done, steps)

        with self._lock, KEYWORDS.active(), _cpu_as_default_device():
            if self._closed or self._running:
                raise UsageError("this Generator is closed" if self._closed else "generate was called from `progress`")
            jobs = self._workers.resolve({"prompt": prompt} | request)
            jobs = [dataclasses.replace(job, returns_frames=return_frames) for job in jobs]
            self._running = True
            try:
                started = [self._workers.start(job, after_step, cancel or threading.Event()) for job in jobs]
                results = list(map(self._workers.result, started))
            finally:
                self._running = False
                self._workers.wait_for_files()
        if results[0].mismatch is not None:
            raise UsageError(f"{results[0].mismatch}, and is saved in {results[0].path.parent}")
        wants_list = request.get("num_outputs_per_prompt") or self._workers.defaults.num_outputs_per_prompt
        return results if wants_list else results[0]

    def close(self) -> None:
        """Free the model, and end the ranks if this Generator started them."""
        self._closed = True
        self._workers.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cpu_as_default_device() -> contextlib.AbstractContextManager[Any]:
    """Offloaded weights and the noise belong on the host, even after the program's `torch.set_default_device`."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
