"""Each stage of `bench_request.py`'s request, for one of 8 ranks, beside stock diffusers and the planner's figure.

The weights are random, and a copy stands in for each transfer, so the modelled figures here leave out the links.
"""

import copy
import dataclasses
import functools
import importlib.util
import tempfile
from pathlib import Path
from typing import Any

import diffusers
import torch
import torch.distributed as dist
import transformers
from diffusers.utils import export_utils
from torch.testing._internal.distributed.fake_pg import FakeStore

import seqpar
from scripts import bench_request
from scripts.bench_request import MODEL, MODES, RANKS, REQUEST
from seqpar.generate.to_host import passing_frames_to
from seqpar.media import encoding
from seqpar.media.values import Clip
from seqpar.planning import stage_cost
from seqpar.planning.deployment import Deployment
from seqpar.planning.gpus import GPUS, gpu_like
from seqpar.planning.step_cost import step_cost
from seqpar.wan.vae import cost as vae_cost
from seqpar.wan.vae.parallel import WrappedVae, set_decoder_dtype
from seqpar_kernels.fused import operators

from . import DEVICE, GPU
from .attention import Section
from .linears import with_linears
from .measuring import race, share_of, warm_up
from .wan import DTYPE, LAYERS, Blocks, transformer, with_context_parallelism

