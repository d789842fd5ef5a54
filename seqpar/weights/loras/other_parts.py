"""The parts of LoRAs that are for a text encoder, or for the connectors that follow one. They are never merged."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import components
from ..checkpoint import Checkpoint
from ..edits import ParameterEdit
from ..files import WeightFiles
from ..quantization import QuantizedLinear
from . import keys, peft_config, reading
from .adapters import WeightOf
from .layouts import Layers
from .lists import Lora, LoraLists
from .unmerged import UnmergedLoras


class OtherParts:
    """It tells which of a checkpoint's components each tensor is for. Only headers are read until `attach`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._layers = functools.cache(self._find_layers)
        self._keys = functools.lru_cache(64)(self._keys_by_component)

    def lists(self, of_denoisers: LoraLists) -> dict[str, tuple[Lora, ...]]:
        """The LoRAs that change each of these components. One that two experts have counts at the first's strength."""
        loras: list[Lora] = []
        for each in of_denoisers.values():
            earlier = {lora.files for lora in loras}
            loras += [lora for lora in each if lora.files not in earlier]
        found: dict[str, tuple[Lora, ...]] = {}
        for lora in loras:
            for name in self._keys(lora):
                found[name] = (*found.get(name, ()), lora)
        return found

    def check(self, of_denoisers: LoraLists) -> None:
        for name, loras in self.lists(of_denoisers).items():
            self._edits(name, loras, WeightFiles.meta_tensors, None)

    def attach(self, name: str, model: Any, loras: tuple[Lora, ...]) -> None:
        """`model` has just been loaded, on the host. It is loaded again to change its LoRAs."""

        def weight_of(parameter: str) -> Tensor:
            layer = model.get_submodule(parameter.removesuffix(".weight"))
            return (layer.expanded_weight() if isinstance(layer, QuantizedLinear) else layer.weight).float()

        if loras:
            edits = self._edits(name, loras, WeightFiles.map_tensors, weight_of)
            UnmergedLoras({model: edits}, "resident", torch.device("cpu"), pin_memory=False)

    def _edits(
        self, name: str, loras: tuple[Lora, ...], read_tensors: reading.ReadTensors, weight_of: WeightOf | None
    ) -> Mapping[str, ParameterEdit]:
        edits: dict[str, ParameterEdit] = {}
        for lora in loras:
            every = read_tensors(lora.files)
            tensors = {key: every[key] for key in self._keys(lora)[name]}
            reading.add_edits(lora, tensors, self._layers(name), peft_config.read(lora.files, name), weight_of, edits)
        return edits

    def _find_layers(self, name: str) -> Layers:
        return reading.layers_of(self._checkpoint, name, components.empty_model(self._checkpoint, name).state_dict())

    def _keys_by_component(self, lora: Lora) -> dict[str, list[str]]:
        """Trainers number the encoders in their own ways, so a number decides only if two have the same layer."""
        found: dict[str, list[str]] = {}
        for key in sorted(lora.files.header().tensors):
            if (parsed := keys.parse(key)) is None or parsed.part is None:
                continue
            kind = parsed.part.rstrip("_0123456789")
            candidates = [name for name in self._checkpoint.components if name.startswith(kind)]
            candidates.sort(key=lambda name: name != parsed.part)
            component = next((name for name in candidates if reading.target_of(self._layers(name), key)), None)
            if component is None:
                raise lora.files.error(f"{key} is for a layer that this model lacks")
            found.setdefault(component, []).append(key)
        return found
