"""Read the inputs of a batch's jobs only when their turn nears, so that its memory does not grow with its length."""

import threading
from concurrent.futures import Future, ThreadPoolExecutor

from ...options.declarations import Request
from ..job import Job
from ..resolver import Resolver

_JOBS_AHEAD = 1  # a photograph takes 50 MB once it is decoded


class ReadAhead:
    def __init__(self, resolver: Resolver, jobs: list[Job]) -> None:
        self._resolver = resolver
        self._jobs = jobs
        self._reader = ThreadPoolExecutor(1, "seqpar reader")
        self._reading: dict[int, Future[Request | None]] = {}
        self._lock = threading.Lock()

    def job(self, index: int) -> Job:
        """The job with its inputs. The next job's are read while it runs."""
        with self._lock:
            wanted = range(index, min(index + 1 + _JOBS_AHEAD, len(self._jobs)))
            self._reading = {n: self._reading.get(n) or self._start_reading(n) for n in wanted}
            reading = self._reading.pop(index)
        return self._resolver.with_inputs_read(self._jobs[index], reading.result())

    def close(self) -> None:
        self._reader.shutdown(cancel_futures=True)

    def _start_reading(self, index: int) -> "Future[Request | None]":
        return self._reader.submit(self._resolver.read_inputs, self._jobs[index])
