"""Run LoRAs beside a model's weights, wherever those are kept, so that they can be removed exactly."""

import contextlib
import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ...comm import Comm
from .. import placement
from ..edits import HadamardDelta, LowRankDelta, ParameterEdit, edited
from ..quantization import QuantizedLinear
from ..streaming import ActionHook, Residency
from .layers import GainLayer, HadamardLayer, KroneckerLayer, LoraLayer, Wrapper, frozen


class _Addend(nn.Module):
    """A change to a whole parameter, such as a bias or a norm's weight. `add` and `restore` switch it on and off."""

    def __init__(self, layer: nn.Module, name: str, edit: ParameterEdit, device: torch.device) -> None:
        super().__init__()
        self._target, self._originals = (layer, name), list[nn.Parameter]()
        zeros = torch.zeros(getattr(layer, name).shape, device=device)
        self.delta = frozen(edited(zeros, dataclasses.replace(edit, gains=[]), device))
        self.gain = frozen(edited(zeros + 1, ParameterEdit(gains=edit.gains), device)) if edit.gains else None

    def add(self) -> None:
        self._originals.append(original := getattr(*self._target))
        value = original.float() if self.gain is None else original * self.gain
        setattr(*self._target, frozen((value + self.delta).to(original.dtype)))

    def restore(self) -> None:
        if self._originals:
            setattr(*self._target, self._originals.pop())


class UnmergedLoras:
    """Applies edits to models that have been placed. A block's share is kept in the same way as the block."""

    def __init__(
        self,
        edits: Mapping[Any, Mapping[str, ParameterEdit]],  # by the model, and then by the parameter's name
        where: placement.WeightPlacement,
        device: torch.device,
        pin_memory: bool,
        ranks: Comm | None = None,
    ) -> None:
        self._device, self._undo = device, contextlib.ExitStack()
        self._fetcher = placement.make_fetcher(where, device, pin_memory, ranks)
        for model, own in edits.items():
            blocks, remaining, shards = placement.repeated_blocks(model), dict(own), list[Any]()
            for path, block in blocks.items() if self._fetcher is not None else ():
                inside = {name: remaining.pop(name) for name in own if name.startswith(f"{path}.")}
                if inside and self._fetcher is not None:
                    parameters = self._attach(model, inside, block)
                    shards.append((block, self._fetcher.shard_block(parameters)))
            self._attach(model, remaining, None)
            for hook in self._fetcher.attach(model, shards) if self._fetcher is not None else ():
                self._undo.callback(hook.remove)

    def set_residency(self, residency: Residency) -> None:
        if self._fetcher is not None:
            self._fetcher.set_residency(residency)

    def free_gathered_blocks(self) -> None:
        if self._fetcher is not None:
            self._fetcher.release()

    def remove(self) -> None:
        self.set_residency(Residency())
        self.free_gathered_blocks()
        self._undo.close()

    def _attach(
        self, model: Any, edits: Mapping[str, ParameterEdit], fetched_block: nn.Module | None
    ) -> list[tuple[nn.Module, str]]:
        """Returns the new parameters. The weights of a `fetched_block` exist only while it runs."""
        addends, wrapped = [], {}
        for name, edit in edits.items():
            path, _, leaf = name.rpartition(".")
            layer = model.get_submodule(path)
            wrappers, rest = self._wrap(layer, edit) if leaf == "weight" else ([], edit)
            if wrappers:
                wrapped[path] = wrappers
            if rest.deltas:
                addends.append(_Addend(layer, leaf, rest, self._device))
        for path, wrappers in wrapped.items():
            model.set_submodule(path, wrappers[-1])
            self._undo.callback(model.set_submodule, path, wrappers[0].base_layer)
        if fetched_block is None:
            for addend in addends:
                addend.add()
                del addend.delta
                self._undo.callback(addend.restore)
        elif addends:
            add, restore = (ActionHook(_call_each, addends, method) for method in ("add", "restore"))
            self._undo.enter_context(fetched_block.register_forward_pre_hook(add))
            self._undo.enter_context(fetched_block.register_forward_hook(restore, prepend=True, always_call=True))
        modules = [*(wrapper for wrappers in wrapped.values() for wrapper in wrappers), *addends]
        return [(module, name) for module in modules for name, _ in module.named_parameters(recurse=False)]

    def _wrap(self, layer: Any, edit: ParameterEdit) -> tuple[list[Wrapper], ParameterEdit]:
        """The modules that run an edit beside the layer, innermost first, and what is left to add to its weight."""
        is_linear = type(layer) is nn.Linear or isinstance(layer, QuantizedLinear)
        is_patch_embedding = type(layer) is nn.Conv3d and layer.stride == layer.kernel_size and not any(layer.padding)
        if not (is_linear or (is_patch_embedding and not (edit.factored or edit.gains))):
            return [], edit
        if isinstance(layer, QuantizedLinear) or edit.gains:  # its weight must stay as it is, so all runs beside it
            identity = [LowRankDelta(x, torch.eye(len(x)), factor) for x, factor in edit.dense]
            edit = dataclasses.replace(edit, low_rank=edit.low_rank + identity, dense=[])
        like = torch.empty(0, device=self._device, dtype=layer.weight.dtype)
        chain = [layer]
        if edit.gains:
            chain.append(GainLayer(layer, edit.gains, like))
        for delta in edit.factored:
            kind: Any = HadamardLayer if isinstance(delta, HadamardDelta) else KroneckerLayer
            chain.append(kind(chain[-1], delta, like))
        if edit.low_rank:
            down, up = edit.low_rank_pair(self._device)
            chain.append(LoraLayer(chain[-1], down.to(like), up.to(like)))
        return chain[1:], ParameterEdit(dense=edit.dense)


def _call_each(addends: list[_Addend], method: str) -> None:
    for addend in addends:
        getattr(addend, method)()
