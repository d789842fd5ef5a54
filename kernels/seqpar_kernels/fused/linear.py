"""Operators for linear layers whose weights and inputs are in 8 bits. They are for inference only.

Each row of a weight and each token has a scale of its own, so a token's result does not depend on its shard. The
matmuls are a library's: torch's for fp8, and comfy-kitchen's for int8. Codes are (..., width), and scales (..., 1).
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..optional import require
from .operators import KernelWithFallback, define_op, seeded_randn

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
MIN_AMAX = 1e-12  # a floor on a row's largest magnitude; without it, a row of zeros would get a scale of 0


class Fp8Input(NamedTuple):
    """An input that has been rounded already, so that several layers can share it."""

    codes: Tensor
    scales: Tensor
    values: Tensor | None = None  # as they were before the rounding, if a LoRA needs them


def round_to_fp8(x: Tensor, gelu: bool) -> tuple[Tensor, Tensor]:
    """Return the codes and the scales of `x`, or of its GELU in the tanh form."""
    values = (F.gelu(x, approximate="tanh") if gelu else x).float()
    largest = values.abs().amax(-1, keepdim=True).clamp_min(MIN_AMAX)
    codes = (values * (FP8_MAX / largest)).to(FP8)
    return codes.contiguous(), (largest / FP8_MAX).contiguous()


def empty_fp8(x: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    """Return uninitialised codes and scales for `x`."""
    return x.new_empty(x.shape, dtype=FP8), x.new_empty(*x.shape[:-1], 1, dtype=torch.float32)


def _sample(x: Tensor, gelu: bool) -> tuple[Tensor, bool]:
    return seeded_randn(x, 1, 5, x.shape[-1]), gelu


fused_round_to_fp8 = define_op(
    "round_to_fp8(Tensor x, bool gelu) -> (Tensor, Tensor)",
    KernelWithFallback("norms", round_to_fp8, _sample),
    empty_fp8,
)


def _fp8_linear(
    codes: Tensor, weight: Tensor, scales: Tensor, weight_scales: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    shape = (*codes.shape[:-1], len(weight))
    if not codes.numel():  # this rank's shard is empty
        return codes.new_empty(shape, dtype=dtype)
    adds_bias = dtype != torch.float32  # the matmul takes a bias only for a 16-bit result
    result = torch.ops.aten._scaled_mm(
        codes.reshape(-1, codes.shape[-1]).contiguous(),
        weight.T,
        scales.reshape(-1, 1).contiguous(),
        weight_scales.view(1, -1),
        bias if adds_bias else None,
        out_dtype=dtype,
        use_fast_accum=True,
    )
    return (result if adds_bias or bias is None else result.add_(bias)).view(shape)


fp8_linear = define_op(
    "fp8_linear(Tensor codes, Tensor weight, Tensor scales, Tensor weight_scales, Tensor? bias, ScalarType dtype)"
    " -> Tensor",
    _fp8_linear,
    lambda codes, weight, scales, weight_scales, bias, dtype: codes.new_empty(
        *codes.shape[:-1], len(weight), dtype=dtype
    ),
)


def hadamard_group(width: int) -> int:
    """Return how many columns are turned together. comfy-kitchen's fused kernel takes 256, and any power of 4 works."""
    return next(group for group in (256, 64, 16, 4, 1) if width % group == 0)


def hadamard_turn(x: Tensor, group: int) -> Tensor:
    """Multiply each `group` columns by a Hadamard matrix, which spreads an outlier over its group.

    The matrix is comfy-kitchen's: a Kronecker power of the regular one of order 4. It is its own inverse.
    """
    if group == 1:
        return x
    order_4 = (1 - 2 * torch.eye(4, device=x.device, dtype=x.dtype).flip(0)) / 2
    matrix = functools.reduce(torch.kron, [order_4] * (group.bit_length() // 2))
    return (x.unflatten(-1, (-1, group)) @ matrix).flatten(-2)


def _int8_linear(
    x: Tensor, weight: Tensor, weight_scales: Tensor, bias: Tensor | None, gelu: bool, group: int
) -> Tensor:
    """`weight` has been turned and rounded. One kernel of the library applies GELU to `x`, turns it and rounds it."""
    shape = (*x.shape[:-1], len(weight))
    if not x.numel():  # this rank's shard is empty
        return x.new_empty(shape)
    with torch.cuda.device_of(x):
        result = require("comfy_kitchen").int8_linear(
            x.reshape(-1, x.shape[-1]),
            weight,
            weight_scales.view(-1),
            bias,
            x.dtype,
            convrot=group > 1,
            convrot_groupsize=group,
            input_act="gelu_tanh" if gelu else None,
        )
    return result.contiguous().view(shape)


int8_linear = define_op(
    "int8_linear(Tensor x, Tensor weight, Tensor weight_scales, Tensor? bias, bool gelu, int group) -> Tensor",
    _int8_linear,
    lambda x, weight, *_: x.new_empty(*x.shape[:-1], len(weight)),
)
