# mypy: allow-untyped-defs
"""Flash attention, backward. dq and (dk, dv) have a kernel each, so there are no atomics and the bits repeat."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..contract import Grads
from ..merging import row_delta
from . import tiles
from .forward import LOG2_E, dot, load_tile, visible


@triton.jit
def _store_tile(target, tile, batch, positions, head, tokens, heads, dim, DIM: tl.constexpr):
    """Into a contiguous (batch, tokens, heads, dim)."""
    columns = tl.arange(0, DIM)
    starts = ((batch.to(tl.int64) * tokens + positions) * heads + head) * dim
    inside = (positions < tokens)[:, None] & (columns < dim)[None, :]
    tl.store(target + starts[:, None] + columns[None, :], tile.to(target.dtype.element_ty), mask=inside)


@triton.jit
def _row_terms(lse, delta, batch, head, rows, heads, q_tokens):
    """From contiguous (batch, heads, q_tokens). Rows past the end get an lse that zeroes their weights."""
    offsets = (batch.to(tl.int64) * heads + head) * q_tokens + rows
    row_lse = tl.load(lse + offsets, mask=rows < q_tokens, other=float("inf"))
    return row_lse, tl.load(delta + offsets, mask=rows < q_tokens, other=0.0)


# fmt: off
@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def dq_kernel(
    q, k, v, key_mask, dout, lse, delta, dq, dim,
    q_tokens, k_tokens, heads, group, diagonal, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MASKED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    row_tiles = tl.cdiv(q_tokens, ROWS)
    first = tl.program_id(0) % row_tiles * ROWS
    head = tl.program_id(0) // row_tiles % heads
    batch = tl.program_id(0) // row_tiles // heads
    rows = first + tl.arange(0, ROWS)
    queries = load_tile(q, batch, first, head, ROWS, DIM)
    upstream = load_tile(dout, batch, first, head, ROWS, VALUE_DIM)
    row_lse, row_delta = _row_terms(lse, delta, batch, head, rows, heads, q_tokens)
    acc = tl.zeros([ROWS, DIM], tl.float32)
    for start in tl.range(0, tl.minimum(first + ROWS + diagonal, k_tokens), KEYS, warp_specialize=SPECIALIZE):
        keys = load_tile(k, batch, start, head // group, KEYS, DIM)
        values = load_tile(v, batch, start, head // group, KEYS, VALUE_DIM)
        seen = visible(rows[:, None], start + tl.arange(0, KEYS)[None, :], key_mask, batch, k_tokens, diagonal, MASKED)
        logits = tl.where(seen, dot(queries, keys.T, None) * scale - row_lse[:, None], -float("inf"))
        dscores = tl.exp2(logits * LOG2_E) * (dot(upstream, values.T, None) - row_delta[:, None])
        acc = dot(dscores.to(keys.dtype), keys, acc)
    _store_tile(dq, acc * scale, batch, rows, head, q_tokens, heads, dim, DIM)


@triton.jit(do_not_specialize=tiles.UNSPECIALIZED)
def dkv_kernel(
    q, k, v, key_mask, dout, lse, delta, dk, dv, dim, value_dim,
    q_tokens, k_tokens, heads, group, diagonal, scale, size_class,
    DIM: tl.constexpr, VALUE_DIM: tl.constexpr, MASKED: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, SPECIALIZE: tl.constexpr,
):
    key_tiles = tl.cdiv(k_tokens, KEYS)
    kv_heads = heads // group
    first = tl.program_id(0) % key_tiles * KEYS
    kv_head = tl.program_id(0) // key_tiles % kv_heads
    batch = tl.program_id(0) // key_tiles // kv_heads
    positions = first + tl.arange(0, KEYS)
    keys = load_tile(k, batch, first, kv_head, KEYS, DIM)
    values = load_tile(v, batch, first, kv_head, KEYS, VALUE_DIM)
    key_acc = tl.zeros([KEYS, DIM], tl.float32)
    value_acc = tl.zeros([KEYS, VALUE_DIM], tl.float32)
    for head in range(kv_head * group, (kv_head + 1) * group):
        for start in tl.range(tl.maximum(first - diagonal, 0), q_tokens, ROWS, warp_specialize=SPECIALIZE):
            rows = start + tl.arange(0, ROWS)
            queries = load_tile(q, batch, start, head, ROWS, DIM)
            upstream = load_tile(dout, batch, start, head, ROWS, VALUE_DIM)
            row_lse, row_delta = _row_terms(lse, delta, batch, head, rows, heads, q_tokens)
            # These tiles are (keys, rows), so that both sums below need no transpose.
            seen = visible(rows[None, :], positions[:, None], key_mask, batch, k_tokens, diagonal, MASKED)
            logits = tl.where(seen, dot(keys, queries.T, None) * scale - row_lse[None, :], -float("inf"))
            weights = tl.exp2(logits * LOG2_E)
            value_acc = dot(weights.to(upstream.dtype), upstream, value_acc)
            dscores = weights * (dot(values, upstream.T, None) - row_delta[None, :])
            key_acc = dot(dscores.to(queries.dtype), queries, key_acc)
    _store_tile(dk, key_acc * scale, batch, positions, kv_head, k_tokens, kv_heads, dim, DIM)
    _store_tile(dv, value_acc, batch, positions, kv_head, k_tokens, kv_heads, value_dim, VALUE_DIM)
# fmt: on


_tuned_dq = tiles.autotune(tiles.BACKWARD)(dq_kernel)
_tuned_dkv = tiles.autotune(tiles.BACKWARD)(dkv_kernel)


def attention_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    *,
    dlse: Tensor | None,
    scale: float,
    causal: bool,
    key_mask: Tensor | None,
) -> Grads:
    (batch, q_tokens, heads, dim), (_, k_tokens, kv_heads, value_dim) = q.shape, v.shape
    dq, dk, dv = (x.new_empty(x.shape) for x in (q, k, v))
    arguments = tiles.shared_arguments(q, k, v, scale, causal, key_mask)
    arguments.update(dout=tiles.descriptor(dout), lse=lse, delta=row_delta(dout, dlse, out).contiguous(), dim=dim)
    with torch.cuda.device_of(q):
        _tuned_dq[lambda meta: (triton.cdiv(q_tokens, meta["ROWS"]) * heads * batch,)](**arguments, dq=dq)
        _tuned_dkv[lambda meta: (triton.cdiv(k_tokens, meta["KEYS"]) * kv_heads * batch,)](
            **arguments, dk=dk, dv=dv, value_dim=value_dim
        )
    return dq, dk, dv
