"""Turn the tensors that a file has for one layer into deltas: a LoRA, a LoKr or a LoHa, with or without DoRA."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..edits import Delta, HadamardDelta, KroneckerDelta, LowRankDelta
from ..files import WeightFiles
from ..quantization.packed import take_rows
from .layouts import Target
from .peft_config import PeftConfig

WeightOf = Callable[[str], Tensor]
"""Gives a parameter as its checkpoint has it, in float32, on the device to compute on."""

_LOHA = ("hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b")


@dataclass(frozen=True)
class Adapter:
    """`shape` is the (outputs, inputs) of the layer that it was trained on."""

    files: WeightFiles
    layer: str
    keys: Mapping[str, str]  # by role
    tensors: Mapping[str, Tensor]  # by key
    config: PeftConfig
    shape: tuple[int, int]
    may_be_narrower: bool = False  # whether it may be for the first of the inputs only

    def delta(self, strength: float) -> Delta:
        kinds: dict[Callable[[float], Delta], list[str]] = {
            self._low_rank: [role for role in self.keys if role in ("down", "up", "up_bias")],
            self._kronecker: [role for role in self.keys if role.startswith("lokr")],
            self._hadamard: [role for role in self.keys if role in _LOHA],
        }
        found = [(build, self.keys[roles[0]]) for build, roles in kinds.items() if roles]
        if len(found) > 1:
            raise self.files.error(f"{found[0][1]} and {found[1][1]} are of two kinds; save one adapter in a file")
        if not found:
            raise self.files.error(f"{self.keys.get('alpha') or self.keys['magnitude']} has no low-rank pair to scale")
        return found[0][0](strength)

    def alpha_over_rank(self, rank: int | None) -> Any:
        """alpha comes from a tensor in the file, or else from PEFT's config. If there is neither, the result is 1.

        A LoKr whose two factors are whole has no rank. Its alpha then has no effect, except in PEFT.
        """
        alpha: Any = self.config.alpha_of(self.layer)
        if "alpha" in self.keys:
            if (alpha := self._tensor("alpha")).numel() != 1:
                raise self.files.error(f"{self.keys['alpha']} must be one number")
            alpha = alpha.float().reshape(())
        elif rank is None:
            rank = self.config.rank_of(self.layer)
        if alpha is None or rank is None:
            return 1.0
        return alpha / (math.sqrt(rank) if self.config.use_rslora else rank)

    def gains(self, target: Target, deltas: Mapping[str, Delta], weight_of: WeightOf | None) -> dict[str, Tensor]:
        """DoRA's magnitudes, over the norms of the weights with their `deltas`: one for each row, or for each column.

        With no `weight_of`, the magnitudes are only checked, and the result is empty.
        """
        magnitude = self._tensor("magnitude")
        is_by_column = magnitude.ndim > 1 and len(magnitude) == 1 < self.shape[0]
        if self.shape[1] % magnitude.numel() if is_by_column else magnitude.numel() != self.shape[0]:
            raise self._misfit(["magnitude"])
        if weight_of is None:
            return {}
        magnitude = magnitude.flatten().float()
        squares = {}
        for name, delta in deltas.items():
            weight = weight_of(name).flatten(1)
            squares[name] = (weight + delta.dense(weight.device)).square().sum(0 if is_by_column else 1).cpu()
        tiny = torch.finfo(torch.float32).tiny
        if not is_by_column:
            return {
                name: (take_rows(magnitude, target[name]) / (x + tiny).sqrt())[:, None] for name, x in squares.items()
            }
        # A column runs through all the parts of the makers' layer. In a convolution, it is a whole input channel.
        by_channel = torch.stack(list(squares.values())).sum(0).view(len(magnitude), -1)
        gain = magnitude / (by_channel.sum(1) + tiny).sqrt()
        return dict.fromkeys(deltas, gain.repeat_interleave(by_channel.shape[1])[None])

    def _low_rank(self, strength: float) -> LowRankDelta:
        down, up = self._pair("down", "up")
        if self.may_be_narrower and down.shape[1] < self.shape[1]:
            down = F.pad(down, (0, self.shape[1] - down.shape[1]))
        if (len(up), down.shape[1]) != self.shape:
            raise self._misfit(["down", "up"])
        return LowRankDelta(down, up, strength * self.alpha_over_rank(len(down)))

    def _hadamard(self, strength: float) -> HadamardDelta:
        first, second = self._pair("hada_w1_b", "hada_w1_a"), self._pair("hada_w2_b", "hada_w2_a")
        if any((len(up), down.shape[1]) != self.shape for down, up in (first, second)):
            raise self._misfit(list(_LOHA))
        factor = strength * self.alpha_over_rank(len(first[0]))
        return HadamardDelta(LowRankDelta(*first, factor), LowRankDelta(*second, 1.0))

    def _kronecker(self, strength: float) -> KroneckerDelta:
        left, right = self._kronecker_factor("lokr_w1"), self._kronecker_factor("lokr_w2")
        if (len(left[0]) * len(right[0]), left[-1].shape[1] * right[-1].shape[1]) != self.shape:
            raise self._misfit([role for role in self.keys if role.startswith("lokr")])
        rank = next((len(each[1]) for each in (right, left) if len(each) == 2), None)
        whole_left = left[0].float() @ left[1].float() if len(left) == 2 else left[0]
        return KroneckerDelta(whole_left, right, strength * self.alpha_over_rank(rank), range(self.shape[0]))

    def _kronecker_factor(self, role: str) -> tuple[Tensor, ...]:
        """One matrix, or two that it is the product of."""
        halves = [half for half in (f"{role}_a", f"{role}_b") if half in self.keys]
        if role not in self.keys:
            return self._pair(f"{role}_b", f"{role}_a")[::-1]
        if halves:
            raise self.files.error(f"{self.keys[role]} and {self.keys[halves[0]]} are for the same place")
        if self._tensor(role).ndim < 2:
            raise self._misfit([role])
        return (self._tensor(role).flatten(1),)

    def _pair(self, down_role: str, up_role: str) -> tuple[Tensor, Tensor]:
        """The down and up matrices, as (rank, inputs) and (outputs, rank)."""
        if not {down_role, up_role} <= self.keys.keys():
            present = min(key for role, key in self.keys.items() if role.startswith(("down", "up", "lokr", "hada")))
            raise self.files.error(f"{present} lacks the other half of its low-rank pair or of its product")
        down, up = self._tensor(down_role), self._tensor(up_role)
        if min(down.ndim, up.ndim) < 2 or not len(down) or up.flatten(1).shape[1] != len(down):
            raise self._misfit([down_role, up_role])
        return down.flatten(1), up.flatten(1)

    def _tensor(self, role: str) -> Tensor:
        return self.tensors[self.keys[role]]

    def _misfit(self, roles: list[str]) -> Exception:
        shapes = " and ".join(f"{self.keys[role]} is {tuple(self._tensor(role).shape)}" for role in roles)
        return self.files.error(
            f"{shapes}, which {'do' if len(roles) > 1 else 'does'} not fit this model's {self.shape}"
        )
