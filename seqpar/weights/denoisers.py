"""Open Wan's experts a block at a time: from a folder or one file, in either naming, in 16 bits or scaled fp8."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..families.wan.names import Names, without_prefix
from . import components, edits, libraries, lora
from .checkpoint import Checkpoint
from .denoiser_files import Expert
from .edits import Edit
from .files import Files

_MARKER = re.compile(r"scaled_fp8|model_type\..*|.*\.comfy_quant")
_WEIGHT_SCALE = re.compile(r"(.*)\.(scale_weight|weight_scale)")
# For a runtime that divides a layer's input by it, rounds that to fp8 and multiplies back. Unrounded, it cancels.
_INPUT_SCALE = re.compile(r"(.*)\.(scale_input|input_scale)")


@dataclass
class Opened:
    """An expert that holds its files' tensors as they are, and what remains to be done to them."""

    model: Any
    edits: dict[str, Edit]
    notes: list[str]

    def edit_outer_layers(self, merge: bool) -> None:
        edits.apply(self.model, self._take(lambda name: not name.startswith("blocks.")), merge, torch.float32)

    def edit_block(self, index: int, merge: bool) -> None:
        edits.apply(self.model, self._take(lambda name: name.startswith(f"blocks.{index}.")), merge)

    def _take(self, wanted: Callable[[str], bool]) -> dict[str, Edit]:
        """Lets go of them, so that their pages are unmapped."""
        return {name: self.edits.pop(name) for name in list(self.edits) if wanted(name)}


def open_expert(
    checkpoint: Checkpoint, name: str, expert: Expert, read: Callable[[Files], dict[str, Tensor]] = Files.mapped
) -> Opened:
    """With `Files.outlines` for `read`, this checks the files from their headers alone."""
    model = components.skeleton(checkpoint, name)
    expected = model.state_dict()
    state, changes = _match(expert.weights, read(expert.weights), model)
    components.compare(expert.weights, name, expected, state)
    notes = [f"{name}: weights from {expert.weights}"] * (expert.weights.source != checkpoint.source)
    for each in expert.loras:
        notes.append(f"{name}: LoRA {each.files}, at scale {each.scale:g}")
        if skipped := lora.read(each, read(each.files), expected, changes):
            notes.append(f"  skipped {len(skipped)} tensors for layers that only Wan2.1 has, such as {skipped[0]}")
    model.requires_grad_(False).load_state_dict(state, assign=True)
    return Opened(model.eval(), changes, notes)


def _match(files: Files, tensors: Mapping[str, Tensor], model: nn.Module) -> tuple[dict[str, Tensor], dict[str, Edit]]:
    """The tensors under diffusers' names, and the scales of those in fp8."""
    names = Names(model.state_dict())
    keys: dict[str, str] = {}
    scales: dict[str, str] = {}
    for key in sorted(tensors):
        if _MARKER.fullmatch(without_prefix(key)) or libraries.is_ignorable(model, key):
            continue
        of_weight, of_input = _WEIGHT_SCALE.fullmatch(key), _INPUT_SCALE.fullmatch(key)
        scale = of_weight or of_input
        if (name := names.find(f"{scale[1]}.weight" if scale else key)) is None:
            hint = "; a LoRA goes in --lora-path" * ("lora" in key)
            raise files.refusal(f"{key} has no place in this model{hint}")
        if not of_input and (other := (scales if of_weight else keys).setdefault(name, key)) != key:
            raise files.refusal(f"{other} and {key} are for the same place")

    state = {name: tensors[key] for name, key in keys.items()}
    is_scaled = bool(scales) or any(without_prefix(key) == "scaled_fp8" for key in tensors)
    for name, tensor in state.items():
        if name in scales:
            scale_shape = tuple(tensors[scales[name]].shape)
            if scale_shape not in ((), (1,), (1, 1), tensor.shape[:1], (*tensor.shape[:1], 1)):
                raise files.refusal(f"{scales[name]} is {scale_shape}; only one scale, or one for each row, is read")
        elif is_scaled and tensor.ndim == 2 and tensor.is_floating_point() and tensor.itemsize == 1:
            raise files.refusal(f"{keys[name]} is in fp8, but lacks its scale")
    return state, {name: Edit(tensors[key]) for name, key in scales.items()}
