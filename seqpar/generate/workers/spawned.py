"""A model on ranks that seqpar starts itself, and starts again if they fail or freeze."""

import threading

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import ProgressCallback
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..job import Job
from ..prepare import Batch
from ..results import Result
from .base import Workers
from .processes import WorkerProcesses

STALL_SECONDS = 600


class SpawnedWorkers(Workers):
    """`close` may be called from any thread."""

    def __init__(
        self, options: LoadOptions, defaults: Request, batch: Batch | None = None, stall_timeout: float = STALL_SECONDS
    ) -> None:
        """Ranks that show no sign of life for `stall_timeout` seconds are killed."""
        self._stall_timeout = stall_timeout
        self._lock = threading.Lock()
        self._closed = False
        # The launcher starts now, so that it imports torch while the model is checked.
        self._processes = WorkerProcesses(launch.world_size(options.num_gpus), stall_timeout)
        self._has_started = False
        try:
            super().__init__(options, defaults, Coordinator(), batch)
        except BaseException:
            self._processes.stop()
            raise

    @property
    def alive(self) -> bool:
        return self._has_started and self._processes.alive

    @property
    def is_responsive(self) -> bool:
        return self._processes.is_responsive

    def ensure_started(self) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("this model has been closed")
            if self.alive:
                return
            if self._has_started or not self._processes.alive:
                self._processes.stop()
                self._processes = WorkerProcesses(self.config.ranks, self._stall_timeout)
            self._has_started = True
        self.loading_timings = self._processes.load(self.config, self._jobs_to_load_for)

    def close(self) -> None:
        with self._lock:
            self._closed = True
        self._processes.stop()

    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None) -> Result:
        return self._processes.run(job, progress, cancel)
