"""Turn the tensors of a weights file, plain or quantised and under any known names, into a state dict."""

import itertools
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import diffusers_private
from ..options.spelling import spell
from . import converters
from .files import WeightFiles
from .formats.gguf_header import ARCHITECTURE
from .naming import KeyNaming, ParameterIndex, without_prefix
from .quantization import llama_cpp, reading
from .quantization.packed import PackedWeight
from .quantization.reading import Contents

TIMESTEP_ZERO_MARKER = "__index_timestep_zero__"
"""ComfyUI's sign that a Qwen-Image model gives its reference pictures a timestep of zero."""

# These hold no weights. ComfyUI keeps a copy of the tokenizer in `spiece_model`, and we use the model's own.
_FORMAT_MARKER = re.compile(
    rf"model_type\..*|.*\.comfy_quant|(spiece|tekken)_model|embeddings\.position_ids|{TIMESTEP_ZERO_MARKER}"
)
# An all-in-one checkpoint of ComfyUI has its denoiser under the first prefix, and its other parts under these.
_DENOISER = "model.diffusion_model."
_OTHER_PARTS = (
    *("vae.", "first_stage_model.", "text_encoders.", "conditioner."),
    *("audio_vae.", "vocoder.", "text_embedding_projection."),
)
# LTX-2's makers keep the connectors to its text encoder inside the denoiser.
_CONNECTORS = [f"{start}{kind}_embeddings_connector." for start in (_DENOISER, "") for kind in ("video", "audio")]


class StateDict(NamedTuple):
    tensors: dict[str, Tensor]  # by the names of the model's parameters. A quantised one is only a stand-in
    packed: dict[str, PackedWeight]  # those that are quantised


def other_parts(keys: Iterable[str]) -> list[str]:
    """The prefixes of the parts that an all-in-one checkpoint has beside its denoiser."""
    keys = list(keys)
    has_denoiser = any(key.startswith(_DENOISER) for key in keys)
    prefixes = [*_OTHER_PARTS, *_CONNECTORS] if has_denoiser else _CONNECTORS
    return [prefix for prefix in prefixes if any(key.startswith(prefix) for key in keys)]


def match(
    files: WeightFiles, tensors: Mapping[str, Tensor], model: Any, naming: KeyNaming, dtype: torch.dtype = torch.float32
) -> StateDict:
    """Every tensor gets a place in `model`, or an error names it. Meta tensors will do. `dtype` is the stand-ins'."""
    expected = model.state_dict()
    index = ParameterIndex(expected, naming)
    unused = tuple(other_parts(tensors))
    contents = reading.split(files, {key: x for key, x in tensors.items() if not key.startswith(unused)}, index.find)
    reading.check_readable(files, contents.packed)
    contents = llama_cpp.restored(contents, files.header().metadata.get(ARCHITECTURE), model)
    diffusers_private.rename_old_keys(model, contents.plain)
    for each in contents:
        for key in list(each):
            if _FORMAT_MARKER.fullmatch(without_prefix(key)) or diffusers_private.is_ignorable(model, key):
                del each[key]
    converter = None if naming.original_name else diffusers_private.single_file_converter(model)
    if converter is not None and not all(map(index.find, itertools.chain(*contents))):
        contents = _converted(files, contents, converter)

    keys: dict[str, str] = {}
    for key in sorted(itertools.chain(*contents)):
        if (name := index.find(key)) is None:
            hint = f"; a LoRA goes in {spell('lora_path')}" if "lora" in key else ""
            raise files.error(f"{key} has no place in this model{hint}")
        if (other := keys.setdefault(name, key)) != key:
            raise files.error(f"{other} and {key} are for the same place")
    state = {name: contents.plain[key] for name, key in keys.items() if key in contents.plain}
    if files.is_gguf:
        state = {name: _with_sides_of_one(x, expected[name]) for name, x in state.items()}
    packed = {name: contents.packed[key] for name, key in keys.items() if key in contents.packed}
    for name, weight in packed.items():
        state[name] = weight.stand_in(
            expected[name].shape if weight.fits(expected[name].shape) else weight.shape, dtype
        )
    return StateDict(state, packed)


def _with_sides_of_one(tensor: Tensor, like: Tensor) -> Tensor:
    """GGUF does not keep a leading side of size 1, such as that of Wan's modulation table."""
    return tensor.view(like.shape) if tensor.squeeze().shape == like.squeeze().shape else tensor


def _converted(files: WeightFiles, contents: Contents, converter: converters.Converter) -> Contents:
    """A converter may split a weight or reorder its rows. For a quantised one it gets the numbers of its rows."""
    stand_ins = {
        key: torch.arange(x.shape[0], dtype=torch.float32)[:, None]
        if x.has_rows
        else x.stand_in(x.shape, torch.float32)
        for key, x in contents.packed.items()
    }
    converted, origins = converters.convert(files, contents.plain | stand_ins, converter)
    packed = {}
    for name, keys in origins.items():
        for key in keys & stand_ins.keys():
            weight, moved = contents.packed[key], converted.pop(name)
            if moved is not stand_ins[key]:
                if len(keys) > 1 or not weight.has_rows or moved.shape[1:] != (1,):
                    raise files.error(f"{key} must be rearranged for diffusers, which its format does not allow")
                weight = weight.select_rows(_runs(moved[:, 0].long().tolist()))
            packed[name] = weight
    return Contents(converted, packed)


def _runs(rows: list[int]) -> list[range]:
    """The numbers, as ranges of consecutive ones."""
    runs = (list(run) for _, run in itertools.groupby(enumerate(rows), lambda item: item[1] - item[0]))
    return [range(run[0][1], run[-1][1] + 1) for run in runs]
