# mypy: allow-untyped-defs
"""Merge a part into a running float32 part, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 16


# fmt: off
@triton.jit
def merge_kernel(
    out, lse, new_out, new_lse, tokens, heads, dim,
    out_batch, out_token, out_head, out_column, new_batch, new_token, new_head, new_column,
    lse_batch, lse_head, lse_token, new_lse_batch, new_lse_head, new_lse_token,
    ROWS: tl.constexpr, DIM: tl.constexpr,
):
    program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, ROWS)
    rows = program % row_tiles * ROWS + tl.arange(0, ROWS)
    head, batch = program // row_tiles % heads, program // row_tiles // heads
    columns = tl.arange(0, DIM)[None, :]
    inside = (rows < tokens)[:, None] & (columns < dim)
    out += batch * out_batch + head * out_head + rows[:, None] * out_token + columns * out_column
    new_out += batch * new_batch + head * new_head + rows[:, None] * new_token + columns * new_column
    lse += batch * lse_batch + head * lse_head + rows * lse_token
    new_lse += batch * new_lse_batch + head * new_lse_head + rows * new_lse_token

    old = tl.load(lse, mask=rows < tokens, other=0.0)
    new = tl.load(new_lse, mask=rows < tokens, other=0.0)
    top = tl.maximum(old, new)
    shift = tl.where(top == -float("inf"), 0.0, top)
    old, new = tl.exp(old - shift), tl.exp(new - shift)
    total = tl.where(top == -float("inf"), 1.0, old + new)
    merged = tl.load(out, mask=inside) * (old / total)[:, None]
    merged += tl.load(new_out, mask=inside).to(tl.float32) * (new / total)[:, None]
    tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    tl.store(out, merged, mask=inside)
    tl.store(lse, top + tl.log(total), mask=rows < tokens)
# fmt: on


def merge_into(out: Tensor, lse: Tensor, new_out: Tensor, new_lse: Tensor) -> None:
    batch, tokens, heads, dim = out.shape
    strides = (*out.stride(), *new_out.stride(), *lse.stride(), *new_lse.stride())
    with torch.cuda.device_of(out):
        merge_kernel[(triton.cdiv(tokens, _ROWS) * heads * batch,)](
            out, lse, new_out, new_lse, tokens, heads, dim, *strides, ROWS=_ROWS, DIM=triton.next_power_of_2(dim)
        )
