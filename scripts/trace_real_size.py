"""Trace whole Wan2.2 requests at 720p on tensors without data, and set `seqpar plan`'s memory beside each.

Each request is traced stage by stage, with the placement and the bands that the planner chooses for it. A stage's peak
is what its trace allocates plus the weights that are on the GPU meanwhile. The script prints the manual's table, and
fails if a request is over its budget or the plan is more than 10% from the trace.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import math
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple
from unittest import mock

import torch
import torch.distributed as dist
import transformers
from diffusers import WanTransformer3DModel
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqpar
from scripts.support import vae_traces
from scripts.support.metering import Meter
from seqpar.families.wan.model_sizes import TEXT_TOKENS, ModelSizes, TextEncoderSizes
from seqpar.families.wan.recipes import RECIPES
from seqpar.families.wan.sizing import OFFICIAL_SIZES
from seqpar.planning import denoiser_memory
from seqpar.planning.deployment import Cluster, Deployment, Workload
from seqpar.planning.fitting import MemoryFlags, MemoryPlan
from seqpar.planning.gpus import GPUS
from seqpar.planning.meshes import estimate
from seqpar.wan import sparse as wan_sparse
from seqpar.wan.sparse import Sparse, Sparsifier
from seqpar.weights import placement, quantization
from seqpar.weights.loras.layers import LoraLayer
from seqpar.weights.placement import WeightPlacement
from seqpar.weights.quantization.packed import PackedCost, PackedLinear, PackedWeight
from seqpar.weights.quantization.packings import GgufBlocks
from seqpar.weights.streaming import Residency
from seqpar_kernels.backends import BUILT_IN

CARDS = {16: "rtx4080", 24: "rtx4090", 32: "rtx5090", 48: "l40s", 80: "a100"}  # by their GB
HOST_BYTES = 128e9
GGUF = (
    "Q4_K_M"  # as a job's quantisation. Here it has Q6_K for each layer of values and each last one, and Q4_K otherwise
)
_BLOCK_BYTES = {"Q4_K": 144, "Q6_K": 210}  # of 256 values


class Job(NamedTuple):
    """One pass of a transformer."""

    ulysses: int
    ring: int
    weights: WeightPlacement
    gpu: str = "h100"
    model: str = "I2V-A14B"
    quantization: str | None = None
    fused: bool = True
    lora_rank: int = 0
    layers: int | None = None  # fewer than the model has, for a quicker trace
    residency: Residency | None = None
    sparse: Sparse | None = None
    host_bytes: float = HOST_BYTES


class Trace(NamedTuple):
    memory: int
    all_to_all_bytes: int  # in a guided step
    ring_bytes: int
    weight_bytes: int
    stored_bytes: int  # of the weights that stay on the GPU between passes
    offloaded_bytes: int  # of those that this rank keeps on the host


def workload(name: str) -> Workload:
    model, recipe = OFFICIAL_SIZES[name], RECIPES[name]
    height = 720 // model.pixels_per_token * model.pixels_per_token
    return Workload(recipe.frames, height, 1280, recipe.steps, from_image=name != "T2V-A14B")


def deployment(job: Job) -> Deployment:
    model, ranks = OFFICIAL_SIZES[job.model], job.ulysses * job.ring
    model = dataclasses.replace(model, layers=job.layers or model.layers)
    cluster = Cluster(GPUS[job.gpu], ranks, min(ranks, 8), host_memory=job.host_bytes)
    loras = 2 * job.lora_rank * model.layers * (18 * model.dim + 2 * model.ffn_dim)
    layer = gguf_cost(model) if job.quantization == GGUF else quantization.by_name(job.quantization)
    return Deployment(
        model, cluster, job.ulysses, job.ring, quantization=layer, fused=job.fused, lora_bytes=loras, sparse=job.sparse
    )


def gguf_weight(name: str, outputs: int, inputs: int) -> PackedWeight:
    kind = "Q6_K" if name.endswith(("to_v", "net.2")) else "Q4_K"
    packing = GgufBlocks(kind, 256, _BLOCK_BYTES[kind])
    packing.load()
    codes = torch.empty(outputs, inputs // 256 * _BLOCK_BYTES[kind], dtype=torch.uint8)
    return PackedWeight(packing, (outputs, inputs), {"qweight": codes})


def gguf_cost(model: ModelSizes) -> PackedCost:
    with torch.device("meta"):
        layers = quantization.eligible_layers(build(dataclasses.replace(model, layers=1)).blocks[0])
        weights = [gguf_weight(name, *layer.weight.shape) for name, layer in layers.items()]
    return PackedCost(weights[0].packing, sum(x.nbytes for x in weights) / sum(math.prod(x.shape) for x in weights))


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
    without_flash = {name: backend for name, backend in BUILT_IN.items() if name not in ("fa2", "fa3", "fa4", "vllm")}
    with (
        mock.patch.dict(BUILT_IN, without_flash, clear=True),  # where they are installed, they would ask for a GPU
        mock.patch("seqpar_kernels.contract.device_and_arch", lambda _: ("cuda", 90)),
        mock.patch("torch.backends.cudnn.version", lambda: 91900),
        mock.patch("seqpar_kernels.backends.self_test._passes_on", lambda *_: True),
        mock.patch("seqpar_kernels.fused.operators.interpreted", lambda: True),
        mock.patch.object(Sparsifier, "_progress", lambda *_: 1.0),  # a late step, as a fake timestep has no value
        mock.patch.object(Sparsifier, "end", lambda _: None),
        mock.patch("seqpar.wan.sparse._attention", wan_sparse._run),  # the operator would hide its body from a trace
        mock.patch("seqpar_kernels.backends.triton.interpreted", lambda: False),
    ):
        yield


def build(model: ModelSizes) -> Any:
    sizes = {"in_channels": model.in_channels, "out_channels": model.out_channels, "ffn_dim": model.ffn_dim}
    return WanTransformer3DModel(num_attention_heads=model.heads, num_layers=model.layers, **sizes).eval()


def convert(job: Job, model: Any, path: str, block: torch.nn.Module) -> None:
    """Give a block the job's quantisation and its unmerged LoRA."""
    quantized = None if job.quantization == GGUF else quantization.by_name(job.quantization)
    for name, linear in quantization.eligible_layers(block).items():
        layer: torch.nn.Module = linear
        if quantized is not None:
            layer = quantized(linear.weight, linear.bias, torch.bfloat16, quantized.has_matmul(GPUS[job.gpu].arch))
        elif job.quantization == GGUF:
            weight = gguf_weight(name, *linear.weight.shape).to(linear.weight.device)
            layer = PackedLinear(weight, linear.bias, torch.bfloat16, uses_matmul=False)
        if job.lora_rank:
            down = torch.empty(job.lora_rank, linear.in_features)
            layer = LoraLayer(layer, down, torch.empty(linear.out_features, job.lora_rank))
        block.set_submodule(name, layer)


