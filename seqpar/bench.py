"""`seqpar bench`, and the timing of several functions against each other on all ranks."""

import functools
import json
import math
import random
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

import seqpar_kernels
from seqpar_kernels import patterns, regions, selection
from seqpar_kernels.contract import Pattern

from . import schedulers
from .comm import Comm, distributed
from .mesh import init

COMPUTE_ALONE = "compute alone"
PATTERNS = ("window", "packed", "block-causal", "tiles")


class Timing(NamedTuple):
    """The slowest rank's time in seconds. On a shared machine the minimum is noisy, so the median is kept too."""

    minimum: float
    median: float


def time_interleaved(contenders: Mapping[str, Callable[[], object]], comm: Comm, runs: int) -> dict[str, Timing]:
    """Time each contender `runs` times, interleaved in shuffled order."""
    names, order = list(contenders), random.Random(0)
    times = torch.zeros(1, 1 + runs, len(names), dtype=torch.float64)
    for run in range(1 + runs):  # the first run is a warm-up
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
    """Return this rank's share of the work as one kernel call, in two variants: split by queries, and by heads.

    The faster of the two is the baseline that a parallel schedule is compared with.
    """
    attend = functools.partial(seqpar_kernels.attention, backend=backend)
    by_heads = [x.tensor_split(comm.size, 2)[comm.rank].contiguous() for x in (q, k, v)]
    return {
        f"{COMPUTE_ALONE}, by queries": functools.partial(attend, q.tensor_split(comm.size, 1)[comm.rank], k, v),
        f"{COMPUTE_ALONE}, by heads": functools.partial(attend, *by_heads),
    }


def pop_baseline(seconds: dict[str, Timing]) -> Timing:
    """Remove the timings of `without_communication` from `seconds`, and return the best of them."""
    return Timing(*map(min, zip(*(seconds.pop(name) for name in list(seconds) if name.startswith(COMPUTE_ALONE)))))


class BenchSettings(NamedTuple):
    """The settings of one `seqpar bench` run. The first four fields are the shape of q, k and v."""

    batch: int
    tokens: int
    heads: int
    head_dim: int
    dtype: str
    backend: str
    runs: int
    threads: int
    device: str
    patterns: tuple[str, ...] = ()
    keep: float = 0.25
    wire: str | None = None


