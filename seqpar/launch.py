"""Start the ranks of a job on this machine, and end them all together."""

import contextlib
import multiprocessing
import multiprocessing.connection
import os
import signal
import socket
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import torch.multiprocessing

from seqpar_kernels.errors import UsageError

from . import topology
from .comm import distributed, environment
from .options.spelling import OptionError, spell

_GRACE_SECONDS = 5


class JobFailed(RuntimeError):
    """A rank raised an exception or died. The message describes the first failure."""


def world_size(num_gpus: int | None, default: int = 1) -> int:
    """Return the job's number of ranks, from its launcher's variables or from --num-gpus."""
    if num_gpus is not None and num_gpus < 1:
        raise OptionError("num_gpus", f"must be at least 1, got {num_gpus}")
    if not already_started():
        return num_gpus or default
    size = int(os.environ["WORLD_SIZE"]) if under_torchrun() else dist.get_world_size()
    if num_gpus not in (None, size):
        launcher = "srun" if environment.slurm_ranks_on_node() else "torchrun"
        raise OptionError(
            "num_gpus", f"is {num_gpus} but {launcher}'s world size is {size}; drop it or make them agree"
        )
    return size


def under_torchrun() -> bool:
    """Return whether torchrun's variables are set, as they also are under srun once `already_started` has run."""
    return "WORLD_SIZE" in os.environ and "RANK" in os.environ


def already_started() -> bool:
    """Return whether this process is already a rank, started by torchrun, srun or the user's own launcher."""
    if dist.is_initialized():
        return under_torchrun() or dist.get_world_size() > 1
    return environment.is_launched()


def is_rank_zero() -> bool:
    """Return whether this process is rank 0, or is the launcher that will start the ranks."""
    return dist.get_rank() == 0 if dist.is_initialized() else not already_started() or os.environ["RANK"] == "0"


def local_rank_count(ranks: int) -> int:
    """Return how many of the job's `ranks` run on this machine."""
    if not already_started():
        return ranks
    return topology.ranks_per_node() or int(os.environ.get("LOCAL_RANK", 0)) + 1


def choose_device(asked: str | None, ranks: int, small: bool = False) -> str:
    """Return "cuda" or "cpu" for the job's ranks.

    The default is "cuda" if the machine has GPUs. A `small` job falls back to the CPU if too few of them work.
    """
    if already_started() and dist.is_initialized():
        return distributed.world(asked).device.type
    if asked == "cpu":
        return "cpu"
    gpus, may_take_cpu = torch.cuda.device_count(), asked is None and small
    if (problem := driver_problem()) is not None:
        if not may_take_cpu:
            raise UsageError(f"{problem}; or pass {spell('device', 'cpu')}")
        return "cpu"
    if asked == "cuda" and not gpus:
        raise OptionError("device", "cuda needs a GPU, and torch finds none")
    if not gpus or (may_take_cpu and not distributed.has_gpu_each(local_rank_count(ranks))):
        return "cpu"
    distributed.check_gpu_count(local_rank_count(ranks))
    return "cuda"


def driver_problem() -> str | None:
    """Return a message if torch sees a GPU but cannot start CUDA. It counts GPUs by NVML, which works even then."""
    if not torch.cuda.device_count() or torch.cuda.is_available():
        return None
    return (
        "torch finds a GPU but cannot start CUDA on it, usually because the driver is too old for this build of torch "
        f"({torch.__version__}): update the driver, or install a torch built for the CUDA version that nvidia-smi shows"
    )


def why_on_cpu(ranks: int) -> str | None:
    """Explain, for the log, why `choose_device` fell back to the CPU. Return None on a machine with no GPU."""
    if (problem := driver_problem()) is not None:
        return f"the ranks run on CPU, because {problem}"
    gpus = torch.cuda.device_count()
    return f"{ranks} ranks need a GPU each and this machine has {gpus}, so they run on CPU" if gpus else None


@contextlib.contextmanager
def distributed_context(timeout: float | None, device: str | None) -> Iterator[None]:
    """Start torch.distributed in this process, and end it after the block unless it was already running."""
    ours = not dist.is_initialized()
    distributed.start(duration(timeout), device=device)
    yield  # there is no cleanup after an error, because an orderly shutdown would wait for the other ranks
    if ours:
        distributed.finish()


def duration(seconds: float | None) -> timedelta | None:
    return None if seconds is None else timedelta(seconds=seconds)


def run(
    job: Callable[..., None],
    args: tuple[Any, ...],
    ranks: int,
    timeout: float | None = None,
    preload: Sequence[str] = (),
    device: str | None = None,
) -> None:
    """Run `job(*args)` on `ranks` ranks, with torch.distributed started.

    The job runs in this process if there is only one rank, or if this process is already a rank, as under torchrun.

    The ranks meet through a file and talk over loopback, so no port can collide or be reached from outside.
    CPU ranks fork from a server that has imported `preload`, which spares each the seconds that imports take.
    """
    device = choose_device(device, ranks)
    if ranks == 1 or already_started():
        with distributed_context(timeout, device):
            job(*args)
        return
    method = "spawn" if device == "cuda" else "forkserver"
    multiprocessing.set_forkserver_preload(["seqpar", *preload])
    with tempfile.TemporaryDirectory(prefix="seqpar-") as folder:
        before = set(multiprocessing.active_children())
        try:
            context = torch.multiprocessing.start_processes(
                _rank_main, (job, args, ranks, Path(folder), timeout, device), ranks, join=False, start_method=method
            )
            cause = _wait(context.processes, Path(folder))
        finally:
            _stop([process for process in multiprocessing.active_children() if process not in before])
    if cause is not None:
        raise JobFailed(cause)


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
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in processes:
            process.join(max(0.0, deadline - time.monotonic()))
            process.kill()
            process.join()


def rank_environment(rank: int, ranks: int) -> dict[str, str]:
    """Return the variables that torchrun would set for a rank of this machine, and those that keep it on loopback."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    return {name: str(number) for name, number in numbers.items()} | interfaces


def import_path() -> dict[str, str]:
    """Return the variable with which a new Python process finds the modules that this one finds."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def _rank_main(
    rank: int,
    job: Callable[..., None],
    args: tuple[Any, ...],
    ranks: int,
    folder: Path,
    timeout: float | None,
    device: str,
) -> None:
    # Ctrl-C reaches every process in the terminal, and only the launcher should handle it
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=_exit_with_launcher, daemon=True).start()
    os.environ.update(rank_environment(rank, ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    try:
        distributed.start(duration(timeout), dist.FileStore(str(folder / "store"), ranks), device)
        job(*args)
        distributed.finish()
    except Exception as error:
        cause = (
            describe_error(error) if isinstance(error, UsageError) else f"rank {rank} failed: {describe_error(error)}"
        )
        (folder / f"{time.time_ns()}-{rank}.error").write_text(cause)
        sys.stdout.flush()
        os._exit(1)  # exit immediately, since an orderly exit could wait for the other ranks


def _exit_with_launcher() -> None:
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)


def describe_error(error: BaseException) -> str:
    """Format an error: one line for a user's mistake, and the message with its traceback for anything else."""
    if isinstance(error, UsageError | JobFailed) and not os.environ.get("SEQPAR_DEBUG"):
        return str(error) if isinstance(error, JobFailed) else " ".join(str(error).split())
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"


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
