"""One queue for all the replicas of a model: it gives each job to a free one, and tries it again if that one dies."""

import collections
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from ...families.base import ProgressCallback, RequestFailed
from ...logs import log
from ..job import Job
from ..results import Cancelled, MachineLost, Result
from .base import Workers

MAX_ATTEMPTS = 2
STATES = ("ok", "restarting", "stalled", "down")  # of a replica, the best first
_POLL_SECONDS = 0.25
_FIRST_BACKOFF_SECONDS, _LONGEST_BACKOFF_SECONDS = 1.0, 60.0
_STARTS_BEFORE_GIVING_UP = 3
_SIGNAL_SECONDS = 0.5  # a service manager sends SIGTERM to every process, and a rank may end before its caller hears


class QueueClosed(RuntimeError):
    def __init__(self) -> None:
        super().__init__("seqpar stopped before this job was done")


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


class Replica:
    """What the queue knows about one `Workers`."""

    def __init__(self, workers: Workers) -> None:
        self.workers = workers
        self.finishing = ThreadPoolExecutor(1)  # it waits for each job's file
        self.is_starting = False
        self.has_started = workers.alive
        self.failed_starts = 0
        self.start_error: Exception | None = None

    @property
    def state(self) -> str:
        if self.failed_starts or not self.workers.is_placed:
            return "down"
        if self.is_starting or not self.workers.alive:
            return "restarting"
        return "ok" if self.workers.is_responsive() else "stalled"


class ReplicaQueue:
    """Each replica has a thread, which keeps its ranks running and takes the oldest job whenever they are free."""

    def __init__(self, replicas: Sequence[Workers]) -> None:
        self._replicas = [Replica(workers) for workers in replicas]
        self._waiting: collections.deque[QueueEntry] = collections.deque()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self.running = 0
        self._threads = [threading.Thread(target=self._work, args=(x,), daemon=True) for x in self._replicas]
        for thread in self._threads:
            thread.start()

    def __len__(self) -> int:
        return len(self._waiting)

    @property
    def states(self) -> list[str]:
        return ["down" if self._closed.is_set() else replica.state for replica in self._replicas]

    def wait_until_started(self, count: int) -> None:
        """Wait until so many replicas have loaded the model. If any fails to before then, its error is raised."""
        with self._changed:
            while sum(replica.has_started for replica in self._replicas) < count:
                for replica in self._replicas:
                    if replica.start_error is not None:
                        raise replica.start_error
                self._changed.wait(_POLL_SECONDS)

    def check_replicas(self) -> None:
        """For a caller that should not wait for ever: raise the cause if no replica can be started any more."""
        if all(replica.failed_starts >= _STARTS_BEFORE_GIVING_UP for replica in self._replicas):
            raise self._replicas[0].start_error or QueueClosed()

    def add(self, entries: Sequence[QueueEntry]) -> None:
        with self._changed:
            if self._closed.is_set():
                raise QueueClosed
            self._waiting.extend(entries)
            self._changed.notify_all()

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
            self._changed.notify_all()
        for replica in self._replicas:
            replica.workers.close()
        for replica, thread in zip(self._replicas, self._threads):
            thread.join()
            replica.finishing.shutdown()
        with self._changed:
            waiting = self._waiting
            self._waiting = collections.deque()
        for entry in waiting:
            entry.outcome.set_exception(QueueClosed())

    def _may_start(self) -> bool:
        """Whether anything but a free replica is needed for the next job."""
        return True

    def _must_wait(self, entry: QueueEntry, error: Exception) -> bool:
        """Whether an attempt has failed for a cause that will pass, and that `_may_start` now waits for."""
        return False

    def _restarting(self) -> None:
        log.warning("seqpar: the ranks' processes have exited; starting them again")

    def _end(self, entry: QueueEntry, outcome: Result | Exception) -> None:
        if isinstance(outcome, Result):
            entry.outcome.set_result(outcome)
        else:
            entry.outcome.set_exception(outcome)

    def _work(self, replica: Replica) -> None:
        while not self._closed.is_set():
            if not replica.workers.alive:
                self._start(replica)
                continue
            with self._changed:
                if not (self._waiting and replica.state == "ok" and self._may_start()):
                    self._changed.wait(_POLL_SECONDS)
                    continue
                entry = self._waiting.popleft()
                self.running += 1
            self._attempt(replica, entry)
            del entry  # so that its uploads are freed while the queue is idle

    def _attempt(self, replica: Replica, entry: QueueEntry) -> None:
        try:
            job = entry.make_job()
        except Exception as error:
            return self._settle(entry, None if self._must_wait(entry, error) else error)
        entry.count_attempt(+1)
        entry.progress(0, job.size.steps)
        try:
            saving = replica.workers.start(job, entry.progress, entry.cancel_requested)
        except Exception as error:
            return self._settle(entry, self._outcome_of(entry, error))
        replica.finishing.submit(self._finish, entry, saving)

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
        never_began = isinstance(error, MachineLost) and not error.had_begun
        if never_began or self._must_wait(entry, error) or (not is_own_fault and self._closed.wait(_SIGNAL_SECONDS)):
            entry.count_attempt(-1)
        elif is_own_fault or entry.attempts >= MAX_ATTEMPTS:
            return error
        else:
            log.warning("seqpar: %s was cut short, and will be tried once more: %s", entry.name, error)
        return None

    def _settle(self, entry: QueueEntry, outcome: Result | Exception | None) -> None:
        """End the job, or with None put it back at the head of the queue."""
        with self._changed:
            self.running -= 1
            if outcome is None and not entry.cancel_requested.is_set():
                self._waiting.appendleft(entry)
                self._changed.notify_all()
                return
        self._end(entry, outcome or Cancelled("cancelled while it failed"))

    def _start(self, replica: Replica) -> None:
        if replica.has_started:
            self._restarting()
        replica.is_starting = True
        try:
            replica.workers.ensure_started()
            replica.has_started, replica.failed_starts, replica.start_error = True, 0, None
        except Exception as error:
            seconds = min(_FIRST_BACKOFF_SECONDS * 2 ** min(replica.failed_starts, 16), _LONGEST_BACKOFF_SECONDS)
            replica.start_error = error
            replica.failed_starts += 1
            if not self._closed.wait(min(seconds, 2 * _POLL_SECONDS)):  # a first start's error ends the program
                log.error("seqpar: the ranks did not start, and will be tried again in %g s: %s", seconds, error)
            self._closed.wait(seconds)
        replica.is_starting = False
        with self._changed:
            self._changed.notify_all()
