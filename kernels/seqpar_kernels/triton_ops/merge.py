# mypy: allow-untyped-defs
"""The kernel that merges several partial results in one pass over memory."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 16


@triton.jit
def _row_terms(lse, strides, batch, head, rows):
    return lse + batch * strides[0] + head * strides[1] + rows * strides[2]


@triton.jit
def _row_values(out, strides, batch, head, rows, columns):
    return out + batch * strides[0] + rows[:, None] * strides[1] + head * strides[2] + columns


# fmt: off
@triton.jit(do_not_specialize=["tokens", "heads"])
def merge_kernel(
    outs, lses, out_strides, lse_strides, tokens, heads, dim,
    PARTS: tl.constexpr, ROWS: tl.constexpr, DIM: tl.constexpr,
):
    """Merge PARTS partial results. The last entry of each tuple is the destination, which may also be an input."""
    program, row_tiles = tl.program_id(0).to(tl.int64), tl.cdiv(tokens, ROWS)
    head, batch = program % heads, program // heads // row_tiles
    rows = program // heads % row_tiles * ROWS + tl.arange(0, ROWS)
    columns = tl.arange(0, DIM)[None, :]
    inside = (rows < tokens)[:, None] & (columns < dim)

    top = tl.full([ROWS], -float("inf"), tl.float32)
    for index in tl.static_range(PARTS):
        terms = _row_terms(lses[index], lse_strides[index], batch, head, rows)
        top = tl.maximum(top, tl.load(terms, mask=rows < tokens, other=0.0))
    shift = tl.where(top == -float("inf"), 0.0, top)
    merged, total = tl.zeros([ROWS, DIM], tl.float32), tl.zeros([ROWS], tl.float32)
    for index in tl.static_range(PARTS):
        terms = _row_terms(lses[index], lse_strides[index], batch, head, rows)
        weight = tl.exp(tl.load(terms, mask=rows < tokens, other=0.0) - shift)
        values = _row_values(outs[index], out_strides[index], batch, head, rows, columns)
        merged += tl.load(values, mask=inside, other=0.0).to(tl.float32) * weight[:, None]
        total += weight
    total = tl.where(top == -float("inf"), 1.0, total)
    tl.debug_barrier()  # several warps may read a row's lse, and one of them overwrites it
    result = _row_values(outs[PARTS], out_strides[PARTS], batch, head, rows, columns)
    tl.store(result, (merged / total[:, None]).to(result.dtype.element_ty), mask=inside)
    tl.store(_row_terms(lses[PARTS], lse_strides[PARTS], batch, head, rows), top + tl.log(total), mask=rows < tokens)
# fmt: on


def merge_into(outs: list[Tensor], lses: list[Tensor], out: Tensor, lse: Tensor) -> None:
    outs = [x if x.stride(3) == 1 else x.contiguous() for x in outs]
    (batch, tokens, heads, dim), tensors = out.shape, ((*outs, out), (*lses, lse))
    strides = (tuple(x.stride()[:3] for x in side) for side in tensors)
    with torch.cuda.device_of(out):
        merge_kernel[(triton.cdiv(tokens, _ROWS) * heads * batch,)](
            *tensors, *strides, tokens, heads, dim, len(outs), _ROWS, triton.next_power_of_2(dim)
        )
