# mypy: allow-untyped-defs
"""The kernel that packs heads for an all-to-all."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 32  # that one program handles


# fmt: off
@triton.jit(do_not_specialize=["own_rank", "first", "share", "count", "rows"])
def pack_kernel(
    tensors, strides, send, own, block, own_rank, first, share, count, rows, batch, dim,
    TENSORS: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):
    """Each program copies ROWS rows of (tokens, batch) of one head, for one rank."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    head, rank = tl.program_id(1), tl.program_id(2)
    columns = tl.arange(0, COLUMNS)[None, :]
    inside = (row < rows)[:, None] & (columns < dim)
    send += tl.where(rank < own_rank, rank, rank - 1).to(tl.int64) * block
    for index in tl.static_range(TENSORS):
        starts = row % batch * strides[index][0] + row // batch * strides[index][1]
        starts += (rank * share + first + head).to(tl.int64) * strides[index][2]
        values = tl.load(tensors[index] + starts[:, None] + columns * strides[index][3], mask=inside, other=0.0)
        places = ((row * TENSORS + index) * count + head) * dim
        if rank == own_rank:
            tl.store(own + places[:, None] + columns, values, mask=inside)
        else:
            tl.store(send + places[:, None] + columns, values, mask=inside)
# fmt: on


def pack_heads(
    tensors: list[Tensor], send: Tensor, own: Tensor, first: int, count: int, ranks: int, own_rank: int
) -> None:
    batch, tokens, heads, dim = tensors[0].shape
    block = len(send) // max(1, ranks - (own_rank < ranks))
    # An empty tensor has no address, so another stands in for it and is never accessed.
    buffers = send if len(send) else own, own if len(own) else tensors[0]
    sizes = block, own_rank, first, heads // ranks, count, tokens * batch, batch, dim
    grid = triton.cdiv(tokens * batch, _ROWS), count, ranks
    strides = tuple(x.stride() for x in tensors)
    with torch.cuda.device_of(send):
        pack_kernel[grid](tuple(tensors), strides, *buffers, *sizes, len(tensors), _ROWS, triton.next_power_of_2(dim))
