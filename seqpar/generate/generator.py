"""`seqpar.Generator`. The packages of the `video` extra are imported only when one is constructed."""

import contextlib
import os
import threading
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from .. import launch
from ..extras import require_extra
from ..families.base import ProgressCallback
from ..options.declarations import LoadOptions, Request
from ..options.spelling import KEYWORDS
from .results import Result


class Generator:
    """A model that stays loaded. It starts its own ranks, or joins torchrun's, where every rank makes the same calls.

    The keywords are `seqpar generate`'s flags, with underscores. A request's options become defaults for every request.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        require_extra("video")
        from .workers.spawned import SpawnedWorkers
        from .workers.torchrun import TorchrunWorkers

        self._lock, self._closed, self._running = threading.RLock(), False, False
        workers = TorchrunWorkers if launch.already_started() else SpawnedWorkers
        with KEYWORDS.active(), _cpu_as_default_device():
            defaults = Request().updated({name: options.pop(name) for name in Request.options() if name in options})
            self._workers = workers(LoadOptions().updated({"model_path": model_path} | options), defaults)

    def generate(
        self,
        prompt: str | None = None,
        *,
        progress: ProgressCallback | None = None,
        cancel: threading.Event | None = None,
        **request: Any,
    ) -> Result:
        """Make one video or image. Calls from several threads take turns.

        progress: called after each step with the number of steps done and their total.
        cancel: once it is set, the request ends between two steps with `seqpar.Cancelled`.
        A bad request raises ValueError before any rank starts on it. If a rank fails, RuntimeError gives the cause,
        and the next call starts the ranks again.
        """
        if not (progress is None or callable(progress)) or not (cancel is None or hasattr(cancel, "is_set")):
            raise UsageError("progress must be a function, and cancel a threading.Event")
        with self._lock, KEYWORDS.active(), _cpu_as_default_device():
            if self._closed or self._running:
                raise UsageError("this Generator is closed" if self._closed else "generate was called from `progress`")
            job = self._workers.resolve({"prompt": prompt} | request)
            self._running = True
            try:
                return self._workers.run(job, progress or (lambda *_: None), cancel or threading.Event())
            finally:
                self._running = False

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
