"""What a user says: one value for what is fixed at load, and one for a request. Fields are named as the flags are."""

import dataclasses
import functools
import numbers
import os
import re
import types
import typing
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, TypeVar

from PIL.Image import Image

from seqpar_kernels.errors import UsageError

S = TypeVar("S", bound="_Settings")

_RANGES = {
    "num_inference_steps": (1, 1000),
    "fps": (0.1, 240),
    "seed": (0, 2**63 - 1),
    "guidance_scale": (0, 1000),
    "guidance_scale_2": (0, 1000),
    "true_cfg_scale": (0, 1000),
    "flow_shift": (0.01, 100),
    "boundary_ratio": (0, 1),
    "lora_scale": (-100, 100),
    "lora_scale_2": (-100, 100),
    "step_cache": (0, 1000),
    "sparse_attention": (0.001, 1),
    "max_gpu_memory": (1e-9, 10**6),
    "dist_timeout": (1, 10**7),
}
_KINDS = {bool: "true or false", int: "a whole number", float: "a number", str: "text", Image: "an image"}


def flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class _Settings:
    @classmethod
    def names(cls) -> list[str]:
        return list(_annotations(cls))

    def updated(self: S, values: Mapping[str, Any]) -> S:
        """With `values`, each checked for its name, type and range. None changes nothing."""
        annotations = _annotations(type(self))
        if unknown := [name for name in values if name not in annotations]:
            raise UsageError(f"{unknown[0]!r} is not a setting here; those are {', '.join(annotations)}")
        given = {name: _checked(name, x, annotations[name]) for name, x in values.items() if x is not None}
        return dataclasses.replace(self, **given)

    def given(self) -> dict[str, Any]:
        """The fields that differ from their defaults."""
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}


@dataclass(frozen=True)
class Setup(_Settings):
    model_path: str | None = None
    revision: str | None = None
    transformer_weights_path: str | None = None
    transformer_weights_path_2: str | None = None
    lora_path: tuple[str, ...] = ()
    lora_path_2: tuple[str, ...] = ()
    lora_weight_name: tuple[str, ...] = ()
    lora_weight_name_2: tuple[str, ...] = ()
    lora_scale: tuple[float, ...] = ()
    lora_scale_2: tuple[float, ...] = ()
    lora_merge_mode: Literal["auto", "dynamic", "merge"] = "auto"

    device: Literal["cpu", "cuda"] | None = None
    num_gpus: int | None = None
    ulysses_degree: int | None = None
    ring_degree: int | None = None
    sp_degree: int | None = None
    tp_size: int = 1
    enable_cfg_parallel: bool = False
    dist_timeout: float | None = None

    attention_backend: str = "auto"
    enable_torch_compile: bool = False
    warmup: bool = False
    fuse_norms: bool | None = None
    quantization: Literal["fp8"] | None = None
    step_cache: float | None = None
    sparse_attention: float | None = None
    wire: Literal["fp8"] | None = None
    vae_precision: Literal["fp32", "bf16"] | None = None

    max_gpu_memory: float | None = None
    use_fsdp_inference: bool | None = None
    dit_cpu_offload: bool | None = None
    dit_layerwise_offload: bool | None = None
    text_encoder_cpu_offload: bool | None = None
    vae_cpu_offload: bool | None = None
    pin_cpu_memory: bool = False


@dataclass(frozen=True)
class Request(_Settings):
    """None leaves a field to the model."""

    prompt: str | None = None
    negative_prompt: str | None = None
    image_path: str | Image | None = None
    last_image_path: str | Image | None = None
    from_latents: str | None = None

    preset: Literal["480p", "720p"] | None = None
    height: int | None = None
    width: int | None = None
    num_frames: int | None = None
    fps: float | None = None

    seed: int | None = None
    num_inference_steps: int | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    scheduler: Literal["unipc", "euler"] | None = None
    flow_shift: float | None = None
    boundary_ratio: float | None = None

    output_path: str = "outputs"
    output_file_name: str | None = None
    save_latents: bool = False


_annotations: Callable[[type], dict[str, Any]] = functools.cache(typing.get_type_hints)


def _checked(name: str, value: Any, annotation: Any) -> Any:
    if typing.get_origin(annotation) is tuple:  # a flag that can be repeated
        values = value if isinstance(value, list | tuple) else [value]
        return tuple(_checked(name, x, typing.get_args(annotation)[0]) for x in values)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    kinds = typing.get_args(annotation) if is_union else (annotation,)
    if typing.get_origin(kinds[0]) is Literal:
        if not (isinstance(value, str) and value in typing.get_args(kinds[0])):
            raise UsageError(f"{flag(name)} must be {' or '.join(typing.get_args(kinds[0]))}, got {value!r:.80}")
        return value
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):  # NumPy's numbers too
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    if int in kinds and isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # as pandas writes them
        value = int(value)
    accepted = (*kinds, int) if float in kinds else kinds
    if not isinstance(value, accepted) or (isinstance(value, bool) and bool not in kinds):
        raise UsageError(f"{flag(name)} must be {_KINDS[kinds[0]]}, got {value!r:.80}")
    if name in _RANGES and not _RANGES[name][0] <= value <= _RANGES[name][1]:
        raise UsageError(f"{flag(name)} must be from {_RANGES[name][0]} to {_RANGES[name][1]}, got {value}")
    if isinstance(value, str) and "\0" in value:
        raise UsageError(f"{flag(name)} holds a NUL character")
    if name.endswith("prompt") and re.search("[\\ud800-\\udfff]", str(value)):  # a tokenizer would raise
        raise UsageError(f"{flag(name)} is not valid Unicode")
    return float(value) if float in kinds else value
