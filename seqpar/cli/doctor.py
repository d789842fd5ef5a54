"""Try the GPUs as a request would, and show the versions, which backend runs and why, and what costs speed."""

import argparse
import contextlib
import importlib.metadata
import os
import platform
import sys

import torch

from seqpar_kernels import contract, selection

from .. import launch, topology
from ..comm import distributed
from ..extras import refuse_windows
from ..generate.gpus import preflight

# Environment variables that cost speed, with their values and their effects.
_HARMFUL = {
    ("NCCL_P2P_DISABLE", "1"): "GPUs exchange data through host memory",
    ("NCCL_SHM_DISABLE", "1"): "GPUs without peer access exchange data through sockets",
    ("NCCL_IB_DISABLE", "1"): "nodes exchange data over TCP",
    ("CUDA_LAUNCH_BLOCKING", "1"): "no transfer can overlap compute",
    ("TORCH_NCCL_BLOCKING_WAIT", "1"): "the host stops at every transfer",
    ("TRITON_INTERPRET", "1"): "Triton kernels run in Python",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """The command has no arguments."""


def main(arguments: argparse.Namespace) -> None:
    packages = ("seqpar", "torch", "triton", "diffusers", "transformers")
    print(", ".join([f"Python {platform.python_version()}", *(f"{name} {version_of(name)}" for name in packages)]))
    cuda = torch.cuda.is_available()
    for index in range(torch.cuda.device_count() if cuda else 0):
        gpu = torch.cuda.get_device_properties(index)
        print(f"GPU {index}: {gpu.name}, sm{gpu.major}{gpu.minor}, {gpu.total_memory / 1e9:.0f} GB")
    print(
        f"NVLink: {'yes' if topology.has_nvlink() else 'not found'}" if cuda else "no GPU: ranks run on CPU, over gloo"
    )
    print(f"C compiler, for Triton: {preflight.compiler_problem() or 'ok'}")
    print(f"shared memory: {preflight.shared_memory_problem() or 'ok'}")
    failure = _try_the_gpus() if cuda and sys.platform != "win32" else None

    dtype = torch.bfloat16 if cuda else torch.float32
    case = contract.Case(*contract.device_and_arch(torch.device("cuda" if cuda else "cpu")), dtype, 128, 128)
    print(f"\nbackends, for {dtype} and head_dim 128:")
    for name, backend in selection.backends().items():
        print(f"  {name:<11} {_status(backend, case)}")
    print(
        f"\nSEQPAR_BACKEND={os.environ['SEQPAR_BACKEND']}" if os.environ.get("SEQPAR_BACKEND") else "\nauto", "picks:"
    )
    uses = {"inference": {}, "training": {"backward": True}, "key mask": {"masked": True}, "causal": {"causal": True}}
    for use, changes in uses.items():
        print(f"  {use:<10} {selection.explain_case('auto', case._replace(**changes)).backend or 'none can serve'}")  # type: ignore[arg-type]
    if (problem := launch.driver_problem()) is not None:
        print(f"warning: {problem}")
    for (name, value), effect in _HARMFUL.items():
        if os.environ.get(name) == value:
            print(f"warning: {name}={value} is set, so {effect}")
    refuse_windows("generating video")
    if failure is not None:
        raise failure


def _try_the_gpus() -> launch.JobFailed | None:
    """Run the checks that come before a download, on all the GPUs, and print what they find."""
    gpus = torch.cuda.device_count()
    print(f"NCCL: {distributed.describe_nccl()}")
    libraries = {"triton": "Triton's kernels", "int8": "the int8 matmul", "sage": "SageAttention"}
    trial = preflight.Trial((gpus, 1, 1), libraries=tuple(libraries))
    with contextlib.closing(preflight.TrialProcesses(trial)) as processes:
        try:
            findings = processes.findings()
        except launch.JobFailed as failure:
            return failure
    if gpus > 1:
        print(f"all-to-all between {gpus} GPUs: ok")
    print(f"free on each GPU, once CUDA and NCCL have taken theirs: {findings.free_bytes / 1e9:.1f} GB")
    for name, title in libraries.items():
        print(f"{title}: {findings.problems.get(name, 'ok')}")
    return None


def _status(backend: selection.Backend, case: contract.Case) -> str:
    """The backend is imported even where it could not run, so that a broken install shows on any machine."""
    reasons = [backend.refusal(case)]
    if backend.name == "fa3_hub":
        return reasons[0] or "downloaded when first named"
    try:
        backend.load()
    except ImportError as error:
        reasons.insert(0, str(error))
    ready = "ready when named (lossy)" if backend.lossy else "ready" if backend.auto(case) else "ready when named"
    return "; ".join(dict.fromkeys(filter(None, reasons))) or ready


def version_of(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
