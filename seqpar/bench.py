"""Time contenders against each other on all ranks."""

import functools
import json
import random
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

import seqpar_kernels

from . import schedulers
from .comm import Comm, distributed
from .mesh import init

ALONE = "compute alone"


class Timing(NamedTuple):
    """Seconds of the slowest rank. On a shared machine the minimum goes to whoever met a quiet moment."""

    minimum: float
    median: float


def race(contenders: Mapping[str, Callable[[], object]], comm: Comm, runs: int) -> dict[str, Timing]:
    """Time each contender `runs` times, interleaved in shuffled order."""
    names, order = list(contenders), random.Random(0)
    times = torch.zeros(1, 1 + runs, len(names), dtype=torch.float64)
    for run in range(1 + runs):  # the first warms up
        for index in order.sample(range(len(names)), len(names)):
            comm.sum(torch.zeros(1, device=comm.device)).item()  # a barrier
            start = time.perf_counter()
            contenders[names[index]]()
            if comm.device.type == "cuda":
                torch.cuda.synchronize()
            times[0, run, index] = time.perf_counter() - start
    slowest = comm.gather(times.to(comm.device), 0, [1] * comm.size).amax(0)[1:]
    return {name: Timing(x.min().item(), x.quantile(0.5).item()) for name, x in zip(names, slowest.T)}


def without_communication(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, comm: Comm, backend: str
) -> dict[str, Callable[[], Any]]:
    """This rank's share of the work as one kernel call, split by queries and by heads. The faster is the floor."""
    attend = functools.partial(seqpar_kernels.attention, backend=backend)
    by_heads = [x.tensor_split(comm.size, 2)[comm.rank].contiguous() for x in (q, k, v)]
    return {
        f"{ALONE}, by queries": functools.partial(attend, q.tensor_split(comm.size, 1)[comm.rank], k, v),
        f"{ALONE}, by heads": functools.partial(attend, *by_heads),
    }


def pop_floor(seconds: dict[str, Timing]) -> Timing:
    return Timing(*map(min, zip(*(seconds.pop(name) for name in list(seconds) if name.startswith(ALONE)))))


def bench_meshes(
    shape: tuple[int, int, int, int], dtype: str, backend: str, runs: int, threads: int, device: str, as_json: bool
) -> None:
    """Attention of (batch, tokens, heads, head_dim) on every mesh of this job's ranks."""
    world = distributed.world(device)
    cuda = world.device.type == "cuda"
    torch.set_num_threads(threads)
    generator = torch.Generator(world.device).manual_seed(0)
    q, k, v = (torch.randn(shape, generator=generator, device=world.device, dtype=getattr(torch, dtype)) for _ in "qkv")
    local = [x.tensor_split(world.size, 1)[world.rank].contiguous() for x in (q, k, v)]
    lengths = [x.shape[1] for x in q.tensor_split(world.size, 1)]

    contenders = without_communication(q, k, v, world, backend)
    expected, _ = seqpar_kernels.attention(local[0], k, v, backend=backend)
    errors = {}
    for ulysses in (n for n in range(world.size, 0, -1) if world.size % n == 0):
        for overlap in (True, False) if cuda and ulysses > 1 else (True,):
            mesh = init(ulysses, world.size // ulysses, overlap=overlap, device=device)
            name = f"ulysses {ulysses} x ring {mesh.ring}" + ", overlap=False" * (not overlap)
            contenders[name] = functools.partial(
                schedulers.attention, *local, mesh=mesh, backend=backend, lengths=lengths
            )
            error = (contenders[name]() - expected).abs().float().flatten()
            errors[name] = world.gather(torch.cat([error, error.new_zeros(1)]).amax()[None], 0, [1] * world.size).max()
    seconds = race(contenders, world, runs)
    if world.rank:
        return
    floor, kernel = pop_floor(seconds), seqpar_kernels.explain(q, k, v, backend=backend).backend
    hardware = torch.cuda.get_device_name() if cuda else f"CPU, {threads} thread{'s' * (threads > 1)} each"
    ranking = sorted(seconds, key=lambda name: sum(seconds[name]))
    if as_json:
        job = dict(zip(("batch", "tokens", "heads", "head_dim"), shape), dtype=dtype, backend=kernel, runs=runs)
        meshes = [{"name": x, "seconds": seconds[x]._asdict(), "max_error": float(errors[x])} for x in ranking]
        results = {"compute_alone_seconds": floor._asdict(), "meshes": meshes, "best": ranking[0]}
        print(json.dumps({"ranks": world.size, "hardware": hardware} | job | results, indent=2))
        return
    print(
        f"{world.size} ranks ({hardware}); batch {shape[0]}, {shape[1]} tokens, {shape[2]} heads of {shape[3]}, {dtype}"
    )
    print(f"backend {kernel}; the slowest rank, over {runs} interleaved runs\n")
    print(f"{'mesh':<36}{'min ms':>9}{'over compute':>14}{'median ms':>11}{'over compute':>14}{'max error':>11}")
    for name in (ALONE, *ranking):
        low, middle = seconds.get(name, floor)
        times = f"{low * 1e3:>9.1f}{low / floor.minimum:>14.3f}{middle * 1e3:>11.1f}{middle / floor.median:>14.3f}"
        print(f"{name:<36}{times}" + (f"{errors[name]:>11.1e}" if name in errors else ""))
    print(f"\nbest: {ranking[0]} (differences under 4% are ties)")
