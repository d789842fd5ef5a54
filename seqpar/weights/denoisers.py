"""Load a pipeline's denoisers one block at a time, plain or quantised, and change their LoRAs afterwards."""

import functools
import gc
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ..comm import Comm
from ..options.declarations import LoadOptions
from ..options.spelling import spell
from . import components, edits, placement, quantization, state_dicts
from .checkpoint import Checkpoint
from .edits import ParameterEdit
from .files import WeightFiles
from .loras import reading
from .loras.lists import LoraLists
from .loras.model_loras import ModelLoras
from .loras.other_parts import OtherParts
from .loras.unmerged import UnmergedLoras
from .quantization.packed import PackedLinear, PackedWeight, Packing, can_stay_packed
from .streaming import Residency


def map_denoiser(checkpoint: Checkpoint, name: str) -> tuple[Any, dict[str, ParameterEdit]]:
    """The denoiser with its files' mapped tensors as parameters, and the edits that hold those that are quantised."""
    model, files = components.empty_model(checkpoint, name), checkpoint.weights(name)
    tensors, packed = state_dicts.match(files, files.map_tensors(), model, checkpoint.naming(name))
    components.compare(files, name, model.state_dict(), tensors)
    model.load_state_dict(tensors, assign=True)
    return model, {key: ParameterEdit(weight) for key, weight in packed.items()}


def check_loras(checkpoint: Checkpoint, loras: LoraLists) -> int:
    """Check the LoRAs from their headers, and return the bytes of the largest denoiser's list if it is not merged."""
    OtherParts(checkpoint).check(loras)
    sizes = [0]
    for name in filter(loras.get, loras):
        parameters = components.empty_model(checkpoint, name).state_dict()
        sizes.append(reading.read(checkpoint, name, loras[name], parameters, WeightFiles.meta_tensors).size)
    return max(sizes)


