"""The processes behind a model that stays loaded: a launcher, and the ranks that it starts.

The launcher is a program of its own, so nothing imports the caller's script again, and it ends all that it started.
It and each rank talk to the caller over a socket pair, which no other process can reach.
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
from ..job import Job
from ..prepare import Model
from ..results import Cancelled, NotWritten

READY, CANCEL = "ready", "cancel"
GRACE_SECONDS = 8


class Step(NamedTuple):
    done: int
    steps: int


def main() -> None:
    """The arguments are the caller's process id, and the descriptors of this one's socket and of each rank's."""
    caller, *descriptors = map(int, sys.argv[1:])
    connections: list[Connection] = list(map(Connection, descriptors))
    own, *ranks = connections
    threading.Thread(target=_end_with, args=(caller,), daemon=True).start()
    try:
        with launch.exit_on_sigterm():
            model, warm_up = own.recv()
            preload = ["seqpar.generate.engine"]
            launch.run(_serve, (model, warm_up, ranks), model.ranks, model.setup.dist_timeout, preload, model.device)
    except Exception as error:
        with contextlib.suppress(OSError):
            own.send((UsageError if isinstance(error, UsageError) else launch.JobFailed)(launch.describe(error)))
    finally:
        helpers = psutil.Process().children(recursive=True)  # multiprocessing's, and the compiler's
        for process in helpers:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(helpers, timeout=1)


def _end_with(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # this group, which the caller made for us


def _serve(model: Model, warm_up: Job | None, connections: list[Connection]) -> None:
    """Between jobs a rank sleeps on its socket, where nothing times out or spins. Rank 0 answers for all."""
    from ..engine import Engine

    caller, first = connections[int(os.environ["RANK"]) if model.ranks > 1 else 0], launch.is_first()

    def tell(message: object) -> None:
        if first:
            caller.send(message)

    def watch(done: int, steps: int) -> bool:
        tell(Step(done, steps))
        return first and caller.poll() and caller.recv() == CANCEL

    engine = Engine(model)
    if warm_up is not None:
        engine.warm_up(warm_up)
    engine.meet()
    tell(READY)
    while True:
        if (job := caller.recv()) != CANCEL:  # or it came too late
            try:
                tell(engine.run(job, watch))
            except (Cancelled, NotWritten) as error:
                tell(error)
