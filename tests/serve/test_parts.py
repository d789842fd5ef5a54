"""What a real server cannot easily be brought to do."""

import contextlib
import errno
import multiprocessing
import os
import signal
import subprocess
import threading
import time
import types
from concurrent.futures import Future
from pathlib import Path

import pytest
from starlette.datastructures import Headers

from seqpar.families.base import RequestFailed
from seqpar.generate.results import Result
from seqpar.generate.workers import watchdog
from seqpar.generate.workers.queue import QueueEntry
from seqpar.serve.access import Access
from seqpar.serve.errors import ApiError, first_line
from seqpar.serve.jobs.folder import JobFolder
from seqpar.serve.jobs.images import ImageJobs
from seqpar.serve.jobs.queue import JobQueue
from seqpar.serve.limits import IMAGE_SECONDS, Limits
from seqpar.serve.request_parser import Allowed, RequestParser
from tests.serve.support import until
from tests.support import wan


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


def test_clients_may_be_allowed_a_switch_with_a_files_name_but_never_a_path():
    checker = types.SimpleNamespace(argument_defaults={"sample_audio": True, "control_image": None}, options=())
    checker.makes_video = False
    workers = types.SimpleNamespace(checker=types.SimpleNamespace(model=checker))
    with pytest.raises(ValueError, match="control_image would let clients name a path"):
        RequestParser(workers, Limits(), Allowed({}, ("control_image",)))
    parser = RequestParser(workers, Limits(), Allowed({}, ("sample_audio",)))
    with pytest.raises(ApiError, match="may set 'sample_audio' only to true, false or a number"):
        parser.image({"pipeline_args": {"sample_audio": ["a.wav"]}}, Path("a.png"))


class Workers:
    """Its ranks fail to start `failing_starts` times. Each job is a list of what its attempts raise or return."""

    is_placed = True

    def is_responsive(self):
        return True

    def __init__(self, failing_starts=0):
        self.alive, self.starts, self.failing_starts = not failing_starts, 0, failing_starts

    def ensure_started(self):
        self.starts += 1
        if self.starts <= self.failing_starts:
            raise RuntimeError("out of memory")
        self.alive = True

    def start(self, job, progress, cancel):
        if isinstance(outcome := job.outcomes.pop(0)(), Future):
            return outcome
        if isinstance(outcome, Exception):
            self.alive = isinstance(outcome, RequestFailed)
            raise outcome
        (saving := Future()).set_result(outcome)
        return saving

    def close(self):
        pass


MADE = Result(Path("x.mp4"), 0, {})


def entry_of(*outcomes):
    job = types.SimpleNamespace(size=types.SimpleNamespace(steps=1), outcomes=list(outcomes))
    return QueueEntry("x", lambda: job)


@pytest.fixture
def folder(tmp_path):
    with contextlib.closing(JobFolder(tmp_path / "jobs")) as opened:
        yield opened


def test_ranks_that_do_not_start_are_tried_again_unasked_and_jobs_wait_for_them(folder, monkeypatch):
    monkeypatch.setattr("seqpar.generate.workers.queue._FIRST_BACKOFF_SECONDS", 0.01)
    with contextlib.closing(JobQueue([workers := Workers(failing_starts=10**6)], folder, limit=2)) as queue:
        until(lambda: workers.starts >= 3)
        queue.add([entry := entry_of(lambda: MADE)])
        assert queue.state == "down"
        workers.failing_starts = 0
        assert entry.outcome.result(60) is MADE and (queue.state, entry.attempts) == ("ok", 1)


def test_a_requests_own_failure_is_neither_tried_again_nor_restarts_the_ranks(folder):
    with contextlib.closing(JobQueue([workers := Workers()], folder, limit=2)) as queue:
        queue.add(entries := [entry_of(lambda: RequestFailed("NaN")), entry_of(lambda: MADE)])
        assert str(entries[0].outcome.exception(60)) == "NaN" and entries[1].outcome.result(60) is MADE
        assert workers.starts == 0


