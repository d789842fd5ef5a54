"""Run a step of the real Wan2.2 on fake tensors and a fake process group, and set `seqpar plan`'s figures beside it.

The loader's placement and the schedulers all run as they would on GPUs; only the data is missing.
"""

import argparse
import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqpar
from seqpar.generate import placement
from seqpar.generate.wan import fp8
from seqpar.metering import Meter
from seqpar.planning.catalogue import GPUS, MODELS, Model
from seqpar.planning.estimate import Cluster, Estimate, Run, estimate

LATENTS = {"I2V-A14B": (21, 90, 160), "TI2V-5B": (31, 44, 80)}  # 720p: 81 frames, and 121


class Job(NamedTuple):
    ulysses: int
    ring: int
    weights: str
    gpu: str = "h100"
    model: str = "I2V-A14B"
    fp8: bool = False


JOBS = [
    Job(2, 2, "resident"),
    Job(2, 2, "sharded"),
    Job(2, 2, "streamed"),
    Job(8, 1, "sharded", "l40s"),
    Job(8, 8, "sharded"),
    Job(4, 1, "resident", "rtx4090", "TI2V-5B"),
    Job(1, 1, "resident", fp8=True),
]


class Trace(NamedTuple):
    memory: int
    all_to_all_bytes: int
    ring_bytes: int
    weight_bytes: int
    stored_bytes: int  # of both experts' weights, on this rank or on its host


@contextlib.contextmanager
def fake_group(ranks: int) -> Iterator[None]:
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextlib.contextmanager
def as_on_an_h100() -> Iterator[None]:
    """For fake CPU tensors: the GPU's schedules, backend and fused operators."""
    with (
        mock.patch("seqpar_kernels.contract.placement", lambda _: ("cuda", 90)),
        mock.patch("torch.backends.cudnn.version", lambda: 91900),
        mock.patch("seqpar_kernels.backends.proof._proves", lambda *_: True),
        mock.patch("seqpar_kernels.operators.interpreted", lambda: True),
    ):
        yield


def build(model: Model) -> Any:
    sizes = {"in_channels": model.in_channels, "out_channels": model.out_channels, "ffn_dim": model.ffn_dim}
    return WanTransformer3DModel(num_attention_heads=model.heads, num_layers=model.layers, **sizes).eval()


@torch.no_grad()
def trace(job: Job) -> Trace:
    """One pass of one expert, with the other loaded; a guided step's bytes are twice that."""
    model, latent, cpu = MODELS[job.model], LATENTS[job.model], torch.device("cpu")
    with fake_group(job.ulysses * job.ring), as_on_an_h100():
        mesh = seqpar.init(job.ulysses, job.ring, overlap=not GPUS[job.gpu].nvlink, device="cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            experts = [build(model) for _ in range(model.experts)]
            placement.place(experts, job.weights, cpu, torch.bfloat16, convert=fp8.quantise if job.fp8 else None)
            seqpar.parallelize(experts[0], mesh)
            stored = [p for expert in experts for p in expert.parameters() if not p.is_meta]
            stored += [block.own for block in experts[0].streamer.blocks] if job.weights == "sharded" else []
            with Meter(stored) as meter:
                timestep = (
                    torch.ones(1, latent[0] * latent[1] * latent[2] // 4)
                    if model.per_token_timesteps
                    else torch.ones(1)
                )
                inputs = torch.empty(1, model.in_channels, *latent), torch.empty(1, 512, model.text_dim)
                experts[0](inputs[0].bfloat16(), timestep, inputs[1].bfloat16())
    sent = (2 * meter.sent[kind] for kind in ("all-to-all", "point-to-point", "all-gather"))
    return Trace(meter.peak, *sent, sum(x.nbytes for x in stored))


def planned(job: Job) -> Estimate:
    (frames, height, width), ranks = LATENTS[job.model], job.ulysses * job.ring
    cluster = Cluster(GPUS[job.gpu], ranks, min(ranks, 8), 25e9)
    tokens, run = frames * height * width // 4, Run(fp8=job.fp8, fp8_products=job.fp8)
    return estimate(MODELS[job.model], tokens, cluster, job.ulysses, job.ring, 1, job.weights, run)


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("| model | mesh | weights | their GB | traced peak GB | planned | traced bytes a step | planned |")
    print("|---" * 8 + "|")
    for job in JOBS:
        found, plan = trace(job), planned(job)
        sent = plan.all_to_all_bytes, plan.ring_bytes, plan.weight_bytes
        print(
            f"| {job.model} | {job.ulysses} x {job.ring} | {job.weights}{', fp8' * job.fp8} "
            f"| {found.stored_bytes / 1e9:.2f} | {found.memory / 1e9:.2f} "
            f"| {plan.memory / 1e9:.2f} | {sum(found[1:4]):,} | {sum(sent):,} |",
            flush=True,
        )
