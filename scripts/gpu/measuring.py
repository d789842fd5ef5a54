"""Timing on one GPU, and one rank's share of a mesh whose other ranks do not exist."""

import collections
import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

import seqpar
from seqpar.comm import Comm, Transfer
from seqpar.comm.base import SingleRankComm

from . import DEVICE, DTYPE, GPU

Job = Callable[[], object]
TRANSFERS = "stand-in transfers"
_KINDS = {
    "attention": ("sdpa", "flash", "fmha", "forward_kernel"),
    "matmul": ("gemm", "nvjet", "cutlass", "xmma", "conv", "fprop"),
    TRANSFERS: ("memcpy dtod",),
}


def randn(*shape: int) -> Tensor:
    return torch.randn(shape, device=DEVICE, dtype=DTYPE)


def now() -> float:
    if GPU:
        torch.cuda.synchronize()
    return time.perf_counter()


def milliseconds(job: Job) -> float:
    """The mean of enough calls to fill 30 ms, after one that brings the clocks to their loaded level."""
    start, _, end = now(), job(), now()
    calls = max(1, min(50, int(0.03 / (end - start)))) * GPU
    for _ in range(calls):
        job()
    return 1e3 * ((now() - end) / calls if calls else end - start)


def race(jobs: Mapping[str, Job], timer: Callable[[Any], float] = milliseconds, runs: int = 7) -> dict[str, float]:
    """Median milliseconds, of runs in shuffled order."""
    times = collections.defaultdict(list)
    for _ in range(runs if GPU else 1):
        for name in random.sample(list(jobs), len(jobs)):
            times[name].append(timer(jobs[name]))
    return {name: round(statistics.median(times[name]), 3) for name in jobs}


def warm_up(jobs: Mapping[str, Job]) -> None:
    for job in jobs.values():
        job()
    if GPU:
        torch.cuda.empty_cache()


def retune(jobs: Mapping[str, Job]) -> None:
    """Forget the tiles that were chosen while other sections had the GPU too."""
    from seqpar_kernels.triton_ops import backward, forward, int8_forward

    for tuner in (forward._tuned, int8_forward._tuned, backward._tuned_dq, backward._tuned_dkv):
        tuner.cache.clear()
    warm_up(jobs)


def profiler() -> Any:
    activity = torch.profiler.ProfilerActivity
    return torch.profiler.profile(activities=[activity.CUDA if GPU else activity.CPU])


def by_kind(profile: Any) -> tuple[dict[str, float], dict[str, float]]:
    """Milliseconds of each kind of kernel, and of the longest of the other kernels."""
    kinds: collections.Counter[str] = collections.Counter(dict.fromkeys((*_KINDS, "other"), 0))
    others: collections.Counter[str] = collections.Counter()
    for event in profile.key_averages():
        kind = next((kind for kind, words in _KINDS.items() if any(w in event.key.lower() for w in words)), "other")
        kinds[kind] += event.device_time_total / 1e3
        others[event.key[:90]] += event.device_time_total / 1e3 * (kind == "other")
    return {k: round(t, 3) for k, t in kinds.items()}, {k: round(t, 3) for k, t in others.most_common(6)}


def peak_gigabytes(job: Job) -> float:
    """Beyond what is held already."""
    if not GPU:
        return 0.0
    torch.cuda.reset_peak_memory_stats()
    before, _ = torch.cuda.memory_allocated(), job()
    return round((torch.cuda.max_memory_allocated() - before) / 1e9, 2)


class Echo(Comm):
    """Rank 0 of a group whose other ranks send back what it sent. A copy on the device stands in for each transfer."""

    def all_to_all(
        self, send: Tensor, send_sizes: Sequence[int], receive: Tensor, receive_sizes: Sequence[int]
    ) -> Transfer[None]:
        if len(send):
            for part in receive.split(len(send)):
                part.copy_(send[: len(part)])
        return Transfer(lambda: None)

    def send_recv(self, sends: Mapping[int, Tensor], receives: Mapping[int, Tensor]) -> Transfer[None]:
        for x, into in zip(sends.values(), receives.values()):
            self.all_to_all(x.view(-1), (), into.view(-1), ())
        return Transfer(lambda: None)


def share_of(ulysses: int, ring: int = 1, overlap: bool = False) -> seqpar.Mesh:
    device = torch.empty(0, device=DEVICE).device

    def connect(name: str, groups: list[list[int]]) -> Comm:
        return Echo(0, len(groups[0]), device) if len(groups[0]) > 1 else SingleRankComm(device)

    return seqpar.Mesh(torch.arange(ulysses * ring).view(1, 1, ring, ulysses), 0, connect, overlap)
