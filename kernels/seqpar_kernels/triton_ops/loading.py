# mypy: allow-untyped-defs
"""How the attention kernels read a tile of q, k, v or dout: by TMA, or through pointers.

The launcher wraps each tensor with `source`, and the kernel passes the result to `load_tile`, which compiles to
whichever of the two it was given. Below sm90 a tensor descriptor would work too, but Triton lowers it to pointers of
unknown alignment, and then reads one element at a time without pipelining.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

# Offsets inside one tile, of up to 128 tokens, are 32-bit. The offset of the tile itself is 64-bit.
MAX_TOKEN_STRIDE = 2**31 // 128 - 256


class Strided(NamedTuple):
    """A (batch, tokens, heads, width) tensor whose address and strides are multiples of 16 bytes."""

    base: Tensor
    batch_stride: int
    token_stride: int
    head_stride: int
    width: tl.constexpr


def source(x: Tensor, tma: bool) -> TensorDescriptor | Strided:
    """Wrap `x` as a kernel argument. A view is read in place, unless its layout rules out 16-byte loads."""
    aligned = x.data_ptr() % 16 == 0 and all(stride and stride * x.itemsize % 16 == 0 for stride in x.stride()[:3])
    if not aligned or x.stride(3) != 1 or x.stride(1) > MAX_TOKEN_STRIDE:
        x = x.clone(memory_format=torch.contiguous_format)
    if tma:
        return TensorDescriptor(x, list(x.shape), list(x.stride()), [1, 16, 1, 16])  # the autotuner sets the block
    return Strided(x, x.stride(0), x.stride(1), x.stride(2), tl.constexpr(x.shape[3]))


@triton.jit
def load_tile(source, batch, start, head, tokens, TOKENS: tl.constexpr, DIM: tl.constexpr):
    """Load one head's (TOKENS, DIM) tile from token `start` on, with zeros past the last token and column.

    `tokens` is the tensor's length, or None if the caller knows that the whole tile lies inside it.
    """
    if isinstance(source, tl.tensor_descriptor):
        tile = source.load([batch, start, head, 0]).reshape(TOKENS, DIM)
    else:
        # Triton notices only strides that are multiples of 16 elements. Rounding them to 16 bytes changes no value,
        # and proves the alignment to the compiler for head sizes such as 72 too.
        VECTOR: tl.constexpr = 128 // source.base.dtype.element_ty.primitive_bitwidth
        token_stride = source.token_stride // VECTOR * VECTOR
        first = source.base + tl.cast(batch, tl.int64) * (source.batch_stride // VECTOR * VECTOR)
        first += tl.cast(head, tl.int64) * (source.head_stride // VECTOR * VECTOR)
        # This product is in the main loop, where unsigned 32-bit factors make it one instruction.
        first += tl.cast(start, tl.uint32).to(tl.int64) * tl.cast(token_stride, tl.uint32).to(tl.int64)
        rows, columns = tl.arange(0, TOKENS)[:, None], tl.arange(0, DIM)[None, :]
        inside = columns < source.width
        if tokens is not None:
            inside &= rows < tokens - start
        tile = tl.load(first + (rows * token_stride + columns), mask=inside, other=0.0)
    return tile
