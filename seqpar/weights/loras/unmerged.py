"""Run LoRAs beside the denoisers' weights, wherever those are kept, so that they can be removed exactly."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqpar_kernels.fused.linear import Fp8Input

from ...comm import Comm
from .. import placement
from ..edits import LowRankDelta, ParameterEdit
from ..quantization import QuantizedLinear
from ..streaming import ActionHook, Residency


class LoraLayer(nn.Module):
    """A layer with its LoRAs, joined into one pair of matrices. Merging them into 16 bits would round them."""

    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.down, self.up = _frozen(down), _frozen(up)

    @property
    def weight(self) -> Any:
        """Some models read a layer's weight to learn its dtype."""
        return self.base_layer.weight

    @property
    def takes_fp8_input(self) -> bool:
        """Tells a fused block that it may pass an `Fp8Input`, provided that it holds the `values` too."""
        return getattr(self.base_layer, "takes_fp8_input", False)

    def forward(self, given: Tensor | Fp8Input) -> Tensor:
        layer = self.base_layer
        x = given.values if isinstance(given, Fp8Input) else given
        assert x is not None
        if isinstance(layer, nn.Conv3d):
            inner = F.conv3d(x, self.down.view(len(self.down), -1, *layer.kernel_size), stride=layer.stride)
            return layer(x) + F.conv3d(inner, self.up[..., None, None, None])
        result, inner = layer(given), F.linear(x, self.down)
        if hasattr(result, "__tensor_flatten__"):  # the rows of a sharded tensor may not view as one matrix
            return result.add_(F.linear(inner, self.up))
        # The matmul adds to the result as it goes, which saves writing and reading a second tensor of that size.
        result.view(-1, len(self.up)).addmm_(inner.reshape(-1, len(self.down)), self.up.T)
        return result


class _Addend(nn.Module):
    """A change to a whole parameter, such as a bias or a norm's weight. `add` and `restore` switch it on and off."""

    def __init__(self, layer: nn.Module, name: str, delta: Tensor) -> None:
        super().__init__()
        self._target, self._originals, self.delta = (layer, name), list[nn.Parameter](), _frozen(delta)

    def add(self) -> None:
        self._originals.append(original := getattr(*self._target))
        setattr(*self._target, _frozen((original.float() + self.delta.view_as(original)).to(original.dtype)))

    def restore(self) -> None:
        if self._originals:
            setattr(*self._target, self._originals.pop())


class UnmergedLoras:
    """Applies edits to denoisers that have been placed. A block's share is kept in the same way as the block."""

    def __init__(
        self,
        edits: Mapping[Any, Mapping[str, ParameterEdit]],  # by the denoiser, and then by the parameter's name
        where: placement.WeightPlacement,
        device: torch.device,
        dtype: torch.dtype,
        pin_memory: bool,
        ranks: Comm | None = None,
    ) -> None:
        self._device, self._dtype, self._undo = device, dtype, contextlib.ExitStack()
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
            pair, delta = self._split(layer, leaf, edit)
            if pair is not None:
                wrapped[path] = LoraLayer(
                    layer, *(x.to(placement.parameter_dtype(model, name, self._dtype)) for x in pair)
                )
            if delta is not None:
                addends.append(_Addend(layer, leaf, delta))
        for path, layer in wrapped.items():
            model.set_submodule(path, layer)
            self._undo.callback(model.set_submodule, path, layer.base_layer)
        if fetched_block is None:
            for addend in addends:
                addend.add()
                del addend.delta
                self._undo.callback(addend.restore)
        elif addends:
            add, restore = (ActionHook(_call_each, addends, method) for method in ("add", "restore"))
            self._undo.enter_context(fetched_block.register_forward_pre_hook(add))
            self._undo.enter_context(fetched_block.register_forward_hook(restore, prepend=True, always_call=True))
        return [(layer, name) for layer in wrapped.values() for name in ("down", "up")] + [
            (x, "delta") for x in addends
        ]

    def _split(self, layer: Any, leaf: str, edit: ParameterEdit) -> tuple[tuple[Tensor, Tensor] | None, Tensor | None]:
        """The edit as a (down, up) pair that runs beside the layer, and as a delta to add to the parameter."""
        if isinstance(layer, QuantizedLinear) and leaf == "weight":  # it cannot be added to, so all runs beside it
            identity = [LowRankDelta(x, torch.eye(len(x)), factor) for x, factor in edit.dense]
            edit = ParameterEdit(low_rank=edit.low_rank + identity)
        pair, addends = edit.low_rank_pair(self._device) if edit.low_rank else None, edit.dense_addends(self._device)
        is_patch_embedding = type(layer) is nn.Conv3d and layer.stride == layer.kernel_size and not any(layer.padding)
        is_linear = type(layer) is nn.Linear or isinstance(layer, QuantizedLinear)
        if pair is not None and not (leaf == "weight" and (is_linear or is_patch_embedding)):
            addends.append(pair[1] @ pair[0])
            pair = None
        return pair, torch.stack([x.flatten() for x in addends]).sum(0) if addends else None


def _call_each(addends: list[_Addend], method: str) -> None:
    for addend in addends:
        getattr(addend, method)()


def _frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)
