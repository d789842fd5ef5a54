"""From the command line to a checked request. Everything that can be refused is refused here, before weights load."""

import secrets
from argparse import Namespace
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import safetensors
import torch
from PIL import Image

from seqpar_kernels import contract, selection
from seqpar_kernels.errors import UsageError

from .. import topology
from ..models.wan.fusion import check_triton
from . import inputs, sizes
from .checkpoint import Checkpoint, download
from .outputs import Outputs

T = TypeVar("T")
DEMO_PROMPT = "a red circle moving right"


@dataclass(frozen=True)
class Request:
    checkpoint: Checkpoint
    prompts: list[str]
    image: Image.Image | None
    height: int
    width: int
    frames: int
    steps: int
    guidance: float
    seed: int
    degrees: tuple[int, int, int]  # ulysses, ring, cfg
    outputs: Outputs
    flags: Namespace  # the rest, as given


def compute_dtype(device: torch.device) -> torch.dtype:
    return torch.bfloat16 if device.type == "cuda" else torch.float32


def prepare(flags: Namespace, world: int, per_node: int | None, writes: bool = True) -> Request:
    cfg = 2 if flags.enable_cfg_parallel else 1
    topology.choose_degrees(world, flags.ulysses_degree, flags.ring_degree, cfg)
    _check_numbers(flags)
    checkpoint = Checkpoint.locate(flags.model_path)
    config, demo = checkpoint.transformer, checkpoint.built_in
    heads = config.get("num_attention_heads", 40)
    ulysses, ring = topology.choose_degrees(world, flags.ulysses_degree, flags.ring_degree, cfg, 1, per_node, heads)

    prompts = _prompts(flags, demo)
    image = None if flags.image_path is None else inputs.load_image(flags.image_path)
    if image is None and checkpoint.needs_image and not flags.from_latents:
        raise UsageError("--image-path is required: this model is image-to-video")
    if image is not None and not checkpoint.takes_image:
        raise UsageError("--image-path cannot be used: this model is text-to-video only")

    default = (80, 80) if demo else sizes.PRESETS["720p" if checkpoint.index.get("expand_timesteps") else "480p"]
    preset, shape = sizes.PRESETS.get(flags.preset, default), None if image is None else (image.height, image.width)
    height, width = sizes.video_size(flags.height, flags.width, preset, shape, checkpoint.pixels_a_token)
    frames = _given(flags.num_frames, 17 if demo else 81)
    grid = sizes.token_grid(frames, height, width, checkpoint.frames_a_token, checkpoint.pixels_a_token)
    if max(grid) > (limit := config.get("rope_max_seq_len", 1024)) and not flags.from_latents:
        raise UsageError(f"--num-frames, --height and --width give {grid} tokens, and the model takes {limit} a side")
    if height % 16 or width % 16:  # the pipelines' own rule, whatever the VAE
        raise UsageError(f"--height and --width must be multiples of 16, got {height} and {width}")

    guidance = _given(flags.guidance_scale, 3.0 if demo else 5.0)
    _check_guidance(flags, checkpoint, guidance)
    _check_files(flags, checkpoint)
    _check_kernels(flags, config.get("attention_head_dim", 128))
    outputs = Outputs.of(flags.output_path, flags.output_file_name, len(prompts), secrets.token_hex(4))
    if writes:
        outputs.check_writable()
    steps, seed = _given(flags.num_inference_steps, 12 if demo else 50), _given(flags.seed, secrets.randbelow(2**31))
    return Request(
        checkpoint, prompts, image, height, width, frames, steps, guidance, seed, (ulysses, ring, cfg), outputs, flags
    )


def _given(value: T | None, default: T) -> T:
    return default if value is None else value