def sample_pattern(name: str, work: BenchSettings, device: torch.device) -> tuple[Pattern, float]:
    """Build the named pattern to keep about `work.keep` of the scores, and return it with the fraction it keeps."""
    n, keep = work.tokens, work.keep

    def with_share(pattern: Pattern) -> tuple[Pattern, float]:
        bands = regions.bands(regions.MaskRule(False, pattern.kind, pattern.numbers), (n, n), range(n), range(n))
        return pattern, regions.area(bands) / n**2

    if name == "window":
        reach = round(n * (1 - math.sqrt(1 - keep)))
        return with_share(patterns.window(reach, reach))
    if name == "packed":
        return with_share(patterns.packed([*range(0, n, max(1, round(keep * n))), n]))
    if name == "block-causal":
        blocks = 16 if keep < 0.54 else round(1 / (2 * keep - 1))  # b blocks keep at most (b + 1) / 2b
        windows = (patterns.block_causal(-(-n // blocks), window) for window in range(1, blocks + 1))
        return min(map(with_share, windows), key=lambda found: abs(found[1] - keep))
    sizes = torch.tensor([len(tile) for tile in torch.arange(n).split(128)], dtype=torch.float64)
    order = torch.rand(1, work.heads, len(sizes), len(sizes), generator=torch.Generator().manual_seed(0)).argsort()
    # Every row keeps the same number of tiles, chosen at random.
    kept = order < max(1, round(keep * len(sizes)))
    return patterns.tiles(kept.to(device)), (kept * sizes.outer(sizes)).sum().item() / (work.heads * n**2)


def bench_meshes(work: BenchSettings, as_json: bool) -> None:
    """Time attention on every mesh of this job's ranks, dense and with each pattern. Rank 0 prints the results."""
    world, backend = distributed.world(work.device), work.backend
    cuda = world.device.type == "cuda"
    torch.set_num_threads(work.threads)
    generator, dtype = torch.Generator(world.device).manual_seed(0), getattr(torch, work.dtype)
    q, k, v = (torch.randn(work[:4], generator=generator, device=world.device, dtype=dtype) for _ in "qkv")
    local = [x.tensor_split(world.size, 1)[world.rank].contiguous() for x in (q, k, v)]
    lengths = [x.shape[1] for x in q.tensor_split(world.size, 1)]
    meshes = {}
    for ulysses in range(world.size, 0, -1):
        ring, remainder = divmod(world.size, ulysses)
        if remainder:
            continue
        name = f"ulysses {ulysses} x ring {ring}"
        meshes[name] = init(ulysses, ring, overlap=True, device=work.device)
        if cuda and ulysses > 1:
            meshes[f"{name}, overlap=False"] = init(ulysses, ring, overlap=False, device=work.device)
    samples = {name: sample_pattern(name, work, world.device) for name in work.patterns}

    contenders, errors = without_communication(q, k, v, world, backend), {}
    exact_backend = "sdpa" if backend != "auto" and selection.backends()[backend].lossy else backend
    for kind, pattern in {"": None, **{name: pattern for name, (pattern, _) in samples.items()}}.items():
        whole, _ = seqpar_kernels.attention(q, k, v, backend=exact_backend, pattern=pattern)
        for name, mesh in meshes.items():
            options: dict[str, Any] = {"mesh": mesh, "backend": backend, "lengths": lengths, "pattern": pattern}
            contenders[kind + name] = call = functools.partial(schedulers.attention, *local, **options, wire=work.wire)
            error = (call() - whole.tensor_split(world.size, 1)[world.rank]).abs().float().flatten()
            largest = torch.cat([error, error.new_zeros(1)]).amax()[None]
            errors[kind + name] = world.gather(largest, 0, [1] * world.size).max().item()
    seconds = time_interleaved(contenders, world, work.runs)
    if world.rank:
        return

    def row(kind: str, name: str) -> dict[str, Any]:
        return {"name": name, "seconds": seconds[kind + name]._asdict(), "max_error": errors[kind + name]}

    ranking, threads = sorted(meshes, key=lambda name: sum(seconds[name])), work.threads
    hardware = torch.cuda.get_device_name() if cuda else f"CPU, {threads} {'threads' if threads > 1 else 'thread'} each"
    report = {"ranks": world.size, "hardware": hardware, **work._asdict(), "best": ranking[0]}
    report["backend"] = seqpar_kernels.explain(q, k, v, backend=backend).backend
    report["compute_alone_seconds"] = pop_baseline(seconds)._asdict()
    report["meshes"] = [row("", name) for name in ranking]
    report["patterns"] = [
        row(kind, name)
        | {"pattern": kind, "share": share, "over_dense": seconds[kind + name].minimum / seconds[name].minimum}
        for kind, (_, share) in samples.items()
        for name in ranking
    ]
    print(json.dumps(report, indent=2) if as_json else "\n".join(_table(report)))


def _table(report: dict[str, Any]) -> Iterator[str]:
    yield "{ranks} ranks ({hardware}); batch {batch}, {tokens} tokens, {heads} heads of {head_dim}, {dtype}".format(
        **report
    )
    wire = f", wire {report['wire']}" if report["wire"] else ""
    yield f"backend {report['backend']}{wire}; the slowest rank, over {report['runs']} interleaved runs\n"
    yield f"{'mesh':<36}{'min ms':>9}{'over compute':>14}{'median ms':>11}{'over compute':>14}{'max error':>11}"
    floor = Timing(**report["compute_alone_seconds"])
    rows: list[dict[str, Any]] = [{"name": COMPUTE_ALONE, "seconds": floor._asdict()}, *report["meshes"]]
    for row in rows:
        low, middle = Timing(**row["seconds"])
        times = f"{low * 1e3:>9.1f}{low / floor.minimum:>14.3f}{middle * 1e3:>11.1f}{middle / floor.median:>14.3f}"
        yield f"{row['name']:<36}{times}" + (f"{row['max_error']:>11.1e}" if "max_error" in row else "")
    if report["patterns"]:
        columns = f"{'share':>7}{'min ms':>9}{'over dense':>12}{'max error':>11}"
        yield f"\n{'pattern':<14}{'mesh':<36}{columns}"
    for row in report["patterns"]:
        times = f"{row['seconds']['minimum'] * 1e3:>9.1f}{row['over_dense']:>12.3f}"
        yield f"{row['pattern']:<14}{row['name']:<36}{row['share']:>7.3f}{times}{row['max_error']:>11.1e}"
    yield f"\nbest: {report['best']} (differences under 4% are ties)"
