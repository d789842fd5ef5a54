"""One replica on a machine of a Ray cluster. It spawns its ranks as `serve` does, and shares no disk with its caller.

Ray calls its methods on several threads. Errors are returned and not raised, so that they arrive as they are.
"""

import dataclasses
import logging
import logging.handlers
import queue
import shutil
import tempfile
import threading
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import ray

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import RequestFailed
from ...logs import log
from ...options.declarations import LoadOptions, Request
from ...options.spelling import Spelling
from .. import settings
from ..job import Job
from ..results import Cancelled, Result
from ..saving import disk, outputs, records
from .replicas import Replicas

Contents = bytes | dict[str, bytes]
"""Of a file, or of a folder of frames by their names."""


class Loaded(NamedTuple):
    timings: dict[str, float]
    loads: int  # the number of the times that the ranks have been started


class News(NamedTuple):
    records: list[logging.LogRecord]
    loads: int
    alive: bool
    is_responsive: bool


class Failed(NamedTuple):
    error: Exception
    latents: bytes | None = None
    alive: bool = False  # whether the ranks still are


class Saved(NamedTuple):
    result: Result
    files: dict[str, Contents]  # by what follows the stem in their names, with the main one first
    stored: dict[str, Any]  # the settings, with any choices that `--fast` made here


@dataclasses.dataclass
class _Attempt:
    steps: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    cancel: threading.Event = dataclasses.field(default_factory=threading.Event)
    job: Job | None = None
    saving: "Future[Result] | None" = None


class ReplicaActor:
    """A job is named by its output's token. `run` returns when the ranks are free, and `collect` returns its files."""

    def __init__(self) -> None:
        self._replicas: Replicas | None = None
        self._loads = 0
        self._attempts: dict[str, _Attempt] = {}
        self._folder = Path(tempfile.mkdtemp(prefix="seqpar-"))
        self._records: queue.Queue[logging.LogRecord] = queue.Queue()
        log.addHandler(logging.handlers.QueueHandler(self._records))
        log.setLevel(logging.INFO)
        log.propagate = False

    def machine(self) -> str:
        return str(ray.util.get_node_ip_address())

    def load(
        self,
        options: LoadOptions,
        defaults: Request,
        expected: dict[str, str],
        spelling: Spelling,
        stall_timeout: float,
    ) -> Loaded | Failed:
        """`expected` are the fingerprints of the caller's model, which this machine's must equal."""
        try:
            with spelling.active():
                if self._replicas is None:
                    defaults = dataclasses.replace(defaults, output_path=str(self._folder))
                    replicas = Replicas(options, defaults, stall_timeout=stall_timeout)
                    found = settings.fingerprints_of(replicas.config)
                    if different := [part for part in expected if found.get(part) != expected[part]]:
                        replicas.close()
                        raise UsageError(f"the machines disagree on {', '.join(different)}")
                    self._replicas = replicas
                (workers,) = self._replicas.workers
                workers.ensure_started()
        except Exception as error:
            kind = UsageError if isinstance(error, UsageError) else launch.JobFailed
            return Failed(kind(f"{launch.describe_error(error)} (on the Ray node {self.machine()})"))
        self._loads += 1
        return Loaded(workers.loading_timings, self._loads)

    def news(self) -> News:
        records = [self._records.get() for _ in range(self._records.qsize())]
        records = [x for x in records if str(self._folder) not in x.getMessage()]  # the caller says where it saves
        loads = self._loads  # first, so that it is never newer than the state
        if self._replicas is None:
            return News(records, loads, False, True)
        (workers,) = self._replicas.workers
        return News(records, loads, workers.alive, workers.is_responsive())

    def steps(self, token: str, cancels: bool) -> list[tuple[int, int]]:
        attempt = self._attempts.get(token) or _Attempt()
        if cancels:
            attempt.cancel.set()
        return list(attempt.steps)

    def run(self, job: Job, latents: bytes | None) -> list[tuple[int, int]] | Failed:
        """`latents` are the contents of the file that the job's `from_latents` names. Returns all of its `steps`."""
        assert self._replicas is not None
        token = job.output.token
        attempt = self._attempts[token] = _Attempt()
        try:
            attempt.job = self._adopted(job, latents)
        except (UsageError, OSError) as error:
            return self._failed(token, RequestFailed(str(error)))
        try:
            attempt.saving = self._replicas.workers[0].start(
                attempt.job, lambda done, total: attempt.steps.append((done, total)), attempt.cancel
            )
        except Exception as error:
            return self._failed(token, error)
        return attempt.steps

    def collect(self, token: str) -> Saved | Failed:
        attempt = self._attempts[token]
        assert attempt.job is not None and attempt.saving is not None
        try:
            result = attempt.saving.result()
        except Exception as error:  # this machine's disk may be the cause, so another may do better
            return self._failed(token, launch.JobFailed(str(error)))
        output = attempt.job.output
        record = records.find(result.path)
        assert record is not None
        others = (path for path in sorted(output.folder.glob("[!.]*")) if path not in result.paths)
        files = {path.name.removeprefix(output.stem): _contents(path) for path in (*result.paths, *others)}
        self._forget(token)
        return Saved(result, files, record.origin.stored)

    def close(self) -> None:
        if self._replicas is not None:
            self._replicas.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _adopted(self, job: Job, latents: bytes | None) -> Job:
        assert self._replicas is not None
        folder = self._folder / job.output.token
        folder.mkdir(parents=True, exist_ok=True)
        stem = job.output.stem.lstrip(".") or "result"
        output = outputs.Output(folder, stem, job.output.suffix, True, job.output.token, ())
        job = dataclasses.replace(job, output=output, requests_after=None)
        if latents is not None:
            (path := folder / ".given.safetensors").write_bytes(latents)
            job = dataclasses.replace(job, request=dataclasses.replace(job.request, from_latents=str(path)))
        with self._replicas.config.spelling.active():
            job = self._replicas.resolver.for_this_machine(job)
            if self._replicas.config.memory is not None:
                self._replicas.config.memory.check(job.workload)
        return job

    def _failed(self, token: str, error: Exception) -> Failed:
        assert self._replicas is not None
        job = self._attempts[token].job
        path = None if job is None else job.output.find_recovery_latents()
        latents = None if path is None else path.read_bytes()
        self._forget(token)
        message = str(error) if isinstance(error, Cancelled) else launch.describe_error(error)
        if path is not None:  # its last line says where they are, which is of no use to the caller
            message = message.rpartition("\n")[0]
        kind = next((x for x in (Cancelled, RequestFailed) if isinstance(error, x)), launch.JobFailed)
        return Failed(kind(message), latents, self._replicas.workers[0].alive)

    def _forget(self, token: str) -> None:
        del self._attempts[token]
        shutil.rmtree(self._folder / token, ignore_errors=True)


def _contents(path: Path) -> Contents:
    return {each.name: each.read_bytes() for each in disk.files_of(path)} if path.is_dir() else path.read_bytes()
