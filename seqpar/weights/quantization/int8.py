"""A linear layer in int8, for GeForce and Ampere cards. Weights and inputs are rounded after a Hadamard turn."""

import torch
from torch import Tensor

from seqpar_kernels.fused import linear

from .base import RoundedLinear


class Int8Linear(RoundedLinear):
    name = "int8"
    extra = "int8"
    code_dtype = torch.int8
    matmul_error = 0.02

    @staticmethod
    def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
        turned = linear.hadamard_turn(weight, linear.hadamard_group(weight.shape[1]))
        scales = turned.abs().amax(1, keepdim=True).clamp_min(linear.MIN_AMAX) / 127
        return turned.div_(scales).round_().to(torch.int8), scales

    @staticmethod
    def has_matmul(arch: int | None) -> bool:
        return arch is None or arch >= 75

    @property
    def _group(self) -> int:
        return linear.hadamard_group(self.qweight.shape[1])

    def expanded_weight(self) -> Tensor:
        return linear.hadamard_turn(self.qweight.float().mul_(self.scale), self._group).to(self.dtype)

    def matmul(self, x: Tensor, gelu: bool) -> Tensor:
        return linear.int8_linear(x, self.qweight, self.scale, self.bias, gelu, self._group)
