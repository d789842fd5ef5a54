"""Both of Wan's VAEs at 720p, with random weights: whole and in bands, beside the cost model's peak memory."""

import functools
from collections.abc import Callable
from typing import Any

import diffusers
import torch
from torch import Tensor

from seqpar.comm.base import SingleRankComm
from seqpar.wan.vae import cost as vae_cost
from seqpar.wan.vae.layout import Stage
from seqpar.wan.vae.parallel import WrappedVae, set_decoder_dtype

from . import DEVICE, GPU
from .attention import Section
from .measuring import now

# From the third chunk on, all chunks take the same time and memory, so 9 frames show what a whole video would.
FRAMES = 9 if GPU else 5
SIZES = {"A14B": (720, 1280), "5B": (704, 1280)} if GPU else {"A14B": (64, 16), "5B": (128, 32)}
SMALL = (384, 64) if GPU else (64, 16)
BANDS = 3


def build(name: str) -> WrappedVae:
    config = vae_cost.CONFIGS[name] | ({} if GPU else {"base_dim": 4, "decoder_base_dim": 4})
    config |= {"latents_mean": [0.0] * config["z_dim"], "latents_std": [1.0] * config["z_dim"]}
    with torch.device(DEVICE):
        model = diffusers.AutoencoderKLWan(**config).eval()
    wrapped = WrappedVae(model, SingleRankComm(model.device))
    wrapped.attach()
    return wrapped


def make_input(wrapped: WrappedVae, stage: Stage, frames: int, height: int, width: int) -> Tensor:
    """A video or its latents, on the host, so that a job's peak counts its copy on the GPU."""
    config, generator = wrapped.model.config, torch.Generator().manual_seed(0)
    if stage == "encode":
        return torch.rand(1, 3, frames, height, width, generator=generator) * 2 - 1
    unit = config.scale_factor_spatial
    return torch.randn(1, config.z_dim, 1 + frames // 4, height // unit, width // unit, generator=generator)


def run(wrapped: WrappedVae, stage: Stage, x: Tensor, bands: int) -> Tensor:
    """The latents' mean, or the video as uint8, on the host."""
    wrapped.encode_bands = wrapped.decode_bands = bands
    result = wrapped.model.encode(x.to(DEVICE)).latent_dist.mean if stage == "encode" else wrapped.decode_frames(x)
    assert result is not None
    return result.cpu()


def measure(job: Callable[[], Tensor]) -> tuple[Tensor, dict[str, float]]:
    """The job's result, its time, and its peak beside the weights, with cuDNN's workspace."""
    if not GPU:
        return job(), {}
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    allocated, reserved = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    start, result, end = now(), job(), now()
    return result, {
        "s": round(end - start, 3),
        "peak GB": round((torch.cuda.max_memory_allocated() - allocated) / 1e9, 2),
        "reserved GB": round((torch.cuda.max_memory_reserved() - reserved) / 1e9, 2),
    }


def difference(found: Tensor, expected: Tensor) -> dict[str, float]:
    """For a decode, these are in levels of 255."""
    error = (found.float() - expected.float()).abs()
    largest = expected.float().abs().max().item()
    return {"largest difference": error.max().item(), "mean difference": error.mean().item(), "largest value": largest}


def at_720p(wrapped: WrappedVae, name: str, stage: Stage) -> dict[str, Any]:
    config, size, rows = wrapped.model.config, (FRAMES, *SIZES[name]), {}
    itemsize = 4 if stage == "encode" else wrapped.model.post_quant_conv.weight.itemsize
    x, whole = make_input(wrapped, stage, *size), None
    for count in (1, BANDS):
        run(wrapped, stage, x[:, :, : 5 if stage == "encode" else 2], count)  # two chunks show cuDNN every shape
        result, row = measure(functools.partial(run, wrapped, stage, x, count))
        row["modelled GB"] = round(vae_cost.peak_bytes(config, stage, *size, 1, count, itemsize) / 1e9, 2)
        row["TFLOP"] = round(vae_cost.work(config, stage, *size, 1, count).flop / 1e12, 1)
        if whole is None:
            whole, rows["whole"] = result, row
        else:
            rows[f"{count} bands"] = row | difference(result, whole)
    return rows


def without_tf32(wrapped: WrappedVae, stage: Stage) -> dict[str, float]:
    """Bands beside the whole in true float32, where only the order of the sums may differ."""
    x = make_input(wrapped, stage, 9, *SMALL)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        found = difference(run(wrapped, stage, x, BANDS), run(wrapped, stage, x, 1))
    if stage == "encode":
        assert found["largest difference"] < 1e-4 * found["largest value"], found
    else:  # a value that lies between two levels may round either way
        assert found["largest difference"] <= 1 and found["mean difference"] < 0.01, found
    return found


def make_encoder_channels_last(wrapped: WrappedVae) -> None:
    """seqpar keeps the encoder in diffusers' layout, for the sake of its rounding. This shows what that costs."""
    for layer in wrapped.model.encoder.modules():
        if isinstance(layer, torch.nn.Conv2d | torch.nn.Conv3d):
            layer.to(memory_format=torch.channels_last if layer.weight.ndim == 4 else torch.channels_last_3d)


@torch.no_grad()
def vae() -> Section:
    yield None  # nothing to compile, and too large to run beside the other sections
    results: dict[str, Any] = {"frames": FRAMES}
    for name in vae_cost.CONFIGS:
        wrapped = build(name)
        results[f"{name}, encode"] = at_720p(wrapped, name, "encode")
        results[f"{name}, decode"] = at_720p(wrapped, name, "decode")
        for stage in ("encode", "decode"):
            results[f"{name}, {stage} in bands, TF32 off, small"] = without_tf32(wrapped, stage)
        make_encoder_channels_last(wrapped)
        results[f"{name}, encode, if it were channels-last"] = at_720p(wrapped, name, "encode")
        set_decoder_dtype(wrapped.model, torch.bfloat16)
        results[f"{name}, decode, bfloat16"] = at_720p(wrapped, name, "decode")
    yield results
