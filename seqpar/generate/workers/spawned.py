"""A loaded model on ranks that seqpar starts itself, and starts again if they fail."""

import threading

from seqpar_kernels.errors import UsageError

from ...families.base import ProgressCallback
from ...options.declarations import LoadOptions, Request
from ..coordinator import Coordinator
from ..job import Job
from ..results import Cancelled, Result
from .base import Workers, cleaning_up_on_failure
from .processes import WorkerProcesses


class SpawnedWorkers(Workers):
    """`close` may be called from any thread."""

    def __init__(self, options: LoadOptions, defaults: Request, stall_timeout: float | None = None) -> None:
        """Ranks that show no sign of life for `stall_timeout` seconds are killed. `ensure_started` starts the ranks."""
        super().__init__(options, defaults, Coordinator())
        self._stall_timeout = stall_timeout
        self._lock, self._closed = threading.Lock(), False
        self._processes: WorkerProcesses | None = None

    @property
    def alive(self) -> bool:
        return (processes := self._processes) is not None and processes.alive

    @property
    def is_responsive(self) -> bool:
        return (processes := self._processes) is not None and processes.is_responsive

    def ensure_started(self) -> WorkerProcesses:
        """The running processes. If they have ended, new ones are started, and this waits for them to load."""
        with self._lock:
            if self._closed:
                raise UsageError("this model has been closed")
            if self._processes is not None:
                if self._processes.alive:
                    return self._processes
                self._processes.stop()
            self._processes = processes = WorkerProcesses(self._model.config, self._model.jobs, self._stall_timeout)
        processes.wait_until_loaded()
        return processes

    def run(self, job: Job, progress: ProgressCallback, cancel: threading.Event) -> Result:
        processes = self.ensure_started()
        if cancel.is_set():
            raise Cancelled("cancelled before the first step")
        with cleaning_up_on_failure(job):
            return processes.run(job, progress, cancel)

    def close(self) -> None:
        with self._lock:
            self._closed, processes, self._processes = True, self._processes, None
        if processes is not None:
            processes.stop()