def _check_numbers(flags: Namespace) -> None:
    limits = {
        "num_inference_steps": (1, 1000),
        "fps": (0.1, 240),
        "seed": (0, 2**63 - 1),
        "guidance_scale": (0, 1000),
        "guidance_scale_2": (0, 1000),
        "lora_scale": (-100, 100),
        "dist_timeout": (1, 10**7),
    }
    for name, (low, high) in limits.items():
        value = getattr(flags, name)
        if value is not None and not low <= value <= high:
            raise UsageError(f"--{name.replace('_', '-')} must be from {low} to {high}, got {value}")


def _prompts(flags: Namespace, demo: bool) -> list[str]:
    if flags.prompt_path is not None:
        if flags.prompt is not None or flags.from_latents:
            raise UsageError("--prompt-path cannot be combined with --prompt or --from-latents")
        return inputs.load_prompts(flags.prompt_path)
    if flags.prompt is None and not (demo or flags.from_latents):
        raise UsageError("--prompt or --prompt-path is required")
    return [_given(flags.prompt, "" if flags.from_latents else DEMO_PROMPT)]


def _check_guidance(flags: Namespace, checkpoint: Checkpoint, guidance: float) -> None:
    if flags.guidance_scale_2 is not None and checkpoint.index.get("boundary_ratio") is None:
        raise UsageError("--guidance-scale-2 is for a second expert, and this model has one")
    # diffusers switches guidance on or off for both experts by the first scale.
    needing = {
        "--enable-cfg-parallel": flags.enable_cfg_parallel,
        "--negative-prompt": flags.negative_prompt,
        "--guidance-scale-2": (flags.guidance_scale_2 or 0) > 1,
    }
    for flag, given in needing.items():
        if given and guidance <= 1:
            raise UsageError(f"{flag} needs guidance, which --guidance-scale {guidance} turns off; set it above 1")


def _check_files(flags: Namespace, checkpoint: Checkpoint) -> None:
    if flags.lora_path_2 is not None and "transformer_2" not in checkpoint.experts:
        raise UsageError("--lora-path-2 is for a second expert, and this model has one")
    if flags.lora_scale is not None and flags.lora_path is None and flags.lora_path_2 is None:
        raise UsageError("--lora-scale needs --lora-path")
    for flag, source in (("--lora-path", flags.lora_path), ("--lora-path-2", flags.lora_path_2)):
        if source is not None:
            _shapes(flag, lora_file(flag, source))
    if flags.from_latents is not None:
        shape = _shapes("--from-latents", Path(flags.from_latents)).get("latents", [])
        if len(shape) != 5 or shape[:2] != [1, checkpoint.vae.get("z_dim", 16)]:
            raise UsageError(f"--from-latents {flags.from_latents!r} holds no latents of this model's VAE")


def lora_file(flag: str, source: str) -> Path:
    """A safetensors file, or a folder or hub repository that holds exactly one."""
    path = Path(source).expanduser()
    if not path.exists() and not source.endswith(".safetensors"):
        path = download(flag, source, ["*.safetensors"])
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if len(files) != 1:
        raise UsageError(f"{flag} {source!r} holds {len(files)} safetensors files; name one")
    return files[0]


def _shapes(flag: str, path: Path) -> dict[str, list[int]]:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118 (not a dict)
    except (OSError, safetensors.SafetensorError) as error:
        raise UsageError(f"{flag} {str(path)!r} is not a readable safetensors file: {error}") from None


def _check_kernels(flags: Namespace, head_dim: int) -> None:
    try:
        if selection.requested(flags.attention_backend) != "auto":  # which always serves, and could start CUDA here
            device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
            case = contract.Case(*contract.placement(device), compute_dtype(device), head_dim, head_dim)
            selection.choose(flags.attention_backend, case, 1.0)
    except UsageError as error:
        raise UsageError(f"--attention-backend: {error}") from None
    if flags.fuse_norms:
        if flags.enable_torch_compile:
            raise UsageError("--fuse-norms cannot be combined with --enable-torch-compile, which does its own fusing")
        check_triton("--fuse-norms")
