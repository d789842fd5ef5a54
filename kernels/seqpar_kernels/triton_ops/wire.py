# mypy: allow-untyped-defs
"""Write q, k and v into Ulysses' all-to-all buffers, in one launch and one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_ROWS = 16


@triton.jit
def _copy(target, source, strides, batches, tokens, head, inside, dim, DIM: tl.constexpr):
    columns = tl.arange(0, DIM)[None, :]
    source += batches[:, None] * strides[0] + tokens[:, None] * strides[1] + head * strides[2] + columns * strides[3]
    inside = inside[:, None] & (columns < dim)
    tl.store(target[:, None] + columns, tl.load(source, mask=inside), mask=inside)


# fmt: off
@triton.jit(do_not_specialize=["rank", "first_head", "rows"])
def pack_kernel(
    q, k, v, q_strides, k_strides, v_strides, send, own, rank, first_head, head_step, heads, rows, batch, dim,
    ROWS: tl.constexpr, DIM: tl.constexpr,
):
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)  # of (tokens, batch)
    head, peer = tl.program_id(1), tl.program_id(2)
    width = heads * dim
    target = own if peer == rank else send + tl.where(peer < rank, peer, peer - 1).to(tl.int64) * rows * 3 * width
    targets = target + row * 3 * width + head * dim
    source_head = (first_head + peer * head_step + head).to(tl.int64)
    _copy(targets, q, q_strides, row % batch, row // batch, source_head, row < rows, dim, DIM)
    _copy(targets + width, k, k_strides, row % batch, row // batch, source_head, row < rows, dim, DIM)
    _copy(targets + 2 * width, v, v_strides, row % batch, row // batch, source_head, row < rows, dim, DIM)
# fmt: on


def pack_qkv(q: Tensor, k: Tensor, v: Tensor, send: Tensor, own: Tensor, heads: range, rank: int, ranks: int) -> None:
    """For q, k, v of one shape whose heads `ranks` divides; `heads` are rank 0's in this round.

    Each rank's block is (tokens, batch, q | k | v). This rank's goes to `own`, and the rest, in order, to `send`.
    """
    batch, tokens, all_heads, dim = q.shape
    sizes = (rank, heads.start, all_heads // ranks, len(heads), tokens * batch, batch, dim)
    with torch.cuda.device_of(q):
        pack_kernel[(triton.cdiv(tokens * batch, _ROWS), len(heads), ranks)](
            q, k, v, q.stride(), k.stride(), v.stride(), send, own, *sizes, ROWS=_ROWS, DIM=triton.next_power_of_2(dim)
        )
