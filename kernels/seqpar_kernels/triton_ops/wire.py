# mypy: allow-untyped-defs
"""The kernels that pack heads and convert to and from float8. They use integer operations, so sm80 can run them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..fused import fp8_format

GROUP = tl.constexpr(fp8_format.GROUP)
_ROWS, _GROUPS = 32, 64  # the rows, or the float8 groups, that one program handles


@triton.jit
def _power_of_two(exponent):
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _encode(values):
    """Convert (groups, GROUP) values to e4m3 codes, rounding to nearest even. Also return each group's exponent."""
    values = values.to(tl.float32)
    largest = tl.max(tl.abs(values), 1).to(tl.int32, bitcast=True)
    exponents = tl.maximum((largest >> 23) - 134, -126)
    size = tl.abs(values) * _power_of_two(-exponents)[:, None]
    bits = size.to(tl.int32, bitcast=True)
    normal = ((bits + 0x7FFFF + ((bits >> 20) & 1)) >> 20) - (120 << 3)
    # At 16384, float32 counts in steps of 2 ** -9, as e4m3's subnormals do.
    subnormal = (size + 16384.0).to(tl.int32, bitcast=True) - 0x46800000
    codes = tl.where(size <= 256.0, tl.where(size < 0.015625, subnormal, normal), 0x7F)
    signs = (values.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (codes | signs).to(tl.uint8), (exponents & 0xFF).to(tl.uint8)


@triton.jit
def to_fp8_kernel(x, codes, exponents, values, GROUPS: tl.constexpr):
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    places, inside = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups * GROUP < values
    made, powers = _encode(tl.load(x + places, mask=places < values, other=0.0))
    tl.store(codes + places, made, mask=inside[:, None])
    tl.store(exponents + groups, powers, mask=inside)


@triton.jit
def from_fp8_kernel(x, codes, exponents, values, GROUPS: tl.constexpr):
    groups = tl.program_id(0).to(tl.int64) * GROUPS + tl.arange(0, GROUPS)
    places, inside = groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :], groups * GROUP < values
    found = tl.load(codes + places, mask=inside[:, None], other=0).to(tl.int32)
    powers = tl.load(exponents + groups, mask=inside, other=0).to(tl.int8, bitcast=True).to(tl.int32)
    # A code shifted into the bits of a float16 reads as its value divided by 256.
    half = tl.where((found & 0x7F) == 0x7F, 0x7E00, ((found & 0x7F) << 7) | ((found & 0x80) << 8))
    result = half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0 * _power_of_two(powers)[:, None]
    tl.store(x + places, result.to(x.dtype.element_ty), mask=places < values)


# fmt: off
@triton.jit(do_not_specialize=["own_rank", "first", "share", "count", "rows"])
def pack_kernel(
    tensors, strides, send, own, block, own_rank, first, share, count, rows, batch, dim,
    TENSORS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, FP8: tl.constexpr,
):
    """Each program copies ROWS rows of (tokens, batch) by COLUMNS columns of one head, for one rank."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    spans = tl.cdiv(dim, COLUMNS)
    head, column, rank = tl.program_id(1) // spans, tl.program_id(1) % spans * COLUMNS, tl.program_id(2)
    columns = column + tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows)[:, None] & (columns < dim)
    send += tl.where(rank < own_rank, rank, rank - 1).to(tl.int64) * block
    for index in tl.static_range(TENSORS):
        starts = row % batch * strides[index][0] + row // batch * strides[index][1]
        starts += (rank * share + first + head).to(tl.int64) * strides[index][2]
        values = tl.load(tensors[index] + starts[:, None] + columns * strides[index][3], mask=inside, other=0.0)
        places = ((row * TENSORS + index) * count + head) * dim
        if rank == own_rank:
            tl.store(own + places[:, None] + columns, values, mask=inside)
        elif FP8:
            codes, exponents = _encode(values)
            tl.store(send + places[:, None] + columns, codes, mask=inside)
            after = rows.to(tl.int64) * TENSORS * count * dim
            tl.store(send + after + (places + column) // GROUP, exponents, mask=row < rows)
        else:
            tl.store(send + places[:, None] + columns, values, mask=inside)
# fmt: on


def pack_heads(
    tensors: list[Tensor], send: Tensor, own: Tensor, first: int, count: int, ranks: int, own_rank: int
) -> None:
    (batch, tokens, heads, dim), fp8 = tensors[0].shape, send.dtype == torch.uint8
    columns = fp8_format.GROUP if fp8 else triton.next_power_of_2(dim)
    block = len(send) // max(1, ranks - (own_rank < ranks))
    # An empty tensor has no address, so another stands in for it and is never accessed.
    buffers = send if len(send) else own, own if len(own) else tensors[0]
    sizes = block, own_rank, first, heads // ranks, count, tokens * batch, batch, dim
    grid = triton.cdiv(tokens * batch, _ROWS), count * triton.cdiv(dim, columns), ranks
    with torch.cuda.device_of(send):
        strides = tuple(x.stride() for x in tensors)
        pack_kernel[grid](
            tuple(tensors), strides, *buffers, *sizes, len(tensors), _ROWS, columns, fp8 and len(send) > 0
        )


def to_fp8(x: Tensor, into: Tensor) -> None:
    _convert(to_fp8_kernel, x, into)


def from_fp8(x: Tensor, source: Tensor) -> None:
    _convert(from_fp8_kernel, x, source)


def _convert(kernel: triton.JITFunction, x: Tensor, codes: Tensor) -> None:
    groups = triton.cdiv(len(x), fp8_format.GROUP)
    with torch.cuda.device_of(x):
        kernel[(triton.cdiv(groups, _GROUPS),)](x, codes, codes[groups * fp8_format.GROUP :], len(x), _GROUPS)
