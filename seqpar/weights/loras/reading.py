"""Read a LoRA, however its trainer named the keys. Each tensor is applied, or an error names it."""

import collections
import json
import math
import posixpath
import re
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Annotated, Any, NamedTuple

import pydantic
import torch
from torch import Tensor

from ...options.spelling import spell
from .. import converters, libraries
from ..checkpoint import Checkpoint
from ..edits import DenseDelta, LowRankDelta, ParameterEdit
from ..files import WeightFiles
from ..naming import DIFFUSERS_NAMES, KeyNaming, ParameterIndex, without_prefix
from . import layouts
from .lists import Lora

# The end of a key, after the layer's name, says what role its tensor has. PEFT may insert its adapter's name there.
_ROLES = {
    "down": r"(lora_A|lora[._]down)(\.\w+)?\.weight|lora_A|lora_down",
    "up": r"(lora_B|lora[._]up)(\.\w+)?\.weight|lora_B|lora_up",
    "up_bias": r"(lora_B|lora[._]up)(\.\w+)?\.bias",
    "alpha": r"alpha",
    "diff": r"diff",
    "diff_b": r"diff_b",
    "diff_m": r"diff_m",
}
_KEY = re.compile(rf"(?P<layer>.+?)\.(?:{'|'.join(f'(?P<{role}>{pattern})' for role, pattern in _ROLES.items())})")
# The parameter of the layer that a role changes. A modulation table is itself a parameter, with no layer around it.
_TARGETS = {"diff": (".weight", ""), "diff_b": (".bias",), "up_bias": (".bias",), "diff_m": (".modulation", "")}
# Flux's Fill and Control variants take further channels after the plain model's, which its LoRAs leave as they are.
_INPUT_LAYER = "x_embedder.weight"


class LoraEdits(NamedTuple):
    """What a denoiser's list of LoRAs changes."""

    edits: dict[str, ParameterEdit]  # by the parameter's name
    notes: list[str]  # for the log

    @property
    def size(self) -> int:
        """Its bytes when it is not merged: the low-rank matrices in 16 bits, and the rest in 32."""
        low_rank = sum(x.down.numel() + x.up.numel() for edit in self.edits.values() for x in edit.low_rank)
        return 2 * low_rank + 4 * sum(edit.dense[0].tensor.numel() for edit in self.edits.values() if edit.dense)


def read(
    checkpoint: Checkpoint,
    denoiser: str,
    loras: Sequence[Lora],
    parameters: Mapping[str, Tensor],
    read_tensors: Callable[[WeightFiles], dict[str, Tensor]] = WeightFiles.map_tensors,
) -> LoraEdits:
    """With `WeightFiles.meta_tensors` as `read_tensors`, this checks the files from their headers where it can."""
    found, naming = LoraEdits({}, []), checkpoint.naming(denoiser)
    for lora in loras:
        found.notes.append(f"{denoiser}: LoRA {lora.files}, at scale {lora.scale:g}")
        tensors, names = read_tensors(lora.files), ParameterIndex(parameters, naming)
        if naming.original_name is None and not all(_target_parameter(names, key) for key in tensors):
            layers = layouts.makers_layers(str(checkpoint.index[denoiser][1]), parameters)
            tensors = _with_diffusers_names(checkpoint, lora.files, tensors, names, layers)
        if skipped := _add_edits(lora, tensors, parameters, names, naming, found.edits):
            found.notes.append(f"  skipped {len(skipped)} tensors for {naming.optional_layers}, such as {skipped[0]}")
    return found


