"""Start the launcher and its ranks (see `supervisor.py` and `rank.py`), send them jobs, and wait for the results."""

import contextlib
import logging
import multiprocessing
import multiprocessing.connection
import os
import signal
import subprocess
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from ... import launch, supervisor
from ...families.base import LoadConfig, ProgressCallback
from ...logs import log
from ..job import Job
from ..results import Made
from ..writer import Writing
from . import messages
from .watchdog import Watchdog

_POLL_SECONDS = 0.02


class WorkerProcesses:
    """The processes from one start until they end. Any thread may call `stop`; the rest needs one thread at a time."""

    def __init__(self, ranks: int, device: str, stall_timeout: float, variables: Mapping[str, str]) -> None:
        """Start the launcher and the ranks, which import their libraries and then wait for `load`."""
        pipes = [multiprocessing.Pipe() for _ in range(2 + ranks)]
        heartbeats, self._launcher, *self._ranks = (ours for ours, _ in pipes)
        descriptors = [theirs.fileno() for _, theirs in pipes]
        self._process = subprocess.Popen(
            supervisor.launcher_command(f"{__package__}.rank", device, descriptors),
            env=os.environ | launch.import_path() | dict(variables),
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
            start_new_session=True,  # so that Ctrl-C reaches only the caller
        )
        self._finalize = weakref.finalize(self, _terminate, self._process, os.getpid())
        self._stopping = threading.Lock()
        for _, theirs in pipes:
            theirs.close()
        self._watchdog = Watchdog(self._process.pid, heartbeats, stall_timeout)

    @property
    def alive(self) -> bool:
        return self._process.poll() is None and not self._launcher.poll()

    @property
    def is_responsive(self) -> bool:
        return self._watchdog.is_responsive

    def stop(self) -> None:
        with self._stopping:
            self._finalize()

    def load(self, config: LoadConfig, jobs: list[Job]) -> dict[str, float]:
        """Wait until the ranks have loaded the model. Returns the seconds of each stage of that."""
        try:
            for rank in self._ranks:
                self._send(rank, (config, jobs))
            while not isinstance(message := self._receive(self._ready()), messages.Loaded):
                pass
            return message.timings
        except BaseException:
            self.stop()
            raise

    def run(self, job: Job, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing) -> None:
        try:
            for rank in self._ranks:
                self._send(rank, job)
            failure = self._follow(progress, cancel, writing)
        except BaseException:  # the ranks have failed, or their state is unknown
            self.stop()
            raise
        if failure is not None:
            raise failure

    def _follow(
        self, progress: ProgressCallback, cancel: threading.Event | None, writing: Writing
    ) -> BaseException | None:
        """Pass on what rank 0 sends until the job ends. Returns the error that ended it, if any.

        That may be a Ctrl-C or an error in `progress`, which cancel the job. Ctrl-C is raised at once if it is the
        second, if the job cannot be cancelled, or if it cuts a message short.
        """
        interruption: BaseException | None = None
        cancel_sent = False
        while True:
            try:
                if cancel is not None and not cancel_sent and (cancel.is_set() or interruption is not None):
                    self._send(self._ranks[0], messages.CANCEL)
                    cancel_sent = True
                ready = self._ready()
            except KeyboardInterrupt as error:
                if interruption is not None or cancel is None:
                    raise
                interruption = error
                continue
            match message := self._receive(ready):
                case messages.VideoStarts(shape):
                    writing.start(shape)
                case messages.NextFrames(frames):
                    writing.add(frames)
                case Made():
                    writing.finish(message)
                    return interruption
                case Exception():
                    return interruption or message
                case messages.StepDone(done, steps) if interruption is None:
                    try:
                        progress(done, steps)
                    except BaseException as error:
                        if cancel is None:
                            raise
                        interruption = error

    def _send(self, connection: Any, message: object) -> None:
        with contextlib.suppress(OSError):  # the process has ended, and the launcher will say why
            connection.send(message)

    def _ready(self) -> list[Any]:
        """The connections that can be read, after a short wait for one."""
        return multiprocessing.connection.wait([*self._ranks, self._launcher], _POLL_SECONDS)

    def _receive(self, ready: list[Any]) -> Any:
        """Rank 0's next message, or None if there is none for now. Raises the cause if the ranks have ended.

        What any rank has logged is logged here meanwhile.
        """
        if not ready:
            return None
        for rank in (rank for rank in self._ranks if rank in ready):
            try:
                message = rank.recv()
            except (EOFError, OSError):
                continue
            if not isinstance(message, logging.LogRecord):
                return message
            if log.isEnabledFor(message.levelno):
                log.handle(message)
            return None
        try:
            cause = self._launcher.recv()
        except (EOFError, OSError):
            who = "rank 0" if len(self._ranks) == 1 else "the ranks' launcher"
            ending = f"{who} {supervisor.describe_exit(self._process.wait())}"
            cause = launch.JobFailed(self._watchdog.stall or ending)
        raise cause if isinstance(cause, Exception) else launch.JobFailed(cause or "the ranks have ended")


def _terminate(process: "subprocess.Popen[bytes]", caller: int) -> None:
    if os.getpid() != caller:  # this is a forked child of the caller, which does not own the ranks
        return
    try:
        process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(supervisor.GRACE_SECONDS)
    finally:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)  # any process that the launcher could not end
        process.wait()
