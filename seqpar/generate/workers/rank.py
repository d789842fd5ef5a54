"""A rank of `SpawnedWorkers`, which `supervisor.py` starts. It talks to the caller over a socket pair of its own."""

import contextlib
import logging
import logging.handlers
import pickle
from multiprocessing.connection import Connection
from pathlib import Path

from seqpar_kernels.errors import UsageError

from ... import launch
from ...families.base import LoadConfig, RequestFailed
from ...families.generic import runner  # noqa: F401 (this imports diffusers while the caller still checks the model)
from ...logs import log
from ...media.values import Frames
from ..engine import Engine
from ..job import Job
from ..results import Cancelled
from . import watchdog
from .messages import CANCEL, Loaded, NextFrames, StepDone, VideoStarts


def run_as_rank(rank: int, ranks: int, folder: Path, caller: Connection, heartbeats: Connection) -> None:
    with contextlib.suppress(EOFError):  # the caller has gone
        config, jobs = caller.recv()
        arguments = config, jobs, caller, heartbeats
        launch.run_rank(rank, ranks, folder, _serve, arguments, config.options.dist_timeout, config.device)


def run_alone(caller: Connection, heartbeats: Connection) -> Exception | None:
    """As the only rank. Returns the error that ended it."""
    try:
        config, jobs = caller.recv()
        _serve(config, jobs, caller, heartbeats)
    except Exception as error:
        return (UsageError if isinstance(error, UsageError) else launch.JobFailed)(launch.describe_error(error))
    return None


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


def _serve(config: LoadConfig, jobs: list[Job], caller: Connection, heartbeats: Connection) -> None:
    """Run jobs for ever. Between them a rank sleeps on its socket, where nothing times out. Only rank 0 replies."""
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