def _with_diffusers_names(
    checkpoint: Checkpoint,
    files: WeightFiles,
    tensors: dict[str, Tensor],
    names: ParameterIndex,
    layers: Mapping[str, layouts.MakersLayer],
) -> dict[str, Tensor]:
    """Move the tensors that are for the makers' `layers`. diffusers' converter for LoRAs is given any others."""
    _refuse_dora(files, tensors)
    index = ParameterIndex(layers, DIFFUSERS_NAMES)
    moved: dict[str, Tensor] = {}
    others = []
    for key, tensor in tensors.items():
        layer_name, role = _layer_and_role(key) or ("", "")
        if _target_parameter(names, key) or (name := index.find(layer_name)) is None:
            others.append(key)
            continue
        layer, ending = layers[name], key.removeprefix(layer_name)
        has_rows = role not in ("down", "alpha")
        if has_rows and tensor.shape[:1] != (sum(layer.rows.values()),):
            raise files.error(f"{key} is {tuple(tensor.shape)}, but that layer has {sum(layer.rows.values())} outputs")
        for target, part in (layer.split(tensor) if has_rows else dict.fromkeys(layer.rows, tensor)).items():
            if moved.setdefault(target + ending, part) is not part or target + ending in tensors:
                raise files.error(f"{key} and another of its tensors are for the same place")
    converter = libraries.lora_converter(checkpoint.pipeline_name)
    if converter is None or all(_target_parameter(names, key) for key in others):
        return moved | {key: tensors[key] for key in others}
    files.fetch()  # a converter reads the values too
    mapped = files.map_tensors()
    return moved | converters.convert(files, {key: mapped[key] for key in others}, converter).tensors


def _refuse_dora(files: WeightFiles, tensors: Mapping[str, Tensor]) -> None:
    for key in sorted(tensors):
        if "dora_scale" in key or "lora_magnitude_vector" in key:
            raise files.error(f"{key} makes it a DoRA, which is not applied; merge it into the weights first")


def _add_edits(
    lora: Lora,
    tensors: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    names: ParameterIndex,
    naming: KeyNaming,
    edits: MutableMapping[str, ParameterEdit],
) -> list[str]:
    """Add a LoRA's `tensors` to `edits`, and return the keys that were skipped."""
    files, config = lora.files, _peft_config(lora.files)
    layers, skipped = _group_by_layer(files, tensors, names, naming)
    for weight, keys in layers.items():
        factor = lora.scale
        if low_rank := {role: key for role, key in keys.items() if role in ("down", "up", "up_bias")}:
            if not {"down", "up"} <= low_rank.keys():
                raise files.error(f"{min(low_rank.values())} lacks the other half of its low-rank pair")
            down, up = _low_rank_pair(files, keys, tensors, parameters[weight], weight == _INPUT_LAYER)
            factor = lora.scale * _alpha_over_rank(files, keys, tensors, len(down), config)
            edits.setdefault(weight, ParameterEdit()).low_rank.append(LowRankDelta(down, up, factor))
        elif "alpha" in keys:
            raise files.error(f"{keys['alpha']} has no low-rank pair to scale")
        for role in keys.keys() & _TARGETS.keys():
            name, tensor = _target_parameter(names, keys[role]), tensors[keys[role]]
            assert name is not None
            if tensor.squeeze().shape != (target := parameters[name]).squeeze().shape:
                raise files.error(f"{keys[role]} is {tuple(tensor.shape)}, but {name} is {tuple(target.shape)}")
            addend = DenseDelta(tensor.reshape(target.shape), factor if role == "up_bias" else lora.scale)
            edits.setdefault(name, ParameterEdit()).dense.append(addend)
    return skipped


def _layer_and_role(key: str) -> tuple[str, str] | None:
    match = _KEY.fullmatch(key)
    return None if match is None else (match["layer"], str(match.lastgroup))


def _target_parameter(names: ParameterIndex, key: str) -> str | None:
    layer, role = _layer_and_role(key) or ("", "")
    return next(filter(None, (names.find(layer + end) for end in _TARGETS.get(role, (".weight",)))), None)


def _group_by_layer(
    files: WeightFiles, tensors: Mapping[str, Tensor], names: ParameterIndex, naming: KeyNaming
) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The keys by the name of their layer's weight and by their role, and the keys that are skipped."""
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    skipped = []
    _refuse_dora(files, tensors)
    for key, tensor in sorted(tensors.items()):
        if (parts := _layer_and_role(key)) is None:
            raise files.error(f"{key} is no part of a LoRA; a whole model goes in {spell('transformer_weights_path')}")
        if (name := _target_parameter(names, key)) is None:
            if naming.is_optional is None or not naming.is_optional(key):
                raise files.error(f"{key} is for a layer that this model lacks")
            skipped.append(key)
            continue
        if parts[1] != "alpha" and not tensor.is_floating_point():
            raise files.error(f"{key} is quantised in a way that is not read")
        if (other := layers[re.sub(r"bias$", "weight", name)].setdefault(parts[1], key)) != key:
            raise files.error(f"{other} and {key} are for the same place; save one adapter in a file")
    if not layers:
        raise files.error("none of its tensors is for a layer of this model")
    return layers, skipped


