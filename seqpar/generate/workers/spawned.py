"""A model on ranks that seqpar starts itself, and starts again if they fail or freeze."""

import functools
import threading

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import LoadConfig, ProgressCallback
from ..job import Job
from ..writer import Writing
from .base import Workers
from .processes import WorkerProcesses


class SpawnedWorkers(Workers):
    """`close` may be called from any thread."""

    def __init__(self, config: LoadConfig, replica: int, stall_timeout: float) -> None:
        """The ranks' processes start at once, and import their libraries until they are given the model.

        Ranks that show no sign of life for `stall_timeout` seconds are killed.
        """
        super().__init__()
        variables = launch.replica_environment(replica, config.replicas, config.ranks, config.device)
        self._spawn = functools.partial(WorkerProcesses, config.ranks, config.device, stall_timeout, variables)
        self._lock = threading.Lock()
        self._closed = False
        self._processes = self._spawn()
        self._has_started = False

    @property
    def alive(self) -> bool:
        return self._has_started and self._processes.alive

    def is_responsive(self) -> bool:
        return self._processes.is_responsive

    def ensure_started(self) -> None:
        with self._lock:
            if self._closed:
                raise UsageError("this model has been closed")
            if self.alive:
                return
            if not self._processes.alive:
                self._processes.stop()
                self._processes = self._spawn()
            self._has_started = True
        self.loading_timings = self._processes.load(self.config, self._jobs_to_load_for)

    def _free_the_model(self) -> None:
        with self._lock:
            self._closed = True
        self._processes.stop()

    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        self._processes.run(job, progress, cancel, writing)
