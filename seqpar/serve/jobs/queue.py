"""The jobs that wait for the model, and the thread that gives them to it in turn and keeps its ranks running."""

import collections
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ...families.base import ProgressCallback, RequestFailed
from ...generate.job import Job
from ...generate.results import Cancelled, Result
from ...generate.workers.spawned import SpawnedWorkers
from ..errors import ApiError
from .folder import JobFolder
from .metrics import Metrics

log = logging.getLogger("seqpar")
MAX_ATTEMPTS = 2
_POLL_SECONDS = 0.25
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 1.0, 60.0
_SIGNAL_SECONDS = 0.5  # a service manager sends SIGTERM to every process, and a rank may end before the server hears


class ServerStopped(Exception):
    def __init__(self) -> None:
        super().__init__("the server stopped before this job was done")


@dataclass(eq=False)
class QueueEntry:
    """A job in the queue, with the means to follow it and to cancel it."""

    name: str  # for the log
    make_job: Callable[[], Job]  # it is made anew for each attempt, so that its decoded inputs do not wait in memory
    progress: ProgressCallback = lambda *_: None  # it is also called with (0, steps) when the job starts
    save_attempts: Callable[[int], object] = lambda _: None  # called whenever `attempts` changes
    attempts: int = 0
    cancel_requested: threading.Event = field(default_factory=threading.Event)
    outcome: "Future[Result]" = field(default_factory=Future)

    def count_attempt(self, change: int) -> None:
        self.attempts += change
        self.save_attempts(self.attempts)


class JobQueue:
    """Runs jobs in order, each while the file of the one before is finished.

    Jobs wait while the ranks are down or the folder is full.
    """

    def __init__(self, workers: SpawnedWorkers, folder: JobFolder, limit: int) -> None:
        self._workers = workers
        self._folder = folder
        self.limit = limit
        self.metrics = Metrics()
        self._waiting: collections.deque[QueueEntry] = collections.deque()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._is_starting = False
        self._failed_starts = 0
        self.metrics.queued.set_function(lambda: len(self))
        self.metrics.healthy.set_function(lambda: self.state == "ok")
        self._finishing = ThreadPoolExecutor(1)  # it waits for each job's file
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def state(self) -> str:
        """It is "ok" only if a job could run now."""
        if self._failed_starts or self._closed.is_set():
            return "down"
        if self._is_starting or not self._workers.alive:
            return "restarting"
        return (
            "stalled" if not self._workers.is_responsive else "ok" if self._folder.problem is None else "storage_full"
        )

    def check_room(self, count: int) -> None:
        if self._closed.is_set():
            raise ApiError(503, "server_stopping", "the server is stopping")
        if count > self.limit:
            raise ApiError(400, "limit_exceeded", f"n is over the limit of {self.limit} jobs that may wait", "n")
        if len(self) + count > self.limit:
            raise ApiError(429, "queue_full", f"at most {self.limit} jobs may wait; try again later")

    def add(self, entries: Sequence[QueueEntry], were_accepted: bool = False) -> None:
        """Jobs that `were_accepted` before a restart are queued whatever the limit."""
        with self._changed:
            self.check_room(0 if were_accepted else len(entries))
            self._waiting.extend(entries)
            self._changed.notify()

    def cancel(self, entry: QueueEntry) -> None:
        """Cancel a job. A queued job ends at once; a running job ends after its current step."""
        entry.cancel_requested.set()
        with self._changed:
            if entry not in self._waiting:
                return
            self._waiting.remove(entry)
        self._end(entry, Cancelled("cancelled while it waited"))

    def close(self) -> None:
        with self._changed:
            self._closed.set()
            self._changed.notify()
        self._workers.close()
        self._thread.join()
        self._finishing.shutdown()
        with self._changed:
            waiting = self._waiting
            self._waiting = collections.deque()
        for entry in waiting:
            entry.outcome.set_exception(ServerStopped())

    def _work(self) -> None:
        while not self._closed.is_set():
            if not self._workers.alive:
                self._restart()
                continue
            with self._changed:
                if not (self._waiting and self.state == "ok"):
                    self._changed.wait(_POLL_SECONDS)
                    continue
                entry = self._waiting.popleft()
            self.metrics.running.inc()
            self._attempt(entry)
            del entry  # so that its uploads are freed while the server is idle

    def _attempt(self, entry: QueueEntry) -> None:
        try:
            job = entry.make_job()
        except Exception as error:
            return self._settle(entry, error if self._folder.check() else None)
        entry.count_attempt(+1)
        entry.progress(0, job.size.steps)
        try:
            saving = self._workers.start(job, entry.progress, entry.cancel_requested)
        except Exception as error:
            return self._settle(entry, self._outcome_of(entry, error))
        self._finishing.submit(self._finish, entry, saving)

    def _finish(self, entry: QueueEntry, saving: "Future[Result]") -> None:
        try:
            outcome: Result | Exception | None = saving.result()
        except Exception as error:
            outcome = self._outcome_of(entry, error)
        self._settle(entry, outcome)

    def _outcome_of(self, entry: QueueEntry, error: Exception) -> Exception | None:
        """Of an attempt that has failed. Returns None if the job is to run again."""
        if isinstance(error, Cancelled):
            return error
        is_own_fault = isinstance(error, RequestFailed)
        if entry.cancel_requested.is_set():
            return Cancelled("cancelled while it failed")
        if not self._folder.check() or (not is_own_fault and self._closed.wait(_SIGNAL_SECONDS)):
            entry.count_attempt(-1)
        elif is_own_fault or entry.attempts >= MAX_ATTEMPTS:
            return error
        else:
            log.warning("seqpar: %s was cut short, and will be tried once more: %s", entry.name, error)
        return None

    def _settle(self, entry: QueueEntry, outcome: Result | Exception | None) -> None:
        """End the job, or with None put it back at the head of the queue."""
        self.metrics.running.dec()
        if outcome is not None:
            return self._end(entry, outcome)
        with self._changed:
            self._waiting.appendleft(entry)
            self._changed.notify()

    def _end(self, entry: QueueEntry, outcome: Result | Exception) -> None:
        if isinstance(outcome, Result):
            self.metrics.jobs.labels("completed").inc()
            for stage, seconds in outcome.timings.items():
                self.metrics.stage_seconds.labels(stage).observe(seconds)
            entry.outcome.set_result(outcome)
            return
        self.metrics.jobs.labels("cancelled" if isinstance(outcome, Cancelled) else "failed").inc()
        if not isinstance(outcome, Cancelled):
            log.error("seqpar: %s failed: %s", entry.name, outcome)
        entry.outcome.set_exception(outcome)

    def _restart(self) -> None:
        log.warning("seqpar: the ranks' processes have exited; starting them again")
        self.metrics.restarts.inc()
        self._is_starting = True
        try:
            self._workers.ensure_started()
            self._failed_starts = 0
        except Exception as error:
            seconds = min(_FIRST_BACKOFF_SECONDS * 2 ** min(self._failed_starts, 16), _LONGEST_BACKOFF_SECONDS)
            self._failed_starts += 1
            if not self._closed.is_set():
                log.error("seqpar: the ranks did not start, and will be tried again in %g s: %s", seconds, error)
            self._closed.wait(seconds)
        self._is_starting = False
