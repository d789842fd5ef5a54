"""Try on the GPUs whatever can fail there, before anything large is downloaded, and measure the memory that is left.

`generate`, `Generator`, `serve` and `seqpar doctor` all run these checks. A process that only starts the ranks must
not keep a CUDA context, so it has short-lived processes run them, while it reads the model's headers.
"""

import faulthandler
import json
import math
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

import seqpar_kernels
from seqpar_kernels.fused import operators
from seqpar_kernels.optional import require

from ... import launch, supervisor
from ...comm import distributed
from ...comm.agreement import all_gather_json
from ...mesh import init
from ...weights.quantization import Int8Linear
from .links import warm_up_links

SECONDS = 180.0  # for ranks that have started to finish their checks
_PROGRAM = f"from {__name__} import main; main()"
_SHARED_MEMORY, _LITTLE_SHARED_MEMORY = Path("/dev/shm"), 1e9


class Trial(NamedTuple):
    """What to try. The mesh is the job's own, so that NCCL takes the memory that it will take then."""

    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    timeout: float | None = None
    follows_tokens: bool = False
    libraries: tuple[str, ...] = ("triton",)  # keys of `_CHECKS`


class Findings(NamedTuple):
    """What holds on every rank."""

    free_bytes: int  # of the fullest GPU, once CUDA, NCCL and other programs have taken theirs
    problems: dict[str, str]  # why a library cannot be used, for each one that was tried and cannot

    @staticmethod
    def of_all(ranks: Sequence[Sequence]) -> "Findings":
        problems = {name: reason for _, own in reversed(ranks) for name, reason in own.items()}
        return Findings(min(free_bytes for free_bytes, _ in ranks), problems)


