"""Find this process's place in a job from its launcher's variables. Slurm's are translated into torchrun's."""

import math
import os
import re

from seqpar_kernels.errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm numbers the batch script and salloc's shell from here
_GPU_BINDING = ("SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND")
_FIRST_PORT, _PORTS = 20000, 10000  # these lie below the ports that Linux gives to outgoing connections

_HOW_TO_LAUNCH = (
    "Start the job with torchrun or srun, or unset it. If a framework starts the ranks, call seqpar.init() after it "
    "has done so: with Lightning, in the module's setup()"
)


def is_launched() -> bool:
    """Return whether a launcher started this process as a rank. If so, torchrun's variables are set afterwards."""
    if "RANK" not in os.environ and _slurm_tasks() > 1:
        _translate_slurm()
    rank, size = _number("RANK"), _number("WORLD_SIZE")
    if rank is not None and size is not None:
        if rank >= size:
            raise UsageError(f"RANK is {rank}, but must be less than WORLD_SIZE, which is {size}")
        return True
    local_rank = _number("LOCAL_RANK")
    is_alone = (_number("LOCAL_WORLD_SIZE") if size is None else size) == 1
    if not (rank or local_rank) and (is_alone or (rank is None and size is None)):
        return False
    given = "WORLD_SIZE" if size is not None else "RANK" if rank is not None else "LOCAL_RANK"
    missing = "WORLD_SIZE" if size is None else "RANK"
    raise UsageError(f"{given} is set, but {missing} is not, so this process cannot join a job. {_HOW_TO_LAUNCH}")


def check_address() -> None:
    for name in ("MASTER_ADDR", "MASTER_PORT"):
        if not os.environ.get(name):
            raise UsageError(
                f"RANK and WORLD_SIZE are set, but {name} is not. Set MASTER_ADDR to rank 0's host and MASTER_PORT "
                "to a free port there, or start the job with torchrun or srun"
            )


def has_own_gpus(visible: int) -> bool:
    """Return whether Slurm shows each task only its own GPUs, of which this one sees `visible`."""
    if not _are_ranks_slurms_tasks():
        return False
    if any(name in os.environ for name in _GPU_BINDING) or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""):
        return True
    on_node = _number("SLURM_GPUS_ON_NODE")
    return visible == 1 and (on_node is None or on_node >= _slurm_tasks_on_node())


def slurm_ranks_on_node() -> int | None:
    """Return how many ranks Slurm started on this node, for a job that another library has joined."""
    return _slurm_tasks_on_node() if _are_ranks_slurms_tasks() else None


def _are_ranks_slurms_tasks() -> bool:
    """They are not if each task is a torchrun, or the only task has started ranks of its own."""
    tasks = _slurm_tasks()
    return tasks > 1 and _number("WORLD_SIZE") in (None, tasks) and "TORCHELASTIC_RUN_ID" not in os.environ


def _slurm_tasks() -> int:
    """Return how many tasks run this program. An allocation's script or shell is one, however many it may start."""
    step = _number("SLURM_STEP_ID")
    is_shell = "SLURM_PTY_PORT" in os.environ or (step is not None and step >= _FIRST_SPECIAL_STEP)
    if is_shell or "SLURM_PROCID" not in os.environ:
        return 1
    return _number("SLURM_STEP_NUM_TASKS") or (step is not None and _number("SLURM_NTASKS")) or 1


def _slurm_tasks_on_node() -> int:
    """Slurm writes these counts as "2(x3),1", which means three nodes of two tasks and one node of one."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    counts = [int(count) for count, times in runs for _ in range(int(times or 1))]
    node = _number("SLURM_NODEID") or 0
    return counts[node] if node < len(counts) else math.ceil(_slurm_tasks() / _slurm_nodes())


def _slurm_nodes() -> int:
    return _number("SLURM_STEP_NUM_NODES") or _number("SLURM_NNODES") or 1


def _translate_slurm() -> None:
    tasks = _slurm_tasks()
    if (size := _number("WORLD_SIZE")) not in (None, tasks):
        raise UsageError(f"WORLD_SIZE is {size}, but srun started {tasks} tasks. Start one task for each rank")
    # Steps that share a node get different ports.
    port = _FIRST_PORT + (101 * (_number("SLURM_JOB_ID") or 0) + (_number("SLURM_STEP_ID") or 0)) % _PORTS
    os.environ.setdefault("MASTER_PORT", str(port))
    if nodes := os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST"):
        os.environ.setdefault("MASTER_ADDR", _first_host(nodes))
    os.environ.update(
        RANK=os.environ["SLURM_PROCID"],
        WORLD_SIZE=str(tasks),
        LOCAL_RANK=os.environ.get("SLURM_LOCALID", "0"),
        LOCAL_WORLD_SIZE=str(_slurm_tasks_on_node()),
    )


def _first_host(nodes: str) -> str:
    """Return the first name in one of Slurm's lists of hosts: "gpu03" for "gpu[03-05,09],login1"."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", nodes).partition(",")[0]


def _number(name: str) -> int | None:
    text = os.environ.get(name, "").strip()
    if name == "LOCAL_RANK" and text == "-1":  # which many trainers set to mean that there is no job
        return None
    if text and not text.isdecimal():
        raise UsageError(f"{name} must be a whole number that is not negative, got {text!r}")
    return int(text) if text else None
