"""One rank's share of Wan A14B at 720p, with random weights: blocks beside diffusers', and streamed weights."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import diffusers
import psutil
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqpar
from seqpar.weights.placement import place

from . import DEVICE, GPU
from .attention import Section
from .measuring import TRANSFERS, by_kind, milliseconds, now, peak_gigabytes, profiler, race, share_of, warm_up

DTYPE = torch.bfloat16 if GPU else torch.float32
GRID = (21, 90, 160) if GPU else (2, 8, 8)  # of latents: frames, rows, columns
SIZES = {} if GPU else {"num_attention_heads": 8, "attention_head_dim": 12, "ffn_dim": 32}
LAYERS = 2


def transformer(layers: int, placement: Any = "resident") -> Any:
    with torch.device(DEVICE):
        model = diffusers.WanTransformer3DModel(num_layers=layers, in_channels=36, **SIZES).eval()
    place([model], placement, torch.empty(0, device=DEVICE).device, DTYPE, pin_memory=True)
    return model


def call(model: Any, frames: int = GRID[0]) -> Callable[[], object]:
    latents, text = (torch.randn(x, device=DEVICE, dtype=DTYPE) for x in ((1, 36, frames, *GRID[1:]), (1, 512, 4096)))
    return functools.partial(model, latents, torch.tensor([500.0], device=DEVICE), text)


def with_context_parallelism(model: Any, ranks: int, compiled: bool) -> Any:
    """diffusers' Ulysses over cuDNN, on a fake process group. A copy stands in for each transfer."""
    diffusers.models.attention_dispatch._all_to_all_single = lambda x, group: x.clone()
    for module in model.modules():
        if hasattr(module, "processor"):
            module.set_attention_backend("_native_cudnn")
    model.enable_parallelism(config=diffusers.ContextParallelConfig(ulysses_degree=ranks))
    if compiled:
        for layer in model.blocks:
            layer.forward = torch.compile(layer.forward, dynamic=False)
    return model


class Blocks:
    """A model's call, in which `enter` and `leave` run around the blocks."""

    def __init__(self, model: Any) -> None:
        self.call, self.enter, self.leave = call(model), now, now
        hooks = (lambda *_: self.enter() and None), (lambda *_: self.leave() and None)
        for hook in hooks:
            hook.tokenwise = True
        model.blocks[0].register_forward_pre_hook(hooks[0])
        model.blocks[-1].register_forward_hook(hooks[1])

    def __call__(self) -> object:
        return self.call()

    def milliseconds(self) -> float:
        marks: list[float] = []
        self.enter = self.leave = lambda: marks.append(now())
        self.call()
        self.call()
        return (marks[3] - marks[2]) * 1e3 / LAYERS

    def profile(self) -> dict[str, Any]:
        profile = profiler()
        self.enter, self.leave = (lambda: (now(), profile.start())), (lambda: (now(), profile.stop()))
        self.call()
        self.enter = self.leave = now
        kinds, others = ({name: round(t / LAYERS, 3) for name, t in x.items()} for x in by_kind(profile))
        outside = kinds["other"] / (sum(kinds.values()) - kinds[TRANSFERS] or 1)
        return {"ms": kinds, "outside attention and matmuls": round(outside, 4), "others": others}


@torch.no_grad()
def block(ranks: int) -> Section:
    """Ulysses on NVLink, one block. Both libraries attend with cuDNN, and a copy stands in for each transfer."""
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    ours = {"seqpar": {}, "seqpar, not fused": {"fuse_norms": False}, "seqpar, followed": {"follow": True}}
    theirs = ("diffusers", "diffusers, compiled") if GPU else ()
    stock = transformer(LAYERS)
    models = {name: copy.deepcopy(stock) for name in (*ours, *theirs)}
    for name, options in ours.items():
        seqpar.parallelize(models[name], share_of(ranks), **options)
    for name in theirs:
        with_context_parallelism(models[name], ranks, compiled="compiled" in name)
    jobs, first = {name: Blocks(model) for name, model in models.items()}, {}
    for name, job in jobs.items():
        start, _ = now(), warm_up({name: job})
        first[name] = round(now() - start, 1)
    yield None
    times = race(jobs, Blocks.milliseconds, runs=9)
    yield {
        name: {
            "a block's ms": times[name],
            "peak GB": peak_gigabytes(job),
            "first call's s": first[name],
            **job.profile(),
        }
        for name, job in jobs.items()
    }


@torch.no_grad()
def streaming() -> Section:
    """Six blocks on one GPU, at a size where a block's weights take about as long to arrive as it takes to run."""
    jobs, before = {}, 0
    for placement in ("resident", "streamed"):
        before = psutil.Process().memory_info().rss
        model = transformer(6, placement)
        grown = psutil.Process().memory_info().rss - before
        seqpar.parallelize(model, share_of(1))
        jobs[placement] = call(model, 6 if GPU else 1)
    yield warm_up(jobs)
    slices, weights = [x.local for x in model.streamer.blocks], sum(p.nbytes for p in model.blocks.parameters())
    room = torch.empty_like(slices[0], device=DEVICE)
    yield {
        "ms": race(jobs, runs=3),
        "the copies alone, ms": round(milliseconds(lambda: [room.copy_(x, non_blocking=True) for x in slices]), 1),
        "pinned": GPU and all(x.is_pinned() for x in slices),
        "host memory over the weights": round(grown / weights, 3),
    }
