"""Replicas on an existing Ray cluster. Ray places each as an actor, and says when its machine has gone."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import os
import pkgutil
import signal
import socket
import threading
import time
import urllib.parse
from pathlib import Path
from typing import Any, TypeVar

import ray
from ray.exceptions import GetTimeoutError, RayError

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import LoadConfig, ProgressCallback, RequestFailed
from ...logs import log
from ...options.declarations import LoadOptions, Request
from ...options.option_set import OptionSet
from ...options.spelling import OptionError, spell
from .. import settings
from ..job import Job
from ..results import NO_ROOM, MachineLost, NoRoom, Result
from ..saving import latents
from ..writer import Writing
from .base import Workers

S = TypeVar("S", bound=OptionSet)
_POLL_SECONDS = 0.1
_NEWS_SECONDS = 0.25
_CONNECT_SECONDS = 10
_SILENCE_SECONDS = 5  # after which a replica counts as stalled, although Ray has not yet given its machine up
_PATIENCE_SECONDS = 30  # after which the log says that a replica has no machine
_ACTOR_THREADS = 6  # for `run`, two of `collect`, `steps`, `news` and `close`
_ACTOR = f"{__package__}.ray_actor:ReplicaActor"  # by name, since that module imports the one that imports this


class Cluster:
    """The connection to Ray, and what each replica asks of it."""

    def __init__(self, options: LoadOptions, config: LoadConfig) -> None:
        self._owns_connection = not ray.is_initialized()
        if self._owns_connection:
            _connect(str(options.ray_address))
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        device = options.device or ("cuda" if any(node.get("GPU") for node in nodes) else "cpu")
        resource = "GPU" if device == "cuda" else "CPU"
        self.resources = {"num_gpus" if device == "cuda" else "num_cpus": config.ranks}
        self.capacity = sum(int(node.get(resource, 0)) // config.ranks for node in nodes)
        if not self.capacity:
            self.close()
            most = max(int(node.get(resource, 0)) for node in nodes)
            raise OptionError(
                "ray_address",
                f": a replica needs {config.ranks} {resource}s within one machine, and that cluster's largest has "
                f"{most}; raise {spell('dp_size')}, or lower {spell('num_gpus')}",
            )
        own: dict[str, Any] = {"num_gpus": config.ranks, "dp_size": 1, "ray_address": None, "device": device}
        self.options = dataclasses.replace(
            with_absolute_paths(options), revision=config.checkpoint.source.commit, **own
        )
        self.fingerprints = settings.fingerprints_of(config)

    def close(self) -> None:
        if self._owns_connection:
            ray.shutdown()


def _connect(address: str) -> None:
    """Ray itself would try an address that does not answer for minutes, and would take over SIGTERM."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        if address != "auto":
            parts = urllib.parse.urlsplit(address if "://" in address else f"//{address}")
            if not (parts.hostname and parts.port):
                raise ValueError("it must be HOST:PORT, or auto")
            socket.create_connection((parts.hostname, parts.port), _CONNECT_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError) as error:
        raise OptionError("ray_address", f"{address!r} cannot be reached: {error}") from None
    finally:
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, handler)


