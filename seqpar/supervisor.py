"""Start the processes of a job's ranks, wait for them, and end them all together.

This file imports nothing of seqpar or torch, because it is also run by its path, as the launcher of a model's ranks.
That launcher is a separate program so that multiprocessing never imports the caller's script again. It starts the ranks
at once, so they import their libraries while the caller still checks and downloads the model.
"""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

_RANKS_GRACE_SECONDS = 5
GRACE_SECONDS = 8  # that a launcher has in which to end its ranks and itself


def run_ranks(
    target: Callable[..., None], arguments: Sequence[tuple[Any, ...]], device: str, preload: Sequence[str]
) -> str | None:
    """Call `target(rank, ranks, folder, *arguments[rank])` in a process each. Returns the first failure, if any.

    The ranks may use the folder, and report their errors in it with `report_error`.
    CPU ranks fork from a server that has imported `preload`, which spares each the seconds that imports take.
    """
    context: Any = multiprocessing.get_context("spawn" if device == "cuda" else "forkserver")
    context.set_forkserver_preload(list(preload))
    started = []
    with tempfile.TemporaryDirectory(prefix="seqpar-") as folder:
        try:
            for rank, own in enumerate(arguments):
                process = context.Process(target=_start_rank, args=(target, rank, len(arguments), Path(folder), *own))
                process.start()
                started.append(process)
            return _wait(started, Path(folder))
        finally:
            _stop(started)


def report_error(folder: Path, rank: int, cause: str) -> None:
    (folder / f"{time.time_ns()}-{rank}.error").write_text(cause)


def _start_rank(target: Callable[..., None], *arguments: Any) -> None:
    # Ctrl-C reaches every process in the terminal, and only the launcher should handle it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    target(*arguments)


def _exit_with_launcher() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def _wait(processes: list[Any], folder: Path) -> str | None:
    """Wait until all ranks finish or one fails. Return a description of the first failure, or None."""
    while running := [process for process in processes if process.exitcode is None]:
        if any(process.exitcode for process in processes):
            break
        multiprocessing.connection.wait([process.sentinel for process in running])
    if not any(process.exitcode for process in processes):
        return None
    time.sleep(0.3)  # the other ranks may notice that a rank died before this process does
    reports = sorted(folder.glob("*.error"))
    for rank, process in enumerate(processes):
        # A rank that failed without writing a report died first. The others' reports are only about lost connections.
        if (code := process.exitcode) and not any(path.stem.endswith(f"-{rank}") for path in reports):
            return f"rank {rank} {describe_exit(code)}"
    return reports[0].read_text()


def describe_exit(code: int) -> str:
    """Describe how a process ended, given its exit code."""
    if code >= 0:
        return f"exited with code {code}"
    hint = ", perhaps out of memory" if code == -signal.SIGKILL else ""
    return f"was killed by {signal.Signals(-code).name}{hint}"


def _stop(processes: list[Any]) -> None:
    with _handling((signal.SIGINT, signal.SIGTERM), signal.SIG_IGN):  # a second Ctrl-C must not leave ranks behind
        for process in processes:
            process.terminate()
        deadline = time.monotonic() + _RANKS_GRACE_SECONDS
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()


@contextlib.contextmanager
def _handling(signals: Sequence[int], handler: Any) -> Iterator[None]:
    allowed = threading.current_thread() is threading.main_thread()
    before = [(number, signal.signal(number, handler)) for number in signals if allowed]
    try:
        yield
    finally:
        for number, old in before:
            signal.signal(number, old)


def exit_on_sigterm() -> contextlib.AbstractContextManager[None]:
    """Turn SIGTERM into SystemExit inside the block, so that ranks are stopped and temporary files are removed."""
    return _handling([signal.SIGTERM], lambda number, _: sys.exit(128 + number))


def launcher_command(module: str, device: str, descriptors: Sequence[int]) -> list[str]:
    """The command that runs the module's `run_as_rank` on each rank, or its `run_alone`. See `_launch`."""
    program = "import runpy, sys; runpy.run_path(sys.argv.pop(1), run_name='__main__')"
    return [sys.executable, "-c", program, __file__, module, device, str(os.getpid()), *map(str, descriptors)]


def _launch(module: str, device: str, caller: str, *descriptors: str) -> None:
    """The sockets are those of the heartbeats, the launcher and each rank. The launcher's gets the cause of a failure.

    A single rank runs in this process, and returns its error.
    """
    import psutil

    heartbeats, own, *ranks = (Connection(int(descriptor)) for descriptor in descriptors)
    threading.Thread(target=_exit_when_orphaned, args=(int(caller),), daemon=True).start()
    try:
        with exit_on_sigterm():
            if len(ranks) == 1:
                cause = pkgutil.resolve_name(f"{module}:run_alone")(ranks[0], heartbeats)
            else:
                cause = run_ranks(_import_and_run, [(module, each, heartbeats) for each in ranks], device, [module])
        with contextlib.suppress(OSError):
            own.send(cause)
    finally:
        helpers = psutil.Process().children(recursive=True)  # multiprocessing's, and the compiler's
        for process in helpers:
            with contextlib.suppress(psutil.Error):
                process.kill()
        psutil.wait_procs(helpers, timeout=1)


def _import_and_run(rank: int, ranks: int, folder: Path, module: str, *connections: Connection) -> None:
    pkgutil.resolve_name(f"{module}:run_as_rank")(rank, ranks, folder, *connections)


def _exit_when_orphaned(caller: int) -> None:
    while os.getppid() == caller:
        time.sleep(0.2)
    os.kill(os.getpid(), signal.SIGTERM)
    time.sleep(GRACE_SECONDS)
    os.killpg(0, signal.SIGKILL)  # our own process group, which the caller created


if __name__ == "__main__":
    _launch(*sys.argv[1:])
