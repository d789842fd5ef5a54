"""Read a LoRA in any of the namings in use. Each tensor is applied, or the run stops and names it."""

import collections
import json
import math
import posixpath
import re
from collections.abc import Mapping, MutableMapping
from typing import Any

from torch import Tensor

from ..families.wan.names import Names, is_wan21_only, without_prefix
from .denoiser_files import Lora
from .edits import Addend, Edit, Product
from .files import Files

# What follows the layer's name. PEFT may put its adapter's name in the middle.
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
# The parameter of the layer that a role changes. A modulation table is a parameter itself, and no layer.
_TARGETS = {"diff": (".weight", ""), "diff_b": (".bias",), "up_bias": (".bias",), "diff_m": (".modulation", "")}


def read(
    lora: Lora, tensors: Mapping[str, Tensor], parameters: Mapping[str, Tensor], edits: MutableMapping[str, Edit]
) -> list[str]:
    """Adds the file's `tensors` to `edits`, and returns the keys that were skipped. No data is needed or touched."""
    files, names, config = lora.files, Names(parameters), _config(lora.files)
    layers, skipped = _by_layer(files, tensors, names)
    for weight, keys in layers.items():
        factor = lora.scale
        if low_rank := {role: key for role, key in keys.items() if role in ("down", "up", "up_bias")}:
            if not {"down", "up"} <= low_rank.keys():
                raise files.refusal(f"{min(low_rank.values())} lacks the other half of its low-rank pair")
            down, up = _pair(files, keys, tensors, parameters[weight])
            factor = lora.scale * _strength(files, keys, tensors, len(down), config)
            edits.setdefault(weight, Edit()).products.append(Product(down, up, factor))
        elif "alpha" in keys:
            raise files.refusal(f"{keys['alpha']} has no low-rank pair to scale")
        for role in keys.keys() & _TARGETS.keys():
            name, tensor = _parameter(names, keys[role]), tensors[keys[role]]
            assert name is not None
            if tensor.squeeze().shape != (target := parameters[name]).squeeze().shape:
                raise files.refusal(f"{keys[role]} is {tuple(tensor.shape)}, but {name} is {tuple(target.shape)}")
            addend = Addend(tensor.reshape(target.shape), factor if role == "up_bias" else lora.scale)
            edits.setdefault(name, Edit()).addends.append(addend)
    return skipped


def _split(key: str) -> tuple[str, str] | None:
    """(layer, role)."""
    match = _KEY.fullmatch(key)
    return None if match is None else (match["layer"], str(match.lastgroup))


def _parameter(names: Names, key: str) -> str | None:
    layer, role = _split(key) or ("", "")
    return next(filter(None, (names.find(layer + end) for end in _TARGETS.get(role, (".weight",)))), None)


def _by_layer(files: Files, tensors: Mapping[str, Tensor], names: Names) -> tuple[dict[str, dict[str, str]], list[str]]:
    """The keys by their layer's weight and their role, and those of layers that Wan2.2 has dropped."""
    layers: dict[str, dict[str, str]] = collections.defaultdict(dict)
    skipped = []
    for key, tensor in sorted(tensors.items()):
        if "dora_scale" in key or "lora_magnitude_vector" in key:
            raise files.refusal(f"{key} makes it a DoRA, which is not applied; merge it into the weights first")
        if (parts := _split(key)) is None:
            raise files.refusal(f"{key} is no part of a LoRA; a whole expert goes in --transformer-weights-path")
        if (name := _parameter(names, key)) is None:
            if not is_wan21_only(key):
                raise files.refusal(f"{key} is for a layer that this model lacks")
            skipped.append(key)
            continue
        if parts[1] != "alpha" and not tensor.is_floating_point():
            raise files.refusal(f"{key} is quantised in a way that is not read")
        if (other := layers[re.sub(r"bias$", "weight", name)].setdefault(parts[1], key)) != key:
            raise files.refusal(f"{other} and {key} are for the same place; save one adapter in a file")
    if not layers:
        raise files.refusal("none of its tensors is for a layer of this model")
    return layers, skipped


def _pair(
    files: Files, keys: Mapping[str, str], tensors: Mapping[str, Tensor], weight: Tensor
) -> tuple[Tensor, Tensor]:
    """(rank, inputs) and (outputs, rank)."""
    down, up = tensors[keys["down"]], tensors[keys["up"]]
    if min(down.ndim, up.ndim, weight.ndim) > 1 and len(down):
        down, up = down.flatten(1), up.flatten(1)
        if (len(up), down.shape[1]) == weight.flatten(1).shape and up.shape[1] == len(down):
            return down, up
    shapes = " and ".join(f"{keys[role]} is {tuple(tensors[keys[role]].shape)}" for role in ("down", "up"))
    raise files.refusal(f"{shapes}, which do not fit this model's {tuple(weight.shape)}")


def _strength(
    files: Files, keys: Mapping[str, str], tensors: Mapping[str, Tensor], rank: int, config: Mapping[str, Any]
) -> Any:
    """alpha / rank, with alpha from a tensor, or else from PEFT's config. With neither, 1."""
    if "alpha" in keys:
        if tensors[keys["alpha"]].numel() != 1:
            raise files.refusal(f"{keys['alpha']} must be one number")
        alpha: Any = tensors[keys["alpha"]].float().reshape(())
    elif "lora_alpha" in config:
        layer, patterns = without_prefix(_KEY.sub(r"\g<layer>", keys["down"])), config.get("alpha_pattern") or {}
        matching = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
        alpha = next(matching, config["lora_alpha"])
    else:
        return 1.0
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _config(files: Files) -> dict[str, Any]:
    """PEFT's: diffusers keeps it in the file's header, and PEFT in a file beside it."""
    config: dict[str, Any] = {}
    folder, name = posixpath.split(files.names[0])
    if (text := files.header().metadata.get("lora_adapter_metadata")) is not None:
        try:
            config = {key.removeprefix("transformer."): value for key, value in json.loads(text).items()}
        except (ValueError, AttributeError):
            raise files.refusal("the lora_adapter_metadata in its header is damaged") from None
    elif name == "adapter_model.safetensors":
        files.source.fetch([beside := posixpath.join(folder, "adapter_config.json")])
        if (files.source.folder / beside).exists():
            config = files.source.read_json(beside)
    if str(start := config.get("init_lora_weights")).startswith(("pissa", "olora", "corda", "loftq")):
        raise files.refusal(f"it was trained with init_lora_weights={start}, on changed weights; have PEFT convert it")
    return config
