# mypy: allow-untyped-defs
"""The kernels of `fused.tile_means`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import NATIVE_TILE
from .forward import LOG2_E, dot

TILE = tl.constexpr(NATIVE_TILE)


@triton.jit
def _rows(x, strides, batch, rows, head):
    """Return pointers to these rows of one head of a tensor of (batch, tokens, heads, dim), as a column."""
    start = x + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[2]
    return start + rows.to(tl.int64)[:, None] * strides[1]


# fmt: off
@triton.jit(do_not_specialize=["tokens"])
def average_tiles_kernel(
    x, x_strides, scales, scales_strides, order, ordered, ordered_strides, means, means_strides, tokens,
    dim: tl.constexpr, DIM: tl.constexpr, ROWS: tl.constexpr,
):
    """Each program takes one tile of one head."""
    tile, head, batch = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    columns = tl.arange(0, DIM)[None, :]
    sums = tl.zeros([ROWS, DIM], tl.float32)
    for start in range(0, TILE, ROWS):
        rows = tile * TILE + start + tl.arange(0, ROWS)
        inside = (rows < tokens)[:, None] & (columns < dim)
        sources = rows
        if order is not None:
            sources = tl.load(order + rows, mask=rows < tokens, other=0).to(tl.int32)
        values = tl.load(_rows(x, x_strides, batch, sources, head) + columns, mask=inside, other=0)
        if order is not None:
            tl.store(_rows(ordered, ordered_strides, batch, rows, head) + columns, values, mask=inside)
        widened = values.to(tl.float32)
        if scales is not None:
            factors = tl.load(_rows(scales, scales_strides, batch, sources, head), (rows < tokens)[:, None], 0.0)
            widened *= factors.to(tl.float32)
        sums += widened
    mean = tl.sum(sums, 0)[None, :] / tl.minimum(tokens - tile * TILE, TILE)
    tl.store(_rows(means, means_strides, batch, tile + tl.arange(0, 1), head) + columns, mean, mask=columns < dim)


@triton.jit(do_not_specialize=["queries", "tokens"])
def attend_to_means_kernel(
    q, q_strides, q_scales, scales_strides, k, k_strides, v, v_strides, out, out_strides, result, result_strides,
    keep, lse, order, queries, tokens, scale,
    dim: tl.constexpr, value_dim: tl.constexpr, DIM: tl.constexpr, VALUE_DIM: tl.constexpr,
    ROWS: tl.constexpr, MEANS: tl.constexpr,
):
    """Each program takes some queries of one tile of one head, and carries on the softmax of their kept tiles."""
    first, head, batch = tl.program_id(0) * ROWS, tl.program_id(1), tl.program_id(2)
    rows = first + tl.arange(0, ROWS)
    is_row = rows < queries
    columns, value_columns = tl.arange(0, DIM)[None, :], tl.arange(0, VALUE_DIM)[None, :]
    inside = is_row[:, None] & (value_columns < value_dim)
    tiles = tl.cdiv(tokens, TILE)
    flat_head = batch.to(tl.int64) * tl.num_programs(1) + head
    keep += (flat_head * tl.cdiv(queries, TILE) + first // TILE) * tiles

    own = tl.load(_rows(q, q_strides, batch, rows, head) + columns, is_row[:, None] & (columns < dim), 0)
    own = own.to(tl.float32).to(k.dtype.element_ty)  # int8 codes fit in every float type
    factors = tl.full([ROWS, 1], LOG2_E, tl.float32) * scale
    if q_scales is not None:
        factors *= tl.load(_rows(q_scales, scales_strides, batch, rows, head), is_row[:, None], 0.0).to(tl.float32)
    acc = tl.load(_rows(out, out_strides, batch, rows, head) + value_columns, inside, 0.0).to(tl.float32)
    top = tl.load(lse + flat_head * queries + rows, is_row, 0.0) * LOG2_E
    total = tl.full([ROWS], 1.0, tl.float32)
    for start in range(0, tiles, MEANS):
        means = start + tl.arange(0, MEANS)
        is_mean = means < tiles
        is_dropped = tl.load(keep + means, is_mean, 1) == 0
        lengths = tl.minimum(tl.maximum(tokens - means * TILE, 1), TILE).to(tl.float32)
        log_weights = tl.where(is_dropped, tl.log2(lengths), -float("inf"))
        keys = tl.load(_rows(k, k_strides, batch, means, head) + columns, is_mean[:, None] & (columns < dim), 0.0)
        scores = dot(own, keys.T, None) * factors + log_weights[None, :]
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - new_top[:, None]), tl.exp2(top - new_top)
        is_value = is_mean[:, None] & (value_columns < value_dim)
        values = tl.load(_rows(v, v_strides, batch, means, head) + value_columns, is_value, 0.0)
        acc = dot(weights.to(values.dtype), values, acc * decay[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
    targets = rows
    if order is not None:
        targets = tl.load(order + rows, is_row, 0).to(tl.int32)
    merged = (acc / total[:, None]).to(result.dtype.element_ty)
    tl.store(_rows(result, result_strides, batch, targets, head) + value_columns, merged, inside)
# fmt: on


def _with_strides(*tensors: Tensor | None) -> list[object]:
    """Each tensor, followed by the strides of its batch, tokens and heads."""
    arguments: list[object] = []
    for x in tensors:
        x = x if x is None or x.stride(3) == 1 or x.shape[3] == 1 else x.contiguous()
        arguments += [x, (0, 0, 0) if x is None else x.stride()[:3]]
    return arguments


def _padded(dim: int) -> int:
    return max(16, triton.next_power_of_2(dim))


def average_tiles(
    x: Tensor, scales: Tensor | None, order: Tensor | None, ordered: Tensor | None, means: Tensor
) -> None:
    batch, tokens, heads, dim = x.shape
    with torch.cuda.device_of(x):
        average_tiles_kernel[(means.shape[1], heads, batch)](
            *_with_strides(x, scales), order, *_with_strides(ordered, means), tokens, dim, _padded(dim), ROWS=32
        )


def attend_to_means(
    q: Tensor,
    q_scales: Tensor | None,
    k_means: Tensor,
    v_means: Tensor,
    keep: Tensor,
    out: Tensor,
    lse: Tensor,
    order: Tensor | None,
    result: Tensor,
    tokens: int,
    scale: float,
) -> None:
    (batch, queries, heads, dim), value_dim = q.shape, out.shape[3]
    rows, means = (64, 32) if out.itemsize * max(dim, value_dim) <= 256 else (32, 16)
    with torch.cuda.device_of(q):
        attend_to_means_kernel[(triton.cdiv(queries, rows), heads, batch)](
            *_with_strides(q, q_scales, k_means, v_means, out, result),
            *(keep.contiguous().view(torch.uint8), lse.contiguous(), order, queries, tokens, scale),
            *(dim, value_dim, _padded(dim), _padded(value_dim)),
            ROWS=rows,
            MEANS=means,
            num_warps=4,
            num_stages=2,
        )
