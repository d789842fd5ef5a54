"""Load denoisers one block at a time, from a folder or a single file, in 16 bits or scaled fp8, with their LoRAs."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..options.declarations import LoadOptions
from ..options.spelling import spell
from . import components, edits, fp8, libraries, lora, placement
from .checkpoint import Checkpoint
from .denoiser_files import DenoiserFiles
from .edits import ParameterEdit
from .files import WeightFiles
from .naming import KeyNaming, ParameterIndex, without_prefix

_FORMAT_MARKER = re.compile(r"scaled_fp8|model_type\..*|.*\.comfy_quant")
_WEIGHT_SCALE = re.compile(r"(.*)\.(scale_weight|weight_scale)")
# Some runtimes divide a layer's input by this scale, round it to fp8 and multiply back. Unrounded, it cancels.
_INPUT_SCALE = re.compile(r"(.*)\.(scale_input|input_scale)")


@dataclass
class MappedDenoiser:
    """A denoiser whose parameters are still its files' tensors, with the edits that remain to be made to them."""

    model: Any
    edits: dict[str, ParameterEdit]  # by the parameter's name
    notes: list[str]  # for the log

    @property
    def lora_bytes(self) -> int:
        """The size of its LoRAs' low-rank matrices in 16 bits."""
        return sum(2 * (x.down.numel() + x.up.numel()) for edit in self.edits.values() for x in edit.low_rank)

    def apply_edits(self, wanted: Callable[[str], bool], merge: bool, dtype: torch.dtype | None = None) -> None:
        """Edit the parameters whose names are `wanted`, and drop those edits so that their pages are unmapped."""
        edits.apply(self.model, {name: self.edits.pop(name) for name in list(self.edits) if wanted(name)}, merge, dtype)


def map_denoiser(
    checkpoint: Checkpoint,
    name: str,
    files: DenoiserFiles,
    naming: KeyNaming,
    read: Callable[[WeightFiles], dict[str, Tensor]] = WeightFiles.map_tensors,
) -> MappedDenoiser:
    """With `WeightFiles.meta_tensors` as `read`, this checks the files from their headers alone."""
    model = components.empty_model(checkpoint, name)
    expected = model.state_dict()
    state, changes = _match_keys(files.weights, read(files.weights), model, naming)
    components.compare(files.weights, name, expected, state)
    notes = [] if files.weights.source == checkpoint.source else [f"{name}: weights from {files.weights}"]
    for each in files.loras:
        notes.append(f"{name}: LoRA {each.files}, at scale {each.scale:g}")
        if skipped := lora.add_edits(each, read(each.files), expected, naming, changes):
            notes.append(f"  skipped {len(skipped)} tensors for {naming.optional_layers}, such as {skipped[0]}")
    model.requires_grad_(False).load_state_dict(state, assign=True)
    return MappedDenoiser(model.eval(), changes, notes)


def load(
    mapped: Sequence[MappedDenoiser],
    options: LoadOptions,
    where: placement.WeightPlacement,
    device: torch.device,
    dtype: torch.dtype,
) -> None:
    """Cast, edit, quantise and place the denoisers' weights. Only one block is ever in flight."""
    merge = options.lora_merge_mode == "merge"
    owners: dict[nn.Module, tuple[MappedDenoiser, str]] = {}  # each block's denoiser, and the prefix of its parameters
    for denoiser in mapped:
        blocks = placement.repeated_blocks(denoiser.model)
        owners |= {block: (denoiser, f"{path}.") for path, block in blocks.items()}
        inside = tuple(f"{path}." for path in blocks)
        denoiser.apply_edits(lambda name: not name.startswith(inside), merge, torch.float32)  # noqa: B023

    def convert(block: nn.Module) -> None:
        denoiser, prefix = owners[block]
        denoiser.apply_edits(lambda name: name.startswith(prefix), merge)
        if options.quantization == "fp8":
            fp8.quantise(block, fp8.has_fp8_matmul(device))

    placement.place([denoiser.model for denoiser in mapped], where, device, dtype, options.pin_cpu_memory, convert)
    if options.enable_torch_compile:
        for block in owners:
            block.compile(dynamic=False)


def _match_keys(
    files: WeightFiles, tensors: Mapping[str, Tensor], model: nn.Module, naming: KeyNaming
) -> tuple[dict[str, Tensor], dict[str, ParameterEdit]]:
    """The tensors under diffusers' names, and for each that is in fp8 the edit that applies its scale."""
    index = ParameterIndex(model.state_dict(), naming)
    keys: dict[str, str] = {}
    scales: dict[str, str] = {}
    for key in sorted(tensors):
        if _FORMAT_MARKER.fullmatch(without_prefix(key)) or libraries.is_ignorable(model, key):
            continue
        weight_scale, input_scale = _WEIGHT_SCALE.fullmatch(key), _INPUT_SCALE.fullmatch(key)
        scale = weight_scale or input_scale
        if (name := index.find(f"{scale[1]}.weight" if scale else key)) is None:
            hint = f"; a LoRA goes in {spell('lora_path')}" if "lora" in key else ""
            raise files.error(f"{key} has no place in this model{hint}")
        if not input_scale and (other := (scales if weight_scale else keys).setdefault(name, key)) != key:
            raise files.error(f"{other} and {key} are for the same place")

    state = {name: tensors[key] for name, key in keys.items()}
    is_scaled = bool(scales) or any(without_prefix(key) == "scaled_fp8" for key in tensors)
    for name, tensor in state.items():
        if name in scales:
            scale_shape = tuple(tensors[scales[name]].shape)
            if scale_shape not in ((), (1,), (1, 1), tensor.shape[:1], (*tensor.shape[:1], 1)):
                raise files.error(f"{scales[name]} is {scale_shape}; only one scale, or one for each row, is read")
        elif is_scaled and tensor.ndim == 2 and tensor.is_floating_point() and tensor.itemsize == 1:
            raise files.error(f"{keys[name]} is in fp8, but lacks its scale")
    return state, {name: ParameterEdit(tensors[key]) for name, key in scales.items()}
