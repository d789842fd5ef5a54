"""The changes that a LoRA, or the expansion of a quantised file, makes to a model's parameters.

A delta sees its weight as a matrix of (outputs, inputs). Its tensors stay mapped from their file until it is used.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .quantization.packed import PackedWeight, take_rows


class DenseDelta(NamedTuple):
    """Adds `factor * tensor` to a parameter."""

    tensor: Tensor
    factor: float | Tensor

    def dense(self, device: torch.device) -> Tensor:
        return self.tensor.to(device).float() * self.factor

    def select_rows(self, rows: Sequence[range]) -> "DenseDelta":
        return self._replace(tensor=take_rows(self.tensor, rows))

    def times(self, gain: Tensor) -> "DenseDelta":
        """`gain` is (outputs, 1) or (1, inputs), as for the other deltas."""
        return self._replace(tensor=self.tensor * gain)


class LowRankDelta(NamedTuple):
    """Adds `factor * up @ down` to a weight."""

    down: Tensor
    up: Tensor
    factor: float | Tensor

    def dense(self, device: torch.device) -> Tensor:
        return (self.up.to(device).float() * self.factor) @ self.down.to(device).float()

    def select_rows(self, rows: Sequence[range]) -> "LowRankDelta":
        return self._replace(up=take_rows(self.up, rows))

    def times(self, gain: Tensor) -> "LowRankDelta":
        return self._replace(down=self.down * gain) if len(gain) == 1 else self._replace(up=self.up * gain)


class HadamardDelta(NamedTuple):
    """LoHa: it adds the product of two low-rank deltas, value by value."""

    first: LowRankDelta
    second: LowRankDelta

    @property
    def tensors(self) -> list[Tensor]:
        return [self.first.down, self.first.up, self.second.down, self.second.up]

    def dense(self, device: torch.device) -> Tensor:
        return self.first.dense(device) * self.second.dense(device)

    def select_rows(self, rows: Sequence[range]) -> "HadamardDelta":
        return HadamardDelta(self.first.select_rows(rows), self.second.select_rows(rows))

    def times(self, gain: Tensor) -> "HadamardDelta":
        return self._replace(first=self.first.times(gain))


class KroneckerDelta(NamedTuple):
    """LoKr: it adds these `rows` of `factor * kron(left, right)`, times any `gain`."""

    left: Tensor
    right: tuple[Tensor, ...]  # one matrix, or two that it is the product of
    factor: float | Tensor
    rows: range
    gain: Tensor | None = None

    @property
    def tensors(self) -> list[Tensor]:
        return [self.left, *self.right]

    def dense(self, device: torch.device) -> Tensor:
        right = functools.reduce(torch.mm, (x.to(device).float() for x in self.right))
        product = torch.kron((self.left.to(device).float() * self.factor).contiguous(), right.contiguous())
        rows = take_rows(product, [self.rows])
        return rows if self.gain is None else rows * self.gain.to(device)

    def select_rows(self, rows: Sequence[range]) -> "KroneckerDelta | DenseDelta":
        if len(rows) > 1:
            return DenseDelta(self.dense(self.left.device), 1.0).select_rows(rows)
        # Each row of `left` makes one band of the product's rows, and only the bands that are wanted are kept.
        band = len(self.right[0])
        first, stop = rows[0].start // band, -(-rows[0].stop // band)
        within = range(rows[0].start - first * band, rows[0].stop - first * band)
        return self._replace(left=self.left[first:stop], rows=within)

    def times(self, gain: Tensor) -> "KroneckerDelta":
        return self._replace(gain=gain)


Delta = DenseDelta | LowRankDelta | HadamardDelta | KroneckerDelta


@dataclass
class ParameterEdit:
    """All the changes to one parameter. They add up, each having been worked out from the unchanged parameter."""

    packed: PackedWeight | None = None  # its value in the file, for which the parameter only stands in
    dense: list[DenseDelta] = field(default_factory=list)
    low_rank: list[LowRankDelta] = field(default_factory=list)
    factored: list[HadamardDelta | KroneckerDelta] = field(default_factory=list)
    gains: list[Tensor] = field(default_factory=list)  # DoRA's: each adds the weight, times a value per row or column

    def add(self, delta: Delta) -> None:
        if isinstance(delta, DenseDelta):
            self.dense.append(delta)
        elif isinstance(delta, LowRankDelta):
            self.low_rank.append(delta)
        else:
            self.factored.append(delta)

    @property
    def deltas(self) -> list[Delta]:
        return [*self.dense, *self.low_rank, *self.factored]

    def low_rank_pair(self, device: torch.device) -> tuple[Tensor, Tensor]:
        """All the low-rank deltas as one (down, up), in float32."""
        down = torch.cat([x.down.to(device).float() for x in self.low_rank])
        return down, torch.cat([x.up.to(device).float() * x.factor for x in self.low_rank], 1)


def edited(parameter: Tensor, edit: ParameterEdit | None, device: torch.device) -> Tensor:
    """The parameter on `device`, in float32, with the edit made. It may be the parameter itself if there is none.

    A parameter on the meta device stays there, and nothing of its edit is read.
    """
    if edit is None or parameter.is_meta:
        return parameter.detach().to(parameter.device if parameter.is_meta else device).float()
    if edit.packed is None:
        value = parameter.detach().to(device).float()
    else:
        value = edit.packed.to(device).expand(parameter.shape, torch.float32)
    addends = [delta.dense(device) for delta in (*edit.dense, *edit.factored)]
    addends += [value.flatten(1) * gain.to(device) for gain in edit.gains]
    if edit.low_rank:
        down, up = edit.low_rank_pair(device)
        addends.append(up @ down)
    return sum((addend.reshape(value.shape) for addend in addends), value)


def merge(module: nn.Module, edits: Mapping[str, ParameterEdit], device: torch.device) -> None:
    """Replace these parameters by their edited values, which stay in float32 until the caller rounds them."""
    for name, edit in edits.items():
        path, _, leaf = name.rpartition(".")
        value = edited(module.get_parameter(name), edit, device)
        setattr(module.get_submodule(path), leaf, nn.Parameter(value, requires_grad=False))
