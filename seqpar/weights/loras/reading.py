"""Read a LoRA, however its trainer named the keys. Each tensor is applied, or an error names it."""

import collections
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from torch import Tensor

from ...options.spelling import spell
from .. import converters, libraries
from ..checkpoint import Checkpoint
from ..edits import DenseDelta, ParameterEdit
from ..files import WeightFiles
from . import keys, peft_config
from .adapters import Adapter, WeightOf
from .layouts import Layers, Target
from .lists import Lora

ReadTensors = Callable[[WeightFiles], dict[str, Tensor]]

# Flux's Fill and Control variants take further channels after the plain model's, which its LoRAs leave as they are.
_INPUT_LAYER = "x_embedder.weight"


class LoraEdits(NamedTuple):
    """What a model's list of LoRAs changes."""

    edits: dict[str, ParameterEdit]  # by the parameter's name
    notes: list[str]  # for the log

    @property
    def size(self) -> int:
        """Its bytes when it is not merged: the adapters' matrices in 16 bits, and whole changes in 32."""
        edits = self.edits.values()
        low_rank = sum(x.down.numel() + x.up.numel() for edit in edits for x in edit.low_rank)
        factored = sum(x.numel() for edit in edits for delta in edit.factored for x in delta.tensors)
        return 2 * (low_rank + factored) + 4 * sum(edit.dense[0].tensor.numel() for edit in edits if edit.dense)


def layers_of(checkpoint: Checkpoint, component: str, parameters: Mapping[str, Tensor]) -> Layers:
    return Layers(str(checkpoint.index[component][1]), parameters, checkpoint.naming(component))


def read(
    checkpoint: Checkpoint,
    denoiser: str,
    loras: Sequence[Lora],
    parameters: Mapping[str, Tensor],
    read_tensors: ReadTensors = WeightFiles.map_tensors,
    weight_of: WeightOf | None = None,
) -> LoraEdits:
    """The LoRAs' parts for a denoiser. A DoRA needs `weight_of`.

    With `WeightFiles.meta_tensors` as `read_tensors`, this only checks the files, from their headers where it can.
    """
    found, layers = LoraEdits({}, []), layers_of(checkpoint, denoiser, parameters)
    for lora in loras:
        found.notes.append(f"{denoiser}: LoRA {lora.files}, at scale {lora.scale:g}")
        every = read_tensors(lora.files)
        tensors = {key: x for key, x in every.items() if not keys.is_for_another_part(key)}
        is_optional = layers.naming.is_optional or (lambda _: False)
        unknown = [key for key in sorted(tensors) if target_of(layers, key) is None]
        skipped = [key for key in unknown if keys.parse(key) is not None and is_optional(key)]
        if len(skipped) == len(every):
            raise lora.files.error("none of its tensors is for a layer of this model")
        if skipped:
            kind = layers.naming.optional_layers
            found.notes.append(f"  skipped {len(skipped)} tensors for {kind}, such as {skipped[0]}")
        tensors = {key: x for key, x in tensors.items() if key not in skipped}
        if unknown and layers.naming.original_name is None:
            tensors = _with_converted(checkpoint, lora.files, tensors, unknown)
        add_edits(lora, tensors, layers, peft_config.read(lora.files), weight_of, found.edits)
    return found


def target_of(layers: Layers, key: str) -> Target | None:
    """The parameters that this key's tensor changes."""
    if (parsed := keys.parse(key)) is None:
        return None
    return layers.find(parsed.layer, keys.WHOLE_CHANGES.get(parsed.role, (".weight",)))


def add_edits(
    lora: Lora,
    tensors: Mapping[str, Tensor],
    layers: Layers,
    config: peft_config.PeftConfig,
    weight_of: WeightOf | None,
    edits: dict[str, ParameterEdit],
) -> None:
    """Add to `edits` what these tensors of a LoRA do to the model that has these `layers`."""
    for roles in _group_by_layer(lora.files, tensors, layers):
        of_adapter = [key for role, key in roles.items() if role not in keys.WHOLE_CHANGES or role == "up_bias"]
        bias_strength = lora.scale
        if of_adapter:
            adapter, target = _adapter(lora.files, of_adapter[0], roles, tensors, layers, config)
            _add_adapter(adapter, target, lora.scale, weight_of, edits)
            if "up_bias" in roles:
                bias_strength *= adapter.alpha_over_rank(len(tensors[roles["down"]]))
        for role in roles.keys() & keys.WHOLE_CHANGES.keys():
            strength = bias_strength if role == "up_bias" else lora.scale
            _add_whole_change(lora.files, roles[role], DenseDelta(tensors[roles[role]], strength), layers, edits)


