"""The jobs that wait for the model, and the thread that gives them to it in turn."""

import collections
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..families.base import ProgressCallback
from ..generate.results import Cancelled, Result
from ..generate.workers.spawned import SpawnedWorkers
from .errors import ApiError
from .request_parser import JobDraft

log = logging.getLogger("seqpar")
_POLL_SECONDS = 1.0


class ServerStopped(Exception):
    def __init__(self) -> None:
        super().__init__("the server stopped before this job was done")


@dataclass(eq=False)
class QueueEntry:
    """A job in the queue, with the means to follow it and to cancel it."""

    draft: JobDraft
    progress: ProgressCallback = lambda *_: None  # it is also called with (0, steps) when the job starts
    cancel_requested: threading.Event = field(default_factory=threading.Event)
    outcome: "Future[Result]" = field(default_factory=Future)


class JobQueue:
    """Runs jobs one at a time, in order.

    `state` is "ok", "restarting" or "down". It is down if the ranks failed to start; the next job then tries again.
    """

    def __init__(self, workers: SpawnedWorkers, limit: int) -> None:
        self._workers, self._limit = workers, limit
        self._waiting: collections.deque[QueueEntry] = collections.deque()
        self._changed, self._closed = threading.Condition(), False
        self.state = "ok"
        self._thread = threading.Thread(target=self._work, daemon=True)
        self._thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    def check_room(self, count: int) -> None:
        if self._closed:
            raise ApiError(503, "server_stopping", "the server is stopping")
        if len(self) + count > self._limit:
            raise ApiError(429, "queue_full", f"at most {self._limit} jobs may wait; try again later")

    def add(self, entries: Sequence[QueueEntry]) -> None:
        with self._changed:
            self.check_room(len(entries))
            self._waiting.extend(entries)
            self._changed.notify()

    def cancel(self, entry: QueueEntry) -> None:
        """Cancel a job. A queued job ends at once; a running job ends after its current step."""
        entry.cancel_requested.set()
        with self._changed:
            if entry not in self._waiting:
                return
            self._waiting.remove(entry)
        entry.outcome.set_exception(Cancelled("cancelled while it waited"))

    def close(self) -> None:
        with self._changed:
            self._closed, waiting = True, list(self._waiting)
            self._waiting.clear()
            self._changed.notify()
        self._workers.close()
        self._thread.join()
        for entry in waiting:
            entry.outcome.set_exception(ServerStopped())

    def _work(self) -> None:
        while not self._closed:
            if self.state != "down" and not self._workers.alive:
                self._restart()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed, _POLL_SECONDS)
                if not self._waiting or (self.state == "ok" and not self._workers.alive):
                    continue
                entry = self._waiting.popleft()
            self._run(entry)
            del entry  # so that its upload is freed while the server is idle

    def _run(self, entry: QueueEntry) -> None:
        try:
            entry.progress(0, entry.draft.job_awaiting_image.size.steps)
            self._workers.ensure_started()
            self.state = "ok"
            result = self._workers.run(entry.draft.job(), entry.progress, entry.cancel_requested)
        except Exception as error:
            if not (self._closed or isinstance(error, Cancelled)):
                log.error("seqpar: %s failed: %s", entry.draft.job_awaiting_image.output.stem, error)
            entry.outcome.set_exception(ServerStopped() if self._closed else error)
        else:
            entry.outcome.set_result(result)

    def _restart(self) -> None:
        self.state = "restarting"
        try:
            log.warning("seqpar: the ranks' processes have exited; starting them again")
            self._workers.ensure_started()
            self.state = "ok"
        except Exception as error:
            self.state = "down"
            if not self._closed:
                log.error("seqpar: the ranks did not start: %s", error)
