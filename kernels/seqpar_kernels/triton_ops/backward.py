# mypy: allow-untyped-defs
"""The backward kernels of flash attention.

dq, dk and dv each have their own launch, so there are no atomics and the results are deterministic. Computing dk and dv
together would save one matmul in eight, but the two accumulators do not fit in the registers.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import BackwardInputs, Grads
from ..merging import row_delta
from . import tiles
from .forward import LOG2_E, kept, visible
from .loading import load_tile, source
from .traversal import Traversal, program_tile, step_tokens, steps_before, tile_list, token_range


@triton.jit
def dot(a, b, acc):
    # In float32, three TF32 products on tensor cores would not fit in the registers. Half precision ignores this.
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def _store_tile(target, tile, batch, positions, stop, head, tokens, heads, dim, DIM: tl.constexpr):
    """Store a tile into a contiguous tensor of (batch, tokens, heads, dim)."""
    columns = tl.arange(0, DIM)
    starts = ((batch.to(tl.int64) * tokens + positions) * heads + head) * dim
    inside = (positions < stop)[:, None] & (columns < dim)[None, :]
    tl.store(target + starts[:, None] + columns[None, :], tile.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _row_terms(lse, delta, batch, head, first, heads, q_tokens, ROWS: tl.constexpr):
    """Load lse and delta, which are contiguous (batch, heads, q_tokens). Rows past the end get weights of zero."""
    start, rows = (batch.to(tl.int64) * heads + head) * q_tokens + first, tl.arange(0, ROWS)
    row_lse = tl.load(lse + start + rows, mask=rows < q_tokens - first, other=float("inf"))
    return row_lse, tl.load(delta + start + rows, mask=rows < q_tokens - first, other=0.0)


@triton.jit
def _steps(first, stop, bounds, lists, tokens, others, low, high, offset, STEP: tl.constexpr, SIZE: tl.constexpr):
    start, _ = token_range(first, bounds, tokens, others, low, high)
    _, end = token_range(stop - 1, bounds, tokens, others, low, high)
    begin = steps_before(start, lists, offset, False, STEP, SIZE)
    return begin, tl.where(first < stop, steps_before(end, lists, offset, True, STEP, SIZE), begin)


# fmt: off
@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def dq_kernel(
    q, k, v, key_mask, dout, lse, delta, dq, dim,
    bounds, bounds_batch, lists, list_batch, list_head, list_row, own_offset, other_offset, low, high,
    q_tokens, k_tokens, heads, group, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SIZE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    first, stop, map_row, rest = program_tile(q_tokens, own_offset, ROWS, SIZE)
    head, batch = rest % heads, rest // heads
    if bounds is not None:
        bounds += batch * bounds_batch
    listed, order = tile_list(lists, batch, head, map_row, list_batch, list_head, list_row)
    rows = first + tl.arange(0, ROWS)
    queries = load_tile(q, batch, first, head, q_tokens, ROWS, DIM)
    upstream = load_tile(dout, batch, first, head, q_tokens, ROWS, VALUE_DIM)
    row_lse, row_delta = _row_terms(lse, delta, batch, head, first, heads, q_tokens, ROWS)
    starts, stops = token_range(rows, bounds, q_tokens, k_tokens, low, high)
    begin, end = _steps(first, stop, bounds, listed, q_tokens, k_tokens, low, high, other_offset, KEYS, SIZE)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    for step in tl.range(begin, end, warp_specialize=SPECIALIZE):
        start, limit = step_tokens(step, order, other_offset, k_tokens, KEYS, SIZE)
        keys = load_tile(k, batch, start, head // group, k_tokens, KEYS, DIM)
        values = load_tile(v, batch, start, head // group, k_tokens, KEYS, VALUE_DIM)
        seen = visible(starts, stops, start, limit, KEYS)
        if key_mask is not None:
            seen &= kept(key_mask, batch, start + tl.arange(0, KEYS)[None, :], k_tokens)
        logits = tl.where(seen, dot(queries, keys.T, None) * scale - row_lse[:, None], -float("inf"))
        dscores = tl.exp2(logits * LOG2_E) * (dot(upstream, values.T, None) - row_delta[:, None])
        acc = dot(dscores.to(keys.dtype), keys, acc)
    _store_tile(dq, acc * scale, batch, rows, stop, head, q_tokens, heads, dim, DIM)


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def dkv_kernel(
    q, k, v, key_mask, dout, lse, delta, grad, dim,
    bounds, bounds_batch, lists, list_batch, list_head, list_row, own_offset, other_offset, low, high,
    q_tokens, k_tokens, heads, group, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, SIZE: tl.constexpr, OF_KEYS: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    """Compute dk into `grad` if OF_KEYS is set, and dv otherwise."""
    WIDTH: tl.constexpr = DIM if OF_KEYS else VALUE_DIM
    first, stop, map_row, rest = program_tile(k_tokens, own_offset, KEYS, SIZE)
    kv_heads = heads // group
    kv_head, batch = rest % kv_heads, rest // kv_heads
    if bounds is not None:
        bounds += batch * bounds_batch
    positions = first + tl.arange(0, KEYS)
    keys = load_tile(k, batch, first, kv_head, k_tokens, KEYS, DIM)
    if OF_KEYS:
        values = load_tile(v, batch, first, kv_head, k_tokens, KEYS, VALUE_DIM)
    starts, stops = token_range(positions, bounds, k_tokens, q_tokens, low, high)
    if key_mask is not None:
        stops = tl.where(kept(key_mask, batch, positions, k_tokens), stops, 0)
    acc = tl.zeros([KEYS, WIDTH], tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        listed, order = tile_list(lists, batch, head, map_row, list_batch, list_head, list_row)
        begin, end = _steps(first, stop, bounds, listed, k_tokens, q_tokens, low, high, other_offset, ROWS, SIZE)
        for step in tl.range(begin, end, warp_specialize=SPECIALIZE):
            start, limit = step_tokens(step, order, other_offset, q_tokens, ROWS, SIZE)
            queries = load_tile(q, batch, start, head, q_tokens, ROWS, DIM)
            upstream = load_tile(dout, batch, start, head, q_tokens, ROWS, VALUE_DIM)
            row_lse, row_delta = _row_terms(lse, delta, batch, head, start, heads, q_tokens, ROWS)
            # These tiles are (keys, rows), so that both sums below need no transpose.
            seen = visible(starts, stops, start, limit, ROWS)
            logits = tl.where(seen, dot(keys, queries.T, None) * scale - row_lse[None, :], -float("inf"))
            weights = tl.exp2(logits * LOG2_E)
            if OF_KEYS:
                dscores = weights * (dot(values, upstream.T, None) - row_delta[None, :])
                acc = dot(dscores.to(queries.dtype), queries, acc)
            else:
                acc = dot(weights.to(upstream.dtype), upstream, acc)
    _store_tile(grad, acc * scale if OF_KEYS else acc, batch, positions, stop, kv_head, k_tokens, kv_heads, dim, WIDTH)
# fmt: on


_tuned_dq = tiles.autotune(tiles.DQ, tiles.DQ)(dq_kernel)
_tuned_dkv = tiles.autotune(tiles.DKV, tiles.DKV)(dkv_kernel)


def run_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    key_mask: Tensor | None,
    traversal: Traversal,
    scale: float,
    upstream: BackwardInputs,
) -> Grads:
    """Launch the three backward kernels and return dq, dk and dv."""
    (batch, _, heads, dim), kv_heads, (dout, dlse, out, lse) = q.shape, k.shape[2], upstream
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    arguments = tiles.shared_arguments(q, k, v, key_mask, traversal, scale)
    arguments["dout"] = source(dout, tiles.family_of(q.device) in tiles.TMA_FAMILIES)
    arguments.update(lse=lse, delta=row_delta(dout, dlse, out).contiguous())
    with torch.cuda.device_of(q):
        _tuned_dq[lambda meta: (traversal.programs(meta["ROWS"]) * heads * batch,)](
            **arguments, **traversal.arguments(), dq=dq, dim=dim
        )
        arguments |= traversal.arguments(transposed=True)
        for grad in (dk, dv):
            _tuned_dkv[lambda meta: (traversal.programs(meta["KEYS"], transposed=True) * kv_heads * batch,)](
                **arguments, grad=grad, dim=grad.shape[3], OF_KEYS=grad is dk
            )
    return dq, dk, dv
