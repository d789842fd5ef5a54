"""Read a LoRA, however its trainer named the keys. Each tensor is applied, or an error names it."""

import collections
import json
import math
import posixpath
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ..options.spelling import spell
from .denoiser_files import Lora
from .edits import DenseDelta, LowRankDelta, ParameterEdit
from .files import WeightFiles
from .naming import KeyNaming, ParameterIndex, without_prefix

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


def add_edits(
    lora: Lora,
    tensors: Mapping[str, Tensor],
    parameters: Mapping[str, Tensor],
    naming: KeyNaming,
    edits: MutableMapping[str, ParameterEdit],
) -> list[str]:
    """Add a LoRA's `tensors` to `edits`, and return the keys that were skipped. Meta tensors will do."""
    files, names, config = lora.files, ParameterIndex(parameters, naming), _peft_config(lora.files)
    layers, skipped = _group_by_layer(files, tensors, names, naming)
    for weight, keys in layers.items():
        factor = lora.scale
        if low_rank := {role: key for role, key in keys.items() if role in ("down", "up", "up_bias")}:
            if not {"down", "up"} <= low_rank.keys():
                raise files.error(f"{min(low_rank.values())} lacks the other half of its low-rank pair")
            down, up = _low_rank_pair(files, keys, tensors, parameters[weight])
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
    for key, tensor in sorted(tensors.items()):
        if "dora_scale" in key or "lora_magnitude_vector" in key:
            raise files.error(f"{key} makes it a DoRA, which is not applied; merge it into the weights first")
        if (parts := _layer_and_role(key)) is None:
            raise files.error(f"{key} is no part of a LoRA; a whole expert goes in {spell('transformer_weights_path')}")
        if (name := _target_parameter(names, key)) is None:
            if not naming.is_optional(key):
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
    files: WeightFiles, keys: Mapping[str, str], tensors: Mapping[str, Tensor], weight: Tensor
) -> tuple[Tensor, Tensor]:
    """The down and up matrices, as (rank, inputs) and (outputs, rank)."""
    down, up = tensors[keys["down"]], tensors[keys["up"]]
    if min(down.ndim, up.ndim, weight.ndim) > 1 and len(down):
        down, up = down.flatten(1), up.flatten(1)
        if (len(up), down.shape[1]) == weight.flatten(1).shape and up.shape[1] == len(down):
            return down, up
    shapes = " and ".join(f"{keys[role]} is {tuple(tensors[keys[role]].shape)}" for role in ("down", "up"))
    raise files.error(f"{shapes}, which do not fit this model's {tuple(weight.shape)}")


def _alpha_over_rank(
    files: WeightFiles, keys: Mapping[str, str], tensors: Mapping[str, Tensor], rank: int, config: Mapping[str, Any]
) -> Any:
    """alpha comes from a tensor in the file, or else from PEFT's config. If there is neither, the result is 1."""
    if "alpha" in keys:
        if tensors[keys["alpha"]].numel() != 1:
            raise files.error(f"{keys['alpha']} must be one number")
        alpha: Any = tensors[keys["alpha"]].float().reshape(())
    elif "lora_alpha" in config:
        layer, patterns = without_prefix(_KEY.sub(r"\g<layer>", keys["down"])), config.get("alpha_pattern") or {}
        matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(matching, config["lora_alpha"])
    else:
        return 1.0
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _peft_config(files: WeightFiles) -> dict[str, Any]:
    """diffusers keeps this config in the file's header, and PEFT in a file beside it."""
    config: dict[str, Any] = {}
    folder, name = posixpath.split(files.names[0])
    if (text := files.header().metadata.get("lora_adapter_metadata")) is not None:
        try:
            config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            raise files.error("the lora_adapter_metadata in its header is damaged") from None
    elif name == "adapter_model.safetensors":
        files.source.fetch([beside := posixpath.join(folder, "adapter_config.json")])
        if (files.source.folder / beside).exists():
            config = files.source.read_json(beside)
    if str(start := config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
        raise files.error(f"it was trained with init_lora_weights={start}, on changed weights; have PEFT convert it")
    return config
