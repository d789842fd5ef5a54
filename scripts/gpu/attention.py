"""Attention at Wan's 720p size, as one rank of 8 runs it: kernels, schedules, and patterns beside their peers."""

import functools
import os
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import BlockMask, create_block_mask, flex_attention

import seqpar
import seqpar_kernels
from seqpar.schedulers.sparse import api as sparse
from seqpar.schedulers.sparse.order import TokenGrid
from seqpar_kernels import regions, selection
from seqpar_kernels.contract import NATIVE_TILE
from seqpar_kernels.fused import operators

from . import DEVICE, DTYPE, GPU
from .measuring import TRANSFERS, Job, by_kind, profiler, race, randn, retune, share_of, warm_up

TOKENS, HEADS, DIM, TEXT = (75600, 40, 128, 512) if GPU else (168, 8, 16, 8)
SHARD, FRAME = TOKENS // 8, TOKENS // 21

Section = Iterator[dict[str, Any] | None]


def each_backend(label: str, qkv: Any, **options: Any) -> dict[str, Job]:
    names = (name for name, x in selection.backends().items() if not x.lossy and name not in ("reference", "fa3_hub"))
    usable = [name for name in names if seqpar_kernels.explain(*qkv, **options, backend=name).backend]
    return {f"{label}: {x}": functools.partial(seqpar_kernels.attention, *qkv, **options, backend=x) for x in usable}


def kernels() -> Section:
    def training(attend: Any, dout: torch.Tensor) -> None:
        torch.autograd.grad(attend()[0], attend.args, dout)

    whole, step = randn(3, 1, TOKENS, HEADS // 8, DIM), randn(3, 1, SHARD, HEADS, DIM)
    keys = torch.arange(TOKENS, device=DEVICE)[None]
    jobs = each_backend("Ulysses of 8", whole) | each_backend("a hop of a ring of 8", step)
    jobs |= each_backend("cross-attention", (step[0], *randn(2, 1, TEXT, HEADS, DIM)))
    jobs |= each_backend("causal", whole, causal=True)
    jobs |= each_backend("a mask that keeps 99%", whole, key_mask=keys % 100 > 0)
    jobs |= each_backend("a mask that keeps half", whole, key_mask=keys % 2 > 0)
    jobs["Ulysses of 8: torch's own"] = lambda: F.scaled_dot_product_attention(*whole.transpose(2, 3))
    for name, attend in each_backend("a hop, and backward", [x.clone().requires_grad_() for x in step]).items():
        jobs[name] = functools.partial(training, attend, step[0])
    yield warm_up(jobs)
    retune(jobs)
    chosen = {"dense": seqpar_kernels.explain(*whole), "masked": seqpar_kernels.explain(*whole, key_mask=keys > 0)}
    results = {"auto": {case: found.backend for case, found in chosen.items()}}
    yield results | {"TFLOP, Ulysses of 8": 4 * SHARD * TOKENS * HEADS * DIM / 1e12, "ms": race(jobs, runs=5)}


def pointer_loads() -> Section:
    """The kernels that GPUs below sm90 get, forced on this GPU: checked, and timed beside this GPU's own kernels."""
    errors = _as_sm80(_errors_against_float32)
    if not all(error <= operators.TOLERANCE[DTYPE] for found in errors.values() for error in found.values()):
        raise ArithmeticError(f"relative errors against float32 are over {operators.TOLERANCE[DTYPE]}: {errors}")

    qkv = _packed(1, TOKENS, HEADS // 8, DIM)
    dout, jobs = randn(*qkv[0].shape), {}
    for name, options in {"dense": {}, "a quarter of the tiles": {"pattern": random_tiles(qkv[0], 0.25)}}.items():
        forward = functools.partial(seqpar_kernels.attention, *qkv, **options, backend="triton")
        training = functools.partial(_with_gradients, qkv, dout, **options, backend="triton")
        for label, job in {name: forward, f"{name}, and backward": training}.items():
            jobs[f"{label}: as sm80"] = functools.partial(_as_sm80, job)
            jobs[f"{label}: this GPU's own"] = job
    jobs["dense: torch's own"] = lambda: F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in qkv))
    yield warm_up(jobs)
    retune(jobs)
    yield {
        "relative error against float32": errors,
        "TFLOP, dense forward": 4 * SHARD * TOKENS * HEADS * DIM / 1e12,
        "ms": race(jobs, runs=5),
    }


