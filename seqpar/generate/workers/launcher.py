"""The processes behind a model that stays loaded: a launcher, and the ranks that it starts.

The launcher is a separate program, so that multiprocessing never imports the caller's script again. It ends every
process that it started. The launcher and each rank talk to the caller over a socket pair that nothing else can reach.
"""

import contextlib
import os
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
from ..engine import Engine, start_ranks
from ..job import Job
from ..results import Cancelled
from . import watchdog

READY, CANCEL = "ready", "cancel"
GRACE_SECONDS = 8


class StepDone(NamedTuple):
    done: int
    steps: int


def main() -> None:
    """The arguments are the caller's process id, and the sockets of the heartbeats, the launcher and each rank."""
    caller, *descriptors = map(int, sys.argv[1:])
    connections: list[Connection] = list(map(Connection, descriptors))
    heartbeats, own, *ranks = connections
    threading.Thread(target=_exit_when_orphaned, args=(caller,), daemon=True).start()
    try:
        with launch.exit_on_sigterm():
            config, default_jobs, is_watched = own.recv()
            start_ranks(_serve, config, default_jobs, ranks, heartbeats if is_watched else None)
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


def _serve(
    config: LoadConfig, default_jobs: list[Job], connections: list[Connection], heartbeats: Connection | None
) -> None:
    """Run jobs for ever. Between them a rank sleeps on its socket, where nothing times out. Only rank 0 replies."""
    caller, is_first = connections[int(os.environ["RANK"]) if config.ranks > 1 else 0], launch.is_rank_zero()

    def send_to_caller(message: object) -> None:
        if is_first:
            caller.send(message)

    def should_cancel(done: int, steps: int) -> bool:
        send_to_caller(StepDone(done, steps))
        return is_first and caller.poll() and caller.recv() == CANCEL

    if heartbeats is not None:
        watchdog.start_heartbeats(heartbeats)
    engine = Engine(config, default_jobs)
    engine.barrier()
    send_to_caller(READY)
    while True:
        if (job := caller.recv()) != CANCEL:  # a cancellation can arrive after its job has ended
            try:
                send_to_caller(engine.run(job, should_cancel))
            except (Cancelled, RequestFailed) as error:
                send_to_caller(error)