def compiler_problem() -> str | None:
    """Triton builds a small C module for Python before it launches its first kernel."""
    advice = "install gcc and Python's headers (on Debian or Ubuntu, build-essential and python3-dev), or set CC"
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if compiler is None or shutil.which(compiler) is None:
        return f"Triton needs a C compiler, and there is none; {advice}"
    headers = sysconfig.get_config_var("INCLUDEPY")
    command = [compiler, "-fsyntax-only", f"-I{sysconfig.get_path('include')}", f"-I{headers}", "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"Triton needs a C compiler and Python.h, and {compiler} cannot compile that header; {advice}"
    return None


def shared_memory_problem() -> str | None:
    if not _SHARED_MEMORY.is_dir() or (free := shutil.disk_usage(_SHARED_MEMORY).free) >= _LITTLE_SHARED_MEMORY:
        return None
    return (
        f"{_SHARED_MEMORY} has only {free / 1e6:.0f} MB free, and NCCL may need it between cards that lack peer "
        "access; start the container with --shm-size=8g or --ipc=host"
    )


def _triton_problem(device: torch.device) -> str | None:
    kernels = require("seqpar_kernels.triton_ops.norms")
    if (problem := compiler_problem()) is not None:
        return problem
    ones = torch.ones(1, 1, 16, device=device)
    return None if (kernels.gated_residual(ones, ones, None) == 2).all() else "a Triton kernel gave a wrong result"


def _int8_problem(device: torch.device) -> str | None:
    """The library's other backends are right too, but they are no faster than bfloat16."""
    if "int8_linear" not in require("comfy_kitchen").list_backends()["cuda"]["capabilities"]:
        return "comfy-kitchen's CUDA kernels do not load; they need CUDA 13 and a driver from 580 on"
    return None if Int8Linear.matmul_works(device, torch.bfloat16) else "comfy-kitchen's matmul failed its check"


def _sage_problem(device: torch.device) -> str | None:
    like = torch.empty(0, device=device, dtype=torch.bfloat16)
    qkv = operators.seeded_randn(like, 3, 1, 300, 2, 128)
    found, exact = (seqpar_kernels.attention(*qkv, backend=name)[0].float() for name in ("sage", "sdpa"))
    return None if (found - exact).norm() < 0.1 * exact.norm() else "SageAttention gave a wrong result"


_CHECKS: dict[str, Callable[[torch.device], str | None]] = {
    "triton": _triton_problem,
    "int8": _int8_problem,
    "sage": _sage_problem,
}


@torch.no_grad()
def _try_on_this_rank(trial: Trial) -> Findings:
    replicas = distributed.world("cuda").size // math.prod(trial.degrees)
    mesh = init(*trial.degrees, replicas, timeout=trial.timeout, device="cuda")
    warm_up_links(mesh, trial.follows_tokens)
    problems = {}
    for name in trial.libraries:
        try:
            problem = _CHECKS[name](mesh.device)
        except Exception as error:  # a library that is missing or broken may raise anything
            problem = " ".join(str(error).split())[:300] or type(error).__name__
        if problem is not None:
            problems[name] = problem
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    return Findings(torch.cuda.mem_get_info()[0], problems)


def _failure(ranks: int, cause: str) -> launch.JobFailed:
    if ranks == 1:
        return launch.JobFailed(f"the GPU failed its first use: {cause}")
    advice = shared_memory_problem() or "NCCL_DEBUG=WARN shows NCCL's reason, and NCCL_P2P_DISABLE=1 often helps"
    return launch.JobFailed(f"the GPUs failed a first exchange with each other ({advice}): {cause}")


def run_here(trial: Trial) -> Findings:
    """For a process that is itself a rank. Every rank calls it."""
    world = distributed.world("cuda")
    try:
        return Findings.of_all(all_gather_json(world, _try_on_this_rank(trial)))
    except RuntimeError as error:
        raise _failure(world.size, str(error)) from error


class TrialProcesses:
    """Runs a trial in one new process for each rank. `close` ends any that are left."""

    def __init__(self, trial: Trial, variables: Mapping[str, str] | None = None) -> None:
        """`variables` choose the GPUs, if they are not the first ones."""
        self._folder = tempfile.TemporaryDirectory(prefix="seqpar-")
        self._path = Path(self._folder.name)
        self._processes: list[subprocess.Popen[bytes]] = []
        ranks = trial.degrees[0] * trial.degrees[1] * trial.degrees[2]
        command = [sys.executable, "-c", _PROGRAM, str(self._path), json.dumps(trial)]
        for rank in range(ranks):
            environment = os.environ | launch.import_path() | launch.rank_environment(rank, ranks)
            environment |= variables or {}
            with (self._path / f"{rank}.log").open("wb") as log:
                process = subprocess.Popen(command, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
            self._processes.append(process)

    def findings(self) -> Findings:
        while (codes := [process.poll() for process in self._processes]) != [0] * len(codes):
            for rank, code in enumerate(codes):
                if code:
                    raise _failure(
                        len(codes), f"rank {rank} {supervisor.describe_exit(code)}. {self._last_words(rank)}"
                    )
            time.sleep(0.02)
        return Findings.of_all([json.loads((self._path / f"{rank}.json").read_text()) for rank in range(len(codes))])

    def _last_words(self, rank: int) -> str:
        return (self._path / f"{rank}.log").read_text(errors="replace")[-1500:].strip()

    def close(self) -> None:
        for process in self._processes:
            process.kill()
            process.wait()
        self._folder.cleanup()


def main() -> None:
    """The program of one of `TrialProcesses`. Its arguments are their folder and the trial."""
    folder = Path(sys.argv[1])
    trial = Trial(*json.loads(sys.argv[2]))
    faulthandler.dump_traceback_later(max(SECONDS, trial.timeout or 0), exit=True)  # a broken link may only hang
    try:
        if (ranks := int(os.environ["WORLD_SIZE"])) > 1:
            distributed.start(None, dist.FileStore(str(folder / "store"), ranks), "cuda")
        else:
            del os.environ["WORLD_SIZE"]  # one rank runs without torch.distributed
        (folder / f"{os.environ['RANK']}.json").write_text(json.dumps(_try_on_this_rank(trial)))
        distributed.finish()
    except Exception as error:
        print(f"{type(error).__name__}: {error}", file=sys.stderr, flush=True)
        os._exit(1)  # an orderly exit could wait for the other ranks
    os._exit(0)  # which spares the second that Python takes to shut torch down
