"""A model on ranks that seqpar starts itself, and starts again if they fail or freeze."""

import threading

from seqpar_kernels.errors import UsageError

from ...families.base import LoadConfig, ProgressCallback
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..job import Job
from ..prepare import Batch
from ..writer import Writing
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
        self._processes: WorkerProcesses | None = None
        self._has_started = False
        super().__init__(options, defaults, Coordinator(), batch)

    @property
    def alive(self) -> bool:
        return self._has_started and self._processes is not None and self._processes.alive

    @property
    def is_responsive(self) -> bool:
        return self._processes is not None and self._processes.is_responsive

    def ensure_started(self) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("this model has been closed")
            if self.alive:
                return
            assert self._processes is not None
            if not self._processes.alive:
                self._processes.stop()
                self._processes = WorkerProcesses(self.config.ranks, self.config.device, self._stall_timeout)
            self._has_started = True
        self.loading_timings = self._processes.load(self.config, self._jobs_to_load_for)

    def _free_the_model(self) -> None:
        with self._lock:
            self._closed = True
        if self._processes is not None:
            self._processes.stop()

    def _start_early(self, config: LoadConfig) -> None:
        self._processes = WorkerProcesses(config.ranks, config.device, self._stall_timeout)

    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        assert self._processes is not None
        self._processes.run(job, progress, cancel, writing)
