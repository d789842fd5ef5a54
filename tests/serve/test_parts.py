"""What a real server cannot easily be brought to do."""

import threading
import types

import pytest
from starlette.datastructures import Headers

from seqpar.serve.access import Access
from seqpar.serve.jobs.queue import JobQueue, QueueEntry


@pytest.mark.parametrize(
    ("headers", "admitted"),
    [
        ({"host": "127.0.0.1:30000"}, True),
        ({"host": "[::1]:30000", "origin": "http://localhost:8080"}, True),
        ({"host": "localhost", "origin": "https://page.example"}, False),
        ({"host": "localhost", "origin": "null"}, False),
        ({"host": "page.example:30000"}, False),
        ({"host": "["}, False),
    ],
)
def test_with_no_key_a_page_from_elsewhere_is_refused_unless_that_is_meant(headers, admitted):
    assert (Access().refusal(Headers(headers)) is None) == admitted
    assert Access(allow_unauthenticated=True).refusal(Headers(headers)) is None


class Flaky:
    """Its ranks have ended, and fail to start twice."""

    def __init__(self):
        self.alive, self.starts, self.tried = False, 0, threading.Event()

    def ensure_started(self):
        self.starts += not self.alive
        self.tried.set()
        if self.starts <= 2:
            raise RuntimeError("out of memory")
        self.alive = True

    def run(self, job, progress, cancel):
        return job

    def close(self):
        pass


def test_ranks_that_fail_to_start_fail_one_job_at_a_time_and_never_loop():
    waiting = types.SimpleNamespace(size=types.SimpleNamespace(steps=1), output=types.SimpleNamespace(stem="x"))
    tasks = [QueueEntry(types.SimpleNamespace(job_awaiting_image=waiting, job=lambda: "made")) for _ in range(2)]
    queue = JobQueue(model := Flaky(), limit=2)
    assert model.tried.wait(10)
    queue.add(tasks[:1])
    assert "out of memory" in str(tasks[0].outcome.exception(10)) and (queue.state, model.starts) == ("down", 2)
    queue.add(tasks[1:])
    assert tasks[1].outcome.result(10) == "made" and (queue.state, model.starts) == ("ok", 3)
    queue.close()
