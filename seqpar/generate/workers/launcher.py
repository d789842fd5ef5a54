"""The processes behind `SpawnedWorkers`: a launcher, and the ranks that it starts.

The launcher is a separate program, so that multiprocessing never imports the caller's script again. It ends every
process that it started. The launcher and each rank talk to the caller over a socket pair that nothing else can reach.
"""

import contextlib
import logging
import logging.handlers
import os
import pickle
import signal
import sys
import threading
import time
from multiprocessing.connection import Connection
from typing import NamedTuple

import psutil

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import LoadConfig, RequestFailed
from ...logs import log
from ...media.values import Frames
from ..engine import Engine
from ..job import Job
from ..results import Cancelled
from . import watchdog

CANCEL = "cancel"
GRACE_SECONDS = 8
_PRELOAD = (__name__, "seqpar.families.generic.runner")  # for CPU ranks, which fork after these are imported


class Loaded(NamedTuple):
    timings: dict[str, float]


class StepDone(NamedTuple):
    done: int
    steps: int


class VideoStarts(NamedTuple):
    shape: tuple[int, int, int, int]


class NextFrames(NamedTuple):
    frames: Frames


def main() -> None:
    """The arguments are the caller's process id, and the sockets of the heartbeats, the launcher and each rank."""
    caller, *descriptors = map(int, sys.argv[1:])
    connections: list[Connection] = list(map(Connection, descriptors))
    heartbeats, own, *ranks = connections
    threading.Thread(target=_exit_when_orphaned, args=(caller,), daemon=True).start()
    try:
        with launch.exit_on_sigterm():
            config, jobs = own.recv()
            arguments = config, jobs, ranks, heartbeats
            launch.run(_serve, arguments, config.ranks, config.options.dist_timeout, _PRELOAD, config.device)
    except Exception as error:
        with contextlib.suppress(OSError):
            own.send((UsageError if isinstance(error, UsageError) else launch.JobFailed)(launch.describe_error(error)))
    finally:
        helpers = psutil.Process().children(recursive=True)  # multiprocessing's, and the compiler's
        for process in helpers:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(helpers, timeout=1)


def _exit_when_orphaned(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # our own process group, which the caller created


class _ToCaller(logging.handlers.QueueHandler):
    """A rank's connection to the caller. It is the rank's log handler and its `FrameReader`.

    So the caller decides what is shown, and a video that has been decoded is saved even if the ranks then die.
    """

    def __init__(self, connection: Connection) -> None:
        logging.Handler.__init__(self)
        self._connection = connection

    def send(self, message: object) -> None:
        data = pickle.dumps(message, 5)  # the connection's own pickler would put a tensor in shared memory
        self.acquire()  # any thread may log
        try:
            self._connection.send_bytes(data)
        finally:
            self.release()

    def enqueue(self, record: logging.LogRecord) -> None:
        self.send(record)

    def start(self, shape: tuple[int, int, int, int]) -> None:
        self.send(VideoStarts(shape))

    def add(self, frames: Frames) -> None:
        self.send(NextFrames(frames))


def _serve(config: LoadConfig, jobs: list[Job], connections: list[Connection], heartbeats: Connection) -> None:
    """Run jobs for ever. Between them a rank sleeps on its socket, where nothing times out. Only rank 0 replies."""
    caller = connections[int(os.environ["RANK"]) if config.ranks > 1 else 0]
    is_first = launch.is_rank_zero()
    to_caller = _ToCaller(caller)
    log.addHandler(to_caller)
    log.setLevel(logging.INFO)
    log.propagate = False

    def reply(message: object) -> None:
        if is_first:
            to_caller.send(message)

    def should_cancel(done: int, steps: int) -> bool:
        reply(StepDone(done, steps))
        return is_first and done > 0 and caller.poll() and caller.recv() == CANCEL

    watchdog.start_heartbeats(heartbeats)
    engine = Engine(config, jobs)
    engine.barrier()
    reply(Loaded(engine.log.timings))
    while True:
        if (job := caller.recv()) != CANCEL:  # a cancellation can arrive after its job has ended
            try:
                reply(engine.run(job, should_cancel, to_caller))
            except (Cancelled, RequestFailed) as error:
                reply(error)
