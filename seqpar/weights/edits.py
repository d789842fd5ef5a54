"""The changes that a LoRA, or the expansion of a quantised file, makes to a denoiser's parameters."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .quantization.packed import PackedWeight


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

    packed: PackedWeight | None = None  # its value in the file, for which the parameter only stands in
    dense: list[DenseDelta] = field(default_factory=list)
    low_rank: list[LowRankDelta] = field(default_factory=list)

    def dense_addends(self, device: torch.device) -> list[Tensor]:
        return [x.to(device).float() * factor for x, factor in self.dense]

    def low_rank_pair(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """All the low-rank deltas as one (down, up), in float32."""
        down = torch.cat([x.down.to(device).float() for x in self.low_rank])
        return down, torch.cat([x.up.to(device).float() * x.factor for x in self.low_rank], 1)


def edited(parameter: Tensor, edit: ParameterEdit | None, device: torch.device) -> Tensor:
    """The parameter on `device`, in float32, with the edit made. It may be the parameter itself if there is none.

    A parameter on the meta device stays there, and nothing of its edit is read.
    """
    device = parameter.device if parameter.is_meta else device
    if edit is None or edit.packed is None:
        value = parameter.detach().to(device).float()
    else:
        value = edit.packed.to(device).expand(parameter.shape, torch.float32)
    if edit is None:
        return value
    addends = edit.dense_addends(device)
    if edit.low_rank:
        down, up = edit.low_rank_pair(device)
        addends.append((up @ down).view_as(value))
    return sum(addends, value)


def merge(module: nn.Module, edits: Mapping[str, ParameterEdit], device: torch.device) -> None:
    """Replace these parameters by their edited values, which stay in float32 until the caller rounds them."""
    for name, edit in edits.items():
        path, _, leaf = name.rpartition(".")
        value = edited(module.get_parameter(name), edit, device)
        setattr(module.get_submodule(path), leaf, nn.Parameter(value, requires_grad=False))