def with_absolute_paths(options: S) -> S:
    """Weights are looked for under the same path on each machine, where the working directory is another."""

    def absolute(value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(map(absolute, value))
        return os.path.abspath(value) if isinstance(value, str) and os.path.exists(value) else value

    paths = (name for name, option in options.options().items() if option.is_path)
    return dataclasses.replace(options, **{name: absolute(getattr(options, name)) for name in paths})


class RayWorkers(Workers):
    """`close` may be called from any thread."""

    def __init__(self, cluster: Cluster, stall_timeout: float) -> None:
        super().__init__()
        self._cluster = cluster
        self._stall_timeout = stall_timeout
        self._actor: Any = None
        self._loads = 0  # the actor's count when its ranks were last seen to start, or 0 while they are not running
        self._last_heard = 0.0
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._listeners: list[threading.Thread] = []

    @property
    def alive(self) -> bool:
        return self._loads > 0

    def is_responsive(self) -> bool:
        return time.monotonic() - self._last_heard < _SILENCE_SECONDS

    def ensure_started(self) -> None:
        if self.alive:
            return
        actor = self._actor or self._place()
        # The ranks place their weights for a request like the first, and warm up with one.
        sample = self._jobs[0].request
        left_out = ("pipeline_args", "num_frames") if sample.video_path else ("pipeline_args",)
        sampling = (name for name, option in Request.options().items() if option.server_default)
        defaults = Request(**{name: getattr(sample, name) for name in sampling if name not in left_out})
        arguments = self._cluster.options, defaults, self._cluster.fingerprints, self.config.spelling
        loaded = self._get(actor, actor.load.remote(*arguments, self._stall_timeout))
        if hasattr(loaded, "error"):
            self._give_up(actor)  # so that Ray may choose another machine
            raise loaded.error
        self.loading_timings, self._loads = loaded

    def _place(self) -> Any:
        """Wait until Ray has a machine for this replica, which may be one that joins the cluster later."""
        options = {"scheduling_strategy": "SPREAD", "max_concurrency": _ACTOR_THREADS, **self._cluster.resources}
        with self._lock:
            if self._closed.is_set():
                raise UsageError("this model has been closed")
            self.is_placed = False
            actor = self._actor = ray.remote(pkgutil.resolve_name(_ACTOR)).options(**options).remote()
        placing = actor.machine.remote()
        with contextlib.suppress(GetTimeoutError):
            self._get(actor, placing, _PATIENCE_SECONDS)
            self.is_placed = True
        if not self.is_placed:
            log.warning("seqpar: a replica waits for a machine of the Ray cluster that has room for it")
        log.info("seqpar: a replica is placed on the Ray node %s", self._get(actor, placing))
        self.is_placed = True
        self._listeners = [each for each in self._listeners if each.is_alive()]
        self._listeners.append(threading.Thread(target=self._listen, args=(actor,), daemon=True))
        self._listeners[-1].start()
        return actor

    def _listen(self, actor: Any) -> None:
        """Pass on the replica's log, and keep its state current, until it has gone."""
        with contextlib.suppress(MachineLost):
            while not self._closed.wait(_NEWS_SECONDS):
                self._take_news(actor)

    def _take_news(self, actor: Any) -> None:
        news = self._get(actor, actor.news.remote())
        for record in news.records:
            if log.isEnabledFor(record.levelno):
                log.handle(record)
        if news.is_responsive:
            self._last_heard = time.monotonic()
        if not news.alive and news.loads == self._loads:
            self._loads = 0

    def _get(self, actor: Any, answer: Any, timeout: float | None = None) -> Any:
        """The actor's answer. It waits in short turns, so that `close` and Ctrl-C are heard."""
        start = time.monotonic()
        while True:
            try:
                return ray.get(answer, timeout=_POLL_SECONDS)
            except GetTimeoutError:
                if timeout is not None and time.monotonic() - start > timeout:
                    raise
                if self._actor is not actor:
                    raise MachineLost("its replica has been stopped") from None
            except RayError as error:
                self._give_up(actor)
                if isinstance(error, ray.exceptions.RayTaskError) or getattr(error, "actor_init_failed", False):
                    raise MachineLost(f"its replica on Ray failed: {error}") from None
                raise MachineLost(f"its machine has left the Ray cluster ({type(error).__name__})") from None

    def _give_up(self, actor: Any) -> None:
        with self._lock:
            if self._actor is not actor:
                return
            self._actor, self._loads = None, 0
        ray.kill(actor)

    def _run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        actor, token, request = self._actor, job.output.token, job.request
        if actor is None:
            raise MachineLost("its machine has left the Ray cluster", had_begun=False)
        given = Path(request.from_latents).read_bytes() if request.from_latents else None
        running = actor.run.remote(dataclasses.replace(job, request=with_absolute_paths(request)), given)
        reported = 0
        is_done = had_begun = False
        try:
            while not is_done:
                is_done = bool(ray.wait([running], timeout=_POLL_SECONDS)[0])
                asking = running if is_done else actor.steps.remote(token, cancel is not None and cancel.is_set())
                steps = self._checked(job, self._get(actor, asking))
                had_begun = True
                for step in steps[reported:]:
                    progress(*step)
                reported = max(reported, len(steps))
        except MachineLost as error:
            raise MachineLost(str(error), had_begun) from None
        writing.finish_elsewhere(functools.partial(self._save, job, actor, actor.collect.remote(token)))

    def _checked(self, job: Job, answer: Any) -> Any:
        """The answer, unless it is a failure. That is raised, once any latents that came with it have been saved."""
        if not hasattr(answer, "error"):
            return answer
        if not answer.alive:
            self._loads = 0
        if answer.latents is not None:
            job.output.save_recovery_latents(answer.latents, settings.origin(self.config, job))
        raise answer.error

    def _save(self, job: Job, actor: Any, collecting: Any) -> Result:
        result, contents, stored = self._checked(job, self._get(actor, collecting))
        files = {ending: functools.partial(_write, each) for ending, each in contents.items()}
        origin = dataclasses.replace(settings.origin(self.config, job), stored=stored)
        try:
            paths = job.output.publish(files, origin)
        except OSError as error:
            message = f"{job.output.folder} cannot be written to: {error.strerror}"
            for folder in job.output.fallback_folders:
                with contextlib.suppress(OSError):
                    kept = dataclasses.replace(job.output, folder=folder, overwrites=False).publish(files, origin)
                    raise RequestFailed(f"{message}; the result is at {kept[0]}") from None
            size = sum(len(x) if isinstance(x, bytes) else sum(map(len, x.values())) for x in contents.values())
            raise (NoRoom(message, size) if error.errno in NO_ROOM else RequestFailed(message)) from None
        job.output.remove_recovery_latents()
        paths = [path for path in paths if not path.name.endswith(latents.ENDING)]
        for path in paths:
            log.info("seqpar: saved %s", path)
        return dataclasses.replace(result, path=paths[0], paths=tuple(paths))

    def _free_the_model(self) -> None:
        with self._lock:
            self._closed.set()
        if (actor := self._actor) is not None:
            concurrent.futures.wait(self._writer.unsaved, _CONNECT_SECONDS)  # finished results are fetched first
            with contextlib.suppress(launch.JobFailed, GetTimeoutError):
                self._get(actor, actor.close.remote(), _CONNECT_SECONDS if self.is_placed else 0)
            self._give_up(actor)
        for listener in self._listeners:
            listener.join()


def _write(contents: bytes | dict[str, bytes], path: Path) -> None:
    if isinstance(contents, bytes):
        path.write_bytes(contents)
        return
    path.mkdir()
    for name, data in contents.items():
        (path / name).write_bytes(data)
