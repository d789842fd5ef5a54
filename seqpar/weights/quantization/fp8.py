"""A linear layer in fp8 (e4m3), for Ada, Hopper and Blackwell."""

import torch
from torch import Tensor

from seqpar_kernels.fused import linear
from seqpar_kernels.fused.linear import Fp8Input

from .base import RoundedLinear


class Fp8Linear(RoundedLinear):
    name = "fp8"
    code_dtype = linear.FP8
    matmul_error = 0.04

    @staticmethod
    def quantize(weight: Tensor) -> tuple[Tensor, Tensor]:
        return linear.round_to_fp8(weight, gelu=False)

    @staticmethod
    def has_matmul(arch: int | None) -> bool:
        return arch is not None and arch >= 89

    @property
    def takes_fp8_input(self) -> bool:
        """Tells a fused block that it may pass an `Fp8Input`."""
        return self.uses_matmul

    def matmul(self, x: Tensor | Fp8Input, gelu: bool) -> Tensor:
        if isinstance(x, Fp8Input):
            codes, scales = x.codes, x.scales
        elif torch.compiler.is_compiling():  # the compiler fuses the plain operations with those that make `x`
            codes, scales = linear.round_to_fp8(x, gelu)
        else:
            codes, scales = linear.fused_round_to_fp8(x, gelu)
        return linear.fp8_linear(codes, self.qweight, scales, self.scale, self.bias, self.dtype)
