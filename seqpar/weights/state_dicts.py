"""Turn the tensors of a weights file, in 16 bits or scaled fp8 and under any known names, into a state dict."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor

from .. import diffusers_private
from ..options.spelling import spell
from . import converters
from .files import WeightFiles
from .naming import KeyNaming, ParameterIndex, without_prefix

TIMESTEP_ZERO_MARKER = "__index_timestep_zero__"
"""ComfyUI's sign that a Qwen-Image model gives its reference pictures a timestep of zero."""

# These hold no weights. ComfyUI keeps a copy of the tokenizer in `spiece_model`, and we use the model's own.
_FORMAT_MARKER = re.compile(
    rf"scaled_fp8|model_type\..*|.*\.comfy_quant|spiece_model|embeddings\.position_ids|{TIMESTEP_ZERO_MARKER}"
)
# An all-in-one checkpoint of ComfyUI has its denoiser under the first prefix, and its other parts under these.
_DENOISER = "model.diffusion_model."
_OTHER_PARTS = ("vae.", "first_stage_model.", "text_encoders.", "conditioner.", "audio_vae.", "vocoder.")
_WEIGHT_SCALE = re.compile(r"(.*)\.(scale_weight|weight_scale)")
# Some runtimes divide a layer's input by this scale, round it to fp8 and multiply back. Unrounded, it cancels.
_INPUT_SCALE = re.compile(r"(.*)\.(scale_input|input_scale)")


class StateDict(NamedTuple):
    tensors: dict[str, Tensor]  # by the names of the model's parameters
    scales: dict[str, Tensor]  # for those that are in scaled fp8: one scale, or one for each row


def other_parts(keys: Iterable[str]) -> list[str]:
    """The prefixes of the parts that an all-in-one checkpoint has beside its denoiser."""
    keys = list(keys)
    has_denoiser = any(key.startswith(_DENOISER) for key in keys)
    return [prefix for prefix in _OTHER_PARTS if has_denoiser and any(key.startswith(prefix) for key in keys)]


def match(files: WeightFiles, tensors: Mapping[str, Tensor], model: Any, naming: KeyNaming) -> StateDict:
    """Every tensor gets a place in `model`, or an error names it. Meta tensors will do."""
    index = ParameterIndex(model.state_dict(), naming)
    unused = tuple(other_parts(tensors))
    tensors = {key: x for key, x in tensors.items() if not key.startswith(unused)}
    weights, scales = _split_off_scales(files, tensors, index)
    diffusers_private.rename_old_keys(model, weights)
    weights = {key: x for key, x in weights.items() if not diffusers_private.is_ignorable(model, key)}
    converter = None if naming.original_name else diffusers_private.single_file_converter(model)
    if converter is not None and not all(map(index.find, weights)):
        weights, scales = _converted(files, weights, scales, converter)
    keys: dict[str, str] = {}
    for key in sorted(weights):
        if (name := index.find(key)) is None:
            hint = f"; a LoRA goes in {spell('lora_path')}" if "lora" in key else ""
            raise files.error(f"{key} has no place in this model{hint}")
        if (other := keys.setdefault(name, key)) != key:
            raise files.error(f"{other} and {key} are for the same place")
    state = {name: weights[key] for name, key in keys.items()}
    return StateDict(state, {name: scales[key] for name, key in keys.items() if key in scales})


def dequantised(tensor: Tensor, scale: Tensor) -> Tensor:
    """In float32."""
    return tensor.float() * scale.to(tensor.device).float().view(-1, *[1] * (tensor.ndim - 1))


def _split_off_scales(
    files: WeightFiles, tensors: Mapping[str, Tensor], index: ParameterIndex
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The weights, and the scale of each that is in fp8, both by the weight's key."""
    weights, scale_keys = dict[str, Tensor](), dict[str, str]()
    for key, tensor in sorted(tensors.items()):
        scale = None if index.find(key) else _WEIGHT_SCALE.fullmatch(key) or _INPUT_SCALE.fullmatch(key)
        if scale is None or (weight := f"{scale[1]}.weight") not in tensors:
            weights |= {} if _FORMAT_MARKER.fullmatch(without_prefix(key)) else {key: tensor}
        elif scale.re is _WEIGHT_SCALE and (other := scale_keys.setdefault(weight, key)) != key:
            raise files.error(f"{other} and {key} are for the same place")
    is_scaled = bool(scale_keys) or any(without_prefix(key) == "scaled_fp8" for key in tensors)
    for key, tensor in weights.items():
        if key in scale_keys:
            shape = tuple(tensors[scale_keys[key]].shape)
            if shape not in ((), (1,), (1, 1), tensor.shape[:1], (*tensor.shape[:1], 1)):
                raise files.error(f"{scale_keys[key]} is {shape}; only one scale, or one for each row, is read")
        elif is_scaled and tensor.ndim == 2 and tensor.is_floating_point() and tensor.itemsize == 1:
            raise files.error(f"{key} is in fp8, but lacks its scale")
    return weights, {key: tensors[scale_key] for key, scale_key in scale_keys.items()}


def _converted(
    files: WeightFiles, weights: dict[str, Tensor], scales: dict[str, Tensor], converter: converters.Converter
) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """A converter may split a weight or reorder its rows, and a single scale then holds for each piece."""
    converted, origins = converters.convert(files, weights, converter)
    new_scales = {}
    for name, keys in origins.items():
        for key in keys & scales.keys():
            if converted[name] is not weights[key] and (len(keys) > 1 or scales[key].numel() > 1):
                raise files.error(f"{key} must be rearranged for diffusers, and its fp8 scales cannot be")
            new_scales[name] = scales[key]
    return converted, new_scales
