"""`seqpar.Generator`. The packages of the `video` extra are imported only when one is constructed."""

import contextlib
import dataclasses
import os
import threading
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from .. import launch
from ..extras import refuse_windows, require_extra
from ..families.base import ProgressCallback
from ..options.declarations import LoadOptions, Request
from ..options.spelling import KEYWORDS


class Generator:
    """A model that stays loaded. It starts its own ranks, or joins torchrun's, where every rank makes the same calls.

    The keywords are `seqpar generate`'s flags, with underscores. A request's options become defaults for every request.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        refuse_windows("seqpar.Generator")
        require_extra("video")
        from .workers.spawned import SpawnedWorkers
        from .workers.torchrun import TorchrunWorkers

        self._lock, self._closed, self._running = threading.RLock(), False, False
        workers = TorchrunWorkers if launch.already_started() else SpawnedWorkers
        with KEYWORDS.active(), _cpu_as_default_device():
            of_requests = Request.options().keys() - LoadOptions.options().keys()
            defaults = Request().updated({name: options.pop(name) for name in list(options) if name in of_requests})
            self._workers = workers(LoadOptions().updated({"model_path": model_path} | options), defaults)
            if isinstance(self._workers, SpawnedWorkers):
                self._workers.ensure_started()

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
        with self._lock, KEYWORDS.active(), _cpu_as_default_device():
            if self._closed or self._running:
                raise UsageError("this Generator is closed" if self._closed else "generate was called from `progress`")
            jobs = self._workers.resolve({"prompt": prompt} | request)
            self._running, callbacks = True, (progress or (lambda *_: None), cancel or threading.Event())
            try:
                results = [
                    self._workers.run(dataclasses.replace(x, returns_frames=return_frames), *callbacks) for x in jobs
                ]
            finally:
                self._running = False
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
