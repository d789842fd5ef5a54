"""The changes that are made to a denoiser's parameters as it loads: an fp8 file's scales, and its LoRAs."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DenseDelta(NamedTuple):
    """Adds `factor * tensor` to a parameter."""

    tensor: Tensor
    factor: float | Tensor


class LowRankDelta(NamedTuple):
    """Adds `factor * up @ down` to a weight, which is seen as (outputs, inputs)."""

    down: Tensor
    up: Tensor
    factor: float | Tensor


@dataclass
class ParameterEdit:
    """All the changes to one parameter. The tensors are still memory-mapped from their files."""

    scale: Tensor | None = None  # one for the whole tensor, or one for each row
    dense: list[DenseDelta] = field(default_factory=list)
    low_rank: list[LowRankDelta] = field(default_factory=list)


class LoraLayer(nn.Module):
    """A layer with its unmerged LoRAs, joined into one pair of matrices. Merging into 16 bits would round them."""

    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor) -> None:
        super().__init__()
        self.base_layer = base_layer
        self.down, self.up = nn.Parameter(down, requires_grad=False), nn.Parameter(up, requires_grad=False)

    def forward(self, x: Tensor) -> Tensor:
        layer = self.base_layer
        if isinstance(layer, nn.Conv3d):  # the patch embedding
            inner = F.conv3d(x, self.down.view(len(self.down), -1, *layer.kernel_size), stride=layer.stride)
            return layer(x) + F.conv3d(inner, self.up[..., None, None, None])
        return layer(x).add_(F.linear(F.linear(x, self.down), self.up))  # in place, to save a copy of the result


def apply(module: nn.Module, edits: Mapping[str, ParameterEdit], merge: bool, dtype: torch.dtype | None = None) -> None:
    """Make the edits in float32 on each parameter's device, and round once, to `dtype` or to the parameter's own.

    Unless `merge` is set, a layer with low-rank deltas is wrapped in a `LoraLayer`.
    """
    lora_layers = {}
    for name, edit in edits.items():
        path, _, leaf = name.rpartition(".")
        layer: Any = module.get_submodule(path)
        old = getattr(layer, leaf)
        wanted, addends = dtype or old.dtype, [x.to(old.device).float() * factor for x, factor in edit.dense]
        if edit.low_rank:
            down = torch.cat([x.down.to(old.device).float() for x in edit.low_rank])
            up = torch.cat([x.up.to(old.device).float() * x.factor for x in edit.low_rank], 1)
            if merge:
                addends.append((up @ down).view_as(old))
            else:
                lora_layers[path] = LoraLayer(layer, down.to(wanted), up.to(wanted))
        if addends or edit.scale is not None:
            new = old.float()
            if edit.scale is not None:
                new = new * edit.scale.to(old.device).float().view(-1, *[1] * (old.ndim - 1))
            layer.register_parameter(leaf, nn.Parameter(sum(addends, new).to(wanted), requires_grad=False))
    for path, wrapped in lora_layers.items():
        module.set_submodule(path, wrapped)
