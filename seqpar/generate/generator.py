"""`seqpar.Generator`. It imports the `video` extra only once one is made."""

import contextlib
import os
import threading
from typing import Any

import torch

from seqpar_kernels.errors import UsageError

from .. import launch
from . import require_extra
from .results import Progress, Result


class Generator:
    """A model that stays loaded. It starts its own ranks, or joins torchrun's, where every rank makes the same calls.

    The keywords are `seqpar generate`'s flags, with underscores. Those of a request are defaults for every request.
    """

    def __init__(self, model_path: str | os.PathLike[str] | None = None, **options: Any) -> None:
        require_extra("video")
        from ..options.declarations import Request, Setup
        from .workers.spawned import OnJoinedRanks, OnOwnRanks

        defaults = Request().updated({name: options.pop(name) for name in Request.names() if name in options})
        setup = Setup().updated({"model_path": model_path} | options)
        self._busy, self._closed = threading.RLock(), False
        self._running = False
        ranks = OnJoinedRanks if launch.already_started() else OnOwnRanks
        with _cpu_as_default_device():
            self._model: OnJoinedRanks | OnOwnRanks = ranks(setup, defaults)

    def generate(
        self,
        prompt: str | None = None,
        *,
        progress: Progress | None = None,
        cancel: threading.Event | None = None,
        **request: Any,
    ) -> Result:
        """Make one video or image. Calls from several threads take turns.

        progress: called after each step with how many are done, and of how many.
        cancel: once it is set, the request ends between two steps with `seqpar.Cancelled`.
        A bad request raises ValueError before any rank starts on it. If a rank fails, RuntimeError gives the cause,
        and the next call starts the ranks again.
        """
        if not (progress is None or callable(progress)) or not (cancel is None or hasattr(cancel, "is_set")):
            raise UsageError("progress must be a function, and cancel a threading.Event")
        with self._busy, _cpu_as_default_device():
            if self._closed or self._running:
                raise UsageError("this Generator is closed" if self._closed else "generate was called from `progress`")
            job = self._model.resolve({"prompt": prompt} | request)
            self._running = True
            try:
                return self._model.run(job, progress or (lambda *_: None), cancel or threading.Event())
            finally:
                self._running = False

    def close(self) -> None:
        """End the ranks that it started, and free the model."""
        self._closed = True
        self._model.close()

    def __enter__(self) -> "Generator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _cpu_as_default_device() -> contextlib.AbstractContextManager[Any]:
    """Offloaded weights and the noise belong on the host, even after the program's `torch.set_default_device`."""
    return contextlib.nullcontext() if torch.get_default_device().type == "cpu" else torch.device("cpu")