def _as_sm80(job: Job) -> Any:
    """Run `job` with sm80's tiles and pointer loads. The variables make Triton multiply with sm80's `mma.sync` too."""
    with (
        mock.patch("seqpar_kernels.triton_ops.tiles.family_of", return_value=80),
        mock.patch.dict(os.environ, DISABLE_MMA_V3="1", DISABLE_MMA_V5="1"),
    ):
        return job()


def _packed(batch: int, tokens: int, heads: int, dim: int) -> tuple[torch.Tensor, ...]:
    """q, k and v as the schedulers pack them: views of one buffer, with the tokens outermost."""
    return randn(tokens, batch, 3 * heads, dim).transpose(0, 1).chunk(3, dim=2)


def random_tiles(q: torch.Tensor, share: float, size: int = NATIVE_TILE) -> Any:
    count = -(-q.shape[1] // size)
    keep = torch.rand(1, q.shape[2], count, count, device=DEVICE) < share
    return seqpar.patterns.tiles(keep | torch.eye(count, dtype=torch.bool, device=DEVICE), size)


def _with_gradients(qkv: Any, dout: torch.Tensor, **options: Any) -> dict[str, torch.Tensor]:
    leaves = [x.detach().requires_grad_() for x in qkv]
    out, lse = seqpar_kernels.attention(*leaves, **options)
    return dict(zip(("out", "lse", "dq", "dk", "dv"), (out, lse, *torch.autograd.grad(out, leaves, dout))))


def _errors_against_float32() -> dict[str, dict[str, float]]:
    """Relative L2 errors of each result, at a length that no tile divides."""
    batch, tokens = (2, 2003) if GPU else (1, 150)
    qkv = _packed(batch, tokens, 2, DIM)
    key_mask = (torch.arange(tokens, device=DEVICE) % 3 != 1).expand(batch, -1)
    # At 720p, the buffer of a batch of two has more than 2^31 elements. This reads its last head.
    q, k, v = (x[:, :, -1:] for x in _packed(2, TOKENS, HEADS, DIM))
    cases = {
        "dense": (qkv, {}),
        "causal, with a key mask": (qkv, {"causal": True, "key_mask": key_mask}),
        "tiles": (qkv, {"pattern": random_tiles(qkv[0], 0.5)}),
        "tiles of 64": (qkv, {"pattern": random_tiles(qkv[0], 0.5, 64)}),
        "head size 72": (_packed(batch, tokens, 1, 72), {}),
        "64-bit offsets": ((q[:, -150:], k, v), {}),
    }
    errors = {}
    for name, (inputs, options) in cases.items():
        dout = randn(*inputs[0].shape)
        found = _with_gradients(inputs, dout, **options, backend="triton")
        expected = _with_gradients([x.float() for x in inputs], dout.float(), **options, backend="reference")
        errors[name] = {key: round(((found[key] - x).norm() / x.norm()).item(), 6) for key, x in expected.items()}
    return errors


def ring() -> Section:
    """GPU time of a call, less the copies that stand in for its transfers, over one kernel call of the same work."""
    shard, whole = randn(3, 1, SHARD, HEADS, DIM), randn(3, 1, TOKENS, HEADS // 8, DIM)
    jobs: dict[str, Job] = {"one call": functools.partial(seqpar_kernels.attention, *whole)}
    meshes = {"8 x 1": (8, 1), "8 x 1, overlapped": (8, 1, True), "4 x 2": (4, 2), "2 x 4": (2, 4), "1 x 8": (1, 8)}
    for name, degrees in meshes.items():
        jobs[name] = functools.partial(seqpar.attention, *shard, mesh=share_of(*degrees), lengths=[SHARD] * 8)
    jobs |= {f"{name}, int8 wire": functools.partial(jobs[name], wire="int8") for name in ("8 x 1", "1 x 8")}
    others = {}

    def busy(job: Job) -> float:
        job()
        with profiler() as profile:
            for _ in range(3):
                job()
        kinds, others[job] = by_kind(profile)
        return (sum(kinds.values()) - kinds[TRANSFERS]) / 3 or 1.0

    yield warm_up(jobs)
    times = race(jobs, busy)
    yield {
        "ms": times,
        "over one call (target for a ring: 1.03)": {name: round(t / times["one call"], 3) for name, t in times.items()},
        "ms outside the kernel": {name: round(sum(others[job].values()) / 3, 3) for name, job in jobs.items()},
    }


def patterns() -> Section:
    qkv, tiles, chunk = randn(3, 1, TOKENS, HEADS // 8, DIM), -(-TOKENS // NATIVE_TILE), 3 * FRAME
    keep = torch.rand(1, HEADS // 8, tiles, tiles, device=DEVICE) < 0.25
    cases = {
        "window": (seqpar.patterns.window(chunk, chunk), lambda b, h, i, j: (i - j).abs() <= chunk),
        "packed": (seqpar.patterns.packed(range(0, TOKENS + 1, chunk)), lambda b, h, i, j: i // chunk == j // chunk),
        "block-causal": (seqpar.patterns.block_causal(chunk), lambda b, h, i, j: i // chunk >= j // chunk),
        "tiles": (seqpar.patterns.tiles(keep), None),
    }
    jobs, shares, leaves = each_backend("dense", qkv), {}, [x.clone().requires_grad_() for x in qkv]
    for name, (pattern, sees) in cases.items():
        found = regions.bands(
            regions.MaskRule(False, pattern.kind, pattern.numbers), (TOKENS,) * 2, *[range(TOKENS)] * 2
        )
        shares[name] = round(keep.float().mean().item() if sees is None else regions.area(found) / TOKENS**2, 3)
        native = {x: job for x, job in each_backend(name, qkv, pattern=pattern).items() if "fa" in x or "triton" in x}
        jobs |= native | {
            f"{name}, and backward: auto": lambda pattern=pattern: torch.autograd.grad(
                seqpar_kernels.attention(*leaves, pattern=pattern)[0], leaves, qkv[0]
            )
        }
        if GPU:
            jobs[f"{name}: FlexAttention"] = _flex(qkv, keep, sees)

    mesh = share_of(1)

    def chosen() -> object:
        return sparse.attention(
            qkv, mesh, [TOKENS], TokenGrid(TOKENS // FRAME, *((45, 80) if GPU else (1, FRAME))), 0.25
        )

    jobs["Sparse(keep=0.25), choosing included"] = chosen
    yield warm_up(jobs)
    retune(jobs)
    times = race(jobs, runs=5)
    speed_up = (
        min(t for name, t in times.items() if name.startswith("dense")) / times["Sparse(keep=0.25), choosing included"]
    )
    yield {"share of the scores": shares, "ms": times, "Sparse over the best dense (target 3)": round(speed_up, 2)}


def _flex(qkv: torch.Tensor, keep: torch.Tensor, sees: Any) -> Job:
    if sees is None:
        counts, order = keep.sum(3, dtype=torch.int32), (~keep).int().argsort(dim=3, stable=True).int()
        lists = torch.zeros_like(counts), torch.zeros_like(order), counts, order
        mask = BlockMask.from_kv_blocks(*lists, seq_lengths=(TOKENS, TOKENS))
    else:
        mask = torch.compile(create_block_mask, dynamic=False)(sees, None, None, TOKENS, TOKENS, device=DEVICE)
    return functools.partial(torch.compile(flex_attention, dynamic=False), *qkv.transpose(2, 3), block_mask=mask)
