"""The server's queue: a limit on the jobs that wait, metrics, and waiting for room on the disk."""

import logging
from collections.abc import Sequence

from ...generate.results import Cancelled, NoRoom, Result
from ...generate.workers.base import Workers
from ...generate.workers.queue import STATES, QueueEntry, Replica, ReplicaQueue
from ..errors import ApiError
from .folder import JobFolder
from .metrics import Metrics

log = logging.getLogger("seqpar")


class JobQueue(ReplicaQueue):
    def __init__(self, replicas: Sequence[Workers], folder: JobFolder, limit: int) -> None:
        self._folder = folder
        self.limit = limit
        self.metrics = Metrics()
        super().__init__(replicas)
        self.metrics.queued.set_function(lambda: len(self))
        self.metrics.running.set_function(lambda: self.running)
        self.metrics.healthy.set_function(lambda: self.state == "ok")
        self.metrics.replicas.set_function(lambda: self.states.count("ok"))

    @property
    def state(self) -> str:
        """It is "ok" only if a job could run now."""
        best = min(self.states, key=STATES.index)
        return "storage_full" if best == "ok" and not self._may_start() else best

    @property
    def health(self) -> dict[str, object]:
        health = {"status": self.state, "queued": len(self), "replicas": self.states}
        needed = self._folder.needed_bytes
        return health | ({"needed_bytes": needed} if needed else {})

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
            super().add(entries)

    def _may_start(self) -> bool:
        return self._folder.problem is None

    def _must_wait(self, entry: QueueEntry, error: Exception) -> bool:
        if isinstance(error, NoRoom):
            self._folder.needs[entry] = error.needed_bytes
        if self._folder.check():
            return False
        log.warning("seqpar: %s waits until its result can be saved: %s", entry.name, self._folder.problem)
        return True

    def _attempt(self, replica: Replica, entry: QueueEntry) -> None:
        self._folder.needs.pop(entry, None)  # the room is there, and checking for it again would take it up
        super()._attempt(replica, entry)

    def _restarting(self) -> None:
        super()._restarting()
        self.metrics.restarts.inc()

    def _end(self, entry: QueueEntry, outcome: Result | Exception) -> None:
        self._folder.needs.pop(entry, None)
        if isinstance(outcome, Result):
            self.metrics.jobs.labels("completed").inc()
            for stage, seconds in outcome.timings.items():
                self.metrics.stage_seconds.labels(stage).observe(seconds)
        else:
            self.metrics.jobs.labels("cancelled" if isinstance(outcome, Cancelled) else "failed").inc()
        if not isinstance(outcome, Result | Cancelled):
            log.error("seqpar: %s failed: %s", entry.name, outcome)
        super()._end(entry, outcome)
