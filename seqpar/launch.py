"""Where a job's ranks run: in this process, under a launcher such as torchrun, or in processes that it starts."""

import contextlib
import os
import socket
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from seqpar_kernels.errors import UsageError

from . import supervisor, topology
from .comm import distributed, environment
from .options.spelling import OptionError, spell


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
    """Run `job(*args)` on `ranks` ranks, with torch.distributed started. CPU ranks share the imports of `preload`.

    The job runs in this process if there is only one rank, or if this process is already a rank, as under torchrun.
    """
    device = choose_device(device, ranks)
    if ranks == 1 or already_started():
        with distributed_context(timeout, device):
            job(*args)
    elif cause := supervisor.run_ranks(run_rank, [(job, args, timeout, device)] * ranks, device, ["seqpar", *preload]):
        raise JobFailed(cause)


def rank_environment(rank: int, ranks: int) -> dict[str, str]:
    """Return the variables that torchrun would set for a rank of this machine, and those that keep it on loopback."""
    loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
    numbers = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
    interfaces = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback)
    return {name: str(number) for name, number in numbers.items()} | interfaces


def replica_environment(replica: int, replicas: int, ranks: int, device: str) -> dict[str, str]:
    """Return the variables that give one of this machine's replicas, of `ranks` each, its share of the hardware."""
    if replicas == 1:
        return {}
    threads = os.environ.get("OMP_NUM_THREADS") or str(max(1, torch.get_num_threads() // (replicas * ranks)))
    if device != "cuda":
        return {"OMP_NUM_THREADS": threads}
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    cards = visible.split(",") if visible else [str(card) for card in range(torch.cuda.device_count())]
    own = cards[replica * ranks : (replica + 1) * ranks]
    return {"OMP_NUM_THREADS": threads, "CUDA_VISIBLE_DEVICES": ",".join(own)}


def import_path() -> dict[str, str]:
    """Return the variable with which a new Python process finds the modules that this one finds."""
    return {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}


def run_rank(
    rank: int,
    ranks: int,
    folder: Path,
    job: Callable[..., None],
    args: tuple[Any, ...],
    timeout: float | None,
    device: str,
) -> None:
    """The work of a process that `supervisor.run_ranks` has started.

    The ranks meet through a file and talk over loopback, so no port can collide or be reached from outside.
    """
    os.environ.update(rank_environment(rank, ranks))
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    try:
        distributed.start(duration(timeout), dist.FileStore(str(folder / "store"), ranks), device)
        job(*args)
        distributed.finish()
    except Exception as error:
        prefix = "" if isinstance(error, UsageError) else f"rank {rank} failed: "
        supervisor.report_error(folder, rank, prefix + describe_error(error))
        sys.stdout.flush()
        os._exit(1)  # exit immediately, since an orderly exit could wait for the other ranks


def describe_error(error: BaseException) -> str:
    """Format an error: one line for a user's mistake, and the message with its traceback for anything else."""
    if isinstance(error, UsageError | JobFailed) and not os.environ.get("SEQPAR_DEBUG"):
        return str(error) if isinstance(error, JobFailed) else " ".join(str(error).split())
    return f"{type(error).__name__}: {error}\n{''.join(traceback.format_tb(error.__traceback__)).rstrip()}"