def test_the_next_job_starts_while_a_file_is_written(folder):
    saving, second_started = Future(), threading.Event()
    with contextlib.closing(JobQueue([Workers()], folder, limit=2)) as queue:
        queue.add(entries := [entry_of(lambda: saving), entry_of(lambda: second_started.set() or MADE)])
        is_overlapped = second_started.wait(60) and not entries[0].outcome.done()
        saving.set_result(MADE)
        assert is_overlapped and [entry.outcome.result(60) for entry in entries] == [MADE, MADE]


def test_a_job_that_meets_a_full_disk_waits_for_room_and_loses_no_attempt(folder, monkeypatch):
    def no_space(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk():
        monkeypatch.setattr("tempfile.TemporaryFile", no_space)
        (saving := Future()).set_exception(RequestFailed("it cannot be written"))
        return saving

    with contextlib.closing(JobQueue([Workers()], folder, limit=2)) as queue:
        queue.add([entry := entry_of(fill_the_disk, lambda: MADE)])
        until(lambda: queue.state == "storage_full" and len(queue) == 1)
        monkeypatch.undo()
        assert entry.outcome.result(60) is MADE and (queue.state, entry.attempts) == ("ok", 1)


def test_a_folder_that_is_removed_and_made_again_is_locked_again(folder):
    (folder.path.parent / "other").mkdir()
    (folder.path.parent / "other").replace(folder.path)
    assert folder.check()
    with pytest.raises(ValueError, match="in use by another"):
        JobFolder(folder.path)


@pytest.mark.slow
def test_a_rank_that_waits_for_long_is_not_stalled_and_one_that_is_stopped_is():
    ours, theirs = multiprocessing.Pipe()
    code = "import sys, time, runpy; from multiprocessing.connection import Connection\n"
    code += "runpy.run_path(sys.argv[1])['start_heartbeats'](Connection(int(sys.argv[2]))); time.sleep(600)"
    rank = wan.start("-c", code, watchdog.__file__, theirs.fileno(), pass_fds=[theirs.fileno()], start_new_session=True)
    try:
        assert ours.poll(60)
        watcher = watchdog.Watchdog(rank.pid, ours, timeout=1)
        with pytest.raises(subprocess.TimeoutExpired):
            rank.wait(2.5)
        rank.send_signal(signal.SIGSTOP)
        assert rank.wait(60) == -signal.SIGKILL and "no sign of life" in watcher.stall
    finally:
        rank.kill()


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("/srv/my jobs/out cannot be written to: Input/output error", "out cannot be written to: Input/output error"),
        ("No such file: '/srv/a b/c.png' and /x/y.png", "No such file: 'c.png' and y.png"),
        ("see https://example.org/a/b, 1 / 2, and/or Wan-AI/Wan2.2", None),
    ],
)
def test_a_message_for_a_client_names_no_folder(text, shown):
    assert first_line(RuntimeError(f"{text}\n  File /srv/seqpar/x.py")) == (shown or text)


def test_an_images_url_lasts_its_time_and_a_full_store_refuses_new_ones(folder):
    old, recent = (folder.path / f"image_{digit * 32}.png" for digit in "01")
    for path, age in ((old, IMAGE_SECONDS + 60), (recent, IMAGE_SECONDS - 600)):
        path.touch()
        os.utime(path, (time.time() - age,) * 2)
    parser = types.SimpleNamespace(with_defaults=lambda fields: fields | {"seed": 0}, image=lambda *_: None)
    images = ImageJobs(folder.path, parser, types.SimpleNamespace(check_room=id, add=id), limit=2)
    with pytest.raises(ApiError, match="at most 2 images by URL"):
        images.submit({})
    assert images.submit({"response_format": "b64_json"}) and old.exists()
    images.delete_expired()
    assert images.submit({}) and not old.exists() and images.content(recent.stem) == recent