def _with_converted(
    checkpoint: Checkpoint, files: WeightFiles, tensors: dict[str, Tensor], unknown: list[str]
) -> dict[str, Tensor]:
    """diffusers' converter for LoRAs is given the tensors whose layers are not known by any name."""
    if (converter := libraries.lora_converter(checkpoint.pipeline_name)) is None:
        return tensors
    files.fetch()  # a converter reads the values too
    mapped = files.map_tensors()
    converted = converters.convert(files, {key: mapped[key] for key in unknown}, converter).tensors
    return {key: x for key, x in tensors.items() if key not in unknown} | converted


def _group_by_layer(files: WeightFiles, tensors: Mapping[str, Tensor], layers: Layers) -> list[dict[str, str]]:
    """For each layer, its keys by their roles."""
    groups: dict[tuple[str, ...], dict[str, str]] = collections.defaultdict(dict)
    for key, tensor in sorted(tensors.items()):
        if (parsed := keys.parse(key)) is None:
            raise files.error(f"{key} is no part of a LoRA; a whole model goes in {spell('transformer_weights_path')}")
        if (target := target_of(layers, key)) is None:
            raise files.error(f"{key} is for a layer that this model lacks")
        if parsed.role != "alpha" and not tensor.is_floating_point():
            raise files.error(f"{key} is quantised in a way that is not read")
        weights = tuple(re.sub(r"bias$", "weight", name) for name in target)
        if (other := groups[weights].setdefault(parsed.role, key)) != key:
            raise files.error(f"{other} and {key} are for the same place; save one adapter in a file")
    return list(groups.values())


def _adapter(
    files: WeightFiles,
    key: str,
    roles: Mapping[str, str],
    tensors: Mapping[str, Tensor],
    layers: Layers,
    config: peft_config.PeftConfig,
) -> tuple[Adapter, Target]:
    """The adapter that `key` belongs to, and the weights that it changes."""
    parsed = keys.parse(key)
    assert parsed is not None
    target = layers.find(parsed.layer)
    assert target is not None
    weights = [layers.parameters[name] for name in target]
    shape = sum(map(len, weights)), math.prod(weights[0].shape[1:])
    may_be_narrower = _INPUT_LAYER in target and "magnitude" not in roles
    return Adapter(files, parsed.layer, roles, tensors, config, shape, may_be_narrower), target


def _add_adapter(
    adapter: Adapter, target: Target, strength: float, weight_of: WeightOf | None, edits: dict[str, ParameterEdit]
) -> None:
    """A DoRA at full strength gives `gain * (weight + delta)`. At another, it gives that share of the same change."""
    is_dora = "magnitude" in adapter.keys
    whole = adapter.delta(1.0 if is_dora else strength)
    deltas = {name: whole.select_rows(rows) for name, rows in target.items()}
    gains = adapter.gains(target, deltas, weight_of) if is_dora else {}
    for name, delta in deltas.items():
        edit = edits.setdefault(name, ParameterEdit())
        edit.add(delta.times(strength * gains[name]) if gains else delta)
        edit.gains += [strength * (gains[name] - 1)] if gains else []


def _add_whole_change(
    files: WeightFiles, key: str, delta: DenseDelta, layers: Layers, edits: dict[str, ParameterEdit]
) -> None:
    target = target_of(layers, key)
    assert target is not None
    parameters = [layers.parameters[name] for name in target]
    shape = sum(len(rows) for each in target.values() for rows in each), *parameters[0].shape[1:]
    if [n for n in delta.tensor.shape if n != 1] != [n for n in shape if n != 1]:
        raise files.error(f"{key} is {tuple(delta.tensor.shape)}, but {' with '.join(target)} is {shape}")
    whole = delta._replace(tensor=delta.tensor.reshape(shape))
    for name, rows in target.items():
        edits.setdefault(name, ParameterEdit()).add(whole.select_rows(rows))