def inputs(name: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The latents, the timestep and the prompt of one pass at 720p."""
    model, (frames, height, width, *_) = OFFICIAL_SIZES[name], workload(name)
    grid = 1 + frames // 4, 2 * height // model.pixels_per_token, 2 * width // model.pixels_per_token
    latents = torch.empty(1, model.in_channels, *grid, dtype=torch.bfloat16)
    timestep = torch.ones((1, model.tokens(frames, height, width)) if model.per_token_timesteps else 1)
    return latents, timestep, torch.empty(1, TEXT_TOKENS, model.text_dim, dtype=torch.bfloat16)


@functools.cache
@torch.no_grad()
def trace(job: Job) -> Trace:
    """One pass of one expert, with the other loaded, and with the latents that a pipeline holds in a later step."""
    model = deployment(job).model
    with fake_group(job.ulysses * job.ring), as_on_an_h100():
        mesh = seqpar.init(job.ulysses, job.ring, overlap=not GPUS[job.gpu].nvlink, device="cpu")
        with FakeTensorMode(allow_non_fake_inputs=True):
            experts = [build(model) for _ in range(model.experts)]
            placement.place(experts, job.weights, mesh.device, torch.bfloat16, convert=functools.partial(convert, job))
            if job.residency is not None:
                placement.set_residency(experts, job.residency)
            seqpar.parallelize(experts[0], mesh, fuse_norms=job.fused, sparse=job.sparse)
            stored = [p for expert in experts for p in expert.parameters() if not p.is_meta]
            stored += [block.local for block in experts[0].streamer.blocks] if job.weights == "sharded" else []
            with Meter(stored) as meter:
                latents, timestep, prompt = inputs(job.model)
                # The pipeline's own latents, UniPC's history, the other guidance pass and its prompt.
                held = latents.float(), torch.empty(4, model.out_channels, *latents.shape[2:]), prompt.clone()
                experts[0](latents, timestep, prompt)
                del held
    sent = (2 * meter.sent[kind] for kind in ("all-to-all", "point-to-point", "all-gather"))
    offloaded = experts[0].streamer.blocks if job.weights in ("parked", "streamed") else []
    return Trace(meter.peak, *sent, sum(x.nbytes for x in stored), sum(block.local.nbytes for block in offloaded))


@functools.cache
@torch.no_grad()
def trace_text_encoder(offloaded: bool) -> int:
    """Offloaded, a layer's weights count only while it runs."""
    config = transformers.UMT5Config(**vars(TextEncoderSizes()), feed_forward_proj="gated-gelu")
    with torch.device("meta"):
        encoder = transformers.UMT5EncoderModel(config).bfloat16().eval()
        tokens = torch.ones(1, TEXT_TOKENS, dtype=torch.long)
    on_gpu: list[torch.Tensor] = []
    for layer in encoder.modules() if offloaded else ():
        layer.register_forward_pre_hook(lambda x, _: on_gpu.extend(p.clone() for p in x.parameters(recurse=False)))
        layer.register_forward_hook(lambda *_: on_gpu.clear())
    with Meter([] if offloaded else encoder.parameters()) as meter:
        encoder(tokens)
    return meter.peak


trace_vae = functools.cache(vae_traces.trace)


def trace_request(job: Job, plan: MemoryPlan) -> dict[str, int]:
    """The peak of each stage of a `seqpar generate` run, which frees the transformers before it decodes."""
    request, ranks = workload(job.model), job.ulysses * job.ring
    frames, height, width, from_image = request.frames, request.height, request.width, request.from_image
    name, denoiser = "5B" if job.model == "TI2V-5B" else "A14B", trace(job)
    vae = sum(p.nbytes for p in vae_traces.build(name).parameters())
    stages = {"text": trace_text_encoder(plan.offload_text_encoder)}
    if from_image:
        encoded = trace_vae(name, "encode", 1 if name == "5B" else frames, height, width, ranks, plan.encode_bands)
        stages["encode"] = denoiser.stored_bytes + vae + encoded.peak
    stages["denoise"] = denoiser.memory + (vae if from_image and not plan.offload_vae else 0)
    # Spare memory holds further blocks. They are added by their size, so that cards of any size can share a trace.
    least, filled = (
        denoiser_memory.working_bytes(deployment(job), job.weights, request, x) for x in (None, plan.residency)
    )
    stages["denoise"] += filled - least
    return stages | {"decode": vae + trace_vae(name, "decode", frames, height, width, ranks, plan.decode_bands).peak}


def planned_request(model: str, gpus: int, card: int) -> tuple[Job, MemoryPlan]:
    """With no memory flag, on the default mesh."""
    job = Job(gpus, 1, "resident", CARDS[card], model)
    plan = estimate(deployment(job), workload(model), MemoryFlags()).memory
    return job._replace(weights=plan.placement, gpu="a100" if card == 80 else "l40s"), plan  # so that traces are shared


def gguf_request() -> tuple[Job, MemoryPlan]:
    """I2V-A14B from GGUF files, with a LoRA beside each layer, on one card of 16 GB and a host of 32 GB."""
    job = Job(1, 1, "resident", CARDS[16], quantization=GGUF, lora_rank=64, host_bytes=32e9)
    plan = estimate(deployment(job), workload(job.model), MemoryFlags()).memory
    return job._replace(weights=plan.placement), plan


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(OFFICIAL_SIZES))
    faults, worst = [], 0.0
    print("| model | GPUs | " + " | ".join(f"{card} GB" for card in CARDS) + " |\n" + "|---" * (2 + len(CARDS)) + "|")
    for model, gpus in itertools.product(parser.parse_args().models, (1, 2, 4, 8)):
        cells = []
        for card in CARDS:
            job, plan = planned_request(model, gpus, card)
            stages = trace_request(job, plan)
            peak = max(stages.values())
            worst = max(worst, error := abs(plan.gpu_bytes / peak - 1))
            if error > 0.1 or not plan.fits or peak > MemoryFlags().budget(deployment(job._replace(gpu=CARDS[card]))):
                faults.append(f"{model} on {gpus} x {card} GB: traced {stages}, planned {plan.stages}")
            kept = f" ({plan.residency.blocks})" if plan.placement in ("sharded", "streamed") else ""
            cells.append(f"{plan.placement}{kept} {peak / 1e9:.1f}, {plan.host_bytes / 1e9:.0f}")
        print(f"| {model} | {gpus} | {' | '.join(cells)} |", flush=True)
    job, plan = gguf_request()
    peak, offloaded = max(trace_request(job, plan).values()), trace(job).offloaded_bytes
    worst = max(worst, abs(plan.gpu_bytes / peak - 1))
    faults += [] if plan.fits and peak <= MemoryFlags().budget(deployment(job)) else [f"{GGUF} does not fit"]
    print(
        f"\n{GGUF} on one card of 16 GB: {plan.placement} ({plan.residency.blocks}) {peak / 1e9:.1f} GB. The host has"
    )
    print(f"{offloaded / 1e9:.1f} GB of weights, and is planned at {plan.host_bytes / 1e9:.1f} GB in all.")
    print(f"\nThe plan is within {worst:.1%} of each trace.", *faults, sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
