# mypy: allow-untyped-defs
"""The kernels of `fused/int8.py`. Each program takes some tokens of one head."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fused import int8

MIN_SCALE_BITS, NAN_BITS = tl.constexpr(int8.MIN_SCALE_BITS), tl.constexpr(int8.NAN_BITS)
# From 1.5 * 2 ** 23, float32 counts in steps of 1. So adding this rounds a value, and leaves it in the low bits.
INTEGER_BIAS = tl.constexpr(12582912.0)
_VALUES = 2048  # how many values one program handles


@triton.jit
def _program_rows(tokens, heads, ROWS: tl.constexpr):
    """Return this program's batch row, its tokens as a column, and its head."""
    rest, blocks = tl.program_id(0) // heads, tl.cdiv(tokens, ROWS)
    rows = (rest % blocks).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return (rest // blocks).to(tl.int64), rows, (tl.program_id(0) % heads).to(tl.int64)


@triton.jit
def _offsets(strides, batch, rows, head):
    return batch * strides[0] + rows * strides[1] + head * strides[2]


# fmt: off
@triton.jit(do_not_specialize=["tokens", "heads"])
def to_int8_kernel(x, mean, mask, codes, scales, strides, tokens, heads, dim, ROWS: tl.constexpr, DIM: tl.constexpr):
    batch, rows, head = _program_rows(tokens, heads, ROWS)
    columns = tl.arange(0, DIM)[None, :]
    inside = (rows < tokens) & (columns < dim)
    values = tl.load(x + _offsets(strides, batch, rows, head) + columns * strides[3], mask=inside, other=0.0)
    values = values.to(tl.float32)
    if mean is not None:
        values -= tl.load(mean + (batch * heads + head) * dim + columns, mask=columns < dim, other=0.0)
    if mask is not None:
        values = tl.where(tl.load(mask + batch * tokens + rows, mask=rows < tokens, other=0) != 0, values, 0.0)
    # The maximum is taken over the bits, because a maximum of floats would drop a NaN.
    largest = tl.max(values.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1)[:, None].to(tl.float32, bitcast=True)
    bits = (largest * (1 / 127)).to(tl.int32, bitcast=True) & 0x7FFFFFFF
    bits = (tl.minimum(tl.maximum(bits, MIN_SCALE_BITS), NAN_BITS) + 0xFFFF) & 0x7FFF0000
    inverse = tl.div_rn(tl.full([ROWS, 1], 1.0, tl.float32), bits.to(tl.float32, bitcast=True))
    rounded = (values * inverse + INTEGER_BIAS).to(tl.int32, bitcast=True).to(tl.int8)
    places = (batch * tokens + rows) * heads + head
    tl.store(codes + places * dim + columns, tl.where(bits < 0x7F800000, rounded, 0).to(tl.int8), mask=inside)
    tl.store(scales + places, (bits >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True), mask=rows < tokens)


@triton.jit(do_not_specialize=["tokens", "heads"])
def from_int8_kernel(
    codes, scales, x, strides, scale_strides, limit, tokens, heads, dim, ROWS: tl.constexpr, DIM: tl.constexpr
):
    batch, rows, head = _program_rows(tokens, heads, ROWS)
    columns = tl.arange(0, DIM)[None, :]
    inside = (rows < tokens) & (columns < dim)
    found = tl.load(codes + _offsets(strides, batch, rows, head) + columns * strides[3], mask=inside, other=0)
    scale = tl.load(scales + _offsets(scale_strides, batch, rows, head), mask=rows < tokens, other=0.0)
    values = found.to(tl.float32) * scale.to(tl.float32)
    values = tl.where(values > limit, limit, tl.where(values < -limit, -limit, values))  # NaN stays NaN
    tl.store(x + ((batch * tokens + rows) * heads + head) * dim + columns, values.to(x.dtype.element_ty), mask=inside)


@triton.jit(do_not_specialize=["tokens", "heads"])
def dot_rows_kernel(q, mean, result, strides, tokens, heads, dim, ROWS: tl.constexpr, DIM: tl.constexpr):
    batch, rows, head = _program_rows(tokens, heads, ROWS)
    columns = tl.arange(0, DIM)[None, :]
    inside = (rows < tokens) & (columns < dim)
    values = tl.load(q + _offsets(strides, batch, rows, head) + columns * strides[3], mask=inside, other=0.0)
    other = tl.load(mean + (batch * heads + head) * dim + columns, mask=columns < dim, other=0.0)
    products = tl.sum(values.to(tl.float32) * other, 1)[:, None]
    tl.store(result + (batch * heads + head) * tokens + rows, products, mask=rows < tokens)
# fmt: on


def to_int8(x: Tensor, mean: Tensor | None, mask: Tensor | None, codes: Tensor, scales: Tensor) -> None:
    mean = None if mean is None else mean.contiguous()
    mask = None if mask is None else mask.contiguous().view(torch.uint8)
    _launch(to_int8_kernel, x, mean, mask, codes, scales, x.stride())


def from_int8(codes: Tensor, scales: Tensor, x: Tensor) -> None:
    _launch(from_int8_kernel, codes, scales, x, codes.stride(), scales.stride()[:3], int8.largest_value(x.dtype))


def dot_rows(q: Tensor, mean: Tensor, result: Tensor) -> None:
    _launch(dot_rows_kernel, q, mean.contiguous(), result, q.stride())


def _launch(kernel: triton.JITFunction, x: Tensor, *arguments: Any) -> None:
    batch, tokens, heads, dim = x.shape
    columns = triton.next_power_of_2(dim)
    rows = max(1, min(64, _VALUES // columns))
    with torch.cuda.device_of(x):
        # A fused multiply-add would round a few values to another code than torch's operations do.
        kernel[(batch * triton.cdiv(tokens, rows) * heads,)](
            x, *arguments, tokens, heads, dim, rows, columns, enable_fp_fusion=False
        )
