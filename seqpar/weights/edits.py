"""What is done to an expert's parameters as it loads: fp8 scales, and the changes that LoRAs make."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Addend(NamedTuple):
    tensor: Tensor
    factor: float | Tensor


class Product(NamedTuple):
    """Adds `factor * up @ down` to a weight, which is seen as (outputs, inputs)."""

    down: Tensor
    up: Tensor
    factor: float | Tensor


@dataclass
class Edit:
    """Of one parameter. The tensors are still in their files."""

    scale: Tensor | None = None  # one for all, or one a row
    addends: list[Addend] = field(default_factory=list)
    products: list[Product] = field(default_factory=list)


class LowRank(nn.Module):
    """A layer with all its LoRAs beside it, as one pair of matrices. Added to 16-bit weights, they would be rounded."""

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


def apply(module: nn.Module, edits: Mapping[str, Edit], merge: bool, dtype: torch.dtype | None = None) -> None:
    """Each sum is made in float32 on its parameter's device, and rounded once: to `dtype`, or to the parameter's."""
    apart = {}
    for name, edit in edits.items():
        path, _, leaf = name.rpartition(".")
        layer: Any = module.get_submodule(path)
        old = getattr(layer, leaf)
        wanted, addends = dtype or old.dtype, [x.to(old.device).float() * factor for x, factor in edit.addends]
        if edit.products:
            down = torch.cat([x.down.to(old.device).float() for x in edit.products])
            up = torch.cat([x.up.to(old.device).float() * x.factor for x in edit.products], 1)
            if merge:
                addends.append((up @ down).view_as(old))
            else:
                apart[path] = LowRank(layer, down.to(wanted), up.to(wanted))
        if addends or edit.scale is not None:
            new = old.float()
            if edit.scale is not None:
                new = new * edit.scale.to(old.device).float().view(-1, *[1] * (old.ndim - 1))
            layer.register_parameter(leaf, nn.Parameter(sum(addends, new).to(wanted), requires_grad=False))
    for path, wrapped in apart.items():
        module.set_submodule(path, wrapped)
