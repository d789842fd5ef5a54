"""The jobs that wait for the model, and the thread that gives them to it in turn."""

import collections
import logging
import threading
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field

from ..generate.results import Cancelled, Progress, Result
from ..generate.workers.spawned import OnOwnRanks
from .errors import ApiError
from .request_parser import Order

log = logging.getLogger("seqpar")
_WATCH_SECONDS = 1.0


class Stopped(Exception):
    def __init__(self) -> None:
        super().__init__("the server stopped before this job was done")


@dataclass(eq=False)
class Task:
    order: Order
    progress: Progress = lambda *_: None  # told (0, steps) too, as the job starts
    cancel: threading.Event = field(default_factory=threading.Event)
    outcome: "Future[Result]" = field(default_factory=Future)


class Line:
    """`state` is "ok", "restarting", or "down" once the ranks have failed to start; the next job then tries again."""

    def __init__(self, model: OnOwnRanks, limit: int) -> None:
        self._model, self._limit = model, limit
        self._waiting: collections.deque[Task] = collections.deque()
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
            raise ApiError(429, "queue_full", f"the queue holds at most {self._limit} jobs; try again later")

    def add(self, tasks: Sequence[Task]) -> None:
        with self._changed:
            self.check_room(len(tasks))
            self._waiting.extend(tasks)
            self._changed.notify()

    def cancel(self, task: Task) -> None:
        """One that waits ends now, and one that runs after its step."""
        task.cancel.set()
        with self._changed:
            if task not in self._waiting:
                return
            self._waiting.remove(task)
        task.outcome.set_exception(Cancelled("cancelled while it waited"))

    def close(self) -> None:
        with self._changed:
            self._closed, waiting = True, list(self._waiting)
            self._waiting.clear()
            self._changed.notify()
        self._model.close()
        self._thread.join()
        for task in waiting:
            task.outcome.set_exception(Stopped())

    def _work(self) -> None:
        while not self._closed:
            if self.state != "down" and not self._model.alive:
                self._restart()
            with self._changed:
                self._changed.wait_for(lambda: self._waiting or self._closed, _WATCH_SECONDS)
                if not self._waiting or (self.state == "ok" and not self._model.alive):
                    continue
                task = self._waiting.popleft()
            self._run(task)
            del task  # and its upload, while the server is idle

    def _run(self, task: Task) -> None:
        try:
            task.progress(0, task.order.waiting.extent.steps)
            self._model.start()
            self.state = "ok"
            result = self._model.run(task.order.job(), task.progress, task.cancel)
        except Exception as error:
            if not (self._closed or isinstance(error, Cancelled)):
                log.error("seqpar: %s failed: %s", task.order.waiting.output.stem, error)
            task.outcome.set_exception(Stopped() if self._closed else error)
        else:
            task.outcome.set_result(result)

    def _restart(self) -> None:
        self.state = "restarting"
        try:
            log.warning("seqpar: the ranks have ended; starting them again")
            self._model.start()
            self.state = "ok"
        except Exception as error:
            self.state = "down"
            if not self._closed:
                log.error("seqpar: the ranks did not start: %s", error)