class Denoisers:
    """The denoisers of one pipeline on one rank. `models` has them by component."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        options: LoadOptions,
        loras: ModelLoras,
        where: placement.WeightPlacement,
        device: torch.device,
        dtype: torch.dtype,
        log: Callable[[str], None],
        ranks: Comm | None = None,
    ) -> None:
        """Weights that are not resident are divided among `ranks`, which by default are all."""
        self._ranks = ranks
        self._checkpoint, self._options, self._log = checkpoint, options, log
        self._device, self._dtype, self.placement = device, dtype, where
        self.models: dict[str, Any] = {}
        self._shapes: dict[str, dict[str, Tensor]] = {}  # of the parameters, as they were before quantising
        self._unmerged: UnmergedLoras | None = None
        self._no_loras: LoraLists = dict.fromkeys(checkpoint.denoisers, ())
        self._loras = loras
        self._residency: Residency | None = None  # as the latest memory plan has it
        self._applied: LoraLists = self._no_loras
        self._quantization = quantization.by_name(options.quantization)
        if self._quantization is not None and not self._quantization.matmul_works(device, dtype):
            name = self._quantization.name
            log(f"this device has no working {name} matmul, so only the weights are quantised: that saves no time")
        for name in checkpoint.denoisers:
            if options.lora_merge_mode == "merge" and loras.unmerged()[name]:
                log(f"{name}: its LoRAs are not merged, since rounding its quantised file again would undo them")
        self._load(loras.merged())

    def needs_update(self, loras: LoraLists | None, where: placement.WeightPlacement) -> bool:
        return self._loras.unmerged(loras) != self._applied or where != self.placement

    def update(self, loras: LoraLists | None, where: placement.WeightPlacement) -> None:
        """Switch to a request's LoRAs, or with None to the loaded ones. A new placement can only be "streamed".

        The models must not be parallelized meanwhile, because their layers change.
        """
        loras = self._loras.unmerged(loras)
        changes = {self.models[name]: self._read_loras(name, loras) for name in self.models if loras[name]}
        if self._unmerged is not None:
            self._unmerged.remove()
        self._unmerged, self._applied = None, self._no_loras
        gc.collect()  # what has just been removed refers to tensors on the GPU, in cycles
        pin_memory = self._options.pin_cpu_memory
        if where != self.placement:
            placement.start_streaming(list(self.models.values()), self._device, pin_memory, self._ranks)
            self.placement = where
        if changes:
            self._unmerged = UnmergedLoras(changes, where, self._device, pin_memory, self._ranks)
        self._applied = loras
        if self._residency is not None:
            self.set_residency(self._residency)

    def set_residency(self, residency: Residency) -> None:
        """Keep these blocks whole on the device, with their LoRAs. Blocks that no longer belong there leave at once."""
        self._residency = residency
        placement.set_residency(list(self.models.values()), residency)
        if self._unmerged is not None:
            self._unmerged.set_residency(residency)

    def free_gathered_blocks(self) -> None:
        """Make room for another stage. Blocks that are not to last are gathered again when a denoiser next runs."""
        placement.free_gathered_blocks(list(self.models.values()))
        if self._unmerged is not None:
            self._unmerged.free_gathered_blocks()

    def compile(self) -> None:
        for model in self.models.values():
            for module in placement.repeated_blocks(model).values() or [model]:
                module.compile(dynamic=False)

    def _read_loras(self, name: str, loras: LoraLists) -> dict[str, ParameterEdit]:
        mapped = functools.cache(lambda: map_denoiser(self._checkpoint, name))

        def weight_of(key: str) -> Tensor:
            model, packed = mapped()
            return edits.edited(model.get_parameter(key), packed.get(key), self._device)

        changes, notes = reading.read(self._checkpoint, name, loras[name], self._shapes[name], weight_of=weight_of)
        for note in notes:
            self._log(note)
        return changes

    def _load(self, merged_loras: LoraLists) -> None:
        """Cast, edit, quantise and place the weights. Only one block is ever in flight."""
        pending: dict[nn.Module, dict[str, ParameterEdit]] = {}  # for each block, by the names within it
        for name in self._checkpoint.denoisers:
            model, changes = map_denoiser(self._checkpoint, name)
            self.models[name] = model
            if unused := state_dicts.other_parts(self._checkpoint.weights(name).header().tensors):
                parts = ", ".join(f"{prefix}*" for prefix in unused)
                self._log(f"{name}: its file also holds {parts}, which are not used; the model's own take their place")
            self._shapes[name] = {key: x.to("meta") for key, x in model.state_dict().items()}
            if name in self._checkpoint.single_files:
                self._log(f"{name}: weights from {self._checkpoint.weights(name)}")
            self._log_packed_weights(name, [edit.packed.packing for edit in changes.values() if edit.packed])
            for key, edit in self._read_loras(name, merged_loras).items():
                edit.packed = changes.get(key, edit).packed
                changes[key] = edit
            for path, block in placement.repeated_blocks(model).items():
                inside = [key for key in changes if key.startswith(f"{path}.")]
                pending[block] = {key.removeprefix(f"{path}."): changes.pop(key) for key in inside}
            edits.merge(model, changes, self._device)

        def convert(model: Any, path: str, block: nn.Module) -> None:
            self._convert_block(model, path, block, dict(pending[model.get_submodule(path)]))
            pending.pop(block, None)  # this unmaps the edits' pages, unless the block is a copy without data

        converts = self._quantization is not None or any(pending.values())
        models, pin_memory = list(self.models.values()), self._options.pin_cpu_memory
        conversion = convert if converts else None
        placement.place(models, self.placement, self._device, self._dtype, pin_memory, conversion, self._ranks)

    def _convert_block(self, model: Any, path: str, block: nn.Module, changes: dict[str, ParameterEdit]) -> None:
        """Make the edits in float32 and round each weight once, to 8 bits here or to 16 when the block is cast.

        Without the `quantization` option, a linear layer that the file stores quantised stays as it is.
        """
        device = self._device
        if self._quantization is not None:
            for name, layer in quantization.eligible_layers(block).items():
                weight = edits.edited(layer.weight, changes.pop(f"{name}.weight", None), device)
                bias = (
                    None if layer.bias is None else edits.edited(layer.bias, changes.pop(f"{name}.bias", None), device)
                )
                dtype = placement.parameter_dtype(model, f"{path}.{name}.weight", self._dtype)
                uses_matmul = self._quantization.matmul_works(device, dtype)
                block.set_submodule(name, self._quantization(weight, bias, dtype, uses_matmul))
        for key, edit in list(changes.items()):
            name = key.removesuffix(".weight")
            is_unchanged = name != key and not edit.deltas
            if is_unchanged and edit.packed is not None and can_stay_packed(block.get_submodule(name), edit.packed):
                dtype = placement.parameter_dtype(model, f"{path}.{key}", self._dtype)
                block.set_submodule(name, self._packed_layer(block.get_submodule(name), edit.packed, dtype))
                del changes[key]
        edits.merge(block, changes, device)

    def _packed_layer(self, layer: Any, weight: PackedWeight, dtype: torch.dtype) -> PackedLinear:
        """Its parts stay mapped from the file until they are placed."""
        weight = weight.to("meta") if layer.weight.is_meta else weight
        return PackedLinear(weight, layer.bias, dtype, self._uses_matmul(weight.packing, dtype))

    def _uses_matmul(self, packing: Packing, dtype: torch.dtype) -> bool:
        return self._options.quantization != "none" and packing.matmul_works(self._device, dtype)

    def _log_packed_weights(self, denoiser: str, packings: list[Packing]) -> None:
        kept = [packing for packing in packings if packing.stays_packed and self._quantization is None]
        if rounding := sorted({x.name for x in kept if self._uses_matmul(x, self._dtype)}):
            lossy = f"which is lossy: they round the inputs too, unless you pass {spell('quantization', 'none')}"
            self._log(f"{denoiser}: its blocks use the file's {' and '.join(rounding)} matmuls, {lossy}")
        elif kept:
            names = " and ".join(sorted({x.name for x in kept}))
            self._log(f"{denoiser}: its blocks stay in {names}, and each layer is expanded as it runs")