FRAMES, HEIGHT, WIDTH = REQUEST[:3] if GPU else (13, 64, 16)
OWN_ROWS = -(-HEIGHT // 8 // RANKS)  # of the latents


def deployments() -> dict[str, Deployment]:
    """For this card, by mode, with SageAttention if it is installed."""
    gpu = GPUS["h100"]
    if GPU:
        major, minor = torch.cuda.get_device_capability()
        gpu = gpu_like(torch.cuda.get_device_name(), 10 * major + minor, nvlink=major in (9, 10))
    has_sage = importlib.util.find_spec("sageattention") is not None
    return {mode: bench_request.deployment(gpu, RANKS, mode, has_sage) for mode in MODES}


def row(measured: dict[str, float], modelled: dict[str, float]) -> dict[str, Any]:
    """From milliseconds that were measured, and seconds that were modelled for some of the same contenders."""
    return {
        name: {"measured s": round(ms / 1e3, 3)}
        | ({"modelled s": round(modelled[name], 3)} if name in modelled else {})
        for name, ms in measured.items()
    }


def text(deployment: Deployment) -> dict[str, Any]:
    """seqpar runs transformers' own encoder."""
    sizes = vars(MODEL.text_encoder) | ({} if GPU else {"vocab_size": 8, "d_model": 8, "d_ff": 8, "num_layers": 1})
    with torch.device(DEVICE):
        config = transformers.UMT5Config(**sizes, feed_forward_proj="gated-gelu")
        encoder = transformers.AutoModelForTextEncoding.from_config(config, dtype=DTYPE).eval()
        jobs = {"seqpar and diffusers": functools.partial(encoder, torch.ones(1, 512 if GPU else 4, dtype=torch.long))}
    return row(race(jobs), dict.fromkeys(jobs, stage_cost.text_seconds(deployment, is_offloaded=False)))


def denoising_jobs(by_mode: dict[str, Deployment]) -> dict[str, Blocks]:
    stock, models = transformer(LAYERS), {}
    for mode, deployment in by_mode.items():
        models[mode] = with_linears(stock, deployment.quantization and deployment.quantization.name)
        sparse = deployment.sparse and dataclasses.replace(deployment.sparse, dense_steps=0, dense_layers=0)
        mesh = share_of(RANKS, overlap=not deployment.cluster.gpu.nvlink)
        seqpar.parallelize(models[mode], mesh, backend=deployment.backend, wire=deployment.wire, sparse=sparse)
    if GPU:
        models["diffusers"] = with_context_parallelism(copy.deepcopy(stock), RANKS, compiled=False)
    return {name: Blocks(model) for name, model in models.items()}


def denoising(jobs: dict[str, Blocks], by_mode: dict[str, Deployment]) -> dict[str, Any]:
    """A block is timed, and counted for the 160 of a request. Of those, 43 are dense under sparse attention too."""
    blocks = REQUEST.steps * MODEL.layers
    measured = {name: blocks * ms for name, ms in race(jobs, Blocks.milliseconds).items()}
    measured["sparse"] = (43 * measured["fast"] + (blocks - 43) * measured["sparse"]) / blocks
    steps = {mode: step_cost(deployment, "resident", REQUEST) for mode, deployment in by_mode.items()}
    modelled = {mode: REQUEST.steps * (step.seconds - step.parts["exchange"]) for mode, step in steps.items()}
    results = row(measured, modelled)
    for mode, step in steps.items():
        results[mode]["a block's modelled ms, of a mean step"] = {
            k: round(1e3 * t / MODEL.layers, 2) for k, t in step.parts.items()
        }
        results[mode]["a block's measured ms"] = jobs[mode].profile()["ms"]
    return results


class Discarded:
    def start(self, shape: object) -> None:
        pass

    def add(self, frames: object) -> None:
        pass


def vae(by_mode: dict[str, Deployment]) -> dict[str, Any]:
    """diffusers is given as many rows as one of our ranks has, so its attention has an eighth of the keys."""
    config = vae_cost.CONFIGS["A14B"] | ({} if GPU else {"base_dim": 4})
    config |= {"latents_mean": [0.0] * 16, "latents_std": [1.0] * 16}
    with torch.device(DEVICE):
        stock = diffusers.AutoencoderKLWan(**config).eval()
        video, latents = (
            torch.zeros(1, 3, FRAMES, HEIGHT, WIDTH),
            torch.randn(1, 16, 1 + FRAMES // 4, HEIGHT // 8, WIDTH // 8),
        )
    video[:, :, 0].uniform_(-1, 1)
    ours = {mode: WrappedVae(copy.deepcopy(stock), share_of(RANKS).groups.replica) for mode in ("exact", "fast")}
    set_decoder_dtype(ours["fast"].model, torch.bfloat16)
    for wrapped in ours.values():
        wrapped.attach()

    def decode(wrapped: WrappedVae) -> None:
        with passing_frames_to(Discarded()) as sink:
            wrapped.decode_frames(latents, sink)

    def modelled(stage: Any, deployment: Deployment, itemsize: int) -> float:
        work = MODEL.vae.work(stage, REQUEST[:3], RANKS, 1, itemsize)
        return stage_cost.vae_seconds(deployment, work._replace(exchanges=0), itemsize)

    encodes = {
        "exact": lambda: ours["exact"].model.encode(video),
        "diffusers": lambda: stock.encode(video[:, :, :, : 8 * OWN_ROWS]),
    }
    decodes = {mode: functools.partial(decode, wrapped) for mode, wrapped in ours.items()}
    decodes["diffusers"] = lambda: stock.decode(latents[:, :, :, :OWN_ROWS]).sample.cpu()
    return {
        "encode": row(race(encodes, runs=3), {"exact": modelled("encode", by_mode["exact"], 4)}),
        "decode": row(
            race(decodes, runs=3),
            {mode: modelled("decode", by_mode[mode], by_mode[mode].decoder_itemsize) for mode in ours},
        ),
    }


def file(deployment: Deployment) -> dict[str, Any]:
    """The whole of the encoding, of a smooth picture that drifts, with grain. In a request, the decoding hides most."""
    picture = torch.nn.functional.interpolate(torch.rand(1, 3, 45, 80), (HEIGHT, WIDTH), mode="bicubic")[0].permute(
        1, 2, 0
    )
    frames = torch.stack(
        [(255 * picture.roll(2 * n, 1) + torch.randn_like(picture)).clamp(0, 255).byte() for n in range(FRAMES)]
    )
    with tempfile.TemporaryDirectory() as folder:
        jobs = {"seqpar": lambda: encoding.write(Path(folder, "ours"), ".mp4", Clip(frames.numpy()), 16)}
        if hasattr(export_utils, "encode_video"):
            jobs["diffusers"] = lambda: export_utils.encode_video(frames, 16, f"{folder}/theirs.mp4")
        return row(race(jobs, runs=3), {"seqpar": stage_cost.file_seconds(deployment, REQUEST, last_band_seconds=0)})


@torch.no_grad()
def stages() -> Section:
    dist.init_process_group("fake", rank=0, world_size=RANKS, store=FakeStore())
    by_mode = deployments()
    blocks = denoising_jobs(by_mode)
    yield warm_up(blocks)
    results = {"denoise": denoising(blocks, by_mode)}
    blocks.clear()
    results |= {"text": text(by_mode["exact"]), **vae(by_mode), "file": file(by_mode["exact"])}
    yield results | {"kernels that failed their own check": sorted(operators._failed)}
