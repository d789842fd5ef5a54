"""The changes that a LoRA, or an fp8 file's scales, make to a denoiser's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .state_dicts import dequantised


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

    def dense_addends(self, device: torch.device) -> list[Tensor]:
        return [x.to(device).float() * factor for x, factor in self.dense]

    def low_rank_pair(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """All the low-rank deltas as one (down, up), in float32."""
        down = torch.cat([x.down.to(device).float() for x in self.low_rank])
        return down, torch.cat([x.up.to(device).float() * x.factor for x in self.low_rank], 1)


def merge(module: nn.Module, edits: Mapping[str, ParameterEdit], dtype: torch.dtype | None = None) -> None:
    """Make the edits in float32 on each parameter's device, and round once, to `dtype` or to the parameter's own."""
    for name, edit in edits.items():
        path, _, leaf = name.rpartition(".")
        old = module.get_parameter(name)
        addends = edit.dense_addends(old.device)
        if edit.low_rank:
            down, up = edit.low_rank_pair(old.device)
            addends.append((up @ down).view_as(old))
        new = sum(addends, old.float() if edit.scale is None else dequantised(old, edit.scale))
        setattr(module.get_submodule(path), leaf, nn.Parameter(new.to(dtype or old.dtype), requires_grad=False))
