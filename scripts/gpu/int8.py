"""`triton_int8` and the int8 wire: checked on hard inputs, and timed beside the exact kernels and SageAttention."""

import contextlib
import functools
import importlib.util
import os
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

import seqpar
import seqpar_kernels
from scripts.support import oracle
from scripts.support.threads import run_in_threads
from seqpar_kernels.fused import operators
from seqpar_kernels.triton_ops import int8_forward

from . import DEVICE, GPU
from .attention import DIM, HEADS, SHARD, TOKENS, Section, each_backend, random_tiles
from .measuring import Job, by_kind, profiler, race, randn, share_of, warm_up

# Rounding q, k and v of normal noise costs 1.2% at a head size of 128, and rounding the output brings that to 1.4%.
MAX_ERROR = 0.02


def int8() -> Section:
    # To compile less, the checks use the first tile that fits, and only the timed calls are tuned.
    with _first_tile_only():
        errors = {"this GPU's own": _errors(everything=True)}
        with _as_sm89():
            errors["as sm89"] = _errors(everything=False)

    whole, shard = randn(3, 1, TOKENS, HEADS // 8, DIM), randn(3, 1, SHARD, HEADS, DIM)
    ours = functools.partial(seqpar_kernels.attention, *whole, backend="triton_int8")
    jobs = {name: job for name, job in each_backend("exact", whole).items() if "triton" not in name or not GPU}
    jobs |= {"triton_int8": ours, **_sage(whole)}
    jobs["triton_int8, a quarter of the tiles"] = functools.partial(ours, pattern=random_tiles(whole[0], 0.25))
    for degrees in ((8, 1), (1, 8)):
        call = functools.partial(seqpar.attention, *shard, mesh=share_of(*degrees), lengths=[SHARD] * 8)
        jobs[f"{degrees}: exact"] = call
        jobs[f"{degrees}: int8 wire"] = functools.partial(call, wire="int8")
        jobs[f"{degrees}: int8 wire and triton_int8"] = functools.partial(call, wire="int8", backend="triton_int8")
    yield warm_up(jobs)
    int8_forward._tuned.cache.clear()  # other sections had the GPU too
    ours()
    tile = str(int8_forward._tuned.best_config)
    warm_up(jobs)
    times = race(jobs, runs=3)
    with profiler() as profile:
        ours()
    exact = min(t for name, t in times.items() if name.startswith("exact"))
    sage = {name: round(t / times["triton_int8"], 2) for name, t in times.items() if name.startswith("Sage")}
    yield {
        "ok": not operators._failed and all(x <= MAX_ERROR for found in errors.values() for x in found.values()),
        "kernels that failed their own check": sorted(operators._failed),
        f"relative error against float32 (at most {MAX_ERROR})": errors,
        "TFLOP": 4 * SHARD * TOKENS * HEADS * DIM / 1e12,
        "ms, rounding included": times,
        "tile": tile,
        "ms of one call, by kernel": by_kind(profile),
        "speed over the best exact kernel (target on an RTX 4090: 1.8)": round(exact / times["triton_int8"], 2),
        "speed over SageAttention (target for version 1: 1.0)": sage or "it is not installed",
    }


def _sage(qkv: Tensor) -> dict[str, Job]:
    if seqpar_kernels.explain(*qkv, backend="sage").backend:
        return {"SageAttention 2": functools.partial(seqpar_kernels.attention, *qkv, backend="sage")}
    if not (GPU and importlib.util.find_spec("sageattention")):
        return {}
    sageattn = importlib.import_module("sageattention").sageattn
    return {"SageAttention 1": functools.partial(sageattn, *qkv.clone(), tensor_layout="NHD")}  # it changes k


@contextlib.contextmanager
def _first_tile_only() -> Iterator[None]:
    tuner, prune = int8_forward._tuned, int8_forward._tuned.early_config_prune
    with mock.patch.object(tuner, "early_config_prune", lambda *args, **keywords: prune(*args, **keywords)[:1]):
        yield
    tuner.cache.clear()


@contextlib.contextmanager
def _as_sm89() -> Iterator[None]:
    """Use a GeForce card's tiles, pointer loads, matrix instructions and float16 sums on this GPU."""
    with (
        mock.patch("seqpar_kernels.triton_ops.tiles.family_of", return_value=80),
        mock.patch.object(int8_forward, "sums_in_half", return_value=True),
        mock.patch.dict(os.environ, DISABLE_MMA_V3="1", DISABLE_MMA_V5="1"),
    ):
        yield


def _errors(everything: bool) -> dict[str, float]:
    """Relative L2 errors of out, at a length that no tile divides. A wrong lse shows in the ring and the sinks."""
    tokens = 2003 if GPU else 150
    q, k, v = randn(3, 2, tokens, 2, DIM)
    key_mask = (torch.arange(tokens, device=DEVICE) % 3 != 1).expand(2, -1)
    huge = 1e6 if GPU else 1e3  # the interpreter's inputs are float16
    outlier = v.clone()
    outlier[:, 7] *= 1e3
    local = functools.partial(seqpar_kernels.attention, backend="triton_int8")

    def on_a_mesh(*qkv: Tensor, **options: Any) -> Any:
        def job(mesh: seqpar.Mesh) -> Any:
            return oracle.over_mesh(mesh, backend="triton_int8", wire="int8")(*qkv, **options)

        return run_in_threads(job, 2, 2, device=DEVICE)[0]

    def nan_where_masked(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        return local(q, *(x.masked_fill(~key_mask[:, :, None, None], torch.nan) for x in (k, v)), **options)

    cases: dict[str, tuple[Callable[..., Any], tuple[Tensor, ...], dict[str, Any]]] = {
        "dense": (local, (q, k, v), {}),
        "keys with a large mean, and sinks": (local, (q, k + 4, v), {"sinks": randn(2).float()}),
        "values beyond float16's range": (local, (q / huge, k * huge, v * huge), {}),
        "equal weights on equal values": (local, (q * 0, k * 0, torch.full_like(v, 1.99)), {}),
        "huge logits": (local, (k.sign() * huge, k.sign() * huge, v), {}),
        "an outlier in v": (local, (q, k, outlier), {}),
        "causal, NaN under a key mask": (nan_where_masked, (q, k, v), {"causal": True, "key_mask": key_mask}),
        "2 x 2 with the wire": (on_a_mesh, (q, k + 4, v), {}),
    }
    if everything:
        cases["tiles"] = local, (q, k, v), {"pattern": random_tiles(q, 0.5)}
    errors = {}
    for name, (attend, qkv, options) in cases.items():
        expected, _ = seqpar_kernels.attention(*(x.float() for x in qkv), **options, backend="reference")
        errors[name] = round(oracle.relative_l2(attend(*qkv, **options)[0], expected), 5)
    return errors