def _low_rank_pair(
    files: WeightFiles, keys: Mapping[str, str], tensors: Mapping[str, Tensor], weight: Tensor, may_be_wider: bool
) -> tuple[Tensor, Tensor]:
    """The down and up matrices, as (rank, inputs) and (outputs, rank)."""
    down, up = tensors[keys["down"]], tensors[keys["up"]]
    if min(down.ndim, up.ndim, weight.ndim) > 1 and len(down):
        down, up = down.flatten(1), up.flatten(1)
        if may_be_wider and down.shape[1] < weight.shape[1]:
            down = torch.nn.functional.pad(down, (0, weight.shape[1] - down.shape[1]))
        if (len(up), down.shape[1]) == weight.flatten(1).shape and up.shape[1] == len(down):
            return down, up
    shapes = " and ".join(f"{keys[role]} is {tuple(tensors[keys[role]].shape)}" for role in ("down", "up"))
    raise files.error(f"{shapes}, which do not fit this model's {tuple(weight.shape)}")


_Alpha = Annotated[float, pydantic.Field(allow_inf_nan=False)]


class _PeftConfig(pydantic.BaseModel):
    """The settings of PEFT that decide a LoRA's strength. A number or a boolean may have been saved as text."""

    lora_alpha: _Alpha = math.nan  # if it is absent
    alpha_pattern: dict[re.Pattern[str], _Alpha] | None = None
    use_rslora: bool | None = False
    init_lora_weights: Any = None


def _alpha_over_rank(
    files: WeightFiles, keys: Mapping[str, str], tensors: Mapping[str, Tensor], rank: int, config: _PeftConfig
) -> Any:
    """alpha comes from a tensor in the file, or else from PEFT's config. If there is neither, the result is 1."""
    if "alpha" in keys:
        if tensors[keys["alpha"]].numel() != 1:
            raise files.error(f"{keys['alpha']} must be one number")
        alpha: Any = tensors[keys["alpha"]].float().reshape(())
    elif not math.isnan(config.lora_alpha):
        layer, patterns = without_prefix(_KEY.sub(r"\g<layer>", keys["down"])), config.alpha_pattern or {}
        matching = (value for key, value in patterns.items() if re.fullmatch(rf"(.*\.)?({key.pattern})", layer))
        alpha = next(matching, config.lora_alpha)
    else:
        return 1.0
    return alpha / (math.sqrt(rank) if config.use_rslora else rank)


def _peft_config(files: WeightFiles) -> _PeftConfig:
    """diffusers keeps this config in the file's header, and PEFT in a file beside it."""
    values: dict[str, Any] = {}
    beside = posixpath.join(posixpath.dirname(files.names[0]), "adapter_config.json")
    if (text := files.header().metadata.get("lora_adapter_metadata")) is not None:
        try:
            values = {without_prefix(key): value for key, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            raise files.error("the lora_adapter_metadata in its header is damaged") from None
    elif _may_be_from_peft(files):
        files.source.fetch([beside])
        values = files.source.read_json(beside) if (files.source.folder / beside).exists() else {}
    try:
        config = _PeftConfig.model_validate(values)
    except pydantic.ValidationError as error:
        fault = error.errors()[0]
        raise files.error(f"its PEFT config has {fault['input']!r} in {fault['loc'][0]}: {fault['msg']}") from None
    if str(start := config.init_lora_weights).startswith(("pissa", "olora", "corda", "loftq")):
        raise files.error(f"it was trained with init_lora_weights={start}, on changed weights; have PEFT convert it")
    return config


def _may_be_from_peft(files: WeightFiles) -> bool:
    """Whether a config beside this file is its own. A folder of many LoRAs may hold the config of another."""
    path = files.source.folder / files.names[0]
    has_pefts_keys = all("lora_A" in key or "lora_B" in key for key in files.header().tensors)
    is_renamed = has_pefts_keys and not path.with_name("adapter_model.safetensors").exists()
    return path.name == "adapter_model.safetensors" or is_renamed
