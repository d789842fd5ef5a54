"""Operators that convert to and from int8. Each token and head has its own scale, and a value is `code * scale`.

A scale is a bfloat16, so it has float32's range and adds only two bytes to a head. It is rounded up, so no code is
clipped. A row that holds NaN or infinity gets a scale that is not finite, so the fault is not hidden.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .operators import KernelWithFallback, define_op, seeded_randn, triton_supports

SCALE_DTYPE = torch.bfloat16
MIN_SCALE_BITS, NAN_BITS = 27 << 23, 0x7FC00000  # as float32. A row of zeros gets the scale 2 ** -100


class Quantized(NamedTuple):
    codes: Tensor  # int8 (batch, tokens, heads, dim)
    scales: Tensor  # bfloat16 (batch, tokens, heads, 1)

    @staticmethod
    def empty(like: Tensor, *shape: int) -> "Quantized":
        return Quantized(like.new_empty(shape, dtype=torch.int8), like.new_empty(*shape[:3], 1, dtype=SCALE_DTYPE))


def quantize(x: Tensor, mean: Tensor | None = None, mask: Tensor | None = None) -> Quantized:
    """Round `x - mean` to int8. Tokens where `mask` is False become zeros, whatever they held.

    mean: float32 (batch, heads, dim). mask: bool (batch, tokens).
    """
    result = Quantized.empty(x, *x.shape)
    (_to_int8 if triton_supports(x) else to_int8)(x, mean, mask, *result)
    return result


def dequantize(x: Quantized, dtype: torch.dtype) -> Tensor:
    """Return the values in `dtype`. One that was rounded past the dtype's largest value gets that value."""
    result = x.codes.new_empty(x.codes.shape, dtype=dtype)
    (_from_int8 if triton_supports(result) else from_int8)(*x, result)
    return result


def scores_of_mean(q: Tensor, mean: Tensor) -> Tensor:
    """Return each query's dot product with its head's mean key, as a float32 tensor of (batch, heads, tokens)."""
    result = mean.new_empty(q.shape[0], q.shape[2], q.shape[1])
    if mean.shape[1] != q.shape[2]:
        mean = mean.repeat_interleave(q.shape[2] // mean.shape[1], 1)
    (_dot_rows if triton_supports(q) else dot_rows)(q, mean, result)
    return result


def to_int8(x: Tensor, mean: Tensor | None, mask: Tensor | None, codes: Tensor, scales: Tensor) -> None:
    values = x.float() if mean is None else x.float() - mean[:, None]
    if mask is not None:
        values = values.masked_fill(~mask[:, :, None, None], 0)
    bits = (values.abs().amax(3, keepdim=True) * (1 / 127)).view(torch.int32) & 0x7FFFFFFF
    rounded_up = ((bits.clamp_(MIN_SCALE_BITS, NAN_BITS) + 0xFFFF) & 0x7FFF0000).view(torch.float32)
    codes.copy_((values * rounded_up.reciprocal()).round_().nan_to_num_(0.0))
    scales.copy_(rounded_up)


def from_int8(codes: Tensor, scales: Tensor, x: Tensor) -> None:
    limit = largest_value(x.dtype)
    x.copy_((codes * scales.float()).clamp_(-limit, limit))


def dot_rows(q: Tensor, mean: Tensor, result: Tensor) -> None:
    result.copy_((q * mean[:, None]).sum(3).transpose(1, 2))


def largest_value(dtype: torch.dtype) -> float:
    return min(torch.finfo(dtype).max, torch.finfo(torch.float32).max)


def _to_int8_sample(x: Tensor, mean: Tensor | None, mask: Tensor | None, *_: Tensor) -> tuple[Any, ...]:
    values = seeded_randn(x, 2, 37, 3, x.shape[3])
    mean = None if mean is None else seeded_randn(mean, 2, 3, x.shape[3], seed=1)
    mask = None if mask is None else seeded_randn(x, 2, 37, seed=2) > -0.5
    return values, mean, mask, *Quantized.empty(x, *values.shape)


def _from_int8_sample(codes: Tensor, scales: Tensor, x: Tensor) -> tuple[Any, ...]:
    values, *_, codes, scales = _to_int8_sample(x, None, None)
    to_int8(values, None, None, codes, scales)
    return codes, scales, torch.zeros_like(values)


def _dot_rows_sample(q: Tensor, mean: Tensor, result: Tensor) -> tuple[Any, ...]:
    return *_to_int8_sample(q, mean, None)[:2], result.new_zeros(2, 3, 37)


_to_int8 = define_op(
    "to_int8(Tensor x, Tensor? mean, Tensor? mask, Tensor(a!) codes, Tensor(b!) scales) -> ()",
    KernelWithFallback("int8", to_int8, _to_int8_sample),
    lambda *_: None,
)
_from_int8 = define_op(
    "from_int8(Tensor codes, Tensor scales, Tensor(a!) x) -> ()",
    KernelWithFallback("int8", from_int8, _from_int8_sample),
    lambda *_: None,
)
_dot_rows = define_op(
    "dot_rows(Tensor q, Tensor mean, Tensor(a!) result) -> ()",
    KernelWithFallback("int8", dot_rows, _dot_rows_sample),
    lambda *_: None,
)
